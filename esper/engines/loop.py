"""The loop engine: one host at a time, in a plain PyTorch loop around the `Grower`'s core. It takes any host."""

import copy
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from esper.common.randomness import seeded
from esper.engines.base import TorchEngine, minibatches
from esper.growth.blends import Seed
from esper.growth.core import GrowerCore
from esper.growth.hosts import avoid_nested_tensors, copy_of, frozen_names, undisturbed
from esper.growth.reports import Seeds, Training
from esper.tasks.base import Instance, Split


class LoopEngine(TorchEngine):
    def _build_hosts(self) -> None:
        self._growers, settings = [], self.task.config.growth
        for instance in self.instances:
            host = self.task.build_host(instance)
            avoid_nested_tensors(host)
            if self.config.freeze_host:
                host.requires_grad_(False)
            trainable = [parameter for parameter in host.parameters() if parameter.requires_grad]
            optimizers = [self.task.build_optimizer(trainable)] if trainable else []
            self._growers.append(
                GrowerCore(host, self.catalog_of(instance), settings, instance.seed, optimizers, frozen_names(host))
            )

    def _match(self, seeds: Seeds) -> None:
        for env, grower in enumerate(self._growers):
            grower.match(seeds[env])

    def _train(self, seeds: Seeds, step: int, learn: bool) -> Training:
        reports = []
        for grower, instance in zip(self._growers, self.instances, strict=True):
            grower.host.train(bool(grower.optimizers))
            grower.current.training = True
            modules = [grower.host, *(slot.seed for slot in grower.slots if slot.seed is not None)]
            with seeded(instance.seed, "train", step, device=self.device), undisturbed(*([] if learn else modules)):
                reports.append(self._train_host(grower, instance, step, learn))
        return Training.stack(reports, 0)

    def _train_host(self, grower: GrowerCore, instance: Instance, step: int, learn: bool) -> Training:
        objective, losses, right, examples = self.task.objective_of(instance), [], [], 0
        grower.begin_step(step)
        batches = minibatches(self.task.train_batches(instance, step), learn)
        factors = [factor * self.task.rate_scale(instance) for factor in self.task.lr_factors(step)]
        for (batch, is_last), factor in zip(batches, factors, strict=False):
            examples += objective.batch_size(batch)
            if is_last:
                grower.start_taps()
            with self._autocast():
                loss, share = objective.in_training(grower.host, batch)
            right.append(torch.as_tensor(share))
            if loss.requires_grad:  # a frozen host with no seed has nothing to learn
                loss.backward()
            losses.append(loss.detach().float())
            for optimizer in grower.optimizers:
                if self.config.host_grad_clip:
                    weights = optimizer.param_groups[0]["params"]
                    nn.utils.clip_grad_norm_(weights, self.config.host_grad_clip, foreach=True)
                if learn:
                    optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * factor
                    optimizer.step()
                optimizer.zero_grad()
            grower.update(factor, learn)
        accuracy = 100 * torch.stack(right).nanmean().item()
        return grower.training_report(torch.stack(losses), grower.read_taps(), examples, accuracy)

    def _evaluate(self, seeds: Seeds, split: Split) -> tuple[Tensor, Tensor]:
        totals = torch.zeros(len(self._growers), 1 + seeds.probe.shape[1], 3, device=self.device)
        examples = torch.zeros(len(self._growers), dtype=torch.long)
        for env, (grower, instance) in enumerate(zip(self._growers, self.instances, strict=True)):
            grower.host.eval()
            grower.current.training = False
            objective, probed = self.task.objective_of(instance), seeds.probe[env].nonzero().flatten().tolist()
            with seeded(instance.seed, "evaluate", device=self.device), self._autocast():
                for batch in self.task.eval_batches(instance, split):
                    examples[env] += objective.batch_size(batch)
                    for column, muted in [(0, None), *((1 + slot, slot) for slot in probed)]:
                        with grower.muting(muted):
                            totals[env, column] += objective.totals(grower.host, batch)
        return totals, examples

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def _snapshot(self) -> None:
        self._saved = [grower.snapshot() for grower in self._growers]

    def _restore(self, envs: Tensor) -> None:
        for env in envs.nonzero().flatten().tolist():
            self._growers[env].restore(self._saved[env])

    def _copy_host(self, env: int) -> nn.Module:
        grower = self._growers[env]
        grower.wire(False)
        host = copy_of(grower.host)
        grower.wire(True)
        return host

    def _copy_seed(self, seeds: Seeds, env: int, slot: int) -> Seed:
        seed = self._growers[env].slots[slot].seed
        assert seed is not None
        return copy.deepcopy(seed)
