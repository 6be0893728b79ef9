"""Generalized advantage estimation (Schulman et al., 2016) and the PPO loss (Schulman et al., 2017)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from esper.common.records import Record
from esper.config.schema import PPOConfig
from esper.controllers.sampling import Decision


@dataclass
class Estimates(Record):
    """Every field is `[env, step]`."""

    value: Tensor
    td_error: Tensor
    advantage: Tensor
    target: Tensor


def estimate_advantages(reward: Tensor, value: Tensor, gamma: float, gae_lambda: float) -> Estimates:
    """For whole episodes. The horizon is a true terminal, so the value after the last step is zero."""
    td_error = reward + gamma * F.pad(value[:, 1:], (0, 1)) - value
    advantage = td_error.clone()
    for step in reversed(range(reward.shape[1] - 1)):
        advantage[:, step] += gamma * gae_lambda * advantage[:, step + 1]
    return Estimates(value, td_error, advantage, advantage + value)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Over envs and steps; zero where the mask is empty."""
    return (values * mask).sum((0, 1)) / mask.sum((0, 1)).clamp(min=1)


def ppo_loss(
    new: Decision, old: Decision, value: Tensor, estimates: Estimates, config: PPOConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    chose = old.free.any(-1)  # a step with one legal action says nothing about the policy
    log_ratio = (new.log_prob - old.log_prob).sum(-1)
    ratio = log_ratio.exp()
    advantage = estimates.advantage - masked_mean(estimates.advantage, chose)
    advantage = advantage / (masked_mean(advantage.square(), chose).sqrt() + 1e-8)

    clipped = ratio.clamp(1 - config.clip, 1 + config.clip)
    policy_loss = -masked_mean(torch.minimum(ratio * advantage, clipped * advantage), chose)
    value_loss = (value - estimates.target).square().mean() / 2
    # Each head's entropy counts on the steps where it chose, as does its share of the policy loss.
    entropy = masked_mean(new.entropy.sum(-1), chose)
    statistics = {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "kl": masked_mean(ratio - 1 - log_ratio, chose),
        "clip_fraction": masked_mean(ratio != clipped, chose),
    }
    loss = policy_loss + config.value_coef * value_loss - config.entropy_coef * entropy
    return loss, {name: statistic.detach() for name, statistic in statistics.items()}
