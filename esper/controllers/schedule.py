"""A fixed schedule: what to grow, where and when, whatever the host does."""

from collections.abc import Sequence

import torch
from pydantic import NonNegativeInt, validate_call
from torch import Tensor

from esper.config import AlphaTarget, BlendName, Dwell, Section, SeedLr, Tempo
from esper.controllers.base import first_legal
from esper.env.episodes import Episodes
from esper.errors import EsperError, unknown
from esper.lifecycle.actions import CHOICES, Op


class Options(Section):
    """A value for each option head but the blueprint."""

    blend: BlendName = "add"
    dwell: Dwell = 1
    seed_lr: SeedLr = 1
    alpha_target: AlphaTarget = 1
    tempo: Tempo = 3

    def indices(self) -> list[int]:
        return [values.index(getattr(self, head)) for head, values in CHOICES.items()]


class Planting(Options):
    """One seed. It germinates at `step` or as soon after as it can, and advances as soon as it may."""

    step: NonNegativeInt
    slot: int  # a negative one counts from the last
    blueprint: str
    hold: NonNegativeInt = 0  # steps in HOLDING before it is fossilized


class FixedSchedules:
    """A schedule for each env, cycling if there are fewer."""

    def __init__(self, schedules: Sequence[Sequence[Planting]]) -> None:
        self.schedules = schedules

    def reset(self, episodes: Episodes) -> None:
        names, slots = episodes.catalog.names, len(episodes.setup.sites)
        never = [episodes.length, *[0] * (2 + len(CHOICES))]
        table = [[never] * slots for _ in self.schedules]
        for row, schedule in zip(table, self.schedules, strict=True):
            for seed in schedule:
                if seed.blueprint not in names:
                    raise unknown("blueprint", seed.blueprint, names)
                if not -slots <= seed.slot < slots or row[seed.slot] is not never:
                    raise EsperError(f"The schedule names slot {seed.slot} twice, or beyond the host's {slots}.")
                if not episodes.catalog.fits[seed.slot, names.index(seed.blueprint)]:
                    raise EsperError(f"The schedule's {seed.blueprint} does not fit slot {seed.slot} or the budget.")
                row[seed.slot] = [seed.step, seed.hold, names.index(seed.blueprint), *seed.indices()]
        self._table = torch.tensor(table)[torch.arange(episodes.count) % len(table)]

    def act(self, episodes: Episodes) -> Tensor:
        step, hold, options = self._table[..., 0], self._table[..., 1], self._table[..., 2:]
        fits = episodes.masks.option[:, :, 0].gather(-1, options[..., :1])[..., 0]
        overdue = (episodes.steps + 1 - step).clamp(min=0)
        wishes = [
            (Op.ADVANCE, episodes.state.age + 1),
            (Op.GERMINATE, overdue * fits),
            (Op.FOSSILIZE, episodes.state.age >= hold),
        ]
        return first_legal(episodes.masks, wishes, options)


@validate_call
def fixed_schedule(seeds: list[Planting]) -> FixedSchedules:
    return FixedSchedules([seeds])
