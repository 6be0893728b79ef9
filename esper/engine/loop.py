"""The loop engine: one host at a time, with the modules and optimizers of plain PyTorch. It takes any host."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from esper.config import EnvConfig
from esper.engine.base import LocalEngine, minibatches
from esper.engine.isolation import LEAK, grow_alone
from esper.engine.reports import Seeds, Training
from esper.engine.sensors import Tap
from esper.growth.blends import Seed
from esper.growth.sites import Site, features_of, with_features
from esper.randomness import seeded
from esper.tasks.base import Split


class _Learner:
    """A host or a seed, with its own optimizer and its own gradient clipping."""

    def __init__(self, module: nn.Module, optimizer: torch.optim.Optimizer | None, clip: float | None) -> None:
        """With no optimizer the module is frozen."""
        self.module, self.optimizer, self.clip = module, optimizer, clip
        self.parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]

    def update(self, learn: bool) -> Tensor | None:
        """Apply and clear the gradients. Returns their norm, if they are clipped."""
        if self.optimizer is None:
            return None
        norm = nn.utils.clip_grad_norm_(self.parameters, self.clip, foreach=True) if self.clip else None
        if learn:
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    @torch.no_grad()
    def snapshot(self) -> None:
        if self.optimizer is not None:
            self._tensors = [tensor.clone() for tensor in (*self.parameters, *self.module.buffers())]
            self._moments = {
                weight: {key: value.clone() if isinstance(value, Tensor) else value for key, value in state.items()}
                for weight, state in self.optimizer.state.items()
            }

    @torch.no_grad()
    def restore(self) -> None:
        if self.optimizer is not None:
            for tensor, saved in zip((*self.parameters, *self.module.buffers()), self._tensors, strict=True):
                tensor.copy_(saved)
            self.optimizer.state.clear()
            self.optimizer.state.update(self._moments)


class _Slot:
    """The forward hook on one site of one host."""

    def __init__(self, site: Site, config: EnvConfig) -> None:
        self.site, self.config = site, config
        self.seed: _Learner | None = None
        self.alpha = 0.0
        self.tap: Tap | None = None
        self.batch_size = 1
        self.stream: tuple[int, ...] = ()

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        if not self._runs and self.tap is None:
            return output
        features = features_of(output)
        return with_features(output, self.tap.around(features, self._grow) if self.tap else self._grow(features))

    @property
    def _runs(self) -> bool:
        """An unblended seed runs only to learn."""
        return self.seed is not None and (self.alpha > 0 or torch.is_grad_enabled())

    def _grow(self, features: Tensor) -> Tensor:
        if self.seed is None or not self._runs:
            return features
        config = self.config
        # Until it is blended, a seed must not use up the host's random numbers.
        with nullcontext() if self.alpha else seeded(*self.stream, self.site.name, device=features.device):
            penalty = config.output_penalty / self.batch_size
            grown, change = grow_alone(features, self.seed.module, self.alpha, LEAK[config.isolation], penalty)
        if self.tap:
            self.tap.keep("change", change)
        return grown

    def start_tap(self) -> None:
        self.tap = Tap(lambda features: self.site.canonical(features).permute(1, 2, 0)[None])

    def read_tap(self) -> Tensor:
        assert self.tap is not None
        tap, self.tap = self.tap, None
        return tap.read(self.config.output_penalty)[0]


class _Run:
    """One env."""

    def __init__(self, host: _Learner, sites: list[Site], config: EnvConfig) -> None:
        self.host = host
        self.slots = [_Slot(site, config) for site in sites]
        self._hook()

    def _hook(self) -> None:
        self._hooks = [self.host.module.get_submodule(s.site.name).register_forward_hook(s) for s in self.slots]

    def bare_copy(self) -> nn.Module:
        for hook in self._hooks:
            hook.remove()
        host = copy.deepcopy(self.host.module)
        self._hook()
        return host

    @property
    def learners(self) -> list[_Learner]:
        return [self.host, *(slot.seed for slot in self.slots if slot.seed)]

    def prepare(self, alphas: Tensor, training: bool) -> None:
        for learner in self.learners:
            learner.module.train(training and learner.optimizer is not None)
        for slot, alpha in zip(self.slots, alphas.tolist(), strict=True):
            slot.alpha = alpha

    @contextmanager
    def keeping_buffers(self) -> Iterator[None]:
        buffers = [buffer for learner in self.learners for buffer in learner.module.buffers()]
        saved = [buffer.clone() for buffer in buffers]
        yield
        for buffer, value in zip(buffers, saved, strict=True):
            buffer.copy_(value)


class LoopEngine(LocalEngine):
    def _build_hosts(self) -> None:
        self._runs = []
        for instance in self.instances:
            host = self.task.build_host(instance)
            if self.config.freeze_host:
                host.requires_grad_(False)
            trainable = [parameter for parameter in host.parameters() if parameter.requires_grad]
            optimizer = self.task.build_optimizer(trainable) if trainable else None
            self._runs.append(
                _Run(_Learner(host, optimizer, self.config.host_grad_clip), self.catalog.sites, self.config)
            )

    def _plant(self, env: int, slot: int, seed: Seed | None) -> None:
        learner = None
        if seed is not None:
            seed.match(self._runs[env].host.module)
            learner = _Learner(seed, torch.optim.Adam(seed.parameters(), fused=True), self.config.seed_grad_clip)
        self._runs[env].slots[slot].seed = learner

    def _train(self, seeds: Seeds, step: int, learn: bool) -> Training:
        reports = []
        for env, run in enumerate(self._runs):
            run.prepare(seeds.alpha[env], training=True)
            for slot, scale in zip(run.slots, seeds.lr_scale[env].tolist(), strict=True):
                if slot.seed and slot.seed.optimizer:
                    slot.seed.optimizer.param_groups[0]["lr"] = self.task.config.task.seed_lr * scale
            with seeded(self.instances[env].seed, "train", step, device=self.device):
                if learn:
                    reports.append(self._train_run(env, step, learn))
                else:
                    with run.keeping_buffers():
                        reports.append(self._train_run(env, step, learn))
        return Training.stack(reports, 0)

    def _train_run(self, env: int, step: int, learn: bool) -> Training:
        run, instance, objective = self._runs[env], self.instances[env], self.task.objective
        zero = torch.zeros((), device=self.device)
        start = [_weights(slot, zero) for slot in run.slots]
        losses, norms, examples = [], [], 0
        for number, (batch, is_last) in enumerate(minibatches(self.task.train_batches(instance, step), learn)):
            size = objective.batch_size(batch)
            examples += size
            for slot in run.slots:
                slot.batch_size, slot.stream = size, (instance.seed, step, number)
                if is_last:
                    slot.start_tap()
            with self._autocast():
                loss = objective(run.host.module, batch)
            if loss.requires_grad:  # a frozen host with no seed has nothing to learn
                loss.backward()
            losses.append(loss.detach().float())
            run.host.update(learn)
            norms.append([slot.seed.update(learn) if slot.seed else zero for slot in run.slots])
        moved = [
            (_weights(slot, zero) - old).square().mean().sqrt() for slot, old in zip(run.slots, start, strict=True)
        ]
        return Training(
            losses=torch.stack(losses),
            seed_norms=torch.stack([torch.stack(column) for column in zip(*norms, strict=True)]).float(),
            movement=torch.stack(moved).float(),
            sensors=torch.stack([slot.read_tap() for slot in run.slots]),
            examples=torch.tensor(examples),
        )

    def _evaluate(self, seeds: Seeds, split: Split) -> tuple[Tensor, Tensor]:
        objective = self.task.objective
        totals = torch.zeros(len(self._runs), 1 + len(self.catalog.sites), 3, device=self.device)
        examples = torch.zeros(len(self._runs), dtype=torch.long)
        for env, (run, instance) in enumerate(zip(self._runs, self.instances, strict=True)):
            run.prepare(seeds.alpha[env], training=False)
            alphas, probed = seeds.alpha[env].tolist(), seeds.probe[env].nonzero().flatten().tolist()
            with seeded(instance.seed, "evaluate", device=self.device), self._autocast():
                for batch in self.task.eval_batches(instance, split):
                    examples[env] += objective.batch_size(batch)
                    for muted in (-1, *probed):
                        for index, slot in enumerate(run.slots):
                            slot.alpha = 0.0 if index == muted else alphas[index]
                        totals[env, 1 + muted] += objective.totals(objective.forward(run.host.module, batch), batch[1])
        return totals, examples

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def _snapshot(self) -> None:
        for run in self._runs:
            for learner in run.learners:
                learner.snapshot()

    def _restore(self, envs: Tensor) -> None:
        for env in envs.nonzero().flatten().tolist():
            for learner in self._runs[env].learners:
                learner.restore()

    def _copy_host(self, env: int) -> nn.Module:
        return self._runs[env].bare_copy()

    def _copy_seed(self, seeds: Seeds, env: int, slot: int) -> Seed:
        learner = self._runs[env].slots[slot].seed
        assert learner is not None and isinstance(learner.module, Seed)
        return copy.deepcopy(learner.module)


def _weights(slot: _Slot, zero: Tensor) -> Tensor:
    return nn.utils.parameters_to_vector(slot.seed.parameters).detach() if slot.seed else zero
