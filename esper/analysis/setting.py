"""The settings that decide how an episode goes, by which stored results are matched to a config."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from esper.config.loading import load_config
from esper.config.stored import inert, leaves

# How the hosts are trained decides what is best. How that work is shared out does not.
_SECTIONS = ("imports", "task", "slots", "reward", "env", "actions")
_IRRELEVANT = {f"env.{key}" for key in ("num_envs", "group_size", "workers", "engine", "device", "precision")}
_IRRELEVANT |= {f"reward.{key}" for key in ("digest of function", "shaping", "rollback_penalty", "settings")}


def setting_of(config: dict[str, Any]) -> dict[str, Any]:
    """With the data known by its content."""
    flat = {".".join(key): value for key, value in leaves(inert({name: config[name] for name in _SECTIONS}))}
    if path := flat.get("task.data.path"):
        flat["task.data.path"] = digest(Path(path).expanduser())
    return {key: value for key, value in flat.items() if not key.startswith(tuple(_IRRELEVANT))}


@cache
def _usual_setting() -> dict[str, Any]:
    return setting_of(load_config().model_dump(mode="json"))


def differing(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """A setting that a file lacks is newer than it, and its default is what held then."""
    usual = _usual_setting()
    changed = [key for key, value in (usual | stored).items() if key in wanted and wanted[key] != value]
    return changed + [key for key in stored.keys() ^ wanted.keys() if key not in usual]


def digest(path: Path) -> str:
    """Of a file, or of all the files in a folder."""
    whole = hashlib.sha256()
    for each in (each for each in [path, *sorted(path.rglob("*"))] if each.is_file()):
        with each.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:16]
