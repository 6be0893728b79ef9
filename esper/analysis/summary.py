"""The closing summary of a run: its controller against no growth and against chance, on validation data."""

import logging
from collections import Counter
from typing import Any

from rich.console import Console
from rich.table import Table

from esper.analysis.outcomes import run_episodes
from esper.analysis.statistics import NO_INTERVAL, Lead, Units
from esper.controllers.base import Controller
from esper.controllers.simple import NoGrowth, Random
from esper.env.vector import GrowthEnv
from esper.reporting.run_folder import FORMAT

log = logging.getLogger(__name__)

_LABELS = {"none": "no growth", "random": "random"}


def summarize(env: GrowthEnv, controller: Controller, count: int) -> dict[str, Any]:
    log.info("Comparing with no growth and with random choices, on %d fresh instances.", count)
    instances = env.instances("validation", range(count))
    ours, plans = run_episodes(env, controller, instances, "validation")
    controls: dict[str, Controller] = {"none": NoGrowth(), "random": Random()}
    theirs = {key: run_episodes(env, control, instances, "validation")[0] for key, control in controls.items()}
    units = Units([env.setup.task.unit_of(instance) for instance in instances])
    grown = Counter(f"{seed.blueprint} at {seed.site}" for plan in plans for seed in plan)
    return {
        "format": FORMAT,
        "instances": count,
        "metric": env.setup.task.quality_name,
        "split": "validation",
        "validation_gain": units.mean(ours.score - theirs["none"].score),
        "means": {
            key: {field: units.mean(getattr(outcomes, field)) for field in ("quality", "score", "added_params")}
            for key, outcomes in {"controller": ours, **theirs}.items()
        },
        "lead": {
            key: {
                field: units.lead(getattr(ours, field) - getattr(other, field))._asdict()
                for field in ("score", "quality")
            }
            for key, other in theirs.items()
        },
        "grown": {name: times / count for name, times in grown.most_common()},
    }


def print_summary(summary: dict[str, Any], name: str, console: Console) -> None:
    table = Table("", summary["metric"], "score", f"lead in {summary['metric']}", "lead in score", box=None)
    for key, means in summary["means"].items():
        leads = [str(Lead(**summary["lead"][key][field])) for field in ("quality", "score")] if key in _LABELS else []
        table.add_row(_LABELS.get(key, name), f"{means['quality']:.2f}", f"{means['score']:.2f}", *leads)
    console.print(f"\nValidation data, {summary['instances']} fresh instances. A score is quality less rent.")
    console.print(f"Leads are {name}'s over each row, paired, with 95 % intervals:", table)
    if summary["lead"]["none"]["score"]["low"] is None:
        console.print(NO_INTERVAL)
    favourites = [f"{seed} ({share:.0%})" for seed, share in list(summary["grown"].items())[:4]]
    console.print(f"Most often grown: {', '.join(favourites) or 'nothing'}.")
