"""Choosing the engine, its precision and its number of processes."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import loky
import torch

from esper.common.errors import EsperError
from esper.compiled.checking import check_size
from esper.compiled.ops import Unsupported
from esper.engines.architectures import Architectures
from esper.engines.base import Engine
from esper.engines.compilability import Designs
from esper.engines.compiled import CompiledEngine
from esper.engines.fusability import why_unfusable
from esper.engines.fused import FusedEngine
from esper.engines.loop import LoopEngine
from esper.engines.routing import RoutedEngine
from esper.engines.workers import WorkerPool, keep_freed_memory
from esper.tasks.base import IndexedTask, Instance, Task

log = logging.getLogger(__name__)

# Features at all sites of one cohort's minibatch. On a CPU they should stay in cache; a GPU wants large calls.
_COHORT_ELEMENTS = {"cpu": 940_000, "accelerator": 64_000_000}
_MAX_WORKERS = 16  # each holds its own copy of torch and of the data


@dataclass(frozen=True)
class EngineChoice:
    name: str
    why: str
    dtype: torch.dtype
    workers: int
    build: Callable[[], Engine] = field(repr=False)

    def __str__(self) -> str:
        workers = f"{self.workers} {'thread(s)' if self.name == 'compiled' else 'process(es)'}"
        return f"{self.name} engine, {str(self.dtype).removeprefix('torch.')}, {workers}"


def choose_engine(architectures: Architectures) -> EngineChoice:
    """The fastest engine that is right for the task, or for each of its hosts."""
    wanted, passed_over = architectures.task.config.env.engine, []
    for name, choose in (("compiled", _compiled), ("fused", _fused), ("loop", _loop)):
        if wanted not in ("auto", name):
            continue
        try:
            choice = choose(architectures)
        except Unsupported as reason:
            if wanted == name:
                raise _refusal(name, reason) from None
            passed_over.append(f"Not {name}: {reason}.")
        else:
            why = " ".join(passed_over) or ("It is the fastest for a small host." if wanted == "auto" else "")
            return replace(choice, why=why)
    raise AssertionError("the loop engine takes any task")


def _refusal(name: str, reason: Unsupported) -> EsperError:
    return EsperError(f"env.engine={name} cannot be used: {reason}. Use env.engine=auto or loop.")


def _compiled(architectures: Architectures) -> EngineChoice:
    task, config = architectures.task, architectures.task.config.env
    designs = Designs(task, architectures.catalog_of)
    threads = usable_cores() if config.workers == "auto" else config.workers
    assert isinstance(task, IndexedTask)
    build: Callable[[], Engine] = partial(CompiledEngine, task, designs.of, threads)
    routes: dict[int, str] = {}
    reasons: set[str] = set()

    def check(instance: Instance) -> None:
        if config.engine == "auto":
            flops = architectures.of(instance).flops * config.batch_size
            check_size(task.build_host(instance), flops, config.batch_size, usable_cores() / config.num_envs)
        designs.of(instance)

    def route(instance: Instance) -> str:
        if instance.architecture not in routes:
            try:
                check(instance)
                routes[instance.architecture] = "compiled"
            except Unsupported as reason:
                if config.engine == "compiled":
                    raise _refusal("compiled", reason) from None
                if str(reason) not in reasons:
                    log.info("Some hosts train on the loop engine. Not compiled: %s.", reason)
                reasons.add(str(reason))
                routes[instance.architecture] = "loop"
        return routes[instance.architecture]

    for instance in task.architectures():
        (route if task.hosts_differ else check)(instance)
    if task.hosts_differ:
        build = partial(RoutedEngine, route, {"compiled": build, "loop": _loop(architectures).build})
    return EngineChoice("compiled", "", torch.float32, threads, build)


def _fused(architectures: Architectures) -> EngineChoice:
    task, catalog = architectures.task, architectures.first.catalog
    config, on_cpu = task.config.env, task.device.type == "cpu"
    if reason := "the task's hosts differ" if task.hosts_differ else why_unfusable(task, catalog):
        raise Unsupported(reason)
    elements = config.batch_size * sum(site.size for site in catalog.sites)
    cohort_size = max(_COHORT_ELEMENTS["cpu" if on_cpu else "accelerator"] // elements, 1)
    bfloat16_pays = on_cpu and all(len(site.positions) == 2 for site in catalog.sites) and has_native_bfloat16()
    dtype = _dtype(task, bfloat16_pays)
    # A process with only a few small hosts spends its time on overhead that it merely repeats.
    worthwhile = config.num_envs // max(cohort_size // 8, 1)
    return _in_processes("fused", task, dtype, worthwhile, partial(FusedEngine, task, catalog, dtype, cohort_size))


def _loop(architectures: Architectures) -> EngineChoice:
    task, dtype = architectures.task, _dtype(architectures.task, bfloat16_pays=False)
    one = partial(LoopEngine, task, architectures.catalog_of, dtype)
    return _in_processes("loop", task, dtype, task.config.env.num_envs, one)


def _dtype(task: Task, bfloat16_pays: bool) -> torch.dtype:
    precision = task.config.env.precision
    return torch.bfloat16 if (bfloat16_pays if precision == "auto" else precision == "bfloat16") else torch.float32


def _in_processes(
    name: str, task: Task, dtype: torch.dtype, worthwhile: int, one: Callable[[], Engine]
) -> EngineChoice:
    wanted = task.config.env.workers
    workers = wanted if wanted != "auto" else max(min(usable_cores(), worthwhile, _MAX_WORKERS), 1)
    workers = 1 if wanted == "auto" and task.device.type != "cpu" else workers

    def build() -> Engine:
        if name == "fused" or workers > 1:
            keep_freed_memory()
        return WorkerPool(one, workers) if workers > 1 else one()

    return EngineChoice(name, "", dtype, workers, build)


def usable_cores() -> int:
    """Within the CPU affinity, the container's quota and OMP_NUM_THREADS, by which launchers divide a machine."""
    return int(min(loky.cpu_count(), int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1)))


def has_native_bfloat16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
