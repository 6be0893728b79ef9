"""Every controller on the same instances, scored on test data."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from scipy import stats
from torch import Tensor

from esper.analysis.controls import find_tuned
from esper.analysis.outcomes import Outcomes, run_episodes
from esper.analysis.statistics import Lead, paired_lead
from esper.common.files import write_json
from esper.config.job import Job
from esper.config.loading import compose, validate
from esper.config.schema import EvaluateConfig
from esper.config.stored import inherit
from esper.controllers.base import Controller
from esper.controllers.heuristic import Heuristics
from esper.controllers.loading import SHIPPED_POLICY
from esper.controllers.policy_files import read_checkpoint
from esper.controllers.schedule import FixedSchedules, Planting
from esper.controllers.simple import NoGrowth
from esper.env.vector import GrowthEnv
from esper.growth.catalog import Catalog
from esper.growth.plan import Plan, PlannedSeed
from esper.reporting.page import write_report
from esper.reporting.run_folder import FORMAT
from esper.tasks.base import Instance, Split

log = logging.getLogger(__name__)


@dataclass
class Played(Outcomes):
    seconds: Tensor  # [instance]: an equal share of the wall time


class _Arena:
    def __init__(self, env: GrowthEnv, instances: Sequence[Instance], split: Split) -> None:
        self.env, self.instances, self.split = env, instances, split
        self._schedules: dict[tuple[Planting, ...], Played] = {}

    def play(self, controller: Controller, plans: Sequence[Plan] | None = None) -> tuple[Played, list[Plan]]:
        start = time.perf_counter()
        outcomes, grown = run_episodes(self.env, controller, self.instances, self.split, plans)
        seconds = torch.full_like(outcomes.score, (time.perf_counter() - start) / len(self.instances))
        return Played(**vars(outcomes), seconds=seconds), grown

    def schedule(self, seeds: Sequence[Planting]) -> Played:
        if tuple(seeds) not in self._schedules:
            self._schedules[tuple(seeds)] = self.play(FixedSchedules([seeds]))[0]
        return self._schedules[tuple(seeds)]

    def best_of(self, schedules: Sequence[Sequence[Planting]]) -> Played:
        """For each instance the schedule that does best on validation data, at the cost of them all."""
        every = Played.stack([self.schedule(seeds) for seeds in schedules], 1)
        best = every[torch.arange(len(self.instances)), every.validation_score.argmax(1)]
        best.flops, best.seconds = every.flops.sum(1), every.seconds.sum(1)
        return best


def _largest(catalog: Catalog, budget: int) -> Plan:
    """The heaviest convolutional seed that fits each slot and what is left of the budget; else that of any sort."""
    plan = []
    for site, fits, sizes in zip(catalog.sites, catalog.fits, catalog.parameters.tolist(), strict=True):
        offers = zip(catalog.names, fits, sizes, strict=True)
        if options := [(name.startswith("conv_"), size, name) for name, ok, size in offers if ok and size <= budget]:
            _, size, name = max(options)
            plan.append(PlannedSeed(site=site.name, blueprint=name))
            budget -= size
    return plan


def _compare(config: EvaluateConfig, arena: _Arena, checkpoints: Sequence[Path]) -> dict[str, Played]:
    """Every result is `[policy seed, instance]`, with one row for a control that does not depend on the policy."""
    env = arena.env
    policies = [env.controller(path) for path in checkpoints]
    fixed, heuristic = (find_tuned(config, control, config.tuned_dir) for control in ("fixed", "heuristic"))
    played = [arena.play(policy) for policy in policies]
    largest = _largest(env.setup.catalog, min(env.setup.architectures.of(each).budget for each in arena.instances))
    controls: dict[str, Callable[[], list[Played]]] = {
        "none": lambda: [arena.schedule([])],
        "random": lambda: [arena.play(env.controller("random"))[0]],
        "plateau": lambda: [arena.play(env.controller("plateau"))[0]],
        "heuristic": lambda: [arena.play(env.controller("heuristic"))[0]],
        "largest": lambda: [arena.play(NoGrowth(), [largest] * len(arena.instances))[0]],
        "static": lambda: [arena.play(NoGrowth(), plans)[0] for _, plans in played],
    }
    if heuristic and (rules := heuristic.rules):
        controls["heuristic"] = lambda: [arena.play(Heuristics([rules]))[0]]
    elif "heuristic" in config.controls:
        log.warning(
            "The heuristic is untuned for this setting. Run esper.tune control=heuristic, and pass tuned_dir=DIR."
        )
    if fixed and (schedules := fixed.schedules):
        controls |= {"fixed": lambda: [arena.schedule(schedules[0])], "search": lambda: [arena.best_of(schedules)]}

    results = {"policy": Played.stack([outcomes for outcomes, _ in played], 0)}
    for key in config.controls:
        if key in controls:
            log.info("Running %s.", key)
            results[key] = Played.stack(controls[key](), 0)
        else:
            log.warning(
                "Leaving out %s: nothing is tuned for this setting. Run esper.tune, and pass tuned_dir=DIR.", key
            )
    return results


def _statistics(results: dict[str, Played], chosen: Tensor) -> dict[str, dict[str, float]]:
    table = {}
    for key, every in results.items():
        ours, theirs = results["policy"].score[:, chosen], every[:, chosen]
        gaps = ours - theirs.score
        lead = paired_lead(gaps)
        means = {
            name: getattr(theirs, name).double().mean().item()
            for name in ("quality", "added_params", "flops", "seconds", "score")
        }
        table[key] = means | {
            "lead": lead.mean,
            "lead_low": lead.low,
            "lead_high": lead.high,
            "interquartile_mean": float(stats.trim_mean(theirs.score.flatten(), 0.25)),
            "probability_of_improvement": (gaps.sign().mean().item() + 1) / 2,  # a tie counts half
        }
    return table


def _in_the_setting_of(checkpoint: Path, config: EvaluateConfig, job: Job) -> EvaluateConfig:
    """The task that the policy was trained on, unless the user has named another."""
    stored = read_checkpoint(checkpoint)["esper"]["config"]
    sections = ["actions"] if "task" in job.typed_keys else ["actions", "task", "slots", "env", "reward"]
    present, defaults = (
        each.model_dump(mode="json") for each in (config, validate(EvaluateConfig, compose("evaluate")))
    )
    keep = [f"env.{key}" for key in ("num_envs", "group_size", "workers", "engine", "device")]
    return validate(
        EvaluateConfig, inherit({name: stored[name] for name in sections}, present, defaults, job.typed_keys, keep)[0]
    )


def evaluate(config: EvaluateConfig, job: Job) -> None:
    checkpoints = [config.checkpoint] if isinstance(config.checkpoint, Path) else config.checkpoint or [SHIPPED_POLICY]
    if config.checkpoint:
        config = _in_the_setting_of(checkpoints[0], config, job)
    # Validation instances are for making choices, so they never see test data.
    split: Split = "test" if config.pool == "held_out" else "validation"
    with GrowthEnv(config) as env:
        instances = env.instances(config.pool, range(config.instances))
        results = _compare(config, _Arena(env, instances, split), checkpoints)
        unseen = torch.tensor([env.setup.task.is_unseen(instance) for instance in instances])
    evaluation: dict[str, Any] = {
        "format": FORMAT,
        "task": config.task.name,
        "split": split,
        "seed": config.seed,
        "instances": config.instances,
        "checkpoints": list(map(str, checkpoints)),
        "policy_scores": results["policy"].score.mean(1).tolist(),
        "controllers": _statistics(results, torch.ones_like(unseen)),
    }
    if unseen.any() and not unseen.all():
        for name, chosen in (("seen", ~unseen), ("held_out", unseen)):
            evaluation[name] = {"instances": int(chosen.sum()), "controllers": _statistics(results, chosen)}
    write_json(job.folder / "evaluation.json", evaluation)
    write_report([job.folder], job.folder / "report.html")
    _print(evaluation)
    print(f"Files are in {job.folder}")


def _print(evaluation: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)
    for title, part in (
        ("All", evaluation),
        ("Seen types", evaluation.get("seen")),
        ("Held-out types", evaluation.get("held_out")),
    ):
        if part:
            table = Table(
                "",
                "quality",
                "params",
                "GFLOPs",
                "score",
                "IQM",
                "policy's lead (95 %)",
                "wins",
                box=None,
                padding=(0, 1, 0, 0),
            )
            for key, row in part["controllers"].items():
                cells = [
                    f"{row['quality']:.2f}",
                    f"{row['added_params']:.0f}",
                    f"{row['flops'] / 1e9:.2f}",
                    f"{row['score']:.2f}",
                ]
                lead = [
                    str(Lead(row["lead"], row["lead_low"], row["lead_high"])),
                    f"{row['probability_of_improvement']:.0%}",
                ]
                table.add_row(key, *cells, f"{row['interquartile_mean']:.2f}", *(lead if key != "policy" else []))
            console.print(f"\n{title}: {part['instances']} instances, {evaluation['split']} data", table)
