"""The shipped policy against the heuristic in `esper.grow`, which decides where each is the default.

python benchmarks/defaults.py [POLICY]

The hosts and data are the suite's. `grow` gets half of the validation rows and is scored on the other half, so no test
data is read. It trains no twin, as a `Grower` has none to fall back on. Finished runs are kept in
outputs/benchmarks.
"""

import hashlib
import itertools
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from seeds import KEPT, kept, on_all_cores, row
from torch import Tensor
from torch.optim.lr_scheduler import CosineAnnealingLR

import esper
from esper.analysis.statistics import paired_lead
from esper.common.files import write_atomically
from esper.controllers.loading import SHIPPED_POLICY
from esper.growth.course import percent_fall
from esper.tasks.base import Instance
from esper.tasks.suite.task import USUAL_RATE, Suite

INSTANCES = 40  # of each kind of host, in each setting
HOSTS = {
    "MLP": ("mlp",),
    "CNN": ("pooled_1d", "flat_1d", "pooled_2d", "flat_2d"),
    "transformer": ("transformer",),
}
SLOTS = {"default": None, "`slots=3`": 3}


@cache
def suite() -> Suite:
    return Suite(esper.load_config("task=suite"))


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def squared_error(output: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(output[:, 0], targets)


def usual(instance: Instance) -> dict[str, Any]:
    """A step is one pass, but no more than 64 minibatches."""
    return {"batches_per_step": 64} if suite().train_examples(instance) > 64 * 64 else {}


def tuned(instance: Instance) -> dict[str, Any]:
    rate = USUAL_RATE * suite().rate_scale(instance)
    optimizer = partial(torch.optim.Adam, lr=rate, fused=True)
    return {"optimizer": optimizer, "seed_lr": rate, "scheduler": CosineAnnealingLR, "batches_per_step": 24}


def short(instance: Instance) -> dict[str, Any]:
    return {"steps": 10, "batches_per_step": 60, "loss": cross_entropy}


SETTINGS: dict[str, Callable[[Instance], dict[str, Any]]] = {
    "Default options": usual,
    "Tuned rate, cosine": tuned,
    "10 steps, by loss": short,
}


@kept
def score(controller: str, slots: int | None, setting: str, instance: Instance) -> float:
    task, options = suite(), SETTINGS[setting](instance)
    host, objective, splits = task.build_host(instance), task.objective_of(instance), task.splits(instance)
    train, (x, y) = (part.take(torch.arange(len(part))) for part in (splits.train, splits.validation))
    options |= {"controller": controller, "slots": slots, "seed": instance.seed, "compare": False, "progress": False}
    if not objective.has_accuracy:
        options["loss"] = squared_error
    result = esper.grow(host, train, (x[::2], y[::2]), **options)
    with torch.no_grad():
        before, after = (objective.totals(model.eval(), (x[1::2], y[1::2])) for model in (host, result.model))
    quality = 100 * after[1] / after[2] if result.metric == "accuracy" else percent_fall(before[0], after[0])
    return quality.item() - task.config.reward.rent * result.added_params / result.host_params


def instances_of(kinds: tuple[str, ...]) -> list[Instance]:
    drawn = (suite().instance(0, "validation", index) for index in itertools.count())
    return list(itertools.islice((each for each in drawn if suite().kind_of(each) in kinds), INSTANCES * len(SETTINGS)))


def named_by_content(policy: Path) -> str:
    """A copy, so that a policy retrained in the same place does not get the kept scores of the one before."""
    content = policy.read_bytes()
    write_atomically(copy := KEPT / f"{hashlib.sha256(content).hexdigest()[:16]}{policy.suffix}", content)
    return str(copy)


def main(path: str | Path = SHIPPED_POLICY) -> None:
    policy = named_by_content(Path(path))
    row("Host", "Slots", *SETTINGS, "The policy's lead over all")
    for (host, kinds), (label, slots) in itertools.product(HOSTS.items(), SLOTS.items()):
        settings, instances = [*SETTINGS] * INSTANCES, instances_of(kinds)
        ours, theirs = (
            on_all_cores(partial(score, each, slots), settings, instances) for each in (policy, "heuristic")
        )
        gaps = torch.tensor(ours) - torch.tensor(theirs)
        row(host, label, *(f"{gap:+.2f}" for gap in gaps.view(INSTANCES, -1).mean(0)), str(paired_lead(gaps)))


if __name__ == "__main__":
    import defaults  # by name, so that the workers import its functions

    defaults.main(*sys.argv[1:])
