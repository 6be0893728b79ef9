"""The one protocol that every controller follows, and a helper for those that follow rules."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from esper.env.episodes import Episodes
from esper.lifecycle.actions import HEADS, Op
from esper.lifecycle.masks import Masks


class Controller(Protocol):
    def reset(self, episodes: Episodes) -> None:
        """Forget everything: these episodes are about to begin."""

    def act(self, episodes: Episodes) -> Tensor:
        """A legal action for each env, `[env, head]`."""


def play(episodes: Episodes, controller: Controller, on_step: Callable[[], object] = lambda: None) -> Episodes:
    controller.reset(episodes)
    while not episodes.done:
        episodes.step(controller.act(episodes))
        on_step()
    return episodes


def first_legal(masks: Masks, wishes: Sequence[tuple[Op, Tensor]], options: Tensor) -> Tensor:
    """The first legal wish of each env, or WAIT.

    A wish is an op, and `[env, slot]` priorities that are zero where it is not wanted. `options`, `[env, slot,
    option head]`, are the preferred choices; one that is masked gives way to the next legal one.
    """
    envs = torch.arange(len(options))
    action = torch.zeros(len(envs), len(HEADS), dtype=torch.long)
    for op, wanted in reversed(wishes):
        priority, slot = (wanted.float() * masks.slot[:, op]).max(1)
        action[priority > 0, 0], action[priority > 0, 1] = int(op), slot[priority > 0]
    legal = masks.option[envs, action[:, 1]]
    distance = (torch.arange(legal.shape[-1]) - options[envs, action[:, 1], :, None]) % legal.shape[-1]
    action[:, 2:] = distance.masked_fill(~legal, legal.shape[-1]).argmin(-1)
    return action
