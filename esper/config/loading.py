"""Composing and checking a config, and building what it names."""

from functools import lru_cache
from typing import Any, TypeVar

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from esper.common.errors import EsperError
from esper.common.settings import CONF_DIR, describe
from esper.config.schema import RunConfig, Target

S = TypeVar("S", bound=BaseModel)

OmegaConf.register_new_resolver("pick", lambda index, *values: values[index or 0], replace=True)
OmegaConf.register_new_resolver("sweep_unless", lambda resume: "RUN" if resume else "MULTIRUN", replace=True)


def validate(schema: type[S], raw: DictConfig | dict[str, Any]) -> S:
    try:
        plain = OmegaConf.to_container(raw, resolve=True, throw_on_missing=True) if isinstance(raw, DictConfig) else raw
        return schema.model_validate(plain)
    except OmegaConfBaseException as error:
        raise EsperError(f"Bad config: {str(error).splitlines()[0]}") from None
    except ValidationError as error:
        raise EsperError(f"Bad config: {describe(error)}{_unread_header(error)}") from None


def _unread_header(error: ValidationError) -> str:
    """Hydra nests a file under its group's name when it misses the file's package line."""
    for problem in error.errors():
        group = problem["loc"][0] if problem["loc"] else None
        if problem["type"] == "extra_forbidden" and problem["loc"] in (("experiment",), ("debug",), (group, group)):
            return (
                f"\nIf your {group} file has a `# @package _global_` line, make it the very first line, and save "
                "the file as UTF-8 without a byte-order mark."
            )
    return ""


@lru_cache  # composing takes a tenth of a second
def compose(name: str, *overrides: str) -> DictConfig:
    # Hydra has one global instance, which the caller's own app may hold.
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
            raw = hydra.compose(name, list(overrides))
    finally:
        if callers is not None:
            GlobalHydra.instance().initialize(callers)
    OmegaConf.set_readonly(raw, True)
    return raw


def load_config(*overrides: str) -> RunConfig:
    """The config that `python -m esper.run` would use with these overrides."""
    return validate(RunConfig, compose("run", *overrides))


def build(key: str, target: Target, **arguments: Any) -> Any:
    """Instantiate the `_target_` found under `key`."""
    if "_target_" not in target:
        raise EsperError(f"Bad config: {key} needs a _target_.")
    try:
        return instantiate(target, _convert_="all", **arguments)
    except InstantiationException as error:
        cause = error.__cause__ or error
        detail = describe(cause) if isinstance(cause, ValidationError) else str(cause).splitlines()[0]
        raise EsperError(f"Bad config under {key}: {detail}") from error
