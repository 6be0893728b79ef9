"""One slot of a stacked host, where each env may hold a different seed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby

import torch
from torch import Tensor

from esper.engines.layouts import Buckets, from_rows, reorder
from esper.engines.packing import Member
from esper.engines.signal_conv import run_chains
from esper.engines.stacked_layers import as_chain
from esper.engines.stacking import Stacked
from esper.growth.isolation import grow_alone, release, shield
from esper.growth.reports import Seeds
from esper.growth.sensors import Tap
from esper.growth.sites import Site

_Call = tuple[int, Callable[..., Tensor]]  # how many rows, and what to run on them


@dataclass
class SlotModules:
    """The stacked blueprints and blends of a slot, and where their weights sit in a row of the table."""

    site: Site
    index: int
    bodies: dict[int, Stacked]
    blends: list[Stacked]
    body_column: int
    blend_column: int
    end_column: int


class FusedSlot:
    """Gathers the rows that hold a seed, runs each blueprint and each blend once, and adds the changes back.

    A row is an env, or in validation an env's copy with one slot muted.
    """

    def __init__(self, modules: SlotModules, seeds: Seeds, envs: Tensor, runs: Tensor, like: Tensor) -> None:
        """`envs` is each row's env and `runs` whether its seed runs. Features have the type and device of `like`."""
        self.site, self.total = modules.site, len(envs)
        self.bodies: list[Member] = []
        self.blends: list[Member] = []
        if not runs.any():
            return
        column = seeds[envs, modules.index]
        rows = runs.nonzero().flatten()
        rows = rows[column.blueprint[rows].argsort(stable=True)]
        by_blend = column.blend[rows].argsort(stable=True)

        def members(stacks: dict[int, Stacked] | list[Stacked], keys: Tensor, rows: Tensor, start: int) -> list[Member]:
            kinds, counts = keys[rows].unique_consecutive(return_counts=True)
            groups = zip(kinds.tolist(), envs[rows].split(counts.tolist()), strict=True)
            return [Member(stacks[kind], group, start, 1 + modules.index) for kind, group in groups]

        self.bodies = members(modules.bodies, column.blueprint, rows, modules.body_column)
        self.blends = members(modules.blends, column.blend, rows[by_blend], modules.blend_column)
        self._body_rows, self._blend_rows = rows.to(like.device), rows[by_blend].to(like.device)
        in_order = by_blend.equal(torch.arange(len(rows)))
        self._by_blend = None if in_order else (by_blend.to(like.device), by_blend.argsort().to(like.device))
        self._takes_all = rows.equal(torch.arange(self.total))
        self._only_alpha = column.alpha.item() if self.total == 1 else None
        self._alpha = column.alpha[rows[by_blend], None].to(like)
        self._isolated_bodies = (column.alpha[rows] == 0).nonzero().flatten().to(like.device)
        self._isolated_blends = (column.alpha[rows[by_blend]] == 0).nonzero().flatten().to(like.device)

    def grow(self, features: Tensor, leak: float = 0.0, penalty: float = 0.0, tap: Tap | None = None) -> Tensor:
        if not self.bodies:
            return features
        batch, positions = features.shape[0], self.site.positions
        if self._only_alpha is not None:  # with a single row there is nothing to gather
            body, blend = self._body_calls[0][1], self.blends[0].stacked.module
            grown, change = grow_alone(
                features, features, lambda x: blend(x, body(x)), self._only_alpha, leak, penalty / batch
            )
            if tap:
                tap.keep("change", change)
            return grown
        everyone = Buckets([self.total], batch, positions)
        rows = everyone.join(features)
        inputs = shield(rows if self._takes_all else rows.index_select(0, self._body_rows), self._isolated_bodies, leak)
        residuals = self._run(self._body_calls, batch, inputs)
        if self._by_blend:
            inputs, residuals = reorder(inputs, *self._by_blend), reorder(residuals, *self._by_blend)
        changes = self._run(
            [(m.envs.shape[0], m.stacked.module.forward) for m in self.blends], batch, inputs, residuals
        )
        if tap:
            everywhere = torch.zeros_like(rows).index_copy_(0, self._blend_rows, changes.detach())
            tap.keep("change", from_rows(everywhere, batch, positions))
        changes = release(changes, self._alpha, self._isolated_blends, penalty / batch)
        return everyone.split(rows.index_add(0, self._blend_rows, changes))[0]

    @cached_property
    def _body_calls(self) -> list[_Call]:
        """One for each blueprint, but a single one for neighbours that are all chains. Needs bound weights."""
        calls: list[_Call] = []
        bodies = [(len(member.envs), member.stacked.module, as_chain(member.stacked.module)) for member in self.bodies]
        for chained, neighbours in groupby(bodies, lambda body: body[2] is not None):
            counts, modules, chains = zip(*neighbours, strict=True)
            if chained:
                calls.append(
                    (sum(counts), partial(run_chains, widths=[n * self.site.width for n in counts], chains=chains))
                )
            else:
                calls += zip(counts, modules, strict=True)
        return calls

    def _run(self, calls: Sequence[_Call], batch: int, *arguments: Tensor) -> Tensor:
        buckets = Buckets([count for count, _ in calls], batch, self.site.positions)
        shares = zip(calls, *map(buckets.split, arguments), strict=True)
        return buckets.join(*(function(*inputs) for (_, function), *inputs in shares))
