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
from hydra.errors import CompactHydraException
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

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

# Hydra misses a `# @package` line that follows a byte-order mark, a `---` or another comment.
_PACKAGE_LINE = re.compile(r"^\ufeff?(#\s*@package\s.*)", re.MULTILINE)
_read_header = ConfigSource._get_header_dict
ConfigSource._get_header_dict = staticmethod(lambda text: _read_header("\n".join(_PACKAGE_LINE.findall(text))))  # type: ignore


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
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves errors to the lines below
    try:
        main()
    except Interrupted as interruption:
        sys.exit(interruption.exit_code)
    except CompactHydraException as error:
        cause = "" if isinstance(error, EsperError) else error.__cause__ or ""
        sys.exit(f"{str(error).partition('Config search path')[0].strip()}\n{cause}".strip())
    except (YAMLError, OmegaConfBaseException) as error:
        sys.exit(f"Bad config: {error}")
    except UnicodeDecodeError as error:
        sys.exit(f"A file is not UTF-8 ({error}). Save your configs again as UTF-8.")
