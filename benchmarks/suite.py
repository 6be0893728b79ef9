"""Tune the learning rates of the suite's hosts, and measure the room that it leaves a policy. No test data is read.

python benchmarks/suite.py rates    # rewrites esper/tasks/suite/rates.csv
python benchmarks/suite.py room
"""

import itertools
import sys
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from esper.analysis.outcomes import run_episodes
from esper.analysis.statistics import paired_lead
from esper.common.randomness import derive_seed
from esper.config.loading import load_config
from esper.controllers.schedule import FixedSchedules, Planting
from esper.controllers.simple import NoGrowth
from esper.env.vector import GrowthEnv
from esper.tasks.base import Instance, Splits
from esper.tasks.suite.data import DATA_SETS, DataSet
from esper.tasks.suite.hosts import KINDS
from esper.tasks.suite.task import RATES, TRAIN_ROWS, USUAL_RATE, Host, Suite

GRID = 0.0005 * 3.0 ** np.arange(-2, 7)
MLP_ONLY = 2  # the lowest rates, which keep a wide MLP from learning a few hundred rows by heart
INSTANCES_OF_A_SET = 8


class AtEachRate(Suite):
    """Here an instance's `variant` also says which rate of the grid it has."""

    def rate_scale(self, instance: Instance) -> float:
        return GRID[instance.variant // len(TRAIN_ROWS)] / USUAL_RATE

    def splits(self, instance: Instance) -> Splits:
        return super().splits(replace(instance, variant=instance.variant % len(TRAIN_ROWS)))


def tuned_rates(data_set: DataSet, kind: str) -> list[str]:
    """The widths go on to twice the widest instance's, as the controls build hosts that wide."""
    depths, widths = KINDS[kind].depths, [*KINDS[kind].widths, 2 * KINDS[kind].widths[-1]]
    cells = list(itertools.product(depths, range(len(TRAIN_ROWS)), widths))
    tried = range(0 if kind == "mlp" else MLP_ONLY, len(GRID))
    instances = [
        Instance(
            derive_seed("rates", n), rows + len(TRAIN_ROWS) * rate, n % 16, Host(data_set, kind, d, w).architecture
        )
        for n, (d, rows, w) in enumerate(cells)
        for rate in tried
    ]
    config = load_config("task=suite", "slots=one", "actions.blueprints=[widen_small]", "env.num_envs=56")
    with GrowthEnv(config, AtEachRate(config)) as env:
        quality = run_episodes(env, NoGrowth(), instances, "validation")[0].quality.numpy()
    best = best_rates(quality.reshape(len(depths), len(TRAIN_ROWS), len(widths), len(tried)), GRID[tried])
    return [
        f"{data_set.name},{kind},{depth},{rows},{' '.join(map(str, widths))},{' '.join(f'{r:.2g}' for r in rates)}"
        for depth, of_depth in zip(depths, best, strict=True)
        for rows, rates in zip(TRAIN_ROWS, of_depth, strict=True)
    ]


def best_rates(quality: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """From `[depth, rows, width, rate]`. A single run is noisy, so the next widths and the other depth count half."""
    shortfall = (quality - quality.max(-1, keepdims=True)).clip(min=-20)
    padded = np.pad(shortfall + shortfall[::-1] / 2, [(0, 0), (0, 0), (1, 1), (0, 0)])
    pooled = padded[:, :, 1:-1] + (padded[:, :, :-2] + padded[:, :, 2:]) / 2
    peak = pooled.argmax(-1)
    below, at, above = (
        np.take_along_axis(pooled, (peak + s).clip(0, len(grid) - 1)[..., None], -1)[..., 0] for s in (-1, 0, 1)
    )
    vertex = (below - above) / (2 * (below - 2 * at + above) - 1e-9)  # of the parabola through the three
    return grid[0] * 3 ** (peak + vertex).clip(0, len(grid) - 1)


def rates() -> None:
    lines = ["data_set,kind,depth,rows,widths,rates"]
    for data_set in DATA_SETS:
        for kind in data_set.hosts:
            lines += (found := tuned_rates(data_set, kind))
            print(*found, sep="\n", flush=True)
    RATES.write_text("\n".join(lines) + "\n")


def schedules() -> dict[str, list[Planting]]:
    """No widening or one of three, each alone or with a seed that mixes positions, or with `curve`."""
    extras = {
        "": [],
        "mixing": [Planting(step=0, slot=0, blueprint=("mixer", "short_conv"), optional=True)],
        "input_conv": [Planting(step=0, slot=1, blueprint="input_conv", optional=True)],
        "curve": [Planting(step=0, slot=1, blueprint="curve", optional=True)],
    }
    return {
        " + ".join(filter(None, (widening, extra))) or "none": [
            *([Planting(step=0, slot=2, blueprint=widening)] if widening else []),
            *(seed.model_copy(update={"step": int(bool(widening))}) for seed in seeds),
        ]
        for widening in ("", "widen_small", "widen", "widen_large")
        for extra, seeds in extras.items()
    }


def room() -> None:
    """Each choice is made on one replica of the instances and scored on the other, both ways round."""
    candidates = schedules()
    with GrowthEnv(load_config("task=suite")) as env:
        task, first = env.setup.task, env.instances("validation", range(INSTANCES_OF_A_SET * len(DATA_SETS)))
        both = [*first, *(replace(each, seed=derive_seed("replica", each.seed)) for each in first)]
        scores = [
            run_episodes(env, FixedSchedules([seeds]), both, "validation")[0].score for seeds in candidates.values()
        ]
    gains = (torch.stack(scores, 1) - scores[0][:, None]).unflatten(0, (2, -1))  # [replica, instance, schedule]
    sets, kinds = (np.array([label(each) for each in first]) for label in (task.data_set_of, task.kind_of))

    def chosen_by(labels: np.ndarray) -> Tensor:
        """`[data set]`: the gain of the schedule that was best, on the other replica, for each instance's label."""
        same = torch.from_numpy(labels[:, None] == labels).float()
        gain = gains.gather(-1, (same @ gains.flip(0)).argmax(-1, keepdim=True)).mean((0, 2))
        return torch.stack([gain[torch.from_numpy(sets == each.name)].mean() for each in DATA_SETS])

    ways = {"one for all": np.zeros(len(first)), "each kind of host": kinds, "each data set": sets}
    results = {way: chosen_by(labels) for way, labels in (ways | {"each instance": np.arange(len(first))}).items()}
    print(f"The best single schedule: {list(candidates)[gains.mean((0, 1)).argmax()]}\n")
    print(
        "| The best schedule for | Gain in score | Lead over one for all | Lead over one for each kind |\n|"
        + " --- |" * 4
    )
    for way, gain in results.items():
        leads = (paired_lead(gain - other) for other in (0, results["one for all"], results["each kind of host"]))
        print(f"| {way} | {' | '.join(map(str, leads))} |")


if __name__ == "__main__":
    {"rates": rates, "room": room}[sys.argv[1]]()
