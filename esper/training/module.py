"""Tamiyo as a LightningModule: one `training_step` is one PPO update on one rollout."""

import math
from typing import Any

import lightning
import torch
from torch import Tensor

from esper.common.randomness import generator, seeded
from esper.config.schema import RunConfig
from esper.controllers.sampling import Decision, replayed
from esper.controllers.tamiyo import Inputs, PolicySpec, Tamiyo
from esper.env.rollout import Rollout
from esper.training.checkpoints import describe_run
from esper.training.ppo import Estimates, estimate_advantages, ppo_loss


class TamiyoModule(lightning.LightningModule):
    env_steps: Tensor

    def __init__(self, config: RunConfig, spec: PolicySpec) -> None:
        super().__init__()
        self.config = config
        self.automatic_optimization = False
        with seeded(config.seed, "policy"):
            self.policy = Tamiyo(spec)
        self._parts = {
            part: list(self.policy.get_submodule(part).parameters()) for part in ("encoder", "lstm", "critic")
        }
        self.register_buffer("env_steps", torch.tensor(0))
        # The row of the current rollout. Anything may add to it, and every sink reads it at the epoch's end.
        self.metrics: dict[str, float] = {}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.policy.parameters(), self.config.ppo.lr, eps=1e-5, fused=True)

    def transfer_batch_to_device(self, batch: Rollout, device: torch.device, dataloader_idx: int) -> Rollout:
        return batch.to(device)

    def absorb(self, rollout: Rollout) -> None:
        """Count a finished rollout. The normalizers move only here, never between acting and learning."""
        self.policy.learn_scales(rollout.features, self.total)
        self.env_steps += self.total(self.env_steps.new_tensor(rollout.reward.numel()))

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over all ranks."""
        summed: Tensor = self.trainer.strategy.reduce(tensor.clone(), reduce_op="sum")
        return summed

    def training_step(self, rollout: Rollout) -> dict[str, Any]:
        ppo = self.config.ppo
        estimates = estimate_advantages(rollout.reward, rollout.value, ppo.gamma, ppo.gae_lambda)
        inputs = self.policy.read(rollout.features)
        self._update(inputs, rollout.decision, estimates)
        self.absorb(rollout)
        return {"estimates": estimates, "inputs": inputs}

    def _update(self, inputs: Inputs, old: Decision, estimates: Estimates) -> None:
        ppo, optimizer = self.config.ppo, self.optimizers()
        assert isinstance(optimizer, torch.optim.Optimizer)
        left = max(1 - self.current_epoch / (ppo.anneal_rollouts or math.inf), 0)
        optimizer.param_groups[0]["lr"] = lr = left * ppo.lr
        ppo = ppo.model_copy(update={"entropy_coef": ppo.entropy_coef + left**2 * ppo.early_entropy_coef})
        order = generator(self.config.seed, "minibatches", self.current_epoch)
        envs = len(old.action)
        minibatches = [
            episodes
            for _ in range(ppo.epochs)
            for episodes in torch.randperm(envs, generator=order).tensor_split(min(ppo.minibatches, envs))
        ]
        rows, updates = [], 0
        for episodes in minibatches:  # whole episodes, replayed from the LSTM's initial state
            new, value, _ = self.policy(inputs[episodes], replayed(old.action[episodes]))
            loss, row = ppo_loss(new, old[episodes], value, estimates[episodes], ppo)
            optimizer.zero_grad()
            self.manual_backward(loss)
            for part, weights in self._parts.items():
                row[f"grad_norm_{part}"] = torch.nn.utils.get_total_norm(
                    [w.grad for w in weights if w.grad is not None], foreach=True
                )
            row["grad_norm"] = torch.nn.utils.clip_grad_norm_(self.policy.parameters(), ppo.max_grad_norm, foreach=True)
            # Averaged first: a rank that stopped on its own would leave the others waiting.
            means = self.total(torch.stack(list(row.values()))) / self.trainer.world_size
            rows.append(dict(zip(row, means.tolist(), strict=True)))
            if rows[-1]["kl"] > ppo.target_kl or not all(map(math.isfinite, rows[-1].values())):
                break
            optimizer.step()
            updates += 1
        self.metrics |= {f"ppo/{name}": sum(row[name] for row in rows) / len(rows) for name in rows[0]}
        self.metrics |= {"ppo/first_kl": rows[0]["kl"], "ppo/updates": updates, "ppo/lr": lr}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["esper"] = describe_run(self.config, self.policy.spec)
