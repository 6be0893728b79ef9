"""Choosing the engine, its precision and its number of processes."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import loky
import torch

from esper.common.errors import EsperError
from esper.compiled.checking import check_size
from esper.compiled.ops import Unsupported
from esper.engines.base import Engine
from esper.engines.compilability import lower_task
from esper.engines.compiled import CompiledEngine
from esper.engines.fusability import why_unfusable
from esper.engines.fused import FusedEngine
from esper.engines.loop import LoopEngine
from esper.engines.workers import WorkerPool, keep_freed_memory
from esper.growth.catalog import Catalog
from esper.tasks.base import IndexedTask, Task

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


def choose_engine(task: Task, catalogs: Sequence[Catalog], host_flops: Sequence[float]) -> EngineChoice:
    """The fastest engine that is right for the task. `host_flops` are each architecture's, for one example."""
    wanted, passed_over = task.config.env.engine, []
    for name, choose in (("compiled", _compiled), ("fused", _fused), ("loop", _loop)):
        if wanted not in ("auto", name):
            continue
        try:
            if wanted == "auto" and name == "compiled":
                _check_size(task, host_flops)
            choice = choose(task, catalogs)
        except Unsupported as reason:
            if wanted == name:
                raise EsperError(f"env.engine={name} cannot be used: {reason}. Use env.engine=auto or loop.") from None
            passed_over.append(f"Not {name}: {reason}.")
        else:
            why = " ".join(passed_over) or ("It is the fastest for a small host." if wanted == "auto" else "")
            return replace(choice, why=why)
    raise AssertionError("the loop engine takes any task")


def _check_size(task: Task, host_flops: Sequence[float]) -> None:
    """Of the middle host, as one engine serves them all."""
    config, middle = task.config.env, sorted(range(len(host_flops)), key=host_flops.__getitem__)[len(host_flops) // 2]
    host = task.build_host(task.architectures()[middle])
    check_size(host, host_flops[middle] * config.batch_size, usable_cores() / config.num_envs)


def _compiled(task: Task, catalogs: Sequence[Catalog]) -> EngineChoice:
    designs, workers = lower_task(task, catalogs), task.config.env.workers
    assert isinstance(task, IndexedTask)
    threads = usable_cores() if workers == "auto" else workers
    return EngineChoice("compiled", "", torch.float32, threads, partial(CompiledEngine, task, designs, threads))


def _fused(task: Task, catalogs: Sequence[Catalog]) -> EngineChoice:
    catalog, config, on_cpu = catalogs[0], task.config.env, task.device.type == "cpu"
    if reason := "the task's hosts differ" if task.hosts_differ else why_unfusable(task, catalog):
        raise Unsupported(reason)
    elements = config.batch_size * sum(site.size for site in catalog.sites)
    cohort_size = max(_COHORT_ELEMENTS["cpu" if on_cpu else "accelerator"] // elements, 1)
    bfloat16_pays = on_cpu and all(len(site.positions) == 2 for site in catalog.sites) and has_native_bfloat16()
    dtype = _dtype(task, bfloat16_pays)
    # A process with only a few small hosts spends its time on overhead that it merely repeats.
    worthwhile = config.num_envs // max(cohort_size // 8, 1)
    return _in_processes("fused", task, dtype, worthwhile, partial(FusedEngine, task, catalog, dtype, cohort_size))


def _loop(task: Task, catalogs: Sequence[Catalog]) -> EngineChoice:
    dtype = _dtype(task, bfloat16_pays=False)
    return _in_processes("loop", task, dtype, task.config.env.num_envs, partial(LoopEngine, task, catalogs, dtype))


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
