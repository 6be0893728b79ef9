import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import command, read_metrics
from test_run import run_here

from esper.common.errors import EsperError
from esper.config.job import CHECKPOINT, Job
from esper.config.loading import load_config
from esper.controllers.policy_files import read_checkpoint
from esper.reporting.page import write_report
from esper.tasks.cache import cached
from esper.training import module
from esper.training.launch import run

VERSION_1 = Path(__file__).parent / "fixtures" / "run_v1"


def untimed(folder):
    return [
        {name: value for name, value in row.items() if not name.startswith("perf/")} for row in read_metrics(folder)
    ]


def resume(folder, *overrides):
    overrides = [f"resume={folder / CHECKPOINT}", *overrides]
    return run(load_config(*overrides), Job(folder, overrides))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run_here(folder := tmp_path_factory.mktemp("unbroken"), "slots=one", "trainer.max_epochs=4")
    return folder


@pytest.fixture
def halfway(tmp_path):
    run_here(tmp_path / "run", "slots=one")
    return tmp_path / "run"


@pytest.mark.slow
def test_a_run_resumed_in_a_new_process_equals_an_unbroken_one(unbroken, tmp_path):
    assert command("run", "debug=smoke", "slots=one", cwd=tmp_path).returncode == 0
    (folder,) = (tmp_path / "outputs").iterdir()
    first_rows, first_config = ((folder / "metrics.csv").read_text(), (folder / ".hydra/config.yaml").read_text())
    done = command("run", f"resume={folder / CHECKPOINT}", "trainer.max_epochs=4", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (
        list((tmp_path / "outputs").iterdir()) == [folder]
        and (folder / ".hydra/config.yaml").read_text() == first_config
    )
    assert (folder / "metrics.csv").read_text().startswith(first_rows) and untimed(folder) == untimed(unbroken)
    assert (folder / "diagnostics.json").read_text() == (unbroken / "diagnostics.json").read_text()
    torch.testing.assert_close(
        *(read_checkpoint(f / CHECKPOINT)["state_dict"] for f in (folder, unbroken)), atol=0, rtol=0
    )

    refused = command("run", "debug=smoke", f"hydra.run.dir={folder}", cwd=tmp_path)
    assert refused.returncode and "already holds" in refused.stderr
    assert (folder / ".hydra/config.yaml").read_text() == first_config


def test_a_row_lost_to_a_kill_comes_back_from_the_checkpoint(unbroken, halfway):
    (halfway / "metrics.csv").write_text((halfway / "metrics.csv").read_text()[:-300])
    resume(halfway, "trainer.max_epochs=4")
    assert untimed(halfway) == untimed(unbroken)


def test_a_run_that_names_a_gpu_resumes_on_a_cpu(unbroken, halfway):
    checkpoint = torch.load(halfway / CHECKPOINT, weights_only=True)
    checkpoint["esper"]["config"]["env"]["device"] = "cuda"
    checkpoint["esper"]["config"]["trainer"]["accelerator"] = "gpu"
    torch.save(checkpoint, halfway / CHECKPOINT)
    resume(halfway, "trainer.max_epochs=4", "env.device=cpu", "trainer.accelerator=cpu")
    assert untimed(halfway) == untimed(unbroken)


def test_a_resumed_runs_policy_file_is_the_unbroken_runs(unbroken, halfway):
    resume(halfway, "trainer.max_epochs=4")
    assert (halfway / "policy.safetensors").read_bytes() == (unbroken / "policy.safetensors").read_bytes()


def test_a_conflicting_config_is_refused_with_its_keys(halfway):
    with pytest.raises(EsperError, match=r"differ from the checkpoint's: seed, slots.count, reward.function, ppo.lr\."):
        resume(halfway, "seed=1", "slots=three", "reward=sparse", "ppo.lr=0.1")


def test_a_checkpoint_names_no_code_and_none_is_taken_from_one(halfway):
    checkpoint = torch.load(halfway / CHECKPOINT, weights_only=True)
    assert "esper." not in json.dumps(checkpoint["esper"]) and "torch." not in json.dumps(checkpoint["esper"])
    for planted in ({"_target_": "builtins.print"}, {"extra": [{"_target_": "builtins.print"}]}):
        checkpoint["esper"]["config"]["controller"] = planted
        torch.save(checkpoint, halfway / CHECKPOINT)
        with pytest.raises(EsperError, match="names code"):
            resume(halfway)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:5000]),
        lambda path: path.write_bytes(b""),
        flip_a_byte,
        lambda path: torch.save({"state_dict": {}}, path),
        lambda path: torch.save(torch.nn.Linear(1, 1), path),
    ],
)
def test_a_damaged_or_foreign_checkpoint_is_refused_and_harms_nothing(unbroken, tmp_path, damage):
    folder = Path(shutil.copytree(unbroken, tmp_path / "run"))
    damage(folder / CHECKPOINT)
    with pytest.raises(EsperError, match="truncated, damaged, or not an Esper checkpoint"):
        resume(folder)
    assert read_metrics(folder) == read_metrics(unbroken)


