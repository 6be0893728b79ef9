"""One slot of a stacked host, where each env may hold a different seed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from esper.engine.isolation import release, shield
from esper.engine.packing import Member
from esper.engine.reports import Seeds
from esper.engine.sensors import Tap
from esper.engine.stacked_layers import from_rows, to_rows
from esper.engine.stacking import Stacked
from esper.growth.sites import Site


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
        self._by_blend = None if by_blend.equal(torch.arange(len(rows))) else by_blend.to(like.device)
        self._takes_all = rows.equal(torch.arange(self.total))
        self._alpha = column.alpha[rows[by_blend], None].to(like)
        self._isolated_bodies = (column.alpha[rows] == 0).nonzero().flatten().to(like.device)
        self._isolated_blends = (column.alpha[rows[by_blend]] == 0).nonzero().flatten().to(like.device)

    def grow(self, features: Tensor, leak: float = 0.0, penalty: float = 0.0, tap: Tap | None = None) -> Tensor:
        if not self.bodies:
            return features
        batch, positions = len(features), self.site.positions
        rows = to_rows(features, self.total)
        inputs = rows if self._takes_all else rows.index_select(1, self._body_rows)
        inputs = shield(inputs, self._isolated_bodies, leak)
        residuals = self._run(self.bodies, batch, inputs)
        if self._by_blend is not None:
            inputs, residuals = inputs.index_select(1, self._by_blend), residuals.index_select(1, self._by_blend)
        changes = self._run(self.blends, batch, inputs, residuals)
        if tap:
            everywhere = torch.zeros_like(rows).index_copy_(1, self._blend_rows, changes.detach())
            tap.keep("change", from_rows(everywhere, batch, positions))
        changes = release(changes, self._alpha, self._isolated_blends, penalty / batch)
        in_order = self._takes_all and self._by_blend is None
        return from_rows(rows + changes if in_order else rows.index_add(1, self._blend_rows, changes), batch, positions)

    def _run(self, members: Sequence[Member], batch: int, *arguments: Tensor) -> Tensor:
        counts, positions = [len(member.envs) for member in members], self.site.positions
        if len(positions) == 2:
            shares = [[from_rows(share, batch, positions) for share in rows.split(counts, 1)] for rows in arguments]
        else:  # batch-last features split along their channels without a copy, and with fewer views
            widths = [count * self.site.width for count in counts]
            shares = [list(from_rows(rows, batch, positions).split(widths, 1)) for rows in arguments]
        outputs = [
            to_rows(member.stacked.module(*inputs), count)
            for member, count, *inputs in zip(members, counts, *shares, strict=True)
        ]
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
