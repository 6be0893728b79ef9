"""The slots of a stacked host, where each env may hold a different seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.common.randomness import seeded
from esper.engines.layouts import Buckets, from_rows, reorder
from esper.engines.packing import Member
from esper.engines.stacking import Stacked
from esper.growth.blends import BLENDS
from esper.growth.catalog import Catalog
from esper.growth.isolation import grow_alone, release, shield
from esper.growth.reports import Seeds
from esper.growth.sensors import Tap
from esper.growth.sites import Role, Site
from esper.growth.widening import hidden_weights
from esper.growth.wiring import Branch, splice
from esper.lifecycle.actions import CHOICES


@dataclass(eq=False)
class Join:
    """Where a slot's seeds add to the host. A width slot has a join for each pair, and any other slot has one."""

    site: Site
    slot: int
    number: int  # among the slot's joins
    bodies: dict[int, Stacked]  # by blueprint
    blends: list[Stacked]  # none for the width, which always adds
    hidden: dict[int, Tensor]  # for the width, by blueprint: the body's columns that do not learn in isolation
    # In a row of the table:
    body_column: int
    blend_column: int
    end_column: int

    @property
    def is_watched(self) -> bool:
        return self.site.role is not Role.WIDTH or self.number == self.site.watched_pair


def branches_of(body: nn.Module, site: Site) -> list[nn.Module]:
    """A seed's body, as one module for each join."""
    return list(body.children()) if site.role is Role.WIDTH else [body]


def joins_of(catalog: Catalog, slot: int, column: int, device: torch.device) -> list[Join]:
    """Stacks all that may grow in the slot, and gives it the table's columns from `column` on."""
    site, offered = catalog.sites[slot], catalog.fits[slot].nonzero().flatten().tolist()
    widens = site.role is Role.WIDTH
    with seeded("template"):
        built = {index: catalog.blueprints[index].build(site) for index in offered}
        blends = [] if widens else [Stacked(BLENDS[blend](site)) for blend in CHOICES["blend"]]
    joins = []
    for number in range(len(site.pairs) if widens else 1):
        branches = {index: branches_of(body, site)[number] for index, body in built.items()}
        bodies = {index: Stacked(branch) for index, branch in branches.items()}
        room = max((body.size for body in bodies.values()), default=0)
        hidden = {
            index: F.pad(_marked(branches[index], body, hidden_weights(built[index])), (0, room - body.size)).to(device)
            for index, body in bodies.items()
            if widens
        }
        end = column + room + max((blend.size for blend in blends), default=0)
        joins.append(Join(site, slot, number, bodies, blends, hidden, column, column + room, end))
        column = end
    return joins


def _marked(module: nn.Module, stacked: Stacked, weights: Sequence[Tensor]) -> Tensor:
    """Which entries of the module's vector belong to one of `weights`."""
    state, chosen = module.state_dict(keep_vars=True), set(weights)
    return torch.cat([torch.full((part.size,), state[part.name] in chosen) for part in stacked.parts])


def in_run_order(slots: Sequence[Sequence[Join]], host: nn.Module, inputs: Tensor) -> list[Join]:
    """The joins as a forward pass meets them. `host` is a plain one, which is of no use afterwards."""
    met = []

    def note(joins: Sequence[Join], features: Tensor, branch: Branch | None = None) -> Tensor:
        met.append(joins[branch.number if branch else 0])
        return features

    for joins in slots:
        splice(host, joins[0].site, partial(note, joins))
    with torch.no_grad():
        host.eval()(inputs)
    return met


