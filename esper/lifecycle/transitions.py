"""How slots move between stages."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from esper.common.settings import LifecycleConfig
from esper.lifecycle.actions import CHOICES, HEADS, Op
from esper.lifecycle.state import SlotState, Stage

# Each maps [0, 1] onto [0, 1].
RAMPS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda progress: progress,
    "sigmoid": lambda progress: 0.5 + torch.tanh(6 * progress - 3) / (2 * math.tanh(3)),
    "cosine": lambda progress: (1 - torch.cos(math.pi * progress)) / 2,
}


def transition(state: SlotState, action: Tensor, config: LifecycleConfig) -> SlotState:
    """The state that the coming step trains in, after a legal `action` and the moves that need none."""
    chosen = dict(zip(HEADS, action.T[..., None], strict=True))  # each [env, 1]
    op = torch.where(chosen["slot"] == torch.arange(state.stage.shape[1]), chosen["op"], Op.WAIT)

    def value(head: str) -> Tensor:
        # Clamped, because a head that the op does not read may hold anything.
        return torch.tensor(CHOICES[head], dtype=torch.float32)[chosen[head].clamp(0, len(CHOICES[head]) - 1)]

    germinate = op == Op.GERMINATE
    retarget = (op == Op.ADVANCE) | (op == Op.SET_ALPHA_TARGET)
    fade = (op == Op.PRUNE) & state.blended
    ramp_starts = retarget | fade

    stage = state.stage
    for moves, destination in (
        (state.stage == Stage.GERMINATED, Stage.TRAINING),
        (state.stage == Stage.PRUNED, Stage.EMBARGOED),
        ((state.stage == Stage.EMBARGOED) & (state.age >= config.embargo_steps), Stage.RESETTING),
        (state.stage == Stage.RESETTING, Stage.DORMANT),
        (germinate, Stage.GERMINATED),
        (ramp_starts, Stage.BLENDING),
        (op == Op.FOSSILIZE, Stage.FOSSILIZED),
    ):
        stage = stage.masked_fill(moves, destination)

    state = replace(
        state,
        stage=stage,
        age=state.age.masked_fill((stage != state.stage) | ramp_starts, 0) + 1,
        blueprint=torch.where(germinate, chosen["blueprint"], state.blueprint),
        blend=torch.where(germinate, chosen["blend"], state.blend),
        dwell=torch.where(germinate, value("dwell"), state.dwell),
        seed_lr=torch.where(germinate, value("seed_lr"), state.seed_lr),
        tempo=torch.where(retarget, value("tempo"), state.tempo).masked_fill(fade, config.fade_steps),
        alpha_start=torch.where(ramp_starts, state.alpha, state.alpha_start),
        alpha_target=torch.where(retarget, value("alpha_target"), state.alpha_target).masked_fill(fade, 0),
    )
    state = _ramp(state, RAMPS[config.ramp])
    return remove(state, ((op == Op.PRUNE) | (state.stage == Stage.HOLDING)) & ~state.blended)


def _ramp(state: SlotState, shape: Callable[[Tensor], Tensor]) -> SlotState:
    blending = state.stage == Stage.BLENDING
    arrived = blending & (state.age >= state.tempo)
    on_the_way = state.alpha_start.lerp(state.alpha_target, shape(state.age / state.tempo))
    return replace(
        state,
        alpha=torch.where(arrived, state.alpha_target, torch.where(blending, on_the_way, state.alpha)),
        stage=state.stage.masked_fill(arrived, Stage.HOLDING),
        age=state.age.masked_fill(arrived, 0),
    )


def remove(state: SlotState, where: Tensor) -> SlotState:
    """Take seeds out at once, leaving their slots PRUNED."""
    envs, slots = where.shape
    return state.replaced_where(where, SlotState.empty(envs, slots, Stage.PRUNED))
