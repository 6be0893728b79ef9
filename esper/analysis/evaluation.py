"""`esper.evaluate`: the policies' lead over each control, on test data."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from scipy import stats
from torch import Tensor

from esper.analysis.arena import Arena, Played
from esper.analysis.controls import TUNED_DIR
from esper.analysis.journal import journal_of
from esper.analysis.setting import digest, setting_of
from esper.analysis.statistics import NO_INTERVAL, Lead, Units
from esper.common.errors import EsperError
from esper.common.files import write_json
from esper.config.job import CHECKPOINT, Job
from esper.config.loading import compose, validate
from esper.config.schema import EvaluateConfig, TaskConfig
from esper.config.stored import inherit
from esper.controllers.loading import SHIPPED_POLICY
from esper.controllers.policy_files import read_checkpoint
from esper.env.vector import GrowthEnv
from esper.growth.plan import Plan
from esper.reporting.page import write_report
from esper.reporting.run_folder import FORMAT
from esper.tasks.base import Split

_MEANS = ("quality", "added_params", "relative_size", "flops", "seconds", "score")


def compared(results: dict[str, Played], units: Units, widths: Sequence[Played] = ()) -> dict[str, Any]:
    table = {}
    for key, theirs in results.items():
        gaps = results["policy"].score - theirs.score
        lead = units.lead(gaps)
        row: dict[str, Any] = {
            **{name: units.mean(getattr(theirs, name)) for name in _MEANS},
            "lead": lead.mean,
            "lead_low": lead.low,
            "lead_high": lead.high,
            "interquartile_mean": float(stats.trim_mean(theirs.score.expand_as(units.counts)[units.counts], 0.25)),
            "probability_of_improvement": (units.mean(gaps.sign()) + 1) / 2,  # a tie counts half
        }
        if isinstance(units.labels[0], str):  # the names of data sets
            row["lead_by_data_set"] = dict(
                sorted(zip(units.labels, units.means(gaps).nanmean(0).tolist(), strict=True))
            )
        table[key] = row
    curve = [{name: units.mean(getattr(each, name)) for name in ("relative_size", "quality")} for each in widths]
    return {"instances": int(units.counts.any(0).sum()), "controllers": table} | ({"widths": curve} if curve else {})


def lead_by_kind(gaps: Tensor, labels: Sequence[Hashable], kinds: Sequence[str]) -> dict[str, float]:
    of_kind = {kind: torch.tensor([each == kind for each in kinds]).expand_as(gaps) for kind in sorted(set(kinds))}
    return {kind: Units(labels, counts).mean(gaps) for kind, counts in of_kind.items()}


def grown_by_kind(plans: Sequence[Sequence[Plan]], kinds: Sequence[str]) -> dict[str, dict[str, float]]:
    """The share of each kind's episodes that ended with each blueprint. `plans` is by policy and then by instance."""
    episodes, counts = Counter(kinds), defaultdict[str, Counter[str]](Counter)
    for of_policy in plans:
        for kind, plan in zip(kinds, of_policy, strict=True):
            counts[kind].update({seed.blueprint for seed in plan} or {"nothing"})
    return {
        kind: {name: times / (episodes[kind] * len(plans)) for name, times in sorted(counts[kind].items())}
        for kind in sorted(counts)
    }


def _policies_that_ship(task: TaskConfig) -> list[Path]:
    """Those trained for the task's folds, or for the fold named, if there are any."""
    fold = "*" if task.data.fold is None else task.data.fold
    return sorted((TUNED_DIR / task.name).glob(f"fold_{fold}/policy.safetensors")) or [SHIPPED_POLICY]


def _checkpoints(config: EvaluateConfig) -> list[Path]:
    """A folder stands for the policy of each finished run in it."""
    if not config.checkpoint:
        return _policies_that_ship(config.task)
    if config.checkpoint == Path("tamiyo") and not Path("tamiyo").exists():  # a folder of that name comes first
        return [SHIPPED_POLICY]
    given = [config.checkpoint] if isinstance(config.checkpoint, Path) else config.checkpoint
    found = {path: sorted(path.glob("**/policy.safetensors")) if path.is_dir() else [path] for path in given}
    for path, inside in found.items():
        if not inside:
            raise EsperError(f"No run in {path} has finished. To evaluate one as it stands, name its {CHECKPOINT}.")
    return [path for inside in found.values() for path in inside]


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


def _settings_to_resume_with(config: EvaluateConfig, checkpoints: Sequence[Path]) -> dict[str, Any]:
    """Not the controls, which the journal keeps by name."""
    return setting_of(config.model_dump(mode="json")) | {
        "checkpoint": list(map(digest, checkpoints)),
        "instances": config.instances,
        "pool": config.pool,
        "seed": config.seed,
        "policy.greedy": config.policy.greedy,
        "env.precision": config.env.precision,
    }


def evaluate(config: EvaluateConfig, job: Job) -> None:
    checkpoints = _checkpoints(config)
    if config.checkpoint and checkpoints[0] is not SHIPPED_POLICY:  # which is for any task
        config = _in_the_setting_of(checkpoints[0], config, job)
    # Validation instances are for making choices, so they never see test data.
    split: Split = "test" if config.pool == "held_out" else "validation"
    trained_on = [read_checkpoint(path)["esper"]["config"]["task"] for path in checkpoints]
    folds = [
        task["data"].get("fold") if task["name"] == config.task.name else config.task.data.fold for task in trained_on
    ]
    played_in = config.without_fold(None) if len(set(folds)) > 1 else config
    settings = _settings_to_resume_with(played_in, checkpoints)
    with GrowthEnv(played_in) as env, journal_of("evaluate", job, config.resume, settings) as journal:
        task, instances = env.setup.task, env.instances(config.pool, range(config.instances))
        arena = Arena(config, env, instances, split, journal)
        results = arena.compare(checkpoints, folds)
        widths = arena.widths if "width_sweep" in results else ()
    labels = [task.unit_of(instance) for instance in instances]
    kinds = [task.kind_of(instance) for instance in instances]
    unseen = torch.tensor(
        [
            [task.is_unseen(each) or (fold is not None and task.fold_of(each) == fold) for each in instances]
            for fold in folds
        ]
    )
    unseen |= torch.tensor([each["name"] != config.task.name for each in trained_on])[:, None]
    evaluation: dict[str, Any] = {
        "format": FORMAT,
        "task": config.task.name,
        "split": split,
        "seed": config.seed,
        "checkpoints": list(map(str, checkpoints)),
        "policy_scores": [Units(labels).mean(scores) for scores in results["policy"].score],
        "grown": grown_by_kind(arena.plans, kinds),
        **compared(results, Units(labels, torch.ones_like(unseen)), widths),
    }
    if len(set(kinds)) > 1:
        for key, row in evaluation["controllers"].items():
            row["lead_by_kind"] = lead_by_kind(results["policy"].score - results[key].score, labels, kinds)
    if unseen.any() and not unseen.all():
        for name, counts in (("seen", ~unseen), ("held_out", unseen)):
            evaluation[name] = compared(results, Units(labels, counts), widths)
    write_json(job.folder / "evaluation.json", evaluation)
    write_report([job.folder], job.folder / "report.html")
    _print(evaluation)
    print(f"Files are in {job.folder}")


def _print(evaluation: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)
    console.print("\nA score is quality less rent.")
    for title, part in (
        ("All", evaluation),
        ("Seen in training", evaluation.get("seen")),
        ("Never seen", evaluation.get("held_out")),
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
            if part["controllers"]["policy"]["lead_low"] is None:
                console.print(NO_INTERVAL)
