"""Scaling rewards, so that the critic's targets have about unit size on any task."""

from typing import Any

import torch
from lightning import Callback, Trainer

from esper.controllers.normalizer import RunningMoments
from esper.env.rollout import Rollout


class RewardNormalization(Callback):
    """Divides by the running standard deviation. It never shifts or clips: either would change the optimum."""

    def __init__(self) -> None:
        self.moments = RunningMoments(1)

    def on_train_batch_start(self, trainer: Trainer, module: Any, rollout: Rollout, batch_idx: int) -> None:
        self.moments.to(rollout.reward.device).update(rollout.reward.reshape(-1, 1), module.total)
        scale = (self.moments.variance + 1e-8).sqrt()
        rollout.reward.div_(scale.to(rollout.reward.dtype))
        module.metrics["reward/scale"] = scale.item()

    def state_dict(self) -> dict[str, torch.Tensor]:
        return dict(self.moments.state_dict())

    def load_state_dict(self, state_dict: dict[str, torch.Tensor]) -> None:
        self.moments.load_state_dict(state_dict)
