"""`esper.evaluate`: the policies' lead over each control, on test data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.table import Table
from scipy import stats
from torch import Tensor

from esper.analysis.arena import Arena, Played
from esper.analysis.statistics import Lead, paired_lead
from esper.common.files import write_json
from esper.config.job import Job
from esper.config.loading import compose, validate
from esper.config.schema import EvaluateConfig
from esper.config.stored import inherit
from esper.controllers.loading import SHIPPED_POLICY
from esper.controllers.policy_files import read_checkpoint
from esper.env.vector import GrowthEnv
from esper.reporting.page import write_report
from esper.reporting.run_folder import FORMAT
from esper.tasks.base import Split


def compared(results: dict[str, Played], counts: Tensor, data_sets: Sequence[str | None]) -> dict[str, Any]:
    """Over the `[policy, instance]` pairs that count. Each data set weighs the same, or else each instance."""
    units, unit_of = np.unique(np.array(data_sets) if any(data_sets) else range(len(data_sets)), return_inverse=True)

    def summed(values: Tensor) -> Tensor:
        return (
            torch.zeros(len(counts), len(units)).double().index_add(1, torch.tensor(unit_of), values.double() * counts)
        )

    pairs = summed(counts)
    used = pairs.any(0)

    def by_unit(values: Tensor) -> Tensor:
        """`[policy, unit]`, with NaN where nothing counts."""
        return (summed(values) / pairs)[:, used]

    def mean(values: Tensor) -> float:
        return by_unit(values).nanmean(0).mean().item()

    table = {}
    for key, theirs in results.items():
        gaps = results["policy"].score - theirs.score
        lead = paired_lead(by_unit(gaps))
        row: dict[str, Any] = {
            **{name: mean(getattr(theirs, name)) for name in ("quality", "added_params", "flops", "seconds", "score")},
            "lead": lead.mean,
            "lead_low": lead.low,
            "lead_high": lead.high,
            "interquartile_mean": float(stats.trim_mean(theirs.score.expand_as(counts)[counts], 0.25)),
            "probability_of_improvement": (mean(gaps.sign()) + 1) / 2,  # a tie counts half
        }
        if any(data_sets):
            row["lead_by_data_set"] = dict(
                zip(units[used.numpy()].tolist(), by_unit(gaps).nanmean(0).tolist(), strict=True)
            )
        table[key] = row
    return {"instances": int(counts.any(0).sum()), "controllers": table}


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
    trained_on = [read_checkpoint(path)["esper"]["config"]["task"] for path in checkpoints]
    folds = [
        task["data"].get("fold") if task["name"] == config.task.name else config.task.data.fold for task in trained_on
    ]
    with GrowthEnv(config.without_fold(None) if len(set(folds)) > 1 else config) as env:
        task, instances = env.setup.task, env.instances(config.pool, range(config.instances))
        results = Arena(config, env, instances, split).compare(checkpoints, folds)
    data_sets = [task.data_set_of(instance) for instance in instances]
    unseen = torch.tensor(
        [
            [task.is_unseen(each) or (fold is not None and task.fold_of(each) == fold) for each in instances]
            for fold in folds
        ]
    )
    if task.data_sets:
        unseen |= torch.tensor([each["name"] != config.task.name for each in trained_on])[:, None]
    evaluation: dict[str, Any] = {
        "format": FORMAT,
        "task": config.task.name,
        "split": split,
        "seed": config.seed,
        "checkpoints": list(map(str, checkpoints)),
        "policy_scores": results["policy"].score.mean(1).tolist(),
        **compared(results, torch.ones_like(unseen), data_sets),
    }
    if unseen.any() and not unseen.all():
        evaluation |= {"seen": compared(results, ~unseen, data_sets), "held_out": compared(results, unseen, data_sets)}
    write_json(job.folder / "evaluation.json", evaluation)
    write_report([job.folder], job.folder / "report.html")
    _print(evaluation)
    print(f"Files are in {job.folder}")


def _print(evaluation: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)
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
