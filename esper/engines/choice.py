"""Choosing the engine, its precision and its number of processes."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import loky
import torch

from esper.common.errors import EsperError
from esper.engines.base import Engine
from esper.engines.fusability import why_unfusable
from esper.engines.fused import FusedEngine
from esper.engines.loop import LoopEngine
from esper.engines.workers import WorkerPool, keep_freed_memory
from esper.growth.catalog import Catalog
from esper.tasks.base import Task

log = logging.getLogger(__name__)

# Features at all sites of one cohort's minibatch. On a CPU they should stay in cache; a GPU wants large calls.
_COHORT_ELEMENTS = {"cpu": 940_000, "accelerator": 64_000_000}
_MAX_WORKERS = 16  # each holds its own copy of torch and of the data


@dataclass(frozen=True)
class EngineChoice:
    name: str
    dtype: torch.dtype
    workers: int
    cohort_size: int

    def __str__(self) -> str:
        return f"{self.name} engine, {str(self.dtype).removeprefix('torch.')}, {self.workers} process(es)"


def choose_engine(task: Task, catalog: Catalog) -> EngineChoice:
    config, on_cpu = task.config.env, task.device.type == "cpu"
    name = "loop" if config.engine == "loop" else "fused"
    if name == "fused" and (reason := why_unfusable(task, catalog)):
        if config.engine == "fused":
            raise EsperError(f"env.engine=fused cannot be used: {reason}. Use env.engine=auto or loop.")
        log.info("Using the loop engine: %s.", reason)
        name = "loop"
    elements = config.batch_size * sum(site.size for site in catalog.sites)
    cohort_size = max(_COHORT_ELEMENTS["cpu" if on_cpu else "accelerator"] // elements, 1)

    images = all(len(site.positions) == 2 for site in catalog.sites)
    bfloat16_pays = name == "fused" and images and on_cpu and _has_native_bfloat16()
    use_bfloat16 = bfloat16_pays if config.precision == "auto" else config.precision == "bfloat16"

    workers = config.workers
    if workers == "auto":
        # A process with only a few small fused hosts spends its time on overhead that it merely repeats.
        worthwhile = config.num_envs // (max(cohort_size // 8, 1) if name == "fused" else 1)
        workers = max(min(usable_cores(), worthwhile, _MAX_WORKERS), 1) if on_cpu else 1
    return EngineChoice(name, torch.bfloat16 if use_bfloat16 else torch.float32, workers, cohort_size)


def usable_cores() -> int:
    """Within the CPU affinity, the container's quota and OMP_NUM_THREADS, by which launchers divide a machine."""
    return int(min(loky.cpu_count(), int(os.environ.get("OMP_NUM_THREADS") or os.cpu_count() or 1)))


def _has_native_bfloat16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def build_engine(task: Task, catalog: Catalog, choice: EngineChoice) -> Engine:
    build: Callable[[], Engine] = partial(LoopEngine, task, catalog, choice.dtype)
    if choice.name == "fused":
        build = partial(FusedEngine, task, catalog, choice.dtype, choice.cohort_size)
    if choice.name == "fused" or choice.workers > 1:
        keep_freed_memory()
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    return WorkerPool(build, choice.workers) if choice.workers > 1 else build()
