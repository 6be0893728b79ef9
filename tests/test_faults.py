"""Signals, kills and long runs."""

import multiprocessing
import os
import random
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import command
from test_resume import resume, untimed
from test_run import run_here

from esper.callbacks.run_files import RunFiles
from esper.common.signals import stop_together
from esper.config.job import CHECKPOINT
from esper.controllers.policy_files import read_checkpoint
from esper.reporting.run_folder import read_rows

pytestmark = pytest.mark.slow
BRIEF = ("env.episode_length=5", "env.batches_per_step=1", "ppo.epochs=1", "ppo.minibatches=2")


def start(folder, *overrides):
    """A run that has finished a rollout and will not finish by itself, and its child processes."""
    line = [
        sys.executable,
        "-m",
        "esper.run",
        "debug=smoke",
        "trainer.max_epochs=9999",
        f"hydra.run.dir={folder}",
        *overrides,
    ]
    process = subprocess.Popen(
        line,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    while not (folder / "metrics.csv").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    return process, psutil.Process(process.pid).children(recursive=True)


def survivors(children):
    deadline = time.monotonic() + 15
    while (alive := [child for child in children if is_alive(child)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    return alive


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_run_killed_at_any_moment_resumes(tmp_path):
    forking = multiprocessing.get_context("forkserver")  # so that the ten runs import the libraries once
    forking.set_forkserver_preload(["esper.training.fit"])

    def kill(number):
        folder = tmp_path / str(number)
        process = forking.Process(target=run_here, args=(folder, *BRIEF, "trainer.max_epochs=9999"), daemon=True)
        process.start()
        while not (folder / "metrics.csv").exists():
            assert process.is_alive()
            time.sleep(0.02)
        time.sleep(random.Random(number).uniform(0, 0.8))
        process.kill()
        process.join()
        return len(read_rows(folder / "metrics.csv"))

    finished = [kill(number) for number in range(10)]
    run_here(tmp_path / "unbroken", *BRIEF, f"trainer.max_epochs={max(finished) + 2}")
    for number, rows in enumerate(finished):
        assert read_checkpoint(tmp_path / str(number) / CHECKPOINT)["epoch"] + 1 in (rows, rows + 1)
        resume(tmp_path / str(number), f"trainer.max_epochs={rows + 2}")
        assert untimed(tmp_path / str(number)) == untimed(tmp_path / "unbroken")[: rows + 2]


@pytest.mark.parametrize("parallel", ["env.workers=2", "trainer.devices=2"])
@pytest.mark.parametrize(
    ("number", "send", "status"), [(signal.SIGTERM, os.kill, 143), (signal.SIGINT, os.killpg, 130)]
)
def test_a_signal_stops_the_run_cleanly(tmp_path, parallel, number, send, status):
    process, children = start(tmp_path, parallel)
    send(process.pid, number)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == status and "Traceback" not in errors, errors
    assert children and not survivors(children)
    (printed,) = (line for line in errors.splitlines() if line.startswith("python -m esper.run"))
    rollouts = read_checkpoint(tmp_path / CHECKPOINT)["epoch"] + 2
    if (parallel == "env.workers=2") == (number == signal.SIGINT):  # once after each signal, and once for each layout
        done = command("run", *shlex.split(printed)[3:], f"trainer.max_epochs={rollouts}", cwd=tmp_path)
        assert done.returncode == 0 and len(untimed(tmp_path)) == rollouts, done.stderr


def test_every_rank_is_told_to_stop_before_any_has_left():
    forking = multiprocessing.get_context("fork")
    listening, told = forking.Barrier(3), forking.Barrier(2)

    def rank():
        signal.signal(signal.SIGTERM, lambda *_: (told.wait(10), os._exit(0)))
        listening.wait(10)
        while True:
            time.sleep(0.05)

    ranks = [forking.Process(target=rank, daemon=True) for _ in range(2)]
    for process in ranks:
        process.start()
    listening.wait(10)
    stop_together(ranks)
    assert [process.exitcode for process in ranks] == [0, 0]


@pytest.mark.parametrize("parallel", ["env.workers=2", "trainer.devices=2"])
def test_no_process_outlives_a_killed_run(tmp_path, parallel):
    process, children = start(tmp_path, parallel)
    process.kill()
    assert children and not survivors(children)


@pytest.mark.parametrize(
    ("parallel", "words"), [("env.workers=2 env.engine=loop", "worker died"), ("trainer.devices=2", "rank failed")]
)
def test_a_dead_worker_or_rank_ends_the_run_promptly(tmp_path, parallel, words):
    process, children = start(tmp_path, *parallel.split(), "logger=none")
    max((child for child in children if child.memory_info().rss > 10**8), key=lambda child: child.pid).kill()
    assert words in process.communicate(timeout=30)[1] and process.returncode == 1
    assert not survivors(children)


def test_memory_is_flat_over_200_rollouts(tmp_path, monkeypatch):
    sizes, end = [], RunFiles.on_train_epoch_end
    monkeypatch.setattr(
        RunFiles, "on_train_epoch_end", lambda *a: end(*a) or sizes.append(psutil.Process().memory_info().rss)
    )
    run_here(tmp_path, *BRIEF, "trainer.max_epochs=200")
    assert sizes[-1] - sizes[50] < 30 * 2**20


def test_runs_started_together_get_folders_of_their_own(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: command("run", "env.num_envs=0", cwd=tmp_path), range(4)))
    assert len(list((tmp_path / "outputs").iterdir())) == 4
