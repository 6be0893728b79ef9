"""The compiled engine: each env is a job for the kernels, so no two need be alike, and threads share them out.

Envs on one instance share a host, which trains once, until their seeds first differ.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import chain, zip_longest

import torch
from torch import Tensor, nn

from esper.common.randomness import seeded
from esper.compiled.design import Design, Held
from esper.compiled.host import CompiledHost, Examples, Job, Readings, run_jobs
from esper.compiled.library import load_kernels
from esper.compiled.weights import Weights, scheduled, seed_group
from esper.engines.base import LocalEngine, validation_of
from esper.growth.blends import Seed
from esper.growth.reports import Report, Seeds
from esper.tasks.base import IndexedTask, Instance, Split

_KEPT = 2**18  # input values that are held from step to step, for each instance
Load = list[Callable[[int], Job]]  # examples in memory; each function makes one env's job on some of them


class CompiledEngine(LocalEngine):
    task: IndexedTask

    def __init__(self, task: IndexedTask, design_of: Callable[[Instance], Design], threads: int) -> None:
        super().__init__(task, lambda instance: design_of(instance).catalog)
        self._design_of, self._threads = design_of, threads
        self._pool = ThreadPoolExecutor(threads, "esper-env")
        host_group = task.build_optimizer([nn.Parameter(torch.zeros(1))]).param_groups[0]
        self._groups = host_group, seed_group(task.config.task.seed_lr)
        load_kernels()

    def close(self) -> None:
        super().close()
        self._pool.shutdown()

    def _build_hosts(self) -> None:
        self._new_seeds: dict[tuple[Instance, int, int, int], Weights] = {}
        self._monitored: dict[Instance, Examples] = {}
        firsts: dict[Instance, int] = {}
        self._leads = [firsts.setdefault(instance, env) for env, instance in enumerate(self.instances)]
        self._hosts: dict[int, CompiledHost] = {}  # each under its lead: the first of the envs that share it
        for instance, env in firsts.items():
            design = self._design_of(instance)
            weights = Weights(design.layout, self.task.build_host(instance))
            self._hosts[env] = CompiledHost(design, weights, self.config.host_grad_clip)

    def part(self, *columns: Tensor) -> None:
        """Give a copy of their host to the envs that differ from their lead in any of these."""
        if len(self._hosts) == len(self._leads):
            return
        rows = torch.column_stack([column.double() for column in columns]).tolist()
        firsts: dict[Hashable, int] = {}
        for env, (lead, row) in enumerate(zip(self._leads, rows, strict=True)):
            self._leads[env] = firsts.setdefault((lead, *row), env)
            if self._leads[env] not in self._hosts:
                self._hosts[env] = self._hosts[lead].copy()

    def _match(self, seeds: Seeds) -> None:
        self.part(*vars(seeds).values())
        columns = (column.tolist() for column in (seeds.blueprint, seeds.blend, seeds.alpha, seeds.lr_scale))
        rows = list(zip(*columns, strict=True))
        for env, host in self._hosts.items():
            instance = self.instances[env]
            for slot, (blueprint, blend, alpha, lr_scale) in enumerate(zip(*rows[env], strict=True)):
                # A slot stays empty for a step or more between two seeds, so equal blueprints mean the same seed.
                if blueprint < 0:
                    host.plant(slot, None, None)
                elif (held := host.held[slot]) is None or held.blueprint != blueprint:
                    host.plant(slot, Held(blueprint, blend, False), self._new_weights(instance, slot, blueprint, blend))
                host.set_alpha(slot, alpha, lr_scale)

    def _new_weights(self, instance: Instance, slot: int, blueprint: int, blend: int) -> Weights:
        key, design = (instance, slot, blueprint, blend), self._design_of(instance)
        if key not in self._new_seeds:
            seed = design.catalog.build(slot, blueprint, blend, instance.seed)
            self._new_seeds[key] = Weights(design.seed(slot, blueprint, blend).layout, seed)
        return self._new_seeds[key].copy()

    def _report(self, seeds: Seeds, step: int, split: Split, learn: bool) -> Report:
        factors, probes = self.task.lr_factors(step), seeds.probe.tolist()
        readings = Readings(len(probes), len(probes[0]), len(factors) if learn else 1)
        trained, validated = [0] * len(probes), [0] * len(probes)

        def training(instance: Instance) -> Iterator[Load]:
            source, indices = self.task.train_rows(instance, step)
            indices, scale = indices[: readings.minibatches.shape[1]], self.task.rate_scale(instance)
            settings = [scheduled([group], [scale * f for f in factors]) for group in self._groups] if learn else None
            at_once = max(self._examples_at_once(instance) // indices.shape[1], 1)

            def job(examples: Examples, first: int, env: int) -> Job:
                trained[env] += examples.indices.size
                return self._hosts[env].training_job(examples, settings, readings, env, first)

            for first in range(0, len(indices), at_once):
                rows = indices[first : first + at_once]
                with seeded(instance.seed, "train", step, *[first] * bool(first)):
                    examples = Examples.of(source.take(rows.flatten()), len(rows))
                yield [partial(job, examples, first)]

        def loads(instance: Instance) -> Iterator[Load]:
            """The last of the training goes with the first of the validation, so most steps are a single call."""
            validation, held = self._validation(instance, split, probes, readings, validated), Load()
            for load in training(instance):
                yield held
                held = load
            yield held + next(validation)
            yield from validation

        self._run(loads)
        for env, host in self._hosts.items() if learn else ():
            readings.movement[env] = host.movement()
        of_leads = readings.training(torch.tensor(trained), self.config.output_penalty)
        return Report(of_leads[torch.tensor(self._leads)], validation_of(seeds, *self._totals(readings, validated)))

    def _evaluate(self, seeds: Seeds, split: Split) -> tuple[Tensor, Tensor]:
        self.part(seeds.probe)
        probes = seeds.probe.tolist()
        readings, validated = Readings(len(probes), len(probes[0]), 0), [0] * len(probes)
        self._run(lambda instance: self._validation(instance, split, probes, readings, validated))
        return self._totals(readings, validated)

    def _totals(self, readings: Readings, counts: list[int]) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(readings.totals[self._leads]).float(), torch.tensor([counts[e] for e in self._leads])

    def _validation(
        self, instance: Instance, split: Split, probes: list[list[bool]], readings: Readings, counts: list[int]
    ) -> Iterator[Load]:
        def job(examples: Examples, env: int) -> Job:
            counts[env] += examples.indices.size
            return self._hosts[env].validation_job(examples, probes[env], readings, env)

        if split == "monitor" and instance in self._monitored:
            yield [partial(job, self._monitored[instance])]
            return
        source, indices = self.task.eval_rows(instance, split)
        for number, rows in enumerate(indices.split(self._examples_at_once(instance))):
            with seeded(instance.seed, "evaluate", *[number] * bool(number)):
                examples = Examples.of(source.take(rows))
            if split == "monitor" and len(rows) == len(indices) and examples.inputs.size <= _KEPT:
                self._monitored[instance] = examples
            yield [partial(job, examples)]

    def _examples_at_once(self, instance: Instance) -> int:
        return self._design_of(instance).examples_at_once

    def _run(self, loads: Callable[[Instance], Iterator[Load]]) -> None:
        """This thread reads the data, as a Dataset may draw on the global RNGs, a little ahead of the others."""
        envs_on: dict[Instance, list[int]] = defaultdict(list)
        for env in self._hosts:
            envs_on[self.instances[env]].append(env)
        instances, threads = list(envs_on), min(self._threads, len(self._hosts))
        latest: dict[int, Future[None]] = {}
        under_way: deque[list[Future[None]]] = deque()
        try:
            for start in range(0, len(instances), threads):
                wave = instances[start : start + threads]
                for instance, load in chain.from_iterable(
                    zip(wave, each, strict=True) for each in zip_longest(*map(loads, wave))
                ):
                    for env in envs_on[instance] if load else ():
                        if threads == 1:
                            run_jobs([make(env) for make in load])
                            continue
                        if env in latest:
                            latest[env].result()
                        latest[env] = self._pool.submit(run_jobs, [make(env) for make in load])
                    if load and threads > 1:
                        under_way.append([latest[env] for env in envs_on[instance]])
                    if len(under_way) > 4 * threads:
                        wait(under_way.popleft())
        finally:
            for future in latest.values():
                future.result()

    def _snapshot(self) -> None:
        for host in self._hosts.values():
            host.snapshot()

    def _restore(self, envs: Tensor) -> None:
        self.part(envs)
        for env in self._hosts.keys() & envs.nonzero().flatten().tolist():
            self._hosts[env].restore()

    def _copy_host(self, env: int) -> nn.Module:
        host = self.task.build_host(self.instances[env])
        self._hosts[self._leads[env]].write(0, host)
        return host

    def _copy_seed(self, seeds: Seeds, env: int, slot: int) -> Seed:
        host = self._hosts[self._leads[env]]
        seed = host.design.catalog.build(slot, int(seeds.blueprint[env, slot]), int(seeds.blend[env, slot]), 0)
        host.write(1 + slot, seed)
        return seed
