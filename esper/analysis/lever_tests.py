"""Whether each lever is worth learning: does it matter, can the policy see it, and is it safe?"""

from dataclasses import dataclass
from itertools import compress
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
from esper.growth.sites import Role
from esper.lifecycle.actions import CHOICES
from esper.lifecycle.transitions import RAMPS
from esper.reporting.run_folder import FORMAT

SIGNIFICANCE, SENSOR_STEPS = 0.05, 15
_USUAL_BLUEPRINTS = ("conv_light", "input_conv", "short_conv", "curve", "widen_small")  # a seed is the first that fits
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
    rolled_back: np.ndarray  # [instance]


def _trial(env: GrowthEnv, count: int, seeds: list[Planting]) -> dict[str, _Trial]:
    """One run, by the sensor that is read at the first seed's slot."""
    episodes, readings = env.start(env.instances("validation", range(count))), []

    def read() -> None:
        seen = episodes.observe().features
        readings.append(torch.cat([seen.slots, seen.sites], -1)[:, seeds[0].slot if seeds else 0].numpy())

    play(episodes, FixedSchedules([seeds]), read)
    scores, rolled_back = episodes.standing.score.numpy(), Moment.stack(episodes.history, 1).rolled_back.any(1).numpy()
    by_sensor = zip((*SLOT_FEATURES, *SITE_FEATURES), np.stack(readings[:SENSOR_STEPS], 1).T, strict=True)
    return {sensor: _Trial(scores, values, rolled_back) for sensor, values in by_sensor}


def friedman(columns: list[np.ndarray]) -> float:
    """The p-value that paired samples differ; 1 if they are identical."""
    if np.ptp(columns, axis=0).max() < 1e-6:
        return 1.0
    return float((stats.friedmanchisquare(*columns) if len(columns) > 2 else stats.wilcoxon(*columns)).pvalue)


def _variants(env: GrowthEnv, count: int) -> dict[str, dict[Any, list[Planting]]]:
    """A seed in the middle slot, and a widening if another slot takes one, with one lever changed at a time."""
    sites, names, middle = env.setup.sites, env.setup.catalog.names, len(env.setup.sites) // 2
    fits = env.setup.architectures.fits_any(env.instances("validation", range(count)))[middle]
    if not fits.any():
        raise EsperError("No blueprint fits the middle slot. Raise env.param_budget, or choose other slots.")
    usual = (*(name for name in _USUAL_BLUEPRINTS if name in names), *reversed(names))
    widths = [slot for slot, site in enumerate(sites) if site.role is Role.WIDTH and slot != middle]
    base = [Planting(step=0, slot=slot, blueprint=usual, tempo=5, optional=True) for slot in (middle, *widths)]

    def changed(seeds: list[Planting], **lever: Any) -> list[Planting]:
        return [seed.model_copy(update=lever) for seed in seeds]

    variants: dict[str, dict[Any, list[Planting]]] = {
        "op": {"wait": [], "hold": changed(base, hold=env.config.env.episode_length), "fossilize": base},
        "slot": {slot: changed(base[:1], slot=slot) for slot in range(len(sites))},
        "blueprint": {name: changed(base[:1], blueprint=name) for name in compress(names, fits)},
    }
    return variants | {
        head: {value: changed(base, **{head: value}) for value in values} for head, values in CHOICES.items()
    }


def _trials(config: LeversConfig) -> dict[str, dict[Any, _Trial]]:
    with GrowthEnv(config) as env:
        variants = {lever: each for lever, each in _variants(env, config.instances).items() if len(each) > 1}
        # Each lever has one value that leaves the schedule as it was.
        distinct = {repr(seeds): seeds for options in variants.values() for seeds in options.values()}
        runs = {key: _trial(env, config.instances, seeds) for key, seeds in distinct.items()}
    trials = {
        lever: {value: runs[repr(seeds)][SENSORS[lever]] for value, seeds in options.items()}
        for lever, options in variants.items()
    }
    base = variants["op"]["fossilize"]
    settings: dict[str, dict[str, Any]] = {
        "ramp": {ramp: {"lifecycle": config.env.lifecycle.model_copy(update={"ramp": ramp})} for ramp in RAMPS},
        "isolation": {strength: {"isolation": strength} for strength in LEAK},
    }
    for lever, updates in settings.items():
        for value, update in updates.items():
            with GrowthEnv(config.model_copy(update={"env": config.env.model_copy(update=update)})) as other:
                trials.setdefault(lever, {})[value] = _trial(other, config.instances, base)[SENSORS[lever]]
    return trials


def levers(config: LeversConfig, job: Job) -> None:
    trials, results = _trials(config), {}
    by_itself = trials["op"]["wait"].rolled_back  # a host that diverges with no seed says nothing of a lever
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
        trips = [str(value) for value, trial in by_value.items() if (trial.rolled_back & ~by_itself).any()]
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
