"""Rewards. Under each, the discounted return depends only on the final score and the governor's penalties."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import torch
from hydra.utils import get_object
from torch import Tensor

from esper.common.errors import EsperError
from esper.common.records import Record
from esper.config.schema import RewardConfig
from esper.lifecycle.state import Stage


@dataclass
class Standing(Record):
    """Where each env stands, by validation data alone."""

    quality: Tensor  # [env]
    loss_fall: Tensor  # [env]: as a percentage of the entry loss
    rent: Tensor  # [env]
    stage: Tensor  # [env, slot]
    contribution: Tensor  # [env, slot]

    @property
    def score(self) -> Tensor:
        return self.quality - self.rent


@dataclass
class Reward(Record):
    score: Tensor  # [env]
    shaping: Tensor  # [env, slot]
    penalty: Tensor  # [env]

    @property
    def total(self) -> Tensor:
        return self.score + self.shaping.sum(-1) + self.penalty


@dataclass
class Transition:
    before: Standing
    after: Standing
    final: bool
    gamma: float


# The further a seed has come, the more of its contribution counts.
_STAGE_CREDIT = torch.zeros(max(Stage) + 1)
_STAGE_CREDIT[[Stage.BLENDING, Stage.HOLDING, Stage.FOSSILIZED]] = torch.tensor([0.5, 0.75, 1.0])


def potential(standing: Standing) -> Tensor:
    """`[env, slot]`: each term reads only its own slot."""
    return _STAGE_CREDIT[standing.stage] * standing.contribution


# A reward function returns the score term, [env], and the shaping terms, [env, slot].


def contribution(step: Transition, config: RewardConfig) -> tuple[Tensor, Tensor]:
    # Potential-based (Ng et al., 1999), and zero at the end, so the shaping sums to nothing.
    ahead = 0 if step.final else step.gamma * potential(step.after)
    return step.gamma * step.after.score - step.before.score, config.shaping * (ahead - potential(step.before))


def loss(step: Transition, config: RewardConfig) -> tuple[Tensor, Tensor]:
    before, after = (standing.loss_fall - standing.rent for standing in (step.before, step.after))
    return step.gamma * after - before, torch.zeros_like(step.after.contribution)


def sparse(step: Transition, config: RewardConfig) -> tuple[Tensor, Tensor]:
    return step.after.score * step.final, torch.zeros_like(step.after.contribution)


def load_reward(config: RewardConfig) -> Callable[[Transition], tuple[Tensor, Tensor]]:
    """`reward.function`, which gets `reward.settings` as keyword arguments."""
    try:
        function = get_object(config.function)
    except (ImportError, ValueError):
        raise EsperError(f"reward.function={config.function} cannot be imported.") from None
    try:
        inspect.signature(function).bind("step", config, **config.settings)
    except TypeError as error:
        raise EsperError(f"reward.settings do not suit {config.function}(step, config, ...): {error}.") from None

    def reward(step: Transition) -> tuple[Tensor, Tensor]:
        terms = function(step, config, **config.settings)
        shapes = [getattr(term, "shape", None) for term in terms] if isinstance(terms, tuple) else None
        if shapes != [step.after.score.shape, step.after.contribution.shape]:
            raise EsperError(f"{config.function} must return two tensors, shaped [env] and [env, slot].")
        return terms

    return reward
