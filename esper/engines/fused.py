"""The fused engine: a cohort of hosts, and all their seeds, trained in batched calls."""

import gc
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.common.randomness import seeded
from esper.engines.base import LocalEngine, minibatches
from esper.engines.fused_slot import FusedSlot, SlotModules
from esper.engines.layouts import from_rows, stack_inputs, to_rows
from esper.engines.packing import Member, Pack, Table
from esper.engines.stacking import Stacked
from esper.growth.blends import BLENDS, Seed
from esper.growth.catalog import Catalog
from esper.growth.isolation import LEAK
from esper.growth.reports import Seeds, Training
from esper.growth.sensors import Tap
from esper.lifecycle.actions import CHOICES
from esper.tasks.base import Instance, Split, Task
from esper.user.batches import Batch


class FusedEngine(LocalEngine):
    def __init__(self, task: Task, catalog: Catalog, dtype: torch.dtype, cohort_size: int) -> None:
        super().__init__(task, catalog, dtype)
        self.cohort_size = cohort_size
        template = task.build_host(task.architectures()[0])
        self._host = Stacked(template, [site.name for site in catalog.sites])
        self._host_lr = task.build_optimizer(list(template.parameters())).defaults["lr"]
        self._like = torch.zeros((), dtype=dtype, device=self.device)
        self._slots: list[SlotModules] = []
        column = self._host.size
        for slot, site in enumerate(catalog.sites):
            with seeded("template"):
                offered = catalog.fits[slot].nonzero().flatten().tolist()
                bodies = {index: Stacked(catalog.blueprints[index].build(site)) for index in offered}
                blends = [Stacked(BLENDS[blend](site)) for blend in CHOICES["blend"]]
            blend_column = column + max((body.size for body in bodies.values()), default=0)
            end = blend_column + max(blend.size for blend in blends)
            self._slots.append(SlotModules(site, slot, bodies, blends, column, blend_column, end))
            self._host.module.get_submodule(site.name).register_forward_hook(partial(self._hook, slot))
            column = end
        self._at_slot: Callable[[int, Tensor], Tensor]

    def _hook(self, slot: int, module: nn.Module, inputs: Any, features: Tensor) -> Tensor:
        return self._at_slot(slot, features)

    def _build_hosts(self) -> None:
        envs, size = len(self.instances), self._host.size
        self._table = Table(
            torch.zeros(3, envs, self._slots[-1].end_column, device=self.device),
            torch.zeros(envs, 1 + len(self._slots), device=self.device),
        )
        self._planted = torch.full((envs, len(self._slots)), -1)
        self._trainable = torch.ones_like(self._table.values[0])
        flat = {instance: self._host.flatten(self.task.build_host(instance)) for instance in set(self.instances)}
        for env, instance in enumerate(self.instances):
            self._table.values[0, env, :size], self._trainable[env, :size] = flat[instance]
        # Cohorts keep the envs of an instance together, unless there are too many of them.
        runs = torch.arange(envs).split(_run_lengths(self.instances))
        pieces = [piece for run in runs for piece in run.tensor_split(self._cohort_count(len(run)))]
        bundles = torch.arange(len(pieces)).tensor_split(min(self._cohort_count(envs), len(pieces)))
        self._cohorts = [torch.cat([pieces[piece] for piece in bundle]) for bundle in bundles]

    def _cohort_count(self, envs: int) -> int:
        return max(round(envs / self.cohort_size), 1)

    def _match(self, seeds: Seeds) -> None:
        # A slot stays empty for a step or more between two seeds, so equal blueprints mean the same seed.
        for env, slot in (seeds.blueprint != self._planted).nonzero().tolist():
            self._plant(env, slot, self._new_seed(seeds, env, slot) if seeds.blueprint[env, slot] >= 0 else None)
        self._planted = seeds.blueprint.clone()

    def _new_seed(self, seeds: Seeds, env: int, slot: int) -> Seed:
        blueprint, blend = int(seeds.blueprint[env, slot]), int(seeds.blend[env, slot])
        return self.catalog.build(slot, blueprint, blend, self.instances[env].seed).to(self.device)

    def _plant(self, env: int, slot: int, seed: Seed | None) -> None:
        modules = self._slots[slot]
        self._table.values[:, env, modules.body_column : modules.end_column] = 0
        self._table.steps[env, 1 + slot] = 0
        if seed is not None:
            for module, column in ((seed.body, modules.body_column), (seed.blend, modules.blend_column)):
                tensors = [t.flatten() for t in module.state_dict().values() if t.is_floating_point()]
                if tensors:
                    vector = torch.cat(tensors)
                    self._table.values[0, env, column : column + len(vector)] = vector

    def _batches(self, envs: Tensor, read: Callable[[Instance], Iterable[Batch]]) -> Iterator[tuple[Tensor, Tensor]]:
        """Stacked inputs, and targets as `[env, example]`. Envs on one instance share one read."""
        instances = [self.instances[env] for env in envs.tolist()]
        distinct = {instance: number for number, instance in enumerate(dict.fromkeys(instances))}
        source = torch.tensor([distinct[instance] for instance in instances], device=self.device)
        feeds = source[:: math.gcd(*_run_lengths(instances))] if self._host.shares_input else source
        for batches in zip(*map(read, distinct), strict=True):
            inputs = stack_inputs([inputs.to(self.dtype) for inputs, _ in batches], feeds)
            yield inputs, torch.stack([targets for _, targets in batches]).index_select(0, source)

    def _train(self, seeds: Seeds, step: int, learn: bool) -> Training:
        self._host.module.train(not self.config.freeze_host)
        with _collector_paused():
            return Training.cat([self._train_cohort(seeds, envs, step, learn) for envs in self._cohorts])

    def _train_cohort(self, seeds: Seeds, envs: Tensor, step: int, learn: bool) -> Training:
        config, count = self.config, len(envs)
        rows = slice(int(envs[0]), int(envs[-1]) + 1)
        slots = [FusedSlot(m, seeds, envs, seeds.blueprint[envs, m.index] >= 0, self._like) for m in self._slots]
        members = [member for slot in slots for member in (*slot.bodies, *slot.blends)]
        for member in members:
            member.stacked.module.train()
        host = Member(self._host, envs, column=0, owner=0, learns=not config.freeze_host)
        pack = Pack(self._table, rows, [host, *members], self.dtype)
        trainable = self._trainable.view(-1)[pack.index[: pack.learned]]
        seed_lr = self.task.config.task.seed_lr * seeds.lr_scale[rows]
        lr = F.pad(seed_lr, (1, 0), value=self._host_lr).to(self.device)
        clip = torch.tensor([config.host_grad_clip or math.inf, *[config.seed_grad_clip] * len(slots)]).to(self.device)
        taps: list[Tap] = []

        def at_slot(slot: int, features: Tensor) -> Tensor:
            grow = partial(slots[slot].grow, leak=LEAK[config.isolation], penalty=config.output_penalty)
            return taps[slot].around(features, partial(grow, tap=taps[slot])) if taps else grow(features)

        self._at_slot = at_slot
        losses, norms, examples = [], [], 0
        batches = self._batches(envs, lambda instance: self.task.train_batches(instance, step))
        factors = self.task.lr_factors(step)
        for ((inputs, targets), is_last), factor in zip(minibatches(batches, learn), factors, strict=False):
            if is_last:
                taps.extend(Tap(partial(_for_sensors, count, slot.site.width)) for slot in slots)
            logits = _by_row(self._host.module(inputs), count)
            loss = F.cross_entropy(logits, targets, reduction="none").mean(1)
            gradient = pack.gradient(loss.sum(), also=[tap.entry for tap in taps if tap.entry is not None]).mul_(
                trainable
            )
            norms.append(pack.sum_by_owner(gradient.square()).sqrt())
            losses.append(loss.detach())
            examples += len(inputs)
            if learn:
                pack.update(gradient, norms[-1], clip, lr * factor)
        if learn:
            pack.store()
        return Training(
            losses=torch.stack(losses, 1),
            seed_norms=torch.stack(norms, 2)[:, 1:],
            movement=pack.movement()[:, 1:],
            sensors=torch.stack([tap.read(config.output_penalty) for tap in taps], 1),
            examples=torch.full((count,), examples),
        )

    def _evaluate(self, seeds: Seeds, split: Split) -> tuple[Tensor, Tensor]:
        self._host.module.eval()
        totals = torch.zeros(len(self.instances), 1 + len(self._slots), 3, device=self.device)
        examples = [self._evaluate_cohort(seeds, envs, split, totals) for envs in self._cohorts]
        return totals, torch.cat(examples)

    def _evaluate_cohort(self, seeds: Seeds, envs: Tensor, split: Split, totals: Tensor) -> Tensor:
        """Each probed slot forks a row that skips its seed, so all that lies before the slot is computed once."""
        weights = self._table.values[0]
        row_envs, columns = [envs], [torch.zeros_like(envs)]
        slots, forks = [], []
        for modules in self._slots:
            so_far = torch.cat(row_envs)
            slots.append(FusedSlot(modules, seeds, so_far, seeds.alpha[so_far, modules.index] > 0, self._like))
            for member in (*slots[-1].bodies, *slots[-1].blends):
                member.stacked.module.eval()
                member.stacked.bind(member.stacked.from_rows(weights[member.envs, member.column :], self.dtype))
            fork = seeds.probe[envs, modules.index].nonzero().flatten()
            forks.append(fork.to(self.device))
            row_envs.append(envs[fork])
            columns.append(torch.full_like(fork, 1 + modules.index))
        every_env, column = torch.cat(row_envs).to(self.device), torch.cat(columns).to(self.device)
        host_tensors = self._host.from_rows(weights[every_env, : self._host.size], self.dtype)

        def bind_host(rows: int) -> None:
            self._host.bind(tensor[: len(tensor) // len(every_env) * rows] for tensor in host_tensors)

        def at_slot(slot: int, features: Tensor) -> Tensor:
            grown, rows = slots[slot].grow(features), slots[slot].total
            if not len(forks[slot]):
                return grown
            bind_host(rows + len(forks[slot]))
            both = [to_rows(grown, rows), to_rows(features, rows).index_select(0, forks[slot])]
            return from_rows(torch.cat(both), len(features), features.shape[2:])

        self._at_slot = at_slot
        examples, source = 0, every_env - int(envs[0])
        for inputs, targets in self._batches(envs, lambda instance: self.task.eval_batches(instance, split)):
            bind_host(len(envs))
            logits, targets = _by_row(self._host.module(inputs), len(every_env)), targets[source]
            loss = F.cross_entropy(logits, targets, reduction="none").sum(1)
            hits = (logits.max(1).indices == targets).sum(1)
            totals[every_env, column] += torch.stack([loss, hits, torch.full_like(hits, len(inputs))], 1)
            examples += len(inputs)
        return torch.full((len(envs),), examples)

    def _snapshot(self) -> None:
        self._saved = self._table.clone()

    def _restore(self, envs: Tensor) -> None:
        self._table.values[:, envs] = self._saved.values[:, envs]
        self._table.steps[envs] = self._saved.steps[envs]

    def _copy_host(self, env: int) -> nn.Module:
        host = self.task.build_host(self.instances[env])
        self._host.unflatten(self._table.values[0, env], host)
        return host

    def _copy_seed(self, seeds: Seeds, env: int, slot: int) -> Seed:
        seed, modules, row = self._new_seed(seeds, env, slot), self._slots[slot], self._table.values[0, env]
        modules.bodies[int(seeds.blueprint[env, slot])].unflatten(row[modules.body_column :], seed.body)
        modules.blends[int(seeds.blend[env, slot])].unflatten(row[modules.blend_column :], seed.blend)
        return seed


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A step makes thousands of short-lived tensors and no cycles, so collections would only walk the heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _run_lengths(instances: list[Instance]) -> list[int]:
    return [len(list(run)) for _, run in groupby(instances)]


def _by_row(logits: Tensor, rows: int) -> Tensor:
    """`[row, class, example]`."""
    return logits.T.reshape(rows, -1, len(logits)).float()


def _for_sensors(envs: int, width: int, features: Tensor) -> Tensor:
    return features.reshape(len(features), envs, width, -1).permute(1, 2, 3, 0)