def test_a_full_disk_harms_no_earlier_file(halfway, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = {path: path.read_bytes() for path in halfway.rglob("*.c*")}
    step = module.TamiyoModule.training_step
    monkeypatch.setattr(
        module.TamiyoModule,
        "training_step",
        lambda self, batch: monkeypatch.setattr(os, "fsync", full) or step(self, batch),
    )
    with pytest.raises(EsperError, match=r"last.ckpt: No space left"):
        resume(halfway, "trainer.max_epochs=3")
    assert {path: path.read_bytes() for path in halfway.rglob("*.c*")} == before


def test_a_non_finite_loss_never_reaches_the_weights(halfway, monkeypatch):
    weights = lambda: read_checkpoint(halfway / CHECKPOINT)["state_dict"]["policy.lstm.weight_hh_l0"]
    before, loss = weights(), module.ppo_loss
    monkeypatch.setattr(module, "ppo_loss", lambda *a: (loss(*a)[0] * torch.nan, loss(*a)[1]))
    resume(halfway, "trainer.max_epochs=3")
    assert weights().equal(before) and read_metrics(halfway)[-1]["ppo/updates"] == 0


def test_a_version_1_run_folder_still_resumes_and_reports(tmp_path):
    folder = Path(shutil.copytree(VERSION_1, tmp_path / "run"))
    write_report([folder], tmp_path / "report.html")
    assert "Growth timeline" in (tmp_path / "report.html").read_text()
    resume(folder, "trainer.max_epochs=3")
    rows = read_metrics(folder)
    assert rows[:2] == read_metrics(VERSION_1) and rows[2]["env_steps"] == 128 and rows[2]["ppo/first_kl"] < 1e-6


def test_a_config_that_cannot_fit_in_memory_is_refused_with_the_estimate(tmp_path):
    with pytest.raises(EsperError, match=r"needs at least [\d,.]+ GiB.*env.num_envs \(100000000\)"):
        run_here(tmp_path, "env.num_envs=100000000")


def test_parallel_jobs_fill_the_cache_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    made = []
    with ThreadPoolExecutor(8) as pool:
        contents = pool.map(lambda _: cached("a/b", lambda: made.append(1) or bytes(10**6)).read_bytes(), range(8))
    assert set(contents) == {bytes(10**6)} and made == [1]


def test_an_annealed_run_resumes_past_its_end_only_with_a_longer_schedule(tmp_path):
    run_here(tmp_path, "ppo.anneal_rollouts=2")
    with pytest.raises(EsperError, match="would learn nothing"):
        resume(tmp_path, "trainer.max_epochs=3")
    resume(tmp_path, "trainer.max_epochs=3", "ppo.anneal_rollouts=4")
    assert read_metrics(tmp_path)[-1]["ppo/lr"] == pytest.approx(2.5e-3 / 2)


def test_a_version_1_folder_of_apply_still_reports(tmp_path):
    write_report([VERSION_1.with_name("apply_v1")], tmp_path / "report.html")
    assert "97.62 after" in (page := (tmp_path / "report.html").read_text()) and "Growth timeline" in page
