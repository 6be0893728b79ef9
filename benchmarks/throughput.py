"""Time Esper against a plain PyTorch loop, and print the table of docs/performance.md.

python benchmarks/throughput.py                  # everything; needs a quiet machine
python benchmarks/throughput.py mnist1d loop     # some rows
python benchmarks/throughput.py mnist1d --set env.device=cuda
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import psutil
import torch
from baseline import train_one_host
from cases import CASES, Case, schedule
from shares import shares_of_a_run

from esper.config.schema import RunConfig
from esper.controllers.base import ask
from esper.env.vector import GrowthEnv
from esper.growth.catalog import Catalog
from esper.growth.reports import Seeds
from esper.tasks.base import load_task

Row = tuple[str, str, str]  # case, target, measured


@dataclass
class Timing:
    rate: float  # env-steps a second
    flops_rate: float
    megabytes: float
    seeds: Seeds  # [env, step, slot]
    engine: str
    dtype: torch.dtype


def fresh_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"))


@cache
def _env(case: Case, overrides: tuple[str, ...]) -> GrowthEnv:
    return GrowthEnv(case.config(*overrides))


def time_esper(case: Case, overrides: tuple[str, ...], steps: int | None = None) -> Timing:
    """Whole episodes under the committed schedule, with observations, masks, rewards and snapshots."""
    env = _env(case, overrides)
    instances = env.instances("train", [n // env.config.env.group_size for n in range(env.num_envs)])
    controller, seeds = schedule(env.config), []
    start = time.perf_counter()
    episodes = env.start(instances)
    while not episodes.done and episodes.steps != steps:
        episodes.step(ask(controller, episodes.observe()))
        seeds.append(episodes.seeds)
    seconds = time.perf_counter() - start
    # Freed memory is kept for reuse, so the resident size at the end is close to its peak.
    memory = sum(p.memory_info().rss for p in [psutil.Process(), *psutil.Process().children()]) / 2**20
    flops, choice = (episodes.host_flops + episodes.seed_flops).sum().item(), env.setup.choice
    rate = env.num_envs * episodes.steps / seconds
    return Timing(rate, flops / seconds, memory, Seeds.stack(seeds, 1), str(choice), choice.dtype)


def time_baseline(config: RunConfig, seeds: Seeds, envs: range) -> float:
    task = load_task(config)
    catalog = Catalog(task.find_sites(), None, config.env.param_budget or 0)
    jobs = []
    for env in envs:
        columns = {name: values[env].tolist() for name, values in vars(seeds).items()}
        steps = [
            [{name: values[step][slot] for name, values in columns.items()} for slot in range(config.slots.count)]
            for step in range(config.env.episode_length)
        ]
        jobs.append((task.instance(config.seed, "train", env // config.env.group_size), steps))
        train_one_host(task, catalog, jobs[-1][0], steps[-1:])  # loads the data and compiles the kernels
    start = time.perf_counter()
    for instance, steps in jobs:
        train_one_host(task, catalog, instance, steps)
    return len(jobs) * config.env.episode_length / (time.perf_counter() - start)


def check_schedule(seeds: Seeds) -> None:
    blended, probes = ((flags.sum(2).float().mean(1)).min() for flags in (seeds.alpha > 0, seeds.probe))
    kinds = seeds.blueprint[seeds.blueprint >= 0].unique()
    if blended < 1.5 or probes < 1 or (len(seeds.alpha) >= 8 and len(kinds) < 8):
        raise SystemExit(f"The schedule ran too light: {blended:.2f} blended, {probes:.2f} probes, {len(kinds)} kinds")


def matmul_rate(dtype: torch.dtype, device: str) -> float:
    matrix, times = torch.randn(2048, 2048, dtype=dtype, device=device), []
    for _ in range(5):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times)


def against_baseline(case: Case, rounds: int, overrides: tuple[str, ...]) -> Iterator[Row]:
    # Esper gets a process of its own, so that its allocator and thread settings never help the baseline.
    config, pairs = case.config(*overrides), []
    stride = config.env.num_envs // case.baseline_envs
    with fresh_process() as process:
        process.submit(time_esper, case, overrides).result()
        for number in range(rounds):
            ours = process.submit(time_esper, case, overrides).result()
            check_schedule(ours.seeds)
            theirs = time_baseline(config, ours.seeds, range(number % stride, config.env.num_envs, stride))
            pairs.append((ours.rate / theirs, ours.rate, theirs, ours.flops_rate))
    ratio, rate, baseline, flops = map(statistics.median, zip(*pairs, strict=True))
    share = flops / matmul_rate(ours.dtype, config.env.device)
    spread = f"{min(pairs)[0]:.1f} to {max(pairs)[0]:.1f}"
    detail = f"{rate:.1f} against {baseline:.1f} steps/s; {ours.engine}; {share:.0%} of the matmul rate"
    yield case.label, f"{case.target} ×" if case.target else "none", f"**{ratio:.1f} ×** ({spread}); {detail}"


def against_loop(rounds: int, overrides: tuple[str, ...]) -> Iterator[Row]:
    sides = [(CASES["mnist1d"], (*overrides, f"env.engine={engine}")) for engine in ("fused", "loop")]
    with fresh_process() as fused, fresh_process() as loop:
        fused.submit(time_esper, *sides[0]).result()
        loop.submit(time_esper, *sides[1], 1).result()
        pairs = [
            [p.submit(time_esper, *side).result() for p, side in zip((fused, loop), sides, strict=True)]
            for _ in range(rounds)
        ]
    for timing in pairs[0]:
        check_schedule(timing.seeds)
    ratio = statistics.median(ours.rate / theirs.rate for ours, theirs in pairs)
    yield (
        "`fused` against `loop`, 64 envs",
        "4 ×",
        f"**{ratio:.1f} ×**; {pairs[-1][1].rate:.1f} steps/s on the {pairs[-1][1].engine}",
    )


def scaling(rounds: int, overrides: tuple[str, ...]) -> Iterator[Row]:
    def measure(*more: str) -> Timing:
        with fresh_process() as process:
            process.submit(time_esper, CASES["mnist1d"], (*overrides, *more), 2).result()
            timing: Timing = process.submit(time_esper, CASES["mnist1d"], (*overrides, *more)).result()
        return timing

    small = measure()
    for label, size, change in (
        ("640 envs against 64", 10, "env.num_envs=640"),
        ("150 steps against 25", 6, "env.episode_length=150"),
    ):
        large = measure(change)
        time_ratio, memory_ratio = size * small.rate / large.rate, large.megabytes / small.megabytes
        yield label, f"at most {size} ×", f"time **{time_ratio:.1f} ×**, memory **{memory_ratio:.2f} ×**"


def overhead(rounds: int, overrides: tuple[str, ...]) -> Iterator[Row]:
    """One default run."""
    folder, peak = Path("outputs", f"benchmark_{time.strftime('%Y-%m-%d_%H-%M-%S')}").resolve(), 0
    with fresh_process() as process:
        running = process.submit(shares_of_a_run, folder, overrides)
        while wait([running], timeout=2).not_done:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(child.memory_info().rss for child in psutil.Process().children(recursive=True)))
    seconds = running.result()
    yield "a default run, after imports", "300 s, 2 GB", f"**{seconds['whole']:.0f} s, {peak / 1e9:.2f} GB**"
    outside = 1 - seconds["engine"] / seconds["fit"]
    yield "observations, masks, policy, PPO, callbacks", "under 10 %", f"**{outside:.1%}** of its training"
    yield "metrics, W&B, terminal and report", "under 3 %", f"**{seconds['diagnostics'] / seconds['whole']:.1%}** of it"
    yield "the reward normalizer", "none", f"**{seconds['reward'] / seconds['whole']:.3%}** of it"


def start_up(rounds: int, overrides: tuple[str, ...]) -> Iterator[Row]:
    for label, argument in (("`--help`", "--help"), ("an error in a config", "env.num_envs=0")):
        times = []
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(rounds):
                start = time.perf_counter()
                subprocess.run([sys.executable, "-m", "esper.run", argument], cwd=folder, capture_output=True)
                times.append(time.perf_counter() - start)
        yield label, "under 2 s", f"**{statistics.median(times):.2f} s**"


def main() -> None:
    rows: dict[str, Callable[[int, tuple[str, ...]], Iterator[Row]]] = {
        **{name: (lambda *arguments, case=case: against_baseline(case, *arguments)) for name, case in CASES.items()},
        "loop": against_loop,
        "scaling": scaling,
        "overhead": overhead,
        "start_up": start_up,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of: {', '.join(rows)}")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--set", nargs="*", default=[], help="config overrides for both sides")
    arguments = parser.parse_args()
    if strangers := set(arguments.rows) - set(rows):
        parser.error(f"unknown rows: {', '.join(strangers)}")
    print("| Case | Target | Measured |\n| --- | --- | --- |")
    for name in arguments.rows or rows:
        for row in rows[name](arguments.rounds, tuple(arguments.set)):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
