"""Ranks, launchers and sweepers."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import yaml
from helpers import command, read_metrics
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from test_run import run_here

pytestmark = pytest.mark.slow
QUICK = ("debug=smoke", "trainer.max_epochs=1")


def spied(folder):
    return (
        "debug=smoke",
        "trainer.max_epochs=3",
        "+callbacks.spy._target_=spies.RankSpy",
        f"+callbacks.spy.folder={folder}",
    )


def check_two_ranks(folder):
    (first, first_seen), (second, second_seen) = (torch.load(folder / f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert not first_seen.equal(second_seen)
    pooled = torch.var_mean(torch.cat([first_seen, second_seen]).flatten(0, 1).double(), 0, correction=0)
    torch.testing.assert_close(tuple(first[f"policy.normalizers.base.{name}"] for name in ("variance", "mean")), pooled)

    (run,) = (folder / "outputs").iterdir()
    rows = read_metrics(run)
    assert [row["env_steps"] for row in rows] == [64, 96, 128] and len(list(run.glob("wandb/offline-run-*"))) == 1
    assert [row["ppo/updates"] > 0 for row in rows] == [True, False, True] and (run / "summary.json").exists()
    run_here(folder / "alone")  # the same instances, however many ranks there are
    assert rows[0]["episode/ungrown_score"] == pytest.approx(read_metrics(folder / "alone")[0]["episode/ungrown_score"])


def test_two_ranks(tmp_path):
    done = command("run", *spied(tmp_path), "trainer.devices=2", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    check_two_ranks(tmp_path)


def test_two_torchrun_nodes_on_loopback(tmp_path):
    meeting = [
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_network_port()}",
        "--local-addr=127.0.0.1",
    ]
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parent),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    nodes = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "torch.distributed.run",
                *meeting,
                f"--node-rank={node}",
                "-m",
                "esper.run",
                *spied(tmp_path),
                "trainer.num_nodes=2",
            ],
            cwd=tmp_path,
            env=environment,
        )
        for node in (0, 1)
    ]
    assert [node.wait(200) for node in nodes] == [0, 0]
    check_two_ranks(tmp_path)


def needs(plugin):
    return pytest.mark.skipif(
        not (find_spec("hydra_plugins") and find_spec(f"hydra_plugins.{plugin}")), reason=f"needs {plugin}"
    )


def finished_jobs(folder):
    return sorted(path.parent.name for path in folder.glob("outputs/*/*/summary.json"))


@pytest.mark.parametrize(
    "option",
    [
        "trainer.devices=2",
        pytest.param("hydra/launcher=cores", marks=needs("hydra_joblib_launcher")),
        pytest.param("hydra/launcher=submitit_local", marks=needs("hydra_submitit_launcher")),
    ],
)
def test_a_sweep_runs_each_job_once(tmp_path, option):
    done = command("run", "-m", "seed=0,1", *QUICK, option, cwd=tmp_path)
    assert done.returncode == 0 and finished_jobs(tmp_path) == ["0", "1"], done.stderr
    assert len(list(tmp_path.glob("outputs/*/*/wandb/offline-run-*"))) == 2


@needs("hydra_submitit_launcher")
def test_the_slurm_config_composes(tmp_path):
    assert "SlurmLauncher" in command("run", "hydra/launcher=slurm", "--cfg", "hydra", cwd=tmp_path).stdout


@needs("hydra_ray_launcher")
@pytest.mark.skipif(not shutil.which("ip") or os.geteuid() != 0, reason="needs a network namespace of its own")
def test_a_sweep_on_ray_with_only_loopback(tmp_path):
    line = [sys.executable, "-m", "esper.run", "-m", "seed=0,1", *QUICK, "hydra/launcher=ray_cluster"]
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *line]
    done = subprocess.run(
        isolated,
        cwd=tmp_path,
        env=os.environ | {"RAY_USAGE_STATS_ENABLED": "0"},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0 and finished_jobs(tmp_path) == ["0", "1"], done.stderr[-3000:]


@needs("hydra_optuna_sweeper")
def test_optuna_maximizes_the_validation_gain(tmp_path):
    done = command("run", "-m", "experiment=optuna", *QUICK, "logger=none", "hydra.sweeper.n_trials=3", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    best = yaml.safe_load(next(tmp_path.glob("outputs/*/optimization_results.yaml")).read_text())
    gains = [yaml.safe_load(path.read_text())["validation_gain"] for path in tmp_path.glob("outputs/*/*/summary.json")]
    assert len(gains) == 3 and best["best_value"] == max(gains) and "env.lifecycle.ramp" in best["best_params"]
