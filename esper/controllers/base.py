"""The one protocol that every controller follows, and a helper for those that follow rules."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from esper.common.errors import EsperError, unknown
from esper.common.settings import AlphaTarget, BlendName, Dwell, Section, SeedLr, Tempo
from esper.growth.observation import Observation
from esper.lifecycle.actions import CHOICES, HEADS, OPTION_HEADS, Op
from esper.lifecycle.masks import next_legal


class Options(Section):
    """A value for each option head but the blueprint."""

    blend: BlendName = "add"
    dwell: Dwell = 1
    seed_lr: SeedLr = 1
    alpha_target: AlphaTarget = 1
    tempo: Tempo = 3

    def indices(self) -> list[int]:
        return [values.index(getattr(self, head)) for head, values in CHOICES.items()]


_DEFAULTS = Options().model_dump()


@runtime_checkable
class Controller(Protocol):
    def reset(self, observation: Observation) -> None:
        """Forget everything: training is about to begin."""

    def act(self, observation: Observation) -> Tensor:
        """A legal action for each env, `[env, head]`."""


def ask(controller: Controller, observation: Observation) -> Tensor:
    """The controller's action, checked for its type. The first observation also resets the controller."""
    if observation.step == 0:
        controller.reset(observation)
    action, shape = controller.act(observation), (observation.envs, len(HEADS))
    if not isinstance(action, Tensor) or action.shape != shape or action.is_floating_point():
        got = f"{action.dtype} {list(action.shape)}" if isinstance(action, Tensor) else type(action).__name__
        raise EsperError(
            f"{type(controller).__name__}.act must return an integer tensor of shape {list(shape)}, not {got}. "
            "`esper.first_legal` builds one."
        )
    return action.long().cpu()


def first_legal(observation: Observation, wishes: Sequence[tuple[Op, Tensor | bool]], **options: Any) -> Tensor:
    """The first legal wish of each env, or WAIT.

    A wish is an op, and priorities that broadcast to `[env, slot]` and are zero where it is not wanted. An option,
    such as `blueprint="mlp"`, is a value, or indices that broadcast likewise. One that is masked gives way to the
    next legal one.
    """
    masks, of_op = observation.masks, observation.masks.slot.unbind(1)
    wishes = [*wishes, (Op.WAIT, True)]
    priorities = torch.stack([torch.as_tensor(wanted) * of_op[op] for op, wanted in wishes], 1).float()
    is_legal = (priorities > 0).any(2)
    if observation.step and not is_legal[:, :-1].any():  # the first step goes on, to check the options
        return torch.zeros(observation.envs, len(HEADS), dtype=torch.long)
    envs, first = torch.arange(observation.envs), is_legal.byte().argmax(1)
    op, slot = torch.tensor([int(op) for op, _ in wishes]).take(first), priorities[envs, first].argmax(1)
    legal, preferred = masks.option[envs, slot], _indices(observation, options)[envs, slot]
    return torch.column_stack([op, slot, next_legal(legal, preferred)])


def _indices(observation: Observation, options: dict[str, Any]) -> Tensor:
    """`[env, slot, option head]`."""
    values = {"blueprint": observation.blueprints, **CHOICES}
    indices = np.zeros((observation.envs, len(observation.sites), len(OPTION_HEADS)), np.int64)
    for head, choice in (_DEFAULTS | options).items():
        if head not in values:
            raise unknown("option", head, values)
        if not isinstance(choice, Tensor) and choice not in values[head]:
            raise unknown(head, str(choice), map(str, values[head]))
        indices[..., OPTION_HEADS.index(head)] = (
            choice.numpy() if isinstance(choice, Tensor) else values[head].index(choice)
        )
    return torch.from_numpy(indices)
