"""Which actions are legal. The masks are exact: every joint action that they allow succeeds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from esper.common.records import Record
from esper.common.settings import ActionsConfig, LifecycleConfig
from esper.lifecycle.actions import CHOICES, OPTION_HEADS, RELEVANT, Op
from esper.lifecycle.state import SlotState, Stage

_ALPHA_TARGETS = torch.tensor(CHOICES["alpha_target"])


@dataclass
class Masks(Record):
    """Heads are chosen in order: the op, a slot for that op, then that slot's options."""

    op: Tensor  # [env, op]
    slot: Tensor  # [env, op, slot]
    option: Tensor  # [env, slot, option head, choice], padded with False

    def allows(self, action: Tensor) -> Tensor:
        """`[env]`: whether each action is legal. Heads that its op does not read may hold anything."""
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


def legal_actions(
    state: SlotState, plantable: Tensor, gates: LifecycleConfig, heads: ActionsConfig, only_adds: Tensor | None = None
) -> Masks:
    """`plantable` is `[env, slot, blueprint]`: the blueprints that fit the site and the budget.

    `only_adds` marks the slots that have no other blend.
    """
    envs, slots, blueprints = plantable.shape
    width = max(blueprints, *map(len, CHOICES.values()))
    option = torch.zeros(envs, slots, len(OPTION_HEADS), width, dtype=torch.bool)
    by_head = dict(zip(OPTION_HEADS, option.unbind(2), strict=True))
    by_head["blueprint"][..., :blueprints] = plantable
    for head, values in CHOICES.items():
        fixed = getattr(heads, head)
        by_head[head][..., : len(values)] = torch.tensor([fixed in (None, value) for value in values])
    if only_adds is not None:
        by_head["blend"][:, only_adds] = torch.arange(width) == CHOICES["blend"].index("add")
    by_head["tempo"][..., 0] &= ~state.unstable
    by_head["alpha_target"][..., : len(_ALPHA_TARGETS)] &= state.alpha_target[..., None] != _ALPHA_TARGETS

    training, holding = state.stage == Stage.TRAINING, state.stage == Stage.HOLDING
    # The step spent in GERMINATED counts: the seed was already learning.
    dwell_served = state.age + 1 >= state.dwell * gates.min_stay
    gate = {
        Op.WAIT: torch.ones_like(training),
        Op.GERMINATE: state.stage == Stage.DORMANT,
        Op.ADVANCE: training & dwell_served & state.healthy,
        Op.SET_ALPHA_TARGET: holding,
        Op.FOSSILIZE: holding & state.measured,
        Op.PRUNE: (training | holding | (state.stage == Stage.BLENDING)) & ~state.fading,
    }
    has_choices = (option.any(-1)[:, None] | ~RELEVANT[None, :, None, 2:]).all(-1)
    slot = torch.stack([gate[op] for op in Op], 1) & has_choices
    return Masks(op=slot.any(-1), slot=slot, option=option)