class FusedJoin:
    """Gathers the rows that hold a seed, runs each blueprint and each blend once, and adds the changes back.

    The first rows are a cohort's envs. In validation, copies of them follow, each with one slot muted.
    """

    def __init__(self, join: Join, seeds: Seeds, envs: Tensor, runs: Tensor, like: Tensor) -> None:
        """`envs` is each row's env and `runs` whether its seed runs. Features have the type and device of `like`."""
        self.join, self.total = join, len(envs)
        self.members: list[Member] = []
        if not runs.any():
            return
        column = seeds[envs, join.slot]
        rows = runs.nonzero().flatten()
        rows = rows[column.blueprint[rows].argsort(stable=True)]
        in_order = torch.arange(len(rows))
        by_blend = column.blend[rows].argsort(stable=True) if join.blends else in_order

        def members(stacks: dict[int, Stacked] | list[Stacked], keys: Tensor, rows: Tensor, start: int) -> list[Member]:
            kinds, counts = keys[rows].unique_consecutive(return_counts=True)
            groups = zip(kinds.tolist(), envs[rows].split(counts.tolist()), strict=True)
            return [Member(stacks[kind], group, start, 1 + join.slot) for kind, group in groups]

        self._bodies = members(join.bodies, column.blueprint, rows, join.body_column)
        self._blends = members(join.blends, column.blend, rows[by_blend], join.blend_column) if join.blends else []
        self.members = [*self._bodies, *self._blends]
        device = like.device
        self._body_rows, self._blend_rows = rows.to(device), rows[by_blend].to(device)
        self._originals = (envs[rows] - envs[0]).to(device)
        self._by_blend = None if by_blend.equal(in_order) else (by_blend.to(device), by_blend.argsort().to(device))
        self._takes_all = rows.equal(torch.arange(self.total))
        self._only_alpha = column.alpha.item() if self.total == 1 else None
        self._alpha = column.alpha[rows[by_blend], None].to(like)
        self._isolated_bodies = (column.alpha[rows] == 0).nonzero().flatten().to(device)
        self._isolated_blends = (column.alpha[rows[by_blend]] == 0).nonzero().flatten().to(device)

    def grow(
        self, features: Tensor, source: Tensor | None, leak: float = 0.0, penalty: float = 0.0, tap: Tap | None = None
    ) -> Tensor:
        """The seeds read `source`, or without one the features themselves."""
        if not self.members:
            return features
        batch, positions = len(features), features.shape[2:]
        if self._only_alpha is not None:  # with a single row there is nothing to gather
            read = features if source is None else source
            grown, change = grow_alone(features, read, self._only_seed, self._only_alpha, leak, penalty / batch)
            if tap:
                tap.keep("change", change)
            return grown
        everyone = Buckets([self.total], batch, positions)
        rows = everyone.join(features)
        if source is None:
            inputs, read_positions = rows if self._takes_all else rows.index_select(0, self._body_rows), positions
        else:
            inputs, read_positions = self._gather(source), source.shape[2:]
        inputs = shield(inputs, self._isolated_bodies, leak)
        changes = _run(self._bodies, batch, read_positions, inputs)
        if self._by_blend:
            inputs, changes = reorder(inputs, *self._by_blend), reorder(changes, *self._by_blend)
        if self._blends:
            changes = _run(self._blends, batch, positions, inputs, changes)
        if tap:
            everywhere = torch.zeros_like(rows).index_copy_(0, self._blend_rows, changes.detach())
            tap.keep("change", from_rows(everywhere, batch, positions))
        changes = release(changes, self._alpha, self._isolated_blends, penalty / batch)
        return everyone.split(rows.index_add(0, self._blend_rows, changes))[0]

    def _only_seed(self, source: Tensor) -> Tensor:
        residual: Tensor = self._bodies[0].stacked.module(source)
        return self._blends[0].stacked.module(source, residual) if self._blends else residual

    def _gather(self, source: Tensor) -> Tensor:
        """The seeds' rows of a pair's input. A copy that was made since then reads its original's."""
        count = source.shape[1] // self.join.site.pairs[self.join.number].shape[0]
        rows = Buckets([count], len(source), source.shape[2:]).join(source)
        return rows.index_select(0, self._body_rows.where(self._body_rows < count, self._originals))


def _run(members: Sequence[Member], batch: int, positions: Sequence[int], *arguments: Tensor) -> Tensor:
    """Each member's module on its own share of the rows in `arguments`."""
    counts = [len(member.envs) for member in members]
    shares = zip(members, *map(Buckets(counts, batch, positions).split, arguments), strict=True)
    outputs = [member.stacked.module(*inputs) for member, *inputs in shares]
    return Buckets(counts, batch, outputs[0].shape[2:]).join(*outputs)
