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
    last_steps: NonNegativeInt  # nothing germinates this close to the end
    first_slot: Annotated[float, Field(ge=0, le=1)]  # 0 is the earliest, 1 the latest; it rotates backwards
    blueprints: list[str]  # the rotation; any others on offer follow these


class Heuristics:
    """A set of rules for each env, cycling if there are fewer."""

    def __init__(self, rules: Sequence[Rules]) -> None:
        self.rules = rules
        for rule in rules:
            for name in rule.blueprints:
                find_blueprint(name)

    def reset(self, episodes: Episodes) -> None:
        names, slots = episodes.catalog.names, len(episodes.setup.sites)
        self._each = [self.rules[env % len(self.rules)] for env in range(episodes.count)]
        self._settings = {
            name: torch.tensor([getattr(rule, name) for rule in self._each])[:, None]
            for name in ("start_step", "patience", "min_gain", "max_live", "hold", "last_steps", "first_slot")
        }
        self._options = torch.tensor([rule.indices() for rule in self._each])[:, None].expand(-1, slots, -1)
        orders = [list(dict.fromkeys(n for n in [*rule.blueprints, *names] if n in names)) for rule in self._each]
        self._rank = torch.tensor([[order.index(name) for name in names] for order in orders])[:, None]
        self._tries = torch.zeros(episodes.count, slots, len(names), dtype=torch.long)

    def act(self, episodes: Episodes) -> Tensor:
        rule, state, (_, slots, blueprints) = self._settings, episodes.state, self._tries.shape
        gains = episodes.qualities.diff()
        flat_steps = (gains < rule["min_gain"]).flip(1).cumprod(1).sum(1, keepdim=True)
        grow = (flat_steps >= rule["patience"]) & (state.live.sum(1, keepdim=True) < rule["max_live"])
        grow &= (episodes.steps >= rule["start_step"]) & (episodes.steps < episodes.length - rule["last_steps"])

        # Both rotations take whatever has been tried least, in their own order.
        turn = ((rule["first_slot"] * (slots - 1)).round() - torch.arange(slots)) % slots
        slot_priority = 1 / (1 + turn + slots * self._tries.sum(2))
        order = self._rank + blueprints * self._tries
        blueprint = order.masked_fill(~episodes.masks.option[:, :, 0, :blueprints], 2**62).argmin(-1, keepdim=True)

        rent = episodes.setup.config.reward.rent * episodes.seed_parameters / episodes.host_parameters[:, None]
        judged, pays = episodes.masks.slot[:, Op.FOSSILIZE] & (state.age >= rule["hold"]), episodes.ledger.contribution >= rent
        broken = ~state.blended & ~state.healthy
        wishes = [
            (Op.ADVANCE, state.age + 1),
            (Op.PRUNE, (judged & ~pays) | broken),
            (Op.FOSSILIZE, judged & pays),
            (Op.GERMINATE, grow * slot_priority),
        ]
        action = first_legal(episodes.masks, wishes, torch.cat([blueprint, self._options], -1))
        envs = (action[:, 0] == Op.GERMINATE).nonzero().flatten()
        self._tries[envs, action[envs, 1], action[envs, 2]] += 1
        return action


def heuristic(**rules: object) -> Heuristics:
    return Heuristics([Rules.model_validate(rules)])
