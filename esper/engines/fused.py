"""The fused engine: a cohort of hosts, and all their seeds, trained in batched calls."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.engines.base import TorchEngine, minibatches
from esper.engines.fused_slot import FusedJoin, Join, branches_of, in_run_order, joins_of
from esper.engines.layouts import from_rows, stack_inputs, to_rows
from esper.engines.packing import Member, Pack, Table
from esper.engines.stacking import Stacked
from esper.growth.blends import Seed
from esper.growth.catalog import Catalog
from esper.growth.isolation import LEAK
from esper.growth.reports import Seeds, Training
from esper.growth.sensors import Tap
from esper.growth.sites import Role
from esper.growth.wiring import Branch, splice
from esper.tasks.base import Instance, Split, Task
from esper.user.batches import Batch


class FusedEngine(TorchEngine):
    def __init__(self, task: Task, catalog: Catalog, dtype: torch.dtype, cohort_size: int) -> None:
        super().__init__(task, lambda _: catalog, dtype)
        self.catalog = catalog
        self.cohort_size = cohort_size
        template = task.build_host(task.architectures()[0])
        self._host = Stacked(template, [site.name for site in catalog.sites])
        self._host_lr = task.build_optimizer(list(template.parameters())).defaults["lr"]
        self._like = torch.zeros((), dtype=dtype, device=self.device)
        # Seeds of the input and the width need each env's own copy of the input.
        self._shares_input = self._host.shares_input and all(site.role is Role.FEATURES for site in catalog.sites)
        self._slots: list[list[Join]] = []
        self._columns = self._host.size
        for slot, site in enumerate(catalog.sites):
            self._slots.append(joins_of(catalog, slot, self._columns, self.device))
            self._columns = self._slots[-1][-1].end_column
            splice(self._host.module, site, partial(self._hook, slot))
        self._joins = in_run_order(self._slots, template, task.example_batch()[0][:2])
        self._at_join: Callable[[Join, Tensor, Tensor | None], Tensor]

    def _hook(self, slot: int, features: Tensor, branch: Branch | None = None) -> Tensor:
        number, source = branch or (0, None)
        return self._at_join(self._slots[slot][number], features, source)

    def _build_hosts(self) -> None:
        envs, size = len(self.instances), self._host.size
        self._table = table = Table(
            values=torch.zeros(3, envs, self._columns, device=self.device),
            steps=torch.zeros(envs, 1 + len(self._slots), device=self.device),
            frozen=torch.zeros(envs, self._columns, dtype=torch.bool, device=self.device),
        )
        self._planted = self._isolated_widenings = torch.full((envs, len(self._slots)), -1)  # blueprints
        flat = {instance: self._host.flatten(self.task.build_host(instance)) for instance in set(self.instances)}
        for env, instance in enumerate(self.instances):
            table.values[0, env, :size], table.frozen[env, :size] = flat[instance]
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
            self._plant(seeds, env, slot)
        self._planted = seeds.blueprint.clone()
        widens = torch.tensor([site.role is Role.WIDTH for site in self.catalog.sites])
        isolated = torch.where(widens & (seeds.alpha == 0), seeds.blueprint, -1)
        for env, slot in (isolated != self._isolated_widenings).nonzero().tolist():
            self._isolate_widening(env, slot, int(isolated[env, slot]))
        self._isolated_widenings = isolated

    def _new_seed(self, seeds: Seeds, env: int, slot: int) -> Seed:
        blueprint, blend = int(seeds.blueprint[env, slot]), int(seeds.blend[env, slot])
        return self.catalog.build(slot, blueprint, blend, self.instances[env].seed).to(self.device)

    def _plant(self, seeds: Seeds, env: int, slot: int) -> None:
        self._reset_adam(env, slot)
        if seeds.blueprint[env, slot] >= 0:
            for stacked, module, column in self._parts_of(self._new_seed(seeds, env, slot), seeds, env, slot):
                self._table.values[0, env, column : column + stacked.size] = stacked.flatten(module)[0]

    def _parts_of(self, seed: Seed, seeds: Seeds, env: int, slot: int) -> Iterator[tuple[Stacked, nn.Module, int]]:
        """Each of the seed's modules, between its stacked form and its column in the table."""
        for join, body in zip(self._slots[slot], branches_of(seed.body, self.catalog.sites[slot]), strict=True):
            yield join.bodies[int(seeds.blueprint[env, slot])], body, join.body_column
            if join.blends:
                yield join.blends[int(seeds.blend[env, slot])], seed.blend, join.blend_column

    def _isolate_widening(self, env: int, slot: int, blueprint: int) -> None:
        """Only its output layers learn, until a `blueprint` of -1 ends the isolation and starts Adam afresh."""
        for join in self._slots[slot]:
            self._table.frozen[env, join.body_column : join.blend_column] = join.hidden.get(blueprint, False)
        if blueprint < 0:
            self._reset_adam(env, slot)

    def _reset_adam(self, env: int, slot: int) -> None:
        joins = self._slots[slot]
        self._table.values[1:, env, joins[0].body_column : joins[-1].end_column] = 0
        self._table.steps[env, 1 + slot] = 0

    def _batches(self, envs: Tensor, read: Callable[[Instance], Iterable[Batch]]) -> Iterator[tuple[Tensor, Tensor]]:
        """Stacked inputs, and targets as `[env, example]`. Envs on one instance share one read."""
        instances = [self.instances[env] for env in envs.tolist()]
        distinct = {instance: number for number, instance in enumerate(dict.fromkeys(instances))}
        source = torch.tensor([distinct[instance] for instance in instances], device=self.device)
        feeds = source[:: math.gcd(*_run_lengths(instances))] if self._shares_input else source
        for batches in zip(*map(read, distinct), strict=True):
            inputs = stack_inputs([inputs.to(self.dtype) for inputs, _ in batches], feeds)
            yield inputs, torch.stack([targets for _, targets in batches]).index_select(0, source)

    def _train(self, seeds: Seeds, step: int, learn: bool) -> Training:
        self._host.module.train(not self.config.freeze_host)
        return Training.cat([self._train_cohort(seeds, envs, step, learn) for envs in self._cohorts])

    def _train_cohort(self, seeds: Seeds, envs: Tensor, step: int, learn: bool) -> Training:
        config, count = self.config, len(envs)
        rows = slice(int(envs[0]), int(envs[-1]) + 1)
        planted = seeds.blueprint[envs] >= 0
        fused = {join: FusedJoin(join, seeds, envs, planted[:, join.slot], self._like) for join in self._joins}
        members = [member for each in fused.values() for member in each.members]
        for member in members:
            member.stacked.module.train()
        host = Member(self._host, envs, column=0, owner=0, learns=not config.freeze_host)
        pack = Pack(self._table, rows, [host, *members], self.dtype)
        seed_lr = self.task.config.task.seed_lr * seeds.lr_scale[rows]
        lr = F.pad(seed_lr, (1, 0), value=self._host_lr).to(self.device)
        limits = [config.host_grad_clip or math.inf, *[config.seed_grad_clip] * len(self._slots)]
        clip = torch.tensor(limits, device=self.device)
        taps: list[Tap] = []

        def at_join(join: Join, features: Tensor, source: Tensor | None) -> Tensor:
            grow = partial(fused[join].grow, source=source, leak=LEAK[config.isolation], penalty=config.output_penalty)
            if taps and join.is_watched:
                return taps[join.slot].around(features, partial(grow, tap=taps[join.slot]))
            return grow(features)

        self._at_join = at_join
        losses, norms, examples, right = [], [], 0, torch.zeros(count, device=self.device)
        batches = self._batches(envs, lambda instance: self.task.train_batches(instance, step))
        factors = self.task.lr_factors(step)
        for ((inputs, targets), is_last), factor in zip(minibatches(batches, learn), factors, strict=False):
            if is_last:
                taps.extend(Tap(partial(_for_sensors, count, site.width)) for site in self.catalog.sites)
            logits = _by_row(self._host.module(inputs), count)
            loss = F.cross_entropy(logits, targets, reduction="none").mean(1)
            gradient = pack.gradient(loss.sum(), also=[tap.entry for tap in taps if tap.entry is not None])
            norms.append(pack.sum_by_owner(gradient.square()).sqrt())
            losses.append(loss.detach())
            examples += len(inputs)
            right += (logits.detach().max(1).indices == targets).sum(1)
            if learn:
                pack.update(gradient, norms[-1], clip, lr * factor)
        if learn:
            pack.store()
            self._saved_values.append((pack.index, pack.before))
        return Training(
            losses=torch.stack(losses, 1),
            seed_norms=torch.stack(norms, 2)[:, 1:],
            movement=pack.movement()[:, 1:],
            sensors=torch.stack([tap.read(config.output_penalty) for tap in taps], 1),
            examples=torch.full((count,), examples),
            accuracy=100 * right / examples,
        )

    def _evaluate(self, seeds: Seeds, split: Split) -> tuple[Tensor, Tensor]:
        self._host.module.eval()
        totals = torch.zeros(len(self.instances), 1 + len(self._slots), 3, device=self.device)
        examples = [self._evaluate_cohort(seeds, envs, split, totals) for envs in self._cohorts]
        return totals, torch.cat(examples)

    def _evaluate_cohort(self, seeds: Seeds, envs: Tensor, split: Split, totals: Tensor) -> Tensor:
        """Each probed slot forks a row that skips its seed, so all that lies before the slot is computed once.

        The rows for the input and the width are there from the start, where no skip connection can miss them.
        """
        weights = self._table.values[0]
        row_envs, columns = envs, torch.zeros_like(envs)

        def add_rows_without(slot: int) -> Tensor:
            nonlocal row_envs, columns
            probed = seeds.probe[envs, slot].nonzero().flatten()
            row_envs = torch.cat([row_envs, envs[probed]])
            columns = torch.cat([columns, torch.full_like(probed, 1 + slot)])
            return probed

        for slot, site in enumerate(self.catalog.sites):
            if site.role is not Role.FEATURES:
                add_rows_without(slot)
        first_envs, fused, forks = row_envs, {}, {}
        for join in self._joins:
            runs = (seeds.alpha[row_envs, join.slot] > 0) & (columns != 1 + join.slot)
            fused[join] = FusedJoin(join, seeds, row_envs, runs, self._like)
            for member in fused[join].members:
                vectors = weights[member.envs, member.column : member.column + member.stacked.size]
                member.stacked.module.eval()
                member.stacked.bind(member.stacked.from_rows(vectors, self.dtype))
            if join.site.role is Role.FEATURES and len(probed := add_rows_without(join.slot)):
                forks[join] = probed.to(self.device)
        every_env, column = row_envs.to(self.device), columns.to(self.device)
        host_tensors = self._host.from_rows(weights[every_env, : self._host.size], self.dtype)

        def bind_host(rows: int) -> None:
            self._host.bind(tensor[: len(tensor) // len(every_env) * rows] for tensor in host_tensors)

        def at_join(join: Join, features: Tensor, source: Tensor | None) -> Tensor:
            grown, rows = fused[join].grow(features, source), fused[join].total
            if join not in forks:
                return grown
            bind_host(rows + len(forks[join]))
            both = [to_rows(grown, rows), to_rows(features, rows).index_select(0, forks[join])]
            return from_rows(torch.cat(both), len(features), features.shape[2:])

        self._at_join = at_join
        examples, in_cohort = 0, every_env - int(envs[0])
        for inputs, targets in self._batches(first_envs, lambda instance: self.task.eval_batches(instance, split)):
            bind_host(len(first_envs))
            logits, targets = _by_row(self._host.module(inputs), len(every_env)), targets[in_cohort]
            loss = F.cross_entropy(logits, targets, reduction="none").sum(1)
            hits = (logits.max(1).indices == targets).sum(1)
            totals[every_env, column] += torch.stack([loss, hits, torch.full_like(hits, len(inputs))], 1)
            examples += len(inputs)
        return torch.full((len(envs),), examples)

    def _snapshot(self) -> None:
        """Only what is packed can change, which is a small part of a table with room for every blueprint."""
        self._saved_steps = self._table.steps.clone()
        self._saved_values: list[tuple[Tensor, Tensor]] = []

    def _restore(self, envs: Tensor) -> None:
        self._table.steps[envs] = self._saved_steps[envs]
        for index, values in self._saved_values:
            chosen = envs.to(self.device)[index // self._columns]
            self._table.values.flatten(1)[:, index[chosen]] = values[:, chosen]

    def _copy_host(self, env: int) -> nn.Module:
        host = self.task.build_host(self.instances[env])
        self._host.unflatten(self._table.values[0, env], host)
        return host

    def _copy_seed(self, seeds: Seeds, env: int, slot: int) -> Seed:
        seed = self._new_seed(seeds, env, slot)
        for stacked, module, column in self._parts_of(seed, seeds, env, slot):
            stacked.unflatten(self._table.values[0, env, column:], module)
        return seed


def _run_lengths(instances: list[Instance]) -> list[int]:
    return [len(list(run)) for _, run in groupby(instances)]


def _by_row(logits: Tensor, rows: int) -> Tensor:
    """`[row, class, example]`."""
    return logits.T.reshape(rows, -1, len(logits)).float()


def _for_sensors(envs: int, width: int, features: Tensor) -> Tensor:
    return features.reshape(len(features), envs, width, -1).permute(1, 2, 3, 0)
