"""The tuned controls, kept as YAML so that an evaluation need not repeat the search."""

import hashlib
import logging
import math
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from esper.analysis.journal import Journal, journal_of
from esper.analysis.outcomes import ControllerFor
from esper.analysis.search import SPACES, Search, training_instances
from esper.analysis.setting import differing, setting_of
from esper.common.errors import EsperError
from esper.common.files import write_atomically
from esper.common.settings import CONF_DIR, Section
from esper.config.job import Job
from esper.config.loading import load_config, validate
from esper.config.schema import GrowthConfig, TuneConfig
from esper.controllers.base import Controller
from esper.controllers.heuristic import Heuristics, Rules
from esper.controllers.schedule import FixedSchedules, Planting
from esper.env.vector import GrowthEnv
from esper.tasks.base import Instance, Task

log = logging.getLogger(__name__)

FORMAT = 2
SEARCH_SIZE = 16
TUNED_DIR = CONF_DIR / "tuned"
_SAMPLE, _HOSTS_SEEN = 1000, 40  # instances that show how common each kind of host is, and what fits it


class Best(Section):
    rules: Rules | None = None
    schedules: list[list[Planting]] | None = None  # best first


class Tuned(Best):
    """Its own settings are those for the commonest kind of host, and serve any kind that the search never met."""

    format: int
    tuned_for: dict[str, Any]
    episodes: int
    other_kinds: dict[str, Best] = {}  # noqa: RUF012

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:16]

    def controller(self, task: Task, rank: int = 0) -> ControllerFor:
        """With the schedule of that rank, or the last one if there are fewer."""

        def for_instances(instances: Sequence[Instance]) -> Controller:
            each = [self.other_kinds.get(task.kind_of(instance), self) for instance in instances]
            if self.rules:
                return Heuristics([best.rules or self.rules for best in each])
            return FixedSchedules([(best.schedules or [[]])[: rank + 1][-1] for best in each])

        return for_instances


def _setting_of_format_1(found: Tuned, path: Path) -> dict[str, Any]:
    """Such a file names only three settings. The rest are in its run's folder, or else were left at their defaults."""
    if (saved := path.parent / ".hydra" / "config.yaml").is_file():
        config: Any = OmegaConf.to_container(OmegaConf.load(saved), resolve=True)
        return setting_of(config)
    task, slots, length = (found.tuned_for.get(key) for key in ("task", "slots", "episode_length"))
    usual = load_config(f"task={task}", f"slots.count={slots}", f"env.episode_length={length}")
    return setting_of(usual.model_dump(mode="json"))


def _search_each_kind(config: TuneConfig, env: GrowthEnv, journal: Journal) -> tuple[dict[str, Best], int]:
    """Each kind of host gets its own settings, and as large a share of the episodes as it has of a policy's."""
    by_kind, spent = {}, 0
    kind_of, sample = env.setup.task.kind_of, list(islice(training_instances(env), _SAMPLE))
    for kind, times in Counter(map(kind_of, sample)).most_common():
        hosts = [each for each in sample if kind_of(each) == kind][:_HOSTS_SEEN]
        fresh = (each for each in training_instances(env) if kind_of(each) == kind)
        search = Search(env, SPACES[config.control](env, hosts), fresh, journal)
        episodes = math.ceil(config.episodes * times / _SAMPLE)
        log.info("Searching for %d episodes on %s.", episodes, f"{kind} hosts" if kind else "the host")
        best = search.ranked(episodes)[:SEARCH_SIZE]
        spent += search.spent
        if config.control == "fixed":
            by_kind[kind] = Best(schedules=best if [] in best else [*best[: SEARCH_SIZE - 1], []])
        else:
            by_kind[kind] = Best(rules=best[0])
    return by_kind, spent


def tune(config: TuneConfig, job: Job) -> None:
    setting = setting_of(config.model_dump(mode="json"))
    wanted = {"control": config.control, "episodes": config.episodes, "seed": config.seed} | setting
    with GrowthEnv(config) as env:
        wanted |= {"env.num_envs": env.num_envs, "blueprints": list(env.setup.catalog.names)}
        with journal_of("tune", job, config.resume, wanted) as journal:
            by_kind, spent = _search_each_kind(config, env, journal)
    commonest = by_kind.pop(next(iter(by_kind)))
    found = Tuned(format=FORMAT, tuned_for=setting, episodes=spent, other_kinds=by_kind, **dict(commonest))
    content = found.model_dump(mode="json", exclude_defaults=True)
    text = yaml.safe_dump({"format": FORMAT} | content, sort_keys=False, default_flow_style=None, width=140)
    write_atomically(path := job.folder / f"{config.control}.yaml", text.encode())
    print(f"Wrote {path}. Use it with: python -m esper.evaluate tuned_dir={job.folder}")


def find_tuned(config: GrowthConfig, control: str, folder: Path | None) -> Tuned | None:
    """The file for `control` under `folder`, or else the one that ships, if it was tuned for this setting."""
    if folder is not None and not folder.is_dir():
        raise EsperError(f"tuned_dir={folder} is not a folder. Give the one that esper.tune wrote to.")
    wanted = setting_of(config.model_dump(mode="json"))
    for path in sorted((folder or TUNED_DIR).glob(f"**/{control}.yaml")):
        try:
            found = validate(Tuned, yaml.safe_load(path.read_bytes()))
        except yaml.YAMLError as error:
            raise EsperError(f"{path} is not valid YAML: {error}") from None
        if found.format > FORMAT:
            raise EsperError(f"{path} has format {found.format}, from a newer Esper. Upgrade to read it.")
        tuned_for = _setting_of_format_1(found, path) if found.format == 1 else found.tuned_for
        if not (changed := differing(tuned_for, wanted)):
            return found
        if folder is not None:
            log.warning("%s was tuned for another %s.", path, ", ".join(changed))
    return None
