"""What happened in a rollout: scores, rewards and the policy's choices."""

import math
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from esper.lifecycle.actions import HEADS
from esper.training.rollout import Rollout


def _samples(rollout: Rollout) -> dict[str, Tensor]:
    """For each metric, the values whose mean it is."""
    end, twin, decision = rollout.history.standing[:, -1], rollout.twin.standing[:, -1], rollout.decision
    return {
        "episode/score": end.score,
        "episode/ungrown_score": twin.score,
        "episode/gain": end.score - twin.score,
        "episode/quality": end.quality,
        "episode/rent": end.rent,
        "episode/return": rollout.raw_reward.total.sum(1),
        "episode/seeds_kept": rollout.history.state.blended[:, -1].sum(1),
        "episode/rollbacks": rollout.history.rolled_back.sum(1),
        **{f"entropy/{head}": decision.entropy[..., n][decision.free[..., n]] for n, head in enumerate(HEADS)},
    }


class RolloutMetrics(Callback):
    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, rollout: Rollout, batch_idx: int) -> None:
        samples = _samples(rollout)
        sums = torch.stack([values.sum(dtype=torch.float64) for values in samples.values()])
        counts = sums.new_tensor([values.numel() for values in samples.values()])
        for name, total, count in zip(samples, *module.total(torch.stack([sums, counts])).tolist(), strict=True):
            module.metrics[name] = total / count if count else math.nan
        clocks = {"env_steps": int(module.env_steps), "rollout": trainer.current_epoch + 1}
        module.metrics = clocks | module.metrics
