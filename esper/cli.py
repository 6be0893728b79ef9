"""What the Hydra commands share. Like `config`, it must not import torch."""

import os
import re
import secrets
import shlex
import signal
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import OmegaConf

from esper.errors import EsperError, missing_extra

CHECKPOINT = Path("checkpoints", "last.ckpt")
# Overrides that need a Hydra plugin, with the plugin's package and Esper's extra.
_PLUGINS = {
    "hydra/launcher=joblib": ("hydra_joblib_launcher", "joblib"),
    "hydra/launcher=cores": ("hydra_joblib_launcher", "joblib"),
    "hydra/launcher=slurm": ("hydra_submitit_launcher", "submitit"),
    "hydra/launcher=submitit": ("hydra_submitit_launcher", "submitit"),
    "hydra/launcher=ray": ("hydra_ray_launcher", "ray"),
    "hydra/sweeper=optuna": ("hydra_optuna_sweeper", "optuna"),
    "experiment=optuna": ("hydra_optuna_sweeper", "optuna"),
}


def _run_folder(resume: str | None, fresh: str) -> str:
    if int(os.environ.get("RANK", 0)) and "TORCHELASTIC_RUN_ID" in os.environ:  # only rank 0 keeps files
        return str(Path(tempfile.gettempdir(), f"esper-{os.getuid()}-rank-{os.environ['RANK']}"))
    in_a_run = resume and Path(resume).is_file() and Path(resume).resolve().parent.name == CHECKPOINT.parent.name
    return str(Path(resume).resolve().parents[1]) if resume and in_a_run else fresh


def _config_folder(output_dir: str) -> str:
    """Hydra writes before Esper runs, and must not replace the config of the run that a folder came from."""
    return f".hydra/again-{secrets.token_hex(3)}" if Path(output_dir, ".hydra").exists() else ".hydra"


# The token keeps apart the folders of runs that start in the same second.
OmegaConf.register_new_resolver("token", lambda: secrets.token_hex(3), use_cache=True, replace=True)
OmegaConf.register_new_resolver("run_folder", _run_folder, replace=True)
OmegaConf.register_new_resolver("config_folder", _config_folder, replace=True)


@dataclass(frozen=True)
class Job:
    """One run of a command."""

    folder: Path
    overrides: list[str] = field(default_factory=list)
    group: str = ""  # shared by the jobs of a sweep

    @classmethod
    def current(cls, resuming: bool = False) -> Self:
        hydra = HydraConfig.get()
        folder = Path(hydra.runtime.output_dir)
        results = [path.name for path in folder.iterdir() if path.name != ".hydra" and path.suffix != ".log"]
        if results and not resuming:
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

    @property
    def resume_command(self) -> str:
        kept = [override for override in self.overrides if not override.startswith("resume=")]
        path = str(self.folder / CHECKPOINT)
        quoted = path if re.fullmatch(r"[\w/.-]+", path, re.ASCII) else f'"{path}"'  # for Hydra's own parser
        return shlex.join(["python", "-m", "esper.run", *kept, f"resume={quoted}"])


class Interrupted(BaseException):
    """SIGINT or SIGTERM. Lightning would turn KeyboardInterrupt into status 1, and SIGTERM into status 0."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_code = 128 + number


def stop_on_signals() -> None:
    def stop(number: int, frame: Any) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # one shutdown at a time; a second Ctrl-C still forces it
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        raise Interrupted(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


def launch(main: Callable[[], Any]) -> None:
    for override, (package, extra) in _PLUGINS.items():
        wanted = any(argument.startswith(override) for argument in sys.argv[1:])
        if wanted and not (find_spec("hydra_plugins") and find_spec(f"hydra_plugins.{package}")):
            sys.exit(str(missing_extra(extra)))
    stop_on_signals()
    try:
        main()
    except Interrupted as interruption:
        sys.exit(interruption.exit_code)
    except EsperError as error:
        sys.exit(str(error))
