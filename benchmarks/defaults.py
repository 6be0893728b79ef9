"""The shipped policy against the heuristic in `esper.grow`, which decides where each is the default.

python benchmarks/defaults.py [POLICY [MLP] [CNN] [transformer]]

The hosts are the suite's, on its data sets and on new ones, and those of `task=puzzles`. `grow` gets half of the
validation rows and is scored on the other half, so no test data is used. It trains no twin, as a `Grower` has none to
fall back on. Finished runs are kept in outputs/benchmarks.
"""

import itertools
import random
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from new_data import NEW_DATA_SETS
from seeds import KEPT, kept, on_all_cores, row
from torch import Tensor, nn
from torch.optim.lr_scheduler import CosineAnnealingLR

import esper
from esper.analysis.setting import digest
from esper.analysis.statistics import Lead, Units
from esper.common.files import write_atomically
from esper.common.randomness import seeded
from esper.controllers.loading import SHIPPED_POLICY
from esper.growth.course import percent_fall
from esper.tasks.base import IndexedTask, Instance
from esper.tasks.objectives import Classification, Objective, Regression
from esper.tasks.puzzles import Puzzles
from esper.tasks.suite.hosts import KINDS, Shape
from esper.tasks.suite.task import TRAIN_ROWS, USUAL_RATE, Suite
from esper.user.batches import Batch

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


