"""What the Hydra commands share. Like `config`, it must not import torch."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import OmegaConf

# Keeps apart the folders of runs that start in the same second.
OmegaConf.register_new_resolver("token", lambda: secrets.token_hex(3), use_cache=True, replace=True)


@dataclass(frozen=True)
class Job:
    """One run of a command."""

    folder: Path
    name: str
    group: str  # shared by the jobs of a sweep
    choices: dict[str, str]  # the option taken in each config group

    @classmethod
    def current(cls) -> Self:
        hydra = HydraConfig.get()
        folder = Path(hydra.runtime.output_dir)
        group = (folder.parent if hydra.mode == RunMode.MULTIRUN else folder).name
        return cls(folder, " ".join(hydra.overrides.task) or "default", group, dict(hydra.runtime.choices))
