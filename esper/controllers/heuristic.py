"""The heuristic: grow on a plateau, and keep what pays its rent."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from esper.controllers.base import first_legal
from esper.controllers.schedule import Options
from esper.env.episodes import Episodes
from esper.growth.blueprints import find_blueprint
from esper.lifecycle.actions import Op


class Rules(Options):
    start_step: NonNegativeInt
    patience: NonNegativeInt  # steps in a row that must each gain under `min_gain` points
    min_gain: float
    max_live: PositiveInt
    hold: NonNegativeInt  # steps in HOLDING before the verdict
    last_steps: (
        NonNegativeInt  # nothing germinates this close to the end, though the first 40 % of an episode is always open
    )
    first_slot: Annotated[float, Field(ge=0, le=1)]  # 0 is the earliest, 1 the latest; it rotates backwards
    blueprints: list[str]  # the rotation; any others on offer follow these


class Heuristics:
    """A set of rules for each env, cycling if there are fewer."""

    def __init__(self, rules: Sequence[Rules]) -> None:
        self.rules = rules

    def reset(self, episodes: Episodes) -> None:
        for name in {name for rule in self.rules for name in rule.blueprints}:
            find_blueprint(name)
        names, slots = episodes.catalog.names, len(episodes.setup.sites)
        self._each = [self.rules[env % len(self.rules)] for env in range(episodes.count)]
        self._settings = {
            name: torch.tensor([getattr(rule, name) for rule in self._each])[:, None]
            for name in ("start_step", "patience", "min_gain", "max_live", "hold", "last_steps", "first_slot")
        }
        self._options = torch.tensor([rule.indices() for rule in self._each])[:, None].expand(-1, slots, -1)
        rotations = [
            [names.index(name) for name in rule.blueprints if name in names]
            + [index for index, name in enumerate(names) if name not in rule.blueprints]
            for rule in self._each
        ]
        longest = max(map(len, rotations))
        self._rotation = torch.tensor([rotation + rotation[-1:] * (longest - len(rotation)) for rotation in rotations])
        self._next = torch.zeros(episodes.count, 1, 1, dtype=torch.long)
        self._tries = torch.zeros(episodes.count, slots)

    def act(self, episodes: Episodes) -> Tensor:
        rule, state, slots, length = (self._settings, episodes.state, self._tries.shape[1], self._rotation.shape[1])
        flat_steps = (episodes.qualities.diff() < rule["min_gain"]).flip(1).cumprod(1).sum(1, keepdim=True)
        grow = (flat_steps >= rule["patience"]) & (state.live.sum(1, keepdim=True) < rule["max_live"])
        grow &= (episodes.steps >= rule["start_step"]) & (
            episodes.steps < (episodes.length - rule["last_steps"]).clamp(min=0.4 * episodes.length)
        )

        # The slot that has been tried least, and the next blueprint in the rotation that fits it.
        turn = ((rule["first_slot"] * (slots - 1)).round() - torch.arange(slots)) % slots
        slot_priority = 1 / (1 + turn + slots * self._tries)
        rotation = self._rotation[:, None].expand(-1, slots, -1)
        fits = episodes.masks.option[:, :, 0].gather(-1, rotation)
        place = ((torch.arange(length) - self._next) % length + length * ~fits).argmin(-1, keepdim=True)

        rent = episodes.setup.config.reward.rent * episodes.seed_parameters / episodes.host_parameters[:, None]
        judged, pays = (
            episodes.masks.slot[:, Op.FOSSILIZE] & (state.age >= rule["hold"]),
            episodes.ledger.contribution >= rent,
        )
        broken = ~state.blended & ~state.healthy
        wishes = [
            (Op.ADVANCE, state.age + 1),
            (Op.PRUNE, (judged & ~pays) | broken),
            (Op.FOSSILIZE, judged & pays),
            (Op.GERMINATE, grow * slot_priority),
        ]
        action = first_legal(episodes.masks, wishes, torch.cat([rotation.gather(-1, place), self._options], -1))
        envs = (action[:, 0] == Op.GERMINATE).nonzero().flatten()
        self._tries[envs, action[envs, 1]] += 1
        self._next[envs, 0] = place[envs, action[envs, 1]] + 1
        return action


def heuristic(**rules: object) -> Heuristics:
    return Heuristics([Rules.model_validate(rules)])