@cache
def puzzles() -> Puzzles:
    return Puzzles(esper.load_config("task=puzzles"))


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def squared_error(output: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(output[:, 0], targets)


def usual(rows: int) -> dict[str, Any]:
    """A step is one pass, but no more than 64 minibatches."""
    return {"batches_per_step": 64} if rows > 64 * 64 else {}


def tuned(instance: Instance) -> dict[str, Any]:
    rate = USUAL_RATE * suite().rate_scale(instance)
    optimizer = partial(torch.optim.Adam, lr=rate, fused=True)
    return {"optimizer": optimizer, "seed_lr": rate, "scheduler": CosineAnnealingLR, "batches_per_step": 24}


def short(rows: int) -> dict[str, Any]:
    return {"steps": 10, "batches_per_step": 60, "loss": cross_entropy}


USUAL, TUNED, SHORT = "Default options", "Tuned rate, cosine", "10 steps, by loss"
UNTUNED = {USUAL: usual, SHORT: short}  # no rates were tuned for the new data sets


class Trials(NamedTuple):
    score: Callable[..., float]
    cases: Sequence[tuple[Any, ...]]
    data_sets: list[str]

    def gaps(self, policy: str, slots: int | None) -> Tensor:
        ours, theirs = (
            on_all_cores(partial(self.score, each, slots), *zip(*self.cases, strict=True))
            for each in (policy, "heuristic")
        )
        return torch.tensor(ours) - torch.tensor(theirs)

    def lead(self, policy: str, slots: int | None) -> Lead:
        return Units(self.data_sets).lead(self.gaps(policy, slots)[None])


def grown_score(host: nn.Module, objective: Objective, train: Batch, val: Batch, **options: Any) -> float:
    if not objective.has_accuracy:
        options["loss"] = squared_error
    x, y = val
    result = esper.grow(host, train, (x[::2], y[::2]), compare=False, progress=False, **options)
    with torch.no_grad():
        before, after = (objective.totals(model.eval(), (x[1::2], y[1::2])) for model in (host, result.model))
    quality = 100 * after[1] / after[2] if result.metric == "accuracy" else percent_fall(before[0], after[0])
    return quality.item() - suite().config.reward.rent * result.added_params / result.host_params


def instance_score(task: IndexedTask, controller: str, slots: int | None, setting: str, instance: Instance) -> float:
    splits = task.splits(instance)
    train, val = (part.take(torch.arange(len(part))) for part in (splits.train, splits.validation))
    options = tuned(instance) if setting == TUNED else UNTUNED[setting](len(splits.train))
    options |= {"controller": controller, "slots": slots, "seed": instance.seed}
    return grown_score(task.build_host(instance), task.objective_of(instance), train, val, **options)


@kept
def score(controller: str, slots: int | None, setting: str, instance: Instance) -> float:
    return instance_score(suite(), controller, slots, setting, instance)


@kept
def score_on_puzzle(controller: str, slots: int | None, setting: str, index: int) -> float:
    return instance_score(puzzles(), controller, slots, setting, puzzles().instance(0, "validation", index))


@kept
def score_on_new(controller: str, slots: int | None, setting: str, name: str, kind: str, seed: int) -> float:
    """The host and the number of training rows are drawn as in the suite."""
    data_set, draw = next(each for each in NEW_DATA_SETS if each.name == name), random.Random(seed)
    parts = data_set.load(torch.device("cpu"))
    outputs = 1 if data_set.is_regression else 1 + max(int(part.targets.max()) for part in parts[:2])
    depth, width, rows = map(draw.choice, (KINDS[kind].depths, KINDS[kind].widths, TRAIN_ROWS))
    with seeded(seed):
        host = Shape(kind, depth, width, tuple(parts[0].inputs.shape[1:]), outputs).build()
    train, val = (
        (part.inputs.flatten(1) if kind == "mlp" else part.inputs, part.targets) for part in (parts[0][:rows], parts[1])
    )
    options = UNTUNED[setting](len(train[1])) | {"controller": controller, "slots": slots, "seed": seed}
    return grown_score(host, Regression() if data_set.is_regression else Classification(), train, val, **options)


def on_the_suite(kinds: tuple[str, ...]) -> Trials:
    drawn = (suite().instance(0, "validation", index) for index in itertools.count())
    instances = (each for each in drawn if suite().kind_of(each) in kinds)
    cases = list(zip([USUAL, TUNED, SHORT] * INSTANCES, instances, strict=False))
    return Trials(score, cases, [suite().data_set_of(instance) for _, instance in cases])


def on_new_data(kinds: tuple[str, ...]) -> Trials:
    hosts = itertools.cycle((each.name, kind) for each in NEW_DATA_SETS for kind in each.hosts if kind in kinds)
    # Text is ten times as slow as the rest, and varies the least.
    count = INSTANCES // 4 if "transformer" in kinds else 3 * INSTANCES // 2
    drawn = itertools.product(itertools.islice(hosts, count), UNTUNED)
    cases = [(setting, name, kind, seed) for seed, ((name, kind), setting) in enumerate(drawn)]
    return Trials(score_on_new, cases, [name for _, name, _, _ in cases])


def on_puzzles() -> Trials:
    cases = [(setting, index) for index, setting in enumerate([*UNTUNED] * INSTANCES)]
    return Trials(score_on_puzzle, cases, [str(index) for _, index in cases])  # each has data of its own


def named_by_content(policy: Path) -> str:
    """A copy, so that a policy retrained in the same place does not get the kept scores of the one before."""
    write_atomically(copy := KEPT / f"{digest(policy)}{policy.suffix}", policy.read_bytes())
    return str(copy)


def main(path: str | Path = SHIPPED_POLICY, *hosts: str) -> None:
    policy = named_by_content(Path(path))
    for data_set in NEW_DATA_SETS:
        data_set.load_or_fetch()
    row("Host", "Slots", "The policy's lead on the suite", "On new data sets", "On puzzles")
    for host, (label, slots) in itertools.product(hosts or HOSTS, SLOTS.items()):
        leads = [str(trials(HOSTS[host]).lead(policy, slots)) for trials in (on_the_suite, on_new_data)]
        row(host, label, *leads, str(on_puzzles().lead(policy, slots)) if host == "MLP" else "")


if __name__ == "__main__":
    import defaults  # by name, so that the workers import its functions

    defaults.main(*sys.argv[1:])
