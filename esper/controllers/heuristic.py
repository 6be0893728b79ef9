"""The heuristic: grow on a plateau, and keep what pays its rent."""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from esper.controllers.base import Options, first_legal
from esper.growth.blueprints import find_blueprint
from esper.growth.observation import Observation
from esper.growth.sites import Role
from esper.lifecycle.actions import CHOICES, Op


class Rules(Options):
    start_step: NonNegativeInt
    patience: NonNegativeInt  # steps in a row that must each gain under `min_gain` points
    min_gain: float
    max_live: PositiveInt
    hold: NonNegativeInt  # steps in HOLDING before the verdict
    last_steps: NonNegativeInt  # nothing germinates this close to the end, though the first 40 % are always open
    first_slot: Annotated[float, Field(ge=0, le=1)]  # 0 is the earliest, 1 the latest; it rotates backwards
    at_once: list[Role] = []  # noqa: RUF012  # slots of these roles get their first seed without waiting
    # Both are shares of the validation loss before training. They shut out growth from step 1 on, even `at_once`.
    min_train_loss: NonNegativeFloat = 0  # below it, the host already fits its training data
    max_gap: float | None = None  # the validation loss less the training loss; above it, the host overfits
    blueprints: list[str]  # the rotation; any others on offer follow these


class Heuristics:
    """A set of rules for each env, cycling if there are fewer."""

    def __init__(self, rules: Sequence[Rules]) -> None:
        self.rules = rules

    def reset(self, observation: Observation) -> None:
        for name in {name for rule in self.rules for name in rule.blueprints}:
            find_blueprint(name)
        names, slots = observation.blueprints, len(observation.sites)
        self._each = [self.rules[env % len(self.rules)] for env in range(observation.envs)]
        self._settings = {
            name: torch.tensor([getattr(rule, name) for rule in self._each])[:, None]
            for name in ("start_step", "patience", "min_gain", "max_live", "hold", "last_steps", "first_slot")
        }
        gates = [(r.min_train_loss or -math.inf, math.inf if r.max_gap is None else r.max_gap) for r in self._each]
        self._min_train_loss, self._max_gap = torch.tensor(gates).T * observation.losses[:, 0].abs().clamp(min=1e-12)
        self._options = dict(
            zip(CHOICES, torch.tensor([rule.indices() for rule in self._each]).T[..., None], strict=True)
        )
        rotations = [
            [names.index(name) for name in rule.blueprints if name in names]
            + [index for index, name in enumerate(names) if name not in rule.blueprints]
            for rule in self._each
        ]
        longest = max(map(len, rotations))
        self._rotation = torch.tensor([rotation + rotation[-1:] * (longest - len(rotation)) for rotation in rotations])
        self._next = torch.zeros(observation.envs, 1, 1, dtype=torch.long)
        hosts = zip(self._each, observation.sites_by_env, strict=True)
        self._at_once = torch.tensor([[site.role in rule.at_once for site in sites] for rule, sites in hosts])
        self._tries = torch.zeros(observation.envs, slots)

    def act(self, observation: Observation) -> Tensor:
        rule, state, slots, length = (self._settings, observation.state, self._tries.shape[1], self._rotation.shape[1])
        recent = observation.qualities[:, -1 - int(rule["patience"].max()) :]
        flat_steps = (recent.diff() < rule["min_gain"]).flip(1).cumprod(1).sum(1, keepdim=True)
        grow = (flat_steps >= rule["patience"]) & (state.live.sum(1, keepdim=True) < rule["max_live"])
        grow &= (observation.step >= rule["start_step"]) & (
            observation.step < (observation.steps - rule["last_steps"]).clamp(min=0.4 * observation.steps)
        )

        grow = grow | (self._at_once & (self._tries == 0))
        if observation.step:
            gap = observation.losses[:, -1] - observation.train_loss
            grow &= ~((observation.train_loss < self._min_train_loss) | (gap > self._max_gap))[:, None]

        # The slot that has been tried least, and the next blueprint in the rotation that fits it.
        turn = ((rule["first_slot"] * (slots - 1)).round() - torch.arange(slots)) % slots
        slot_priority = 1 / (1 + turn + slots * self._tries)
        rotation = self._rotation[:, None].expand(-1, slots, -1)
        fits = observation.masks.option[:, :, 0].gather(-1, rotation)
        place = ((torch.arange(length) - self._next) % length + length * ~fits).argmin(-1, keepdim=True)

        judged = observation.masks.slot[:, Op.FOSSILIZE] & (state.age >= rule["hold"])
        pays = observation.contribution >= observation.rent
        broken = ~state.blended & ~state.healthy
        wishes = [
            (Op.ADVANCE, state.age + 1),
            (Op.PRUNE, (judged & ~pays) | broken),
            (Op.FOSSILIZE, judged & pays),
            (Op.GERMINATE, grow * slot_priority),
        ]
        action = first_legal(observation, wishes, blueprint=rotation.gather(-1, place)[..., 0], **self._options)
        envs = (action[:, 0] == Op.GERMINATE).nonzero().flatten()
        self._tries[envs, action[envs, 1]] += 1
        self._next[envs, 0] = place[envs, action[envs, 1]] + 1
        return action


def heuristic(**rules: object) -> Heuristics:
    return Heuristics([Rules.model_validate(rules)])
