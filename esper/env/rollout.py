"""Collecting a rollout: groups of episodes that share an instance, each with an ungrown twin."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from esper.common.records import Record
from esper.controllers.base import ask
from esper.controllers.sampling import Decision
from esper.controllers.tamiyo import PolicyController, Tamiyo
from esper.env.episodes import Episodes, Moment
from esper.env.rewards import Reward
from esper.env.vector import GrowthEnv
from esper.growth.features import Features
from esper.tasks.base import Instance

T = TypeVar("T")


@dataclass
class Rollout(Record):
    """Every tensor starts `[env, step]`; `history` and `twin` also hold the moment before the first step."""

    features: Features
    decision: Decision
    value: Tensor
    memory_size: Tensor  # the root mean square of the LSTM's cell state
    raw_reward: Reward
    reward: Tensor  # what PPO learns from: paired, and scaled in place by a callback
    history: Moment
    twin: Moment


def subtract_group_baseline(reward: Tensor, group_size: int) -> Tensor:
    """Take off the mean of the group's *other* envs. It does not depend on this env's actions, so adds no bias."""
    if group_size == 1:
        return reward.clone()
    groups = reward.unflatten(0, (-1, group_size))
    return (groups - (groups.sum(1, keepdim=True) - groups) / (group_size - 1)).flatten(0, 1)


def of_learners(env: GrowthEnv, of_episodes: Sequence[T]) -> list[T]:
    """From a value for each of a rollout's episodes, one for each of its rows, which leave out the twins."""
    size = env.config.env.group_size
    return [value for number, value in enumerate(of_episodes) if number % (size + 1) < size]


def collect(
    env: GrowthEnv, policy: Tamiyo, instances: Sequence[Instance], on_step: Callable[[Episodes], None] = lambda _: None
) -> Rollout:
    """One group for each instance."""
    size = env.config.env.group_size
    episodes = env.start([instance for instance in instances for _ in range(size + 1)])
    rows = torch.arange(episodes.count).view(-1, size + 1)
    learners, twins = rows[:, :-1].flatten(), rows[:, -1]
    controller = PolicyController(policy)
    features, decisions, values, memories, rewards = [], [], [], [], []
    while not episodes.done:
        rewards.append(episodes.step(ask(controller, episodes.observe()).index_fill_(0, twins, 0)))
        assert controller.memory is not None
        features.append(controller.features)
        decisions.append(controller.decision)
        values.append(controller.value)
        memories.append(controller.memory[1][0].square().mean(-1).sqrt())
        on_step(episodes)
    raw_reward, history = Reward.stack(rewards, 1)[learners], Moment.stack(episodes.history, 1)
    return Rollout(
        features=Features.stack(features, 1)[learners],
        decision=Decision.stack(decisions, 1)[learners],
        value=torch.stack(values, 1)[learners],
        memory_size=torch.stack(memories, 1)[learners],
        raw_reward=raw_reward,
        reward=subtract_group_baseline(raw_reward.total, size),
        history=history[learners],
        twin=history[twins.repeat_interleave(size)],
    )
