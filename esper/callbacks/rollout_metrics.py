"""What happened in a rollout: scores, rewards and the policy's choices."""

import math
from typing import Any

import torch
from lightning import Callback
from torch import Tensor

from esper.controllers.tamiyo import Inputs
from esper.env.rollout import Rollout
from esper.growth.features import BOUND
from esper.lifecycle.actions import CHOICES, HEADS, RELEVANT, Op


def _samples(rollout: Rollout, inputs: Inputs, blueprints: list[str]) -> dict[str, Tensor]:
    """For each metric, the values whose mean it is."""
    end, twin, decision = rollout.history.standing[:, -1], rollout.twin.standing[:, -1], rollout.decision
    reward, op, slots = rollout.raw_reward, decision.action[..., 0], range(end.stage.shape[1])
    samples = {
        "episode/score": end.score,
        "episode/ungrown_score": twin.score,
        "episode/gain": end.score - twin.score,
        "episode/quality": end.quality,
        "episode/rent": end.rent,
        "episode/return": reward.total.sum(1),
        "episode/seeds_kept": rollout.history.state.blended[:, -1].sum(1),
        "episode/rollbacks": rollout.history.rolled_back.sum(1),
        "reward/score": reward.score.sum(1),
        "reward/shaping": reward.shaping.abs().sum((1, 2)),
        "reward/penalty": reward.penalty.sum(1),
        "ppo/lstm_state": rollout.memory_size,
        "normalizer/outside": torch.cat([t.flatten() for t in (inputs.base, inputs.slots, inputs.sites)]).abs() > BOUND,
    }
    for slot in slots:
        samples[f"reward/slot_{slot}_shaping"] = reward.shaping[..., slot].abs().sum(1)
        samples[f"reward/slot_{slot}_acted"] = reward.total[(op != Op.WAIT) & (decision.action[..., 1] == slot)]
    values = {"op": [op.name.lower() for op in Op], "slot": slots, "blueprint": blueprints, **CHOICES}
    mattered = RELEVANT.to(op.device)[op]
    for index, head in enumerate(HEADS):
        samples[f"entropy/{head}"] = decision.entropy[..., index][decision.free[..., index]]
        chosen = decision.action[..., index][mattered[..., index]]
        samples |= {f"action/{head}_{value}": chosen == number for number, value in enumerate(values[head])}
    return samples


class RolloutMetrics(Callback):
    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, rollout: Rollout, batch_idx: int) -> None:
        env, estimates = trainer.datamodule.env, outputs["estimates"]
        samples = _samples(rollout, outputs["inputs"], env.setup.catalog.names)
        sums = torch.stack([values.sum(dtype=torch.float64) for values in samples.values()])
        counts = sums.new_tensor([values.numel() for values in samples.values()])
        for name, total, count in zip(samples, *module.total(torch.stack([sums, counts])).tolist(), strict=True):
            module.metrics[name] = total / count if count else math.nan

        errors, targets = module.total(torch.stack([estimates.advantage.var(), estimates.target.var()])).tolist()
        normalizers = list(module.policy.normalizers.values())
        means, variances = (
            torch.cat([getattr(n, name)[~n.is_flag] for n in normalizers]) for name in ("mean", "variance")
        )
        module.metrics = {
            "env_steps": int(module.env_steps),
            "rollout": trainer.current_epoch + 1,
            **module.metrics,
            "ppo/explained_variance": 1 - errors / targets if targets else 0.0,
            "normalizer/count": normalizers[0].count.item(),
            "normalizer/mean": means.abs().mean().item(),
            "normalizer/spread": variances.sqrt().mean().item(),
        }
