"""Refusing a config that cannot fit in memory, before anything is allocated."""

from contextlib import suppress
from pathlib import Path

import psutil

from esper.common.errors import EsperError
from esper.config.schema import GrowthConfig
from esper.growth.catalog import Catalog

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_memory(config: GrowthConfig, catalog: Catalog | None = None, host_parameters: int = 0) -> None:
    """The estimate errs low, so that nothing which could run is refused. It grows once the host is known."""
    env = config.env
    per_env = env.episode_length * (2000 + 2000 * config.slots.count)  # observations, history and their replay
    needed = 8 * env.batch_size * (env.batches_per_step or 1)  # a step's example indices
    if catalog is not None and env.device == "cpu":
        per_env += host_parameters * (4 if env.freeze_host else 24)  # weights and Adam's moments, and their snapshot
        needed += 16 * env.batch_size * sum(site.size for site in catalog.sites)
    needed += env.num_envs * per_env // config.trainer.num_nodes
    available = psutil.virtual_memory().total
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            available = min(available, int(Path(path).read_text()))
    if needed > available:
        raise EsperError(
            f"This config needs at least {needed / 2**30:,.1f} GiB of memory, and there are {available / 2**30:,.1f}. "
            f"Lower env.num_envs ({env.num_envs}), env.episode_length ({env.episode_length}) or the batch sizes."
        )
