"""A fixed schedule: what to grow, where and when, whatever the host does."""

from collections.abc import Sequence
from itertools import compress, cycle

import torch
from pydantic import NonNegativeInt, validate_call
from torch import Tensor

from esper.common.errors import EsperError
from esper.controllers.base import Options, first_legal
from esper.growth.blueprints import find_blueprint
from esper.growth.observation import Observation
from esper.lifecycle.actions import CHOICES, OPTION_HEADS, Op


class Planting(Options):
    """One seed. It germinates at `step` or as soon after as it can, and advances as soon as it may."""

    step: NonNegativeInt
    slot: int  # a negative one counts from the last
    blueprint: str | tuple[str, ...]  # of several, the first that fits
    hold: NonNegativeInt = 0  # steps in HOLDING before it is fossilized
    optional: bool = False  # whether a host that it does not fit goes without, instead of being refused


class FixedSchedules:
    """A schedule for each env, cycling if there are fewer."""

    def __init__(self, schedules: Sequence[Sequence[Planting]]) -> None:
        self.schedules = schedules

    def reset(self, observation: Observation) -> None:
        slots, fits = len(observation.sites), (observation.costs > 0).tolist()
        never = [observation.steps, *[0] * (2 + len(CHOICES))]
        table = [[never] * slots for _ in range(observation.envs)]
        for env, (row, schedule) in enumerate(zip(table, cycle(self.schedules))):
            for number, seed in enumerate(schedule):
                if not -slots <= seed.slot < slots or any((seed.slot - s.slot) % slots == 0 for s in schedule[:number]):
                    raise EsperError(f"The schedule names slot {seed.slot} twice, or beyond the host's {slots}.")
                if (blueprint := _first_fit(seed, observation, env, fits[env][seed.slot])) is not None:
                    row[seed.slot] = [seed.step, seed.hold, blueprint, *seed.indices()]
        self._table = torch.tensor(table)

    def act(self, observation: Observation) -> Tensor:
        step, hold, options = self._table[..., 0], self._table[..., 1], self._table[..., 2:]
        fits = observation.masks.option[:, :, 0].gather(-1, options[..., :1])[..., 0]
        overdue = (observation.step + 1 - step).clamp(min=0)
        wishes = [
            (Op.ADVANCE, observation.state.age + 1),
            (Op.GERMINATE, overdue * fits),
            (Op.FOSSILIZE, observation.state.age >= hold),
        ]
        return first_legal(observation, wishes, **dict(zip(OPTION_HEADS, options.unbind(-1), strict=True)))


def _first_fit(seed: Planting, observation: Observation, env: int, fits: list[bool]) -> int | None:
    wanted = [seed.blueprint] if isinstance(seed.blueprint, str) else seed.blueprint
    fitting = list(compress(observation.blueprints, fits))
    for name in wanted:
        if find_blueprint(name).name in fitting:
            return observation.blueprints.index(name)
    if seed.optional:
        return None
    site = observation.sites_by_env[env][seed.slot]
    raise EsperError(
        f"The fixed schedule plants {' or '.join(wanted)} at {site.name!r}, where the "
        f"blueprints on offer that fit the site and the budget are: {', '.join(fitting) or 'none'}."
    )


@validate_call
def fixed_schedule(seeds: list[Planting]) -> FixedSchedules:
    return FixedSchedules([seeds])
