"""Delivered seeds. A graft acts through a forward hook, so the host keeps its class and its state-dict keys."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, NoReturn

import torch
from pydantic import Field, NonNegativeInt, ValidationError
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from esper.common.errors import EsperError, unknown
from esper.common.randomness import seeded
from esper.common.settings import BlendName, Section, describe
from esper.growth.blends import Seed, blended
from esper.growth.blueprints import find_blueprint
from esper.growth.hosts import avoid_nested_tensors
from esper.growth.sites import Site, splice

FORMAT = 2
EXTRA_STATE = "_extra_state"  # torch's key for what `get_extra_state` returns
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class Label(Section):
    """What a graft is. It travels in the state dict, so any checkpoint of a grown model says how to rebuild it."""

    format: int = FORMAT
    site: Site
    blueprint: str
    blend: BlendName
    alpha: Annotated[float, Field(ge=0, le=1)]
    # The way from the graft to its site, which stays the same inside any wrapper.
    up: NonNegativeInt
    down: list[str]

    @classmethod
    def read(cls, stored: Tensor) -> "Label":
        try:
            fields = json.loads(bytes(stored.byte().tolist()))
            if fields["format"] > FORMAT:
                raise EsperError(f"A seed has format {fields['format']}, from a newer Esper. Upgrade to read it.")
            return cls.model_validate(fields)
        except ValidationError as error:
            raise EsperError(f"A seed's description is impossible: {describe(error)}") from None
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
            raise EsperError("A seed's description is damaged.") from None

    def site_from(self, graft_name: str) -> str:
        path = graft_name.split(".")
        return ".".join([*path[: len(path) - self.up], *self.down])


class Graft(nn.Module):
    def __init__(self, seed: Seed, label: Label) -> None:
        super().__init__()
        self.seed, self.label, self.alpha = seed, label, label.alpha
        self.handles: list[RemovableHandle] = []

    def forward(self, features: Tensor) -> Tensor:
        return blended(features, self.seed(features), self.alpha)

    def get_extra_state(self) -> Tensor:
        # As a tensor, which is all that safetensors holds.
        text = self.label.model_copy(update={"alpha": self.alpha}).model_dump_json()
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        label = Label.read(state)
        if (label.blueprint, label.blend) != (self.label.blueprint, self.label.blend):
            raise EsperError(f"These weights have another seed at {label.site.name!r}. Load them with esper.rebuild.")
        self.alpha = label.alpha


def grafts_of(host: nn.Module) -> dict[str, Graft]:
    """By name, oldest first."""
    found = [(name, module) for name, module in host.named_modules() if isinstance(module, Graft)]
    return dict(sorted(found, key=lambda pair: _number(pair[0])))


def own_modules(host: nn.Module) -> dict[str, nn.Module]:
    """The host's modules by name, without those of its grafts."""
    foreign = {part for each in grafts_of(host).values() for part in each.modules()}
    return {name: module for name, module in host.named_modules() if module not in foreign}


def is_leaf(module: nn.Module) -> bool:
    return all(isinstance(child, Graft) for child in module.children())


def graft(host: nn.Module, site: Site, seed: Seed, alpha: float) -> Graft:
    if site.name not in (modules := own_modules(host)):
        raise unknown("module", site.name, modules)
    number = 1 + max(map(_number, grafts_of(host)), default=-1)
    path, goal = [*filter(None, _keeper(host, site.name).split(".")), f"seed_{number}"], site.name.split(".")
    shared = next((index for index, (a, b) in enumerate(zip(path, goal, strict=False)) if a != b), len(goal))
    way: dict[str, Any] = {"up": len(path) - shared, "down": goal[shared:]}
    label = Label(site=site, blueprint=seed.blueprint, blend=seed.blend_name, alpha=alpha, **way)
    return _attach(host, ".".join(path), seed, label)


def ungraft(host: nn.Module, keep: int = 0) -> None:
    """Remove all but the oldest `keep` grafts."""
    for name, each in list(grafts_of(host).items())[keep:]:
        for handle in each.handles:
            handle.remove()
        keeper, _, own_name = name.rpartition(".")
        delattr(host.get_submodule(keeper), own_name)
    guard_saving(host, bool(grafts_of(host)))


