"""Whether each lever is worth learning: does it matter, can the policy see it, and is it safe?"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.table import Table
from scipy import stats

from esper.common.errors import EsperError
from esper.common.files import write_json
from esper.config.job import Job
from esper.config.schema import LeversConfig
from esper.controllers.schedule import FixedSchedules, Planting
from esper.env.episodes import Moment, play
from esper.env.vector import GrowthEnv
from esper.growth.features import SITE_FEATURES, SLOT_FEATURES
from esper.growth.isolation import LEAK
from esper.lifecycle.actions import CHOICES
from esper.lifecycle.transitions import RAMPS
from esper.reporting.run_folder import FORMAT

SIGNIFICANCE, SENSOR_STEPS = 0.05, 15
# Each is a measurement of the training, never a mere echo of the choice.
SENSORS = {
    "op": "contribution",
    "slot": "contribution",
    "blueprint": "contribution",
    "blend": "gradient_norm",
    "dwell": "contribution",
    "seed_lr": "seed_progress",
    "alpha_target": "contribution",
    "tempo": "contribution",
    "ramp": "contribution",
    "isolation": "gradient_leak",
}


@dataclass
class _Trial:
    scores: np.ndarray  # [instance]
    readings: np.ndarray  # [step, instance]
    rollbacks: int


def _trial(env: GrowthEnv, count: int, seeds: list[Planting], sensor: str) -> _Trial:
    episodes, readings = env.start(env.instances("validation", range(count))), []
    slot, column = seeds[0].slot if seeds else 0, (*SLOT_FEATURES, *SITE_FEATURES).index(sensor)

    def read() -> None:
        seen = episodes.observe().features
        readings.append(torch.cat([seen.slots, seen.sites], -1)[:, slot, column].numpy())

    play(episodes, FixedSchedules([seeds]), read)
    rollbacks = int(Moment.stack(episodes.history, 1).rolled_back.sum())
    return _Trial(episodes.standing.score.numpy(), np.stack(readings[:SENSOR_STEPS]), rollbacks)


def friedman(columns: list[np.ndarray]) -> float:
    """The p-value that paired samples differ; 1 if they are identical."""
    if np.ptp(columns, axis=0).max() < 1e-6:
        return 1.0
    return float((stats.friedmanchisquare(*columns) if len(columns) > 2 else stats.wilcoxon(*columns)).pvalue)


def _trials(config: LeversConfig) -> dict[str, dict[Any, _Trial]]:
    """One seed in the middle slot, with one lever changed at a time."""
    trials: dict[str, dict[Any, _Trial]] = {}
    with GrowthEnv(config) as env:
        catalog, middle = env.setup.catalog, len(env.setup.sites) // 2
        fitting = [name for name, fits in zip(catalog.names, catalog.fits.all(0), strict=True) if fits]
        if not fitting:
            raise EsperError("No blueprint fits every slot. Raise env.param_budget, or choose other slots.")
        base = Planting(
            step=0, slot=middle, blueprint="conv_light" if "conv_light" in fitting else fitting[-1], tempo=5
        )
        never = config.env.episode_length
        variants: dict[str, dict[Any, list[Planting]]] = {
            "op": {"wait": [], "hold": [base.model_copy(update={"hold": never})], "fossilize": [base]}
        }
        for lever, values in {"slot": range(len(catalog.sites)), "blueprint": fitting, **CHOICES}.items():
            variants[lever] = {value: [base.model_copy(update={lever: value})] for value in values}
        for lever, options in variants.items():
            if len(options) > 1:
                trials[lever] = {
                    v: _trial(env, config.instances, seeds, SENSORS[lever]) for v, seeds in options.items()
                }
    settings: dict[str, dict[str, Any]] = {
        "ramp": {ramp: {"lifecycle": config.env.lifecycle.model_copy(update={"ramp": ramp})} for ramp in RAMPS},
        "isolation": {strength: {"isolation": strength} for strength in LEAK},
    }
    for lever, updates in settings.items():
        for value, update in updates.items():
            with GrowthEnv(config.model_copy(update={"env": config.env.model_copy(update=update)})) as other:
                trials.setdefault(lever, {})[value] = _trial(other, config.instances, [base], SENSORS[lever])
    return trials


def levers(config: LeversConfig, job: Job) -> None:
    trials, results = _trials(config), {}
    table = Table(
        "lever", "best", "range", "p", "sensor", "shows at", "trips", "verdict", box=None, padding=(0, 1, 0, 0)
    )
    for lever, by_value in trials.items():
        each = list(by_value.values())
        # Bonferroni: over the levers for the effect, and over levers and steps for the sensor.
        p = min(friedman([trial.scores for trial in each]) * len(trials), 1)
        by_step = [friedman([trial.readings[step] for trial in each]) for step in range(len(each[0].readings))]
        shows = next(
            (step + 1 for step, q in enumerate(by_step) if q * len(by_step) * len(trials) < SIGNIFICANCE), None
        )
        means = {str(value): float(trial.scores.mean()) for value, trial in by_value.items()}
        trips = [str(value) for value, trial in by_value.items() if trial.rollbacks]
        verdict = "unsafe" if trips else "noise" if p >= SIGNIFICANCE else "unseen" if shows is None else "learn"
        results[lever] = {
            "scores": means,
            "p": p,
            "sensor": SENSORS[lever],
            "shows_at_step": shows,
            "trips_governor": trips,
            "verdict": verdict,
        }
        spread = max(means.values()) - min(means.values())
        table.add_row(
            lever,
            max(means, key=means.__getitem__),
            f"{spread:.2f}",
            f"{p:.2g}",
            SENSORS[lever],
            str(shows or "never"),
            ",".join(trips) or "no",
            verdict,
        )
    write_json(job.folder / "levers.json", {"format": FORMAT, "instances": config.instances, "levers": results})
    Console(markup=False, highlight=False).print(table)
    print(f"Files are in {job.folder}")
