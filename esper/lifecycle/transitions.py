"""How slots move between stages."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from esper.common.settings import LifecycleConfig
from esper.lifecycle.actions import CHOICES, HEADS, Op
from esper.lifecycle.state import SlotState, Stage, by_stage

# Each maps [0, 1] onto [0, 1].
RAMPS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda progress: progress,
    "sigmoid": lambda progress: 0.5 + torch.tanh(6 * progress - 3) / (2 * math.tanh(3)),
    "cosine": lambda progress: (1 - torch.cos(math.pi * progress)) / 2,
}


_VALUES = {head: torch.tensor(values, dtype=torch.float32) for head, values in CHOICES.items() if head != "blend"}
# The moves that need no action, and no waiting.
_NEXT = by_stage(
    {stage: stage for stage in Stage}
    | {Stage.GERMINATED: Stage.TRAINING, Stage.PRUNED: Stage.EMBARGOED, Stage.RESETTING: Stage.DORMANT},
    Stage.UNKNOWN,
)


def transition(state: SlotState, action: Tensor, config: LifecycleConfig) -> SlotState:
    """The state that the coming step trains in, after a legal `action` and the moves that need none."""
    embargo_ends = (state.stage == Stage.EMBARGOED) & (state.age >= config.embargo_steps)
    stage = _NEXT.take(state.stage).masked_fill_(embargo_ends, Stage.RESETTING)
    state = replace(state, stage=stage, age=state.age.masked_fill(stage != state.stage, 0) + 1)
    for op in set(action[:, 0].tolist()) - {Op.WAIT}:  # each env has one op, so their order is of no account
        state = _apply(Op(op), state, action, config)
    return _ramp(state, RAMPS[config.ramp])


def _apply(op: Op, state: SlotState, action: Tensor, config: LifecycleConfig) -> SlotState:
    chosen = dict(zip(HEADS, action.T[..., None], strict=True))  # each [env, 1]
    here = (chosen["slot"] == torch.arange(state.stage.shape[1])) & (chosen["op"] == op)

    def value(head: str) -> Tensor:
        # Clamped, because in an env with another op this head may hold anything.
        return _VALUES[head].take(chosen[head].clamp(0, len(_VALUES[head]) - 1))

    changes: dict[str, Any] = {"stage": Stage.BLENDING, "alpha_start": state.alpha}
    if op is Op.GERMINATE:
        changes = {"stage": Stage.GERMINATED, "blueprint": chosen["blueprint"], "blend": chosen["blend"]}
        changes |= {head: value(head) for head in ("dwell", "seed_lr")}
    elif op is Op.FOSSILIZE:
        changes = {"stage": Stage.FOSSILIZED}
    elif op is Op.PRUNE:  # a blended seed fades
        state, here = remove(state, here & ~state.blended), here & state.blended
        changes |= {"tempo": config.fade_steps, "alpha_target": 0}
    else:
        changes |= {head: value(head) for head in ("tempo", "alpha_target")}
    changes["age"] = 1
    return replace(state, **{name: torch.where(here, new, getattr(state, name)) for name, new in changes.items()})


def _ramp(state: SlotState, shape: Callable[[Tensor], Tensor]) -> SlotState:
    blending = state.stage == Stage.BLENDING
    if not blending.any():
        return state
    arrived = blending & (state.age >= state.tempo)
    on_the_way = state.alpha_start.lerp(state.alpha_target, shape(state.age / state.tempo))
    state = replace(
        state,
        alpha=torch.where(arrived, state.alpha_target, torch.where(blending, on_the_way, state.alpha)),
        stage=state.stage.masked_fill(arrived, Stage.HOLDING),
        age=state.age.masked_fill(arrived, 0),
    )
    return remove(state, arrived & ~state.blended)


def remove(state: SlotState, where: Tensor) -> SlotState:
    """Take seeds out at once, leaving their slots PRUNED."""
    envs, slots = where.shape
    return state.replaced_where(where, SlotState.empty(envs, slots, Stage.PRUNED)) if where.any() else state
