"""The tuned controls, kept as YAML so that an evaluation need not repeat the search."""

from pathlib import Path
from typing import Any

import yaml

from esper.analysis.search import Search, heuristic_space, schedule_space
from esper.common.errors import EsperError
from esper.common.files import write_atomically
from esper.common.settings import CONF_DIR, Section
from esper.config.job import Job
from esper.config.loading import validate
from esper.config.schema import GrowthConfig, TuneConfig
from esper.controllers.heuristic import Rules
from esper.controllers.schedule import Planting
from esper.env.vector import GrowthEnv
from esper.reporting.run_folder import FORMAT

SEARCH_SIZE = 16


class Tuned(Section):
    format: int
    tuned_for: dict[str, Any]
    episodes: int
    rules: Rules | None = None
    schedules: list[list[Planting]] | None = None  # best first


def _setting(config: GrowthConfig) -> dict[str, Any]:
    return {"task": config.task.name, "slots": config.slots.count, "episode_length": config.env.episode_length}


def tune(config: TuneConfig, job: Job) -> None:
    with GrowthEnv(config) as env:
        search = Search(env, (schedule_space if config.control == "fixed" else heuristic_space)(env))
        best = search.ranked(config.episodes)[:SEARCH_SIZE]
    result: dict[str, Any] = {"rules": best[0]}
    if config.control == "fixed":
        result = {"schedules": best if [] in best else [*best[: SEARCH_SIZE - 1], []]}
    found = Tuned(format=FORMAT, tuned_for=_setting(config), episodes=search.spent, **result)
    text = yaml.safe_dump(found.model_dump(exclude_defaults=True), sort_keys=False, default_flow_style=None, width=140)
    write_atomically(path := job.folder / f"{config.control}.yaml", text.encode())
    print(f"Wrote {path}. Use it with: python -m esper.evaluate tuned_dir={job.folder}")


def find_tuned(config: GrowthConfig, control: str, folder: Path | None) -> Tuned | None:
    """The file for `control` under `folder`, or else the one that ships, if it was tuned for this setting."""
    if folder is not None and not folder.is_dir():
        raise EsperError(f"tuned_dir={folder} is not a folder. Give the one that esper.tune wrote to.")
    for path in sorted((folder or CONF_DIR / "tuned").glob(f"**/{control}.yaml")):
        try:
            found = validate(Tuned, yaml.safe_load(path.read_bytes()))
        except yaml.YAMLError as error:
            raise EsperError(f"{path} is not valid YAML: {error}") from None
        if found.tuned_for == _setting(config):
            return found
    return None
