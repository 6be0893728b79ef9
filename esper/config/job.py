"""One run of a command, and its folder."""

import os
import re
import secrets
import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import OmegaConf

from esper.common.errors import EsperError
from esper.common.signals import Interrupted

CHECKPOINT = Path("checkpoints", "last.ckpt")


def is_first_rank() -> bool:
    """Only it keeps files."""
    return os.environ.get("RANK", "0") == "0" or "LOCAL_RANK" not in os.environ


def _home_of(checkpoint: Path) -> Path | None:
    """The run folder that a checkpoint lies in, if any."""
    folder = checkpoint.resolve().parent.parent
    return folder if checkpoint.is_file() and (folder / ".hydra").is_dir() else None


def _run_folder(resume: str | None, fresh: str) -> str:
    if not is_first_rank():
        return tempfile.mkdtemp(prefix="esper-rank-")
    return str((resume and _home_of(Path(resume))) or fresh)


def _config_folder(output_dir: str) -> str:
    """Hydra writes before Esper runs, and must not replace the config of the run that a folder came from."""
    return f".hydra/again-{secrets.token_hex(3)}" if Path(output_dir, ".hydra").exists() else ".hydra"


# The token keeps apart the folders of runs that start in the same second.
OmegaConf.register_new_resolver("token", lambda: secrets.token_hex(3), use_cache=True, replace=True)
OmegaConf.register_new_resolver("run_folder", _run_folder, use_cache=True, replace=True)
OmegaConf.register_new_resolver("config_folder", _config_folder, replace=True)


@dataclass(frozen=True)
class Job:
    """One run of a command."""

    folder: Path
    overrides: list[str] = field(default_factory=list)
    group: str = ""  # shared by the jobs of a sweep

    @classmethod
    def current(cls, resume: Path | None = None) -> Self:
        hydra = HydraConfig.get()
        folder = Path(hydra.runtime.output_dir)
        results = [path.name for path in folder.iterdir() if path.name != ".hydra" and path.suffix != ".log"]
        if results and is_first_rank() and not (resume and _home_of(resume) == folder.resolve()):
            raise EsperError(f"{folder} already holds {results[0]}. Choose another folder, or resume that run.")
        return cls(
            folder, list(hydra.overrides.task), (folder.parent if hydra.mode == RunMode.MULTIRUN else folder).name
        )

    @property
    def name(self) -> str:
        return " ".join(override for override in self.overrides if not override.startswith("resume=")) or "default"

    @property
    def typed_keys(self) -> set[str]:
        return {override.partition("=")[0].lstrip("+~") for override in self.overrides}

    @contextmanager
    def resumable(self, command: str, checkpoint: Path, lock: Path) -> Iterator[None]:
        """Keeps a second process off the checkpoint, and says how to continue from it after a signal."""
        try:
            with FileLock(lock, timeout=0):
                yield
        except Timeout:
            raise EsperError(f"Another run is at work on {checkpoint}.") from None
        except Interrupted:
            if checkpoint.exists():
                print(f"\nStopped. To continue:\n{self.resume_command(command, checkpoint)}", file=sys.stderr)
            raise

    def resume_command(self, command: str, checkpoint: Path) -> str:
        kept = [override for override in self.overrides if not override.startswith("resume=")]
        path = str(checkpoint)
        quoted = path if re.fullmatch(r"[\w/.-]+", path, re.ASCII) else f'"{path}"'  # for Hydra's own parser
        return shlex.join(["python", "-m", f"esper.{command}", *kept, f"resume={quoted}"])