def regraft(host: nn.Module, weights: Mapping[str, Any]) -> None:
    """Give the host those grafts, and only those, that a state dict describes. It does not load their weights."""
    names = [match[1] for key in weights if (match := re.fullmatch(rf"((.*\.)?seed_\d+)\.{EXTRA_STATE}", key))]
    ungraft(host)
    modules = dict(host.named_modules(remove_duplicate=False))
    for name in sorted(names, key=_number):
        label, (keeper, _, own_name) = Label.read(weights[f"{name}.{EXTRA_STATE}"]), name.rpartition(".")
        for needed in (label.site_from(name), keeper):
            if needed not in modules:
                raise EsperError(f"The weights are for another model: {unknown('module', needed, modules)}")
        if not hasattr(modules[keeper], own_name):  # a module with two names is in the state dict twice
            seed = seed_for(label.site, label.blueprint, label.blend, weights, f"{name}.seed.")
            _attach(host, name, seed, label)


def seed_for(site: Site, blueprint: str, blend: BlendName, weights: Mapping[str, Any], prefix: str = "") -> Seed:
    """A seed that can take the `weights` under `prefix`. A damaged plan is refused before it takes any memory."""
    recipe = find_blueprint(blueprint)
    possible = min(site.width, *site.positions, 1) > 0 and recipe.fits(site)
    largest = max((value.numel() for key, value in weights.items() if key.startswith(prefix)), default=0)
    if possible and site.width > 64 * largest:  # so wide that building it on trial could exhaust the memory
        with torch.device("meta"):
            possible = _takes(Seed(site, recipe, blend), weights, prefix)
    with seeded("rebuild"):
        if possible and _takes(seed := Seed(site, recipe, blend), weights, prefix):
            return seed
    raise EsperError(f"The plan is impossible, or not that of these weights: no such {blueprint} fits {site.name!r}.")


def guard_saving(host: nn.Module, grown: bool) -> None:
    """Hugging Face's `from_pretrained` would drop the seeds and carry on, so `save_pretrained` must refuse."""
    for module in host.modules():
        if hasattr(type(module), "save_pretrained"):
            if grown:
                vars(module)["save_pretrained"] = _refuse_to_save
            elif vars(module).get("save_pretrained") is _refuse_to_save:
                del vars(module)["save_pretrained"]


def _refuse_to_save(*arguments: Any, **options: Any) -> NoReturn:
    raise EsperError(
        "`from_pretrained` would load this model without its seeds. Use `result.save(folder)` or "
        "`torch.save(model.state_dict(), path)`, and load either with `esper.rebuild`."
    )


def _takes(seed: Seed, weights: Mapping[str, Any], prefix: str) -> bool:
    shapes = {name: getattr(weights.get(prefix + name), "shape", None) for name, _ in seed.named_parameters()}
    return all(shapes[name] == parameter.shape for name, parameter in seed.named_parameters())


def _number(name: str) -> int:
    return int(name.rpartition("_")[2])


def _keeper(host: nn.Module, site: str) -> str:
    """A module in or near the site that cannot mistake a new child for one of its layers: one with no children."""
    names = Counter(module for _, module in host.named_modules(remove_duplicate=False))
    own = set(own_modules(host).values())
    leaves = [
        (name, module)
        for name, module in host.get_submodule(site).named_modules(prefix=site)
        if module in own and is_leaf(module) and not isinstance(module, (*_CONTAINERS, torch.jit.ScriptModule))
    ]
    if not leaves and site:
        return _keeper(host, site.rpartition(".")[0])
    return min(leaves, key=lambda leaf: names[leaf[1]])[0]  # not one that other blocks share, if there is a choice


def _attach(host: nn.Module, name: str, seed: Seed, label: Label) -> Graft:
    attached = Graft(seed.match(host), label).train(host.training)
    keeper, _, own_name = name.rpartition(".")
    host.get_submodule(keeper).add_module(own_name, attached)
    attached.handles = splice(host, replace(label.site, name=label.site_from(name)), attached)
    avoid_nested_tensors(host)
    guard_saving(host, True)
    return attached
