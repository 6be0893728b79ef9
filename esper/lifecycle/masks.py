"""Which actions are legal. The masks are exact: every joint action that they allow succeeds."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from esper.common.records import Record
from esper.common.settings import ActionsConfig, LifecycleConfig
from esper.lifecycle.actions import CHOICES, OPTION_HEADS, RELEVANT, Op
from esper.lifecycle.state import SlotState, Stage, by_stage

_ALPHA_TARGETS = torch.tensor(CHOICES["alpha_target"])
_IGNORES = ~RELEVANT[:, 2:]  # [op, option head]
_OPS_OF_STAGE = {
    Stage.DORMANT: (Op.GERMINATE,),
    Stage.TRAINING: (Op.ADVANCE, Op.PRUNE),
    Stage.BLENDING: (Op.PRUNE,),
    Stage.HOLDING: (Op.SET_ALPHA_TARGET, Op.FOSSILIZE, Op.PRUNE),
}
_STAGE_ALLOWS = by_stage(
    {stage: [op in (Op.WAIT, *ops) for op in Op] for stage, ops in _OPS_OF_STAGE.items()}, [op is Op.WAIT for op in Op]
)


@dataclass
class Masks(Record):
    """Heads are chosen in order: the op, a slot for that op, then that slot's options."""

    op: Tensor  # [env, op]
    slot: Tensor  # [env, op, slot]
    option: Tensor  # [env, slot, option head, choice], padded with False

    def allows(self, action: Tensor) -> Tensor:
        """`[env]`: whether each action is legal. Heads that its op does not read may hold anything."""
        if not action[:, 0].any():
            return self.op[:, Op.WAIT].clone()
        envs = torch.arange(len(action))
        sizes = torch.tensor([len(Op), self.slot.shape[-1], *[self.option.shape[-1]] * len(OPTION_HEADS)])
        in_range = (action >= 0) & (action < sizes)
        safe = action * in_range
        op, slot = safe[:, 0], safe[:, 1]
        options = self.option[envs, slot].gather(-1, safe[:, 2:, None]).squeeze(-1)
        allowed = torch.column_stack([self.op[envs, op], self.slot[envs, op, slot], options])
        return ((allowed & in_range) | ~RELEVANT[op]).all(-1)

    def only_blueprints(self, allowed: Tensor) -> "Masks":
        """These masks, less the blueprints that are false in `allowed`."""
        option = self.option.clone()
        option[..., 0, : len(allowed)] &= allowed
        slot = self.slot.clone()
        slot[..., Op.GERMINATE, :] &= option[..., 0, :].any(-1)
        return Masks(op=slot.any(-1), slot=slot, option=option)

    def settled(self, values: Mapping[str, Any]) -> "Masks":
        """These masks, with only the given value of each of those heads, or else the next legal one."""
        option, slot = self.option.clone(), self.slot.clone()
        for head, value in values.items():
            legal = option[..., OPTION_HEADS.index(head), :]
            legal &= F.one_hot(next_legal(legal, CHOICES[head].index(value)), legal.shape[-1]).bool()
        if "alpha_target" in values:
            slot[..., Op.SET_ALPHA_TARGET, :] = False
        return Masks(op=slot.any(-1), slot=slot, option=option)


def next_legal(legal: Tensor, preferred: Tensor | int) -> Tensor:
    """The first index from `preferred` on, and round again, at which `legal` `[..., choice]` is true."""
    choices, start = legal.shape[-1], torch.as_tensor(preferred, device=legal.device)
    distance = (torch.arange(choices, device=legal.device) - start[..., None]) % choices
    return torch.where(legal, distance, choices).argmin(-1)


def legal_actions(
    state: SlotState, plantable: Tensor, gates: LifecycleConfig, heads: ActionsConfig, only_adds: Tensor | None = None
) -> Masks:
    """`plantable` is `[env, slot, blueprint]`: the blueprints that fit the site and the budget.

    `only_adds` marks the slots that have no other blend.
    """
    envs, slots, blueprints = plantable.shape
    adds = (False,) * slots if only_adds is None else tuple(only_adds.tolist())
    option = _open_options(blueprints, adds, *(getattr(heads, head) for head in CHOICES)).repeat(envs, 1, 1, 1)
    by_head = dict(zip(OPTION_HEADS, option.unbind(2), strict=True))
    by_head["blueprint"][..., :blueprints] = plantable
    by_head["tempo"][..., 0].masked_fill_(state.unstable, False)
    targets = by_head["alpha_target"][..., : len(_ALPHA_TARGETS)]
    targets.masked_fill_(state.alpha_target[..., None] == _ALPHA_TARGETS, False)

    slot = _STAGE_ALLOWS[state.stage] & (option.any(-1)[..., None, :] | _IGNORES).all(-1)  # [env, slot, op]
    gate = slot.unbind(-1)
    # The step spent in GERMINATED counts: the seed was already learning.
    gate[Op.ADVANCE].logical_and_((state.age + 1 >= state.dwell * gates.min_stay) & state.healthy)
    gate[Op.FOSSILIZE].logical_and_(state.measured)
    gate[Op.PRUNE].masked_fill_(state.fading, False)
    return Masks(op=slot.any(1), slot=slot.mT.contiguous(), option=option)


@lru_cache(64)
def _open_options(blueprints: int, only_adds: tuple[bool, ...], *fixed: object) -> Tensor:
    """`[slot, option head, choice]`, as far as it never changes. `fixed` has each head's value, or None."""
    width = max(blueprints, *map(len, CHOICES.values()))
    option = torch.zeros(len(only_adds), len(OPTION_HEADS), width, dtype=torch.bool)
    for (head, values), only in zip(CHOICES.items(), fixed, strict=True):
        option[:, OPTION_HEADS.index(head), : len(values)] = torch.tensor([only in (None, each) for each in values])
    option[torch.tensor(only_adds), OPTION_HEADS.index("blend")] = torch.arange(width) == CHOICES["blend"].index("add")
    return option
