"""Time Esper against a plain PyTorch loop, and print the table of docs/performance.md.

python benchmarks/throughput.py                  # everything; needs a quiet machine
python benchmarks/throughput.py mnist1d one      # some rows
python benchmarks/throughput.py mnist1d --set env.device=cuda
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import psutil
import torch
from baseline import train_one_host
from cases import CASES, Case, schedule
from grow_speed import time_grow, time_plain
from shares import shares_of_a_run
from torch import Tensor

from esper.controllers.base import ask
from esper.engines.choice import has_native_bfloat16, usable_cores
from esper.engines.compiled import CompiledEngine
from esper.engines.workers import keep_freed_memory
from esper.env.vector import GrowthEnv
from esper.growth.catalog import Catalog
from esper.growth.reports import Seeds
from esper.tasks.base import Task, load_task

Row = tuple[str, str, str]  # case, target, measured


@dataclass
class Timing:
    rate: float  # env-steps a second
    flops_rate: float
    megabytes: float
    seeds: Seeds  # [env, step, slot]
    losses: Tensor  # [env, step]
    engine: str
    dtype: torch.dtype


def fresh_process(count: int = 1) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, get_context("spawn"))


@cache
def _env(case: Case, overrides: tuple[str, ...]) -> GrowthEnv:
    return GrowthEnv(case.config(*overrides))


def time_esper(case: Case, overrides: tuple[str, ...], steps: int | None = None) -> Timing:
    """Whole episodes under the committed schedule, with sensors, observations, masks, rewards and snapshots."""
    env = _env(case, overrides)
    instances = env.instances("train", [n // env.config.env.group_size for n in range(env.num_envs)])
    controller, seeds = schedule(env.config), []
    start = time.perf_counter()
    episodes = env.start(instances)
    if isinstance(episodes.engine, CompiledEngine):  # the plain loop trains a host for each env, so this must too
        episodes.engine.part(torch.arange(env.num_envs))
    while not episodes.done and episodes.steps != steps:
        episodes.step(ask(controller, episodes.observe()))
        seeds.append(episodes.seeds)
    seconds = time.perf_counter() - start
    # Freed memory is kept for reuse, so the resident size at the end is close to its peak.
    memory = sum(p.memory_info().rss for p in [psutil.Process(), *psutil.Process().children()]) / 2**20
    flops, choice = (episodes.host_flops + episodes.seed_flops).sum().item(), env.setup.choice
    rate, losses = env.num_envs * episodes.steps / seconds, episodes.losses[:, 1:]
    return Timing(rate, flops / seconds, memory, Seeds.stack(seeds, 1), losses, str(choice), choice.dtype)


@cache
def _task(case: Case, overrides: tuple[str, ...]) -> Task:
    return load_task(case.config(*overrides))


@cache
def _catalog(task: Task, architecture: int) -> Catalog:
    sites = task.find_sites(task.architectures()[architecture * task.hosts_differ])
    return Catalog(sites, None, task.config.env.param_budget or 0)


def run_baseline(
    case: Case, overrides: tuple[str, ...], ours: Timing, envs: range, threads: int, start_at: float
) -> tuple[float, list[list[float]]]:
    """The seconds that these envs take, and their losses. All processes begin at `start_at`, or when ready."""
    torch.set_num_threads(threads)
    keep_freed_memory()  # which Esper's torch engines have too
    task, jobs = _task(case, overrides), []
    for env in envs:
        columns = {name: values[env].tolist() for name, values in vars(ours.seeds).items()}
        steps = [
            [{name: values[step][slot] for name, values in columns.items()} for slot in range(len(row))]
            for step, row in enumerate(columns["alpha"])
        ]
        instance = task.instance(task.config.seed, "train", env // task.config.env.group_size)
        jobs.append((_catalog(task, instance.architecture), instance, steps))
        train_one_host(task, *jobs[-1][:2], steps[-1:], ours.dtype)  # loads the data and sets oneDNN up
    time.sleep(max(start_at - time.time(), 0))
    start = time.perf_counter()
    losses = [train_one_host(task, *job, ours.dtype) for job in jobs]
    return time.perf_counter() - start, losses


def time_baseline(
    pool: ProcessPoolExecutor,
    case: Case,
    overrides: tuple[str, ...],
    ours: Timing,
    envs: range,
    processes: int,
    threads: int,
) -> float:
    """Env-steps a second. Each process's time counts on its own, so that an uneven share costs the baseline nothing,
    unless there is one env for each process and so no other way to share them."""
    shares, config = [envs[number::processes] for number in range(processes)], case.config(*overrides).env
    running = [pool.submit(run_baseline, case, overrides, ours, share, threads, time.time() + 1) for share in shares]
    seconds, losses = zip(*(each.result() for each in running), strict=True)
    theirs = torch.tensor([row for share in losses for row in share])
    if theirs.shape[1] == config.episode_length:  # not in the short trials
        check_losses(ours.losses[[env for share in shares for env in share]], theirs, ours.dtype)
    return theirs.numel() / (max(seconds) if config.num_envs == processes else statistics.mean(seconds))


def check_losses(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> None:
    """Training amplifies rounding, so each env must agree closely at first, and their mean at the end."""
    early = ((ours - theirs).abs() / theirs)[:, 0].median()
    late = (ours[:, -4:].mean() / theirs[:, -4:].mean() - 1).abs()
    if not (early < (1e-3 if dtype == torch.float32 else 2e-2) and late < 0.03):
        raise SystemExit(f"The two sides reach other losses: {early:.1e} apart at first, {late:.1e} at the end.")


def check_schedule(seeds: Seeds) -> None:
    blended, probes = ((flags.sum(2).float().mean(1)).min() for flags in (seeds.alpha > 0, seeds.probe))
    kinds = seeds.blueprint[seeds.blueprint >= 0].unique()
    least = (0.9, 0.4, 3) if seeds.alpha.shape[2] == 1 else (1.5, 1, 8)
    if blended < least[0] or probes < least[1] or (len(seeds.alpha) >= 8 and len(kinds) < least[2]):
        raise SystemExit(f"The schedule ran too light: {blended:.2f} blended, {probes:.2f} probes, {len(kinds)} kinds")


def matmul_rate(dtype: torch.dtype, device: str) -> float:
    """The better of torch's two libraries: on AMD's processors oneDNN can be twice as fast as MKL."""
    matrix, times = torch.randn(2048, 2048, dtype=dtype, device=device), []
    for operand in [matrix, *([matrix.to_mkldnn()] if device == "cpu" else [])] * 5:
        start = time.perf_counter()
        torch.nn.functional.linear(operand, operand).to_dense()[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times)


def against_baseline(case: Case, rounds: int, overrides: tuple[str, ...]) -> Iterator[Row]:
    config, cores, pairs = case.config(*overrides), usable_cores(), []
    if config.env.precision == "bfloat16" and config.env.device == "cpu" and not has_native_bfloat16():
        yield case.label, case.target, "not measured: this processor has no bfloat16"
        return
    stride = config.env.num_envs // case.baseline_envs
    ways = list(dict.fromkeys([(min(cores, case.baseline_envs), 1), (1, cores)]))  # processes, and threads in each
    with fresh_process() as process, fresh_process(cores) as pool:
        ours = process.submit(time_esper, case, overrides, case.trial_steps).result()
        few = range(min(cores, config.env.num_envs))
        way = max(ways * 2, key=lambda way: time_baseline(pool, case, overrides, ours, few, *way))
        for number in range(rounds):
            ours = process.submit(time_esper, case, overrides).result()
            check_schedule(ours.seeds)
            theirs = time_baseline(
                pool, case, overrides, ours, range(number % stride, config.env.num_envs, stride), *way
            )
            pairs.append((ours.rate / theirs, ours.rate, theirs, ours.flops_rate))
    ratio, rate, baseline, flops = map(statistics.median, zip(*pairs, strict=True))
    share = flops / matmul_rate(ours.dtype, config.env.device)
    spread = f"{min(pairs)[0]:.1f} to {max(pairs)[0]:.1f}"
    detail = f"{rate:.1f} steps/s ({ours.engine}) against {baseline:.1f} ({way[0]} process(es) of {way[1]} thread(s))"
    yield case.label, case.target, f"**{ratio:.1f} ×** ({spread}); {detail}; {share:.0%} of the matrix rate"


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


def against_one_loop(rounds: int, overrides: tuple[str, ...]) -> Iterator[Row]:
    with fresh_process() as ours, fresh_process() as plain:
        ours.submit(time_grow).result()
        threads = min({1, usable_cores()}, key=lambda count: plain.submit(time_plain, count).result())
        pairs = [(ours.submit(time_grow).result(), plain.submit(time_plain, threads).result()) for _ in range(rounds)]
    ratios = sorted(grow / loop for grow, loop in pairs)
    measured = f"**{statistics.median(ratios):.2f} ×** ({ratios[0]:.2f} to {ratios[-1]:.2f}) of {pairs[-1][1]:.1f} s"
    yield "`esper.grow` with its twin, against one plain loop", "at most 0.5 ×", measured


def command(*arguments: str, folder: str, **environment: str) -> tuple[float, float, str]:
    """Of `esper.run`: its seconds, its peak gigabytes over all processes, and what it printed."""
    line, peak, start = [sys.executable, "-m", "esper.run", *arguments], 0, time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(line, cwd=folder, env=os.environ | environment, stdout=output, stderr=output)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.5)
        output.seek(0)
        printed = output.read()
    if process.wait():
        raise SystemExit(printed)
    return time.perf_counter() - start, peak / 1e9, printed


def default_command(rounds: int, overrides: tuple[str, ...], old: Path | None = None) -> Iterator[Row]:
    sides = {"the default command": {}} | ({"the same in the older checkout": {"PYTHONPATH": str(old)}} if old else {})
    for label, environment in sides.items():
        with tempfile.TemporaryDirectory() as folder:
            arguments = "slots=three", "reward=contribution", *overrides
            seconds, gigabytes, printed = command(*arguments, folder=folder, **environment)
        lead = next(line for line in printed.splitlines() if line.strip().startswith("no growth"))
        gain = f"gain in score {lead[lead.index(']') + 1 :].strip()}"
        target = "" if environment else "a third of the time at 7a9a45b, with no less gain; 2 GB"
        yield label, target, f"**{seconds:.0f} s, {gigabytes:.2f} GB**; {gain}"


def first_use(rounds: int, overrides: tuple[str, ...]) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        arguments, cache = ("debug=smoke", *overrides), {"XDG_CACHE_HOME": folder}
        command(*arguments, folder=folder, **cache)  # this makes the data too
        shutil.rmtree(Path(folder, "esper", "kernels"))
        cold, warm = (command(*arguments, folder=folder, **cache) for _ in range(2))
    if "compiling" not in cold[2] or "compiling" in warm[2]:
        raise SystemExit("The first use must say that it compiles, and the second must not compile.")
    yield "first use, with an empty cache", "at most 40 s more", f"**{cold[0] - warm[0]:.0f} s more**, with a message"


def overhead(rounds: int, overrides: tuple[str, ...]) -> Iterator[Row]:
    """One default run."""
    with fresh_process() as process, tempfile.TemporaryDirectory() as folder:
        seconds = process.submit(shares_of_a_run, Path(folder, "run"), overrides).result()
    outside = 1 - seconds["engine"] / seconds["fit"]
    yield "observations, masks, policy, PPO, callbacks", "", f"**{outside:.1%}** of a default run's training"
    yield "metrics, W&B, terminal and report", "under 3 %", f"**{seconds['diagnostics'] / seconds['whole']:.1%}** of it"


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
        "grow": against_one_loop,
        "default": lambda *given: default_command(*given, arguments.old),
        "first_use": first_use,
        "scaling": scaling,
        "overhead": overhead,
        "start_up": start_up,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of: {', '.join(rows)}")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--set", nargs="*", default=[], help="config overrides for both sides")
    parser.add_argument(
        "--old", type=Path, help="a checkout of an older Esper, in which to time the default command too"
    )
    arguments = parser.parse_args()
    if strangers := set(arguments.rows) - set(rows):
        parser.error(f"unknown rows: {', '.join(strangers)}")
    print("| Case | Target | Measured |\n| --- | --- | --- |")
    for name in arguments.rows or rows:
        for row in rows[name](arguments.rounds, tuple(arguments.set)):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
