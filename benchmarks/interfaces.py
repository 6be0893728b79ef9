"""Time `esper.grow`, the report and parallel sweeps, and measure what growing gains on Fashion-MNIST.

python benchmarks/interfaces.py [grow] [report] [sweep] [fashion] [precision]
"""

import copy
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import esper
from esper.analysis.outcomes import run_episodes
from esper.analysis.statistics import paired_lead
from esper.reporting.run_folder import format_rows, read_rows
from esper.tasks.base import Instance, load_task
from esper.tasks.hosts import CausalTransformer, mlp, pooled_cnn

STEPS = 25


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def plain_loop(model: nn.Module, train: DataLoader, val: DataLoader) -> None:
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for _ in range(STEPS):
        model.train()
        for x, y in train:
            optimizer.zero_grad()
            F.cross_entropy(model(x).flatten(0, -2), y.flatten()).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            sum((model(x).argmax(-1) == y).sum().item() for x, y in val)


def grow() -> None:
    cases = {
        "an MLP of 7,000 weights, 8,192 rows": (mlp(32, 10, 48), torch.randn(8192, 32), torch.randint(10, (8192,))),
        "the small CNN, 2,048 images": (pooled_cnn(1, 10), torch.randn(2048, 1, 28, 28), torch.randint(10, (2048,))),
        "a transformer, 512 sequences": (CausalTransformer(256, 32, 64, 3), *torch.randint(256, (2, 512, 32))),
    }
    for label, (model, x, y) in cases.items():
        train = DataLoader(TensorDataset(x, y), 64, shuffle=True)
        val = DataLoader(TensorDataset(x[: len(x) // 8], y[: len(x) // 8]), 64)

        def ours(steps: int = STEPS, model: nn.Module = model, data: tuple[DataLoader, ...] = (train, val)) -> None:
            esper.grow(model, *data, steps=steps, controller="none", progress=False)

        ours(1)
        pairs = [(seconds(ours), seconds(lambda: plain_loop(model, train, val))) for _ in range(3)]  # noqa: B023
        ratio = statistics.median(grown / plain for grown, plain in pairs)
        row(f"`grow` with no seed: {label}", "1.1 ×", f"**{ratio:.2f} ×** a plain loop of {pairs[-1][1]:.1f} s")


def report() -> None:
    rows = read_rows(Path(__file__).parents[1] / "tests/fixtures/default_metrics.csv")
    long = [random.choice(rows) | {"env_steps": 1600 * n, "rollout": n} for n in range(1, 2001)]
    with tempfile.TemporaryDirectory() as folder:
        columns = list(dict.fromkeys(name for each in rows for name in each))
        Path(folder, "metrics.csv").write_text(format_rows(long, columns, header=True))
        took = seconds(
            lambda: subprocess.run([sys.executable, "-m", "esper.report", folder], check=True, capture_output=True)
        )
        size = Path(folder, "report.html").stat().st_size / 1e6
    row("the report of 2,000 rollouts", "10 s, 10 MB", f"**{took:.1f} s, {size:.1f} MB**")


def sweep() -> None:
    line = [sys.executable, "-m", "esper.run", "-m", "seed=0,1", "trainer.max_epochs=1", "summary_instances=2"]
    with tempfile.TemporaryDirectory() as folder:
        in_turn, together = (
            seconds(lambda more=more: subprocess.run([*line, *more], cwd=folder, check=True, capture_output=True))
            for more in ([], ["hydra/launcher=cores"])
        )
    row("two jobs together, against in turn", "at most 1 ×", f"**{together / in_turn:.2f} ×** of {in_turn:.0f} s")


def fashion() -> None:
    """Default settings, on the `fashion_mnist` host, for 25 steps of 2,048 images."""
    splits = load_task(esper.load_config("task=fashion_mnist")).splits(Instance(0))
    train, val, (x, y) = (part.take(torch.arange(len(part))) for part in vars(splits).values())
    accuracy = torch.zeros(2, 5)
    for seed in range(5):
        torch.manual_seed(seed)
        host = pooled_cnn(1, 10)
        for side, controller in enumerate((None, "none")):
            result = esper.grow(host, train, val, batches_per_step=32, controller=controller, seed=seed, progress=False)
            with torch.no_grad():
                accuracy[side, seed] = (
                    100 * (torch.cat([*map(result.model, x.split(500))]).argmax(1) == y).float().mean()
                )
    grown, plain = accuracy.mean(1).tolist()
    row(
        "test accuracy gained by `grow`, 5 seeds",
        "3 points",
        f"**{paired_lead(accuracy[0] - accuracy[1])}**: {grown:.1f} against {plain:.1f}",
    )


def precision() -> None:
    """Whether bfloat16 changes the final scores, on Fashion-MNIST with the heuristic."""
    scores = []
    for name in ("bfloat16", "float32"):
        with esper.GrowthEnv(esper.load_config("task=fashion_mnist", f"env.precision={name}")) as env:
            instances = env.instances("validation", range(16))
            scores.append(run_episodes(env, env.controller("heuristic"), instances, "validation")[0].score)
    row("score in bfloat16 minus float32, 16 instances", "within noise", f"**{paired_lead(scores[0] - scores[1])}**")


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (grow, report, sweep, fashion, precision)}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
