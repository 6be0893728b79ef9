"""Starting a command, and turning its errors into short messages. Nothing here imports torch."""

import os
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from hydra.errors import CompactHydraException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from esper.common.errors import EsperError, missing_extra
from esper.common.imports import load
from esper.common.signals import Interrupted, stop_on_signals
from esper.config.job import Job
from esper.config.loading import validate
from esper.config.schema import EvaluateConfig, RunConfig, TuneConfig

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


def start(raw: DictConfig, schema: type[RunConfig], function: str) -> Any:
    """Check the config, and only then import `function` and call it: torch takes seconds to import."""
    config = validate(schema, raw)
    job = Job.current(config.resume if schema in (RunConfig, TuneConfig, EvaluateConfig) else None)
    return load(function)(config, job)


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
    except EsperError as error:
        sys.exit(str(error))
    except CompactHydraException as error:
        cause = error.__cause__ or ""
        sys.exit(f"{str(error).partition('Config search path')[0].strip()}\n{cause}".strip())
    except (YAMLError, OmegaConfBaseException) as error:
        sys.exit(f"Bad config: {error}")
    except UnicodeDecodeError as error:
        sys.exit(f"A file is not UTF-8 ({error}). Save your configs again as UTF-8.")
