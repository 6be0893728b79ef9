"""Time `Grower`, the callback, `grow`, the report and parallel sweeps.

python benchmarks/interfaces.py [grower] [policy] [steps] [callback] [grow] [report] [sweep] [precision]
"""

import copy
import math
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import esper
from esper.analysis.outcomes import run_episodes
from esper.analysis.statistics import paired_lead
from esper.controllers.loading import SHIPPED_POLICY
from esper.controllers.policy_files import load_policy
from esper.controllers.tamiyo import PolicyController
from esper.growth.observation import Observation
from esper.reporting.run_folder import format_rows, read_rows
from esper.tasks.hosts import CausalTransformer, mlp, pooled_cnn

STEPS, LONG_RUN = 25, 26  # the second in seconds, with a margin over 20


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def cases(scale: int) -> dict[str, tuple[nn.Module, DataLoader, DataLoader]]:
    torch.manual_seed(0)
    rows, images, sequences = 8192 * scale, 1024 * scale, 256 * scale
    made = {
        f"an MLP of 7,000 weights, {rows:,} rows": (mlp(32, 10, 48), torch.randn(rows, 32), torch.randint(10, (rows,))),
        f"the small CNN, {images:,} images": (
            pooled_cnn(1, 10),
            torch.randn(images, 1, 28, 28),
            torch.randint(10, (images,)),
        ),
        f"a transformer, {sequences:,} sequences": (
            CausalTransformer(256, 32, 64, 3),
            *torch.randint(256, (2, sequences, 32)),
        ),
    }
    return {
        label: (
            model,
            DataLoader(TensorDataset(x, y), 64, shuffle=True),
            DataLoader(TensorDataset(x[: len(x) // 8], y[: len(x) // 8]), 64),
        )
        for label, (model, x, y) in made.items()
    }


def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def epochs(
    model: nn.Module, train: DataLoader, val: DataLoader, steps: int, grows: bool, controller: Any = "none"
) -> Iterator[None]:
    """A user's loop, which pauses after each epoch. It validates by itself, or leaves that to a Grower."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    grower = esper.Grower(model, loss, val, steps=steps, optimizer=optimizer, controller=controller) if grows else None
    for step in range(steps):
        for batch in train:
            (value := loss(model, batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if grower:
                grower.update(value)
        if grower:
            grower.step()
        else:
            with torch.no_grad():
                sum(loss(model.eval(), batch).item() for batch in val)
            model.train()
        if grower and step == steps - 1:
            grower.finish()
        yield


def grower() -> None:
    taking_turns("a `Grower` with no seed", "1.05 ×", lambda: "none")


def policy() -> None:
    class Waiting(PolicyController):
        """It does all of the policy's work, but plants nothing, so that the two loops train the same model."""

        def act(self, observation: Observation) -> torch.Tensor:
            return torch.zeros_like(super().act(observation))

    taking_turns("a `Grower` whose policy waits", "", lambda: Waiting(load_policy(SHIPPED_POLICY), greedy=True))


def taking_turns(name: str, target: str, controller: Callable[[], Any]) -> None:
    """The two loops take turns, an epoch each, so that a drift in the machine's speed hits both alike."""
    for label, case in cases(scale=4).items():
        list(epochs(*case, 1, True, controller()))
        steps = math.ceil(LONG_RUN / (seconds(lambda: list(epochs(*case, 2, grows=False))) / 2))  # noqa: B023
        loops = [epochs(*case, steps, grows, controller()) for grows in (True, False)]
        ours, plain = map(sum, zip(*([seconds(loop.__next__) for loop in loops] for _ in range(steps)), strict=True))
        row(f"{name}: {label}", target, f"**{ours / plain:.3f} ×** {steps} epochs of {plain:.0f} s")


def steps() -> None:
    """The long run takes turns with ten short ones. A step is a single minibatch, so that the bookkeeping shows."""
    model, train, val = next(iter(cases(scale=1).values()))
    train = val = [next(iter(train))]
    list(epochs(model, train, val, 1, grows=True))
    short = math.ceil(LONG_RUN / (seconds(lambda: list(epochs(model, train, val, 200, grows=True))) / 200))
    loops = [
        epochs(model, train, val, 10 * short, True),
        chain.from_iterable(epochs(model, train, val, short, True) for _ in range(10)),
    ]
    long, ten = map(sum, zip(*([seconds(loop.__next__) for loop in loops] for _ in range(10 * short)), strict=True))
    row(
        f"a `Grower`: {10 * short:,} steps against {short:,}",
        "10 ×",
        f"**{10 * long / ten:.2f} ×** of {ten / 10:.0f} s",
    )


def callback() -> None:
    class Module(lightning.LightningModule):
        def __init__(self, net: nn.Module) -> None:
            super().__init__()
            self.net = copy.deepcopy(net)

        def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
            return loss(self.net, batch)

        def validation_step(self, batch: list[torch.Tensor]) -> None:
            self.log("val_loss", loss(self.net, batch))

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters(), fused=True)

    def fit(case: tuple[nn.Module, DataLoader, DataLoader], grows: bool) -> None:
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        callbacks = [esper.GrowthCallback(controller="none")] * grows
        lightning.Trainer(max_epochs=STEPS, callbacks=callbacks, **quiet).fit(Module(case[0]), *case[1:])

    for label, case in cases(scale=2).items():
        against_plain(f"`GrowthCallback` with no seed: {label}", partial(fit, case, True), partial(fit, case, False))


def grow() -> None:
    for label, case in cases(scale=2).items():
        ours = partial(esper.grow, *case, steps=STEPS, controller="none", progress=False)
        against_plain(f"`grow` with no seed: {label}", ours, lambda: list(epochs(*case, STEPS, False)))  # noqa: B023


def against_plain(label: str, ours: Callable[[], object], plain: Callable[[], object]) -> None:
    pairs = [(seconds(ours), seconds(plain)) for _ in range(3)]
    row(label, "", f"**{statistics.median(a / b for a, b in pairs):.2f} ×** a plain run of {pairs[-1][1]:.0f} s")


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


def precision() -> None:
    """Whether bfloat16 changes the final scores, on Fashion-MNIST with the heuristic."""
    scores = []
    for name in ("bfloat16", "float32"):
        with esper.GrowthEnv(
            esper.load_config("task=fashion_mnist", "env.engine=fused", f"env.precision={name}")
        ) as env:
            instances = env.instances("validation", range(16))
            scores.append(run_episodes(env, env.controller("heuristic"), instances, "validation")[0].score)
    row("score in bfloat16 minus float32, 16 instances", "within noise", f"**{paired_lead(scores[0] - scores[1])}**")


if __name__ == "__main__":
    benchmarks = {
        function.__name__: function for function in (grower, policy, steps, callback, grow, report, sweep, precision)
    }
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
