"""Which blueprints an env offers at which sites, and what each costs."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import compress
from typing import Self

import torch
from torch import Tensor, nn

from esper.common.errors import EsperError
from esper.common.randomness import seeded
from esper.common.records import Record
from esper.growth.blends import BLENDS, Seed
from esper.growth.blueprints import BLUEPRINTS, WIDENINGS, find_blueprint
from esper.growth.flops import count_flops
from esper.growth.sites import Role, Site
from esper.lifecycle.actions import CHOICES

_MIN_BUDGET, _MAX_BUDGET = 10_000, 2**62


def budget_of(host_parameters: Tensor, limit: int | None, sites: Sequence[Site]) -> Tensor:
    """How many parameters each host may gain."""
    if limit is None:
        widens = any(site.role is Role.WIDTH for site in sites)  # the widest seed then gets room of its own
        return host_parameters.clamp(min=_MIN_BUDGET) + (max(WIDENINGS.values()) * widens * host_parameters).long()
    return torch.full_like(host_parameters, min(limit, _MAX_BUDGET))


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


class Catalog:
    def __init__(self, sites: Sequence[Site], names: Sequence[str] | None, budget: int) -> None:
        """`names` of None offers every registered blueprint. Those above `budget` on their own are left out."""
        self.sites = list(sites)
        self.names = list(dict.fromkeys(BLUEPRINTS if names is None else names))
        self.blueprints = [find_blueprint(name) for name in self.names]
        if not any(blueprint.fits(site) for blueprint in self.blueprints for site in self.sites):
            kinds = ", ".join(sorted({f"{site.kind} with mixing {site.mixing}" for site in self.sites}))
            raise EsperError(f"None of the blueprints {self.names} fits this host's sites ({kinds}).")
        shape = (len(self.sites), len(self.names))
        self.fits = torch.zeros(shape, dtype=torch.bool)
        self.parameters = torch.zeros(shape, dtype=torch.long)
        self.flops = torch.zeros(shape, dtype=torch.float64)  # forward, for one example
        self.only_adds = torch.tensor([site.role is Role.WIDTH for site in self.sites])
        blends = [[count_parameters(BLENDS[blend](site)) for blend in CHOICES["blend"]] for site in self.sites]
        self.blend_parameters = torch.tensor(blends) * ~self.only_adds[:, None]
        with seeded("catalog"), torch.no_grad():
            for slot, site in enumerate(self.sites):
                for index, blueprint in enumerate(self.blueprints):
                    if blueprint.fits(site):
                        (self._price_widening if self.only_adds[slot] else self._price)(slot, index, budget)

    @property
    def fitting(self) -> list[str]:
        """The blueprints that fit some slot."""
        return list(compress(self.names, self.fits.any(0)))

    def _price_widening(self, slot: int, index: int, budget: int) -> None:
        site = self.sites[slot]
        with torch.device("meta"):  # it may be larger than the host
            body = self.blueprints[index].build(site).eval()
            branches = zip(body.children(), site.pairs, strict=True)
            self.flops[slot, index] = count_flops(lambda: [run(torch.empty(1, *pair.shape)) for run, pair in branches])
        self.parameters[slot, index] = count_parameters(body)
        self.fits[slot, index] = count_parameters(body) <= budget

    def _price(self, slot: int, index: int, budget: int) -> None:
        site, blueprint = self.sites[slot], self.blueprints[index]
        body = blueprint.build(site).eval().requires_grad_(False)
        self.parameters[slot, index] = count_parameters(body)
        if self.parameters[slot, index] > budget:
            return
        features = torch.randn(1, *site.shape)
        residual = body(features)
        if residual.shape != features.shape or residual.any() or not count_parameters(body):
            raise EsperError(
                f"Blueprint {blueprint.name!r} must have parameters and start by returning zeros of its input's "
                f"shape, and at {site.name!r} it does not. Zero its last linear layer."
            )
        # The blend is elementwise, which the counter does not see.
        self.flops[slot, index] = count_flops(lambda: body(features)) + 2 * site.size
        self.fits[slot, index] = True

    def build(self, slot: int, blueprint: int, blend: int, instance_seed: int) -> Seed:
        """A new seed. Its weights depend on the instance, but not on the time or on any other seed."""
        with seeded(instance_seed, "seed", slot, self.names[blueprint]):
            return Seed(self.sites[slot], self.blueprints[blueprint], CHOICES["blend"][blend])


@dataclass
class Prices(Record):
    """Each env's catalog, as tables that start `[env, slot]`."""

    fits: Tensor
    parameters: Tensor
    flops: Tensor
    blend_parameters: Tensor

    @classmethod
    def of(cls, catalogs: Sequence[Catalog]) -> Self:
        return cls(*(torch.stack([getattr(catalog, each.name) for catalog in catalogs]) for each in fields(cls)))

    @property
    def costs(self) -> Tensor:
        """`[env, slot, blueprint]`: the parameters that each would add, or 0 where it does not fit."""
        return self.parameters * self.fits

    def seed_parameters(self, blueprint: Tensor, blend: Tensor) -> Tensor:
        """`[env, slot]`; zero where `blueprint` is -1."""
        return (_pick(self.parameters, blueprint) + _pick(self.blend_parameters, blend)) * (blueprint >= 0)

    def seed_flops(self, blueprint: Tensor) -> Tensor:
        return _pick(self.flops, blueprint) * (blueprint >= 0)

    def plantable(self, budget_left: Tensor, blend: str | None) -> Tensor:
        """`[env, slot, blueprint]`. With the blend still open, there must be room for the largest one."""
        blends = self.blend_parameters
        extra = blends.amax(-1) if blend is None else blends[..., CHOICES["blend"].index(blend)]
        return self.fits & (self.parameters + extra[..., None] <= budget_left[:, None, None])


def _pick(table: Tensor, choice: Tensor) -> Tensor:
    return table.gather(-1, choice.clamp(min=0)[..., None])[..., 0]
