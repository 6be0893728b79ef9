import json
import logging
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from helpers import command, quick_config, read_metrics, small_config, small_env

from esper.callbacks.reward_normalization import RewardNormalization
from esper.callbacks.saturation import ClampingSaturation
from esper.common.errors import EsperError
from esper.common.settings import CONF_DIR
from esper.config.job import Job
from esper.config.loading import load_config
from esper.controllers.policy_files import load_policy, read_checkpoint
from esper.controllers.tamiyo import PolicySpec, Tamiyo
from esper.env.rollout import collect
from esper.training.launch import run

OPTIONS = [
    f"{path.parent.name}={path.stem}"
    for path in sorted(CONF_DIR.glob("*/*.yaml"))
    if path.stem not in ("base", "optuna") and path.parent.name != "tuned"
]


def run_here(folder, *overrides):
    config = quick_config("debug=smoke", "logger=none", *overrides)
    return run(config, Job(folder))


@pytest.mark.slow
@pytest.mark.parametrize("option", OPTIONS)
def test_every_config_composes(option):
    assert load_config(option).env.num_envs > 0


@pytest.mark.slow
def test_a_sweep_gives_a_folder_and_an_offline_wandb_run_for_each_job(tmp_path):
    result = command("run", "-m", "slots=one,three", "reward=contribution,sparse", "debug=smoke", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["outputs"]
    jobs = [path.parent for path in tmp_path.glob("outputs/*/*/summary.json")]
    assert len(jobs) == len({path.name for job in jobs for path in job.glob("wandb/offline-run-*/*.wandb")}) == 4
    assert result.stdout.count("Validation data") == 4 and str(jobs[0]) in result.stdout


def test_a_run_writes_its_metrics_summary_and_checkpoint(tmp_path):
    gain = run_here(tmp_path, "trainer.max_epochs=3")
    rows = read_metrics(tmp_path)
    assert [row["env_steps"] for row in rows] == [64, 96, 128]  # the warm-up counts
    assert all(row["ppo/first_kl"] < 1e-6 < row["ppo/grad_norm"] for row in rows)  # no rollout came from a stale policy
    assert {"value/bellman_error", "entropy/op", "episode/score", "episode/gain", "perf/env_steps_per_s"} <= rows[
        0
    ].keys()
    assert json.loads((tmp_path / "summary.json").read_text())["validation_gain"] == gain
    checkpoint = tmp_path / "checkpoints" / "last.ckpt"
    for path in (checkpoint, tmp_path / "policy.safetensors"):
        assert load_policy(path).normalizers["base"].count == 128
    assert read_checkpoint(checkpoint)["callbacks"]["RewardNormalization"]["count"] == 96


def test_a_scripted_controller_goes_straight_to_the_summary(tmp_path):
    assert run_here(tmp_path, "controller=none") == 0
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("slots=seven", "slots/seven"),
        ("env.num_env=8", "env.num_env"),
        ("+env.nope=1", "env.nope is not a setting"),
        ("env.num_envs=0", "env.num_envs=0"),
        ("env.group_size=7", "must divide"),
        ("slots.count=6", "has 5 sites"),
        ("ppo.lr=fast", "ppo.lr='fast'"),
        ("task=fashion_mnist task.data.path=nowhere", "nowhere/train-images-idx3-ubyte.gz is missing"),
    ],
)
@pytest.mark.slow
def test_bad_input_gets_a_short_message_and_no_traceback(tmp_path, override, named):
    result = command("run", *override.split(), cwd=tmp_path)
    assert result.returncode != 0 and named in result.stderr
    assert "Traceback" not in result.stderr and len(result.stderr.splitlines()) < 20


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["actions.blueprints=[conv_hevy]"], "conv_heavy"),
        (["task.sites=[block1,blok2,block3]"], "block2"),
        (["controller=heuristic", "controller.patience=-1"], "patience"),
        (["controller=heuristic", "+controller.patients=1"], "patients"),
        (["callbacks.saturation.warn_above=2"], "warn_above"),
        (["policy.ignore_features=[alfa]"], "alpha"),
        (["task.optimizer.lr=-1"], "task.optimizer"),
        (["+reward.settings.bonus=1"], "unexpected keyword argument 'bonus'"),
        (["ppo.anneal_rollouts=1"], "would learn nothing"),
        (["env.device=nowhere"], "env.device"),
        (["trainer.accelerator=nowhere"], "trainer"),
    ],
)
def test_bad_values_are_named_before_any_training(tmp_path, overrides, named):
    with pytest.raises(EsperError, match=named):
        run_here(tmp_path, *overrides)
    assert not (tmp_path / "metrics.csv").exists()


@pytest.fixture
def module_and_rollout():
    env = small_env()
    policy = Tamiyo(PolicySpec.of(small_config().policy, [env.setup.catalog]))
    module = SimpleNamespace(policy=policy, metrics={}, total=lambda tensor: tensor)
    return module, collect(env, policy, env.instances("train", [0, 1]))


def test_reward_normalization_scales_in_place_and_keeps_the_raw_rewards(module_and_rollout):
    module, rollout = module_and_rollout
    paired, raw = rollout.reward.clone(), rollout.raw_reward.total
    env = small_env()
    env.start(env.instances("train", [0]))
    RewardNormalization().on_train_batch_start(Mock(datamodule=Mock(env=env)), module, rollout, 0)
    torch.testing.assert_close(rollout.reward, paired / paired.std(correction=0))
    assert rollout.raw_reward.total.equal(raw)


def test_saturation_reports_each_bound_apart_and_names_the_feature(module_and_rollout, caplog):
    module, rollout = module_and_rollout
    rollout.features.unclamped[..., 2] = torch.tensor([-11, 10, 12, 9.99, 0, 0, 0, 0, 0, 0])
    with caplog.at_level(logging.WARNING):
        outputs = {"inputs": module.policy.read(rollout.features)}
        ClampingSaturation(warn_above=0.15).on_train_batch_end(None, module, outputs, rollout, 0)
    shares = [module.metrics[f"saturation/raw_accuracy_change_{bound}"] for bound in ("lower", "upper")]
    assert shares == pytest.approx([0.1, 0.2])
    assert caplog.messages == ["raw_accuracy_change is at its upper bound in 20 % of observations."]


@pytest.mark.slow
def test_a_users_yaml_may_have_crlf_and_one_that_hydra_would_misread_is_named(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/windows.yaml").write_bytes("# @package _global_\r\nseed: 7\r\n".encode("utf-8-sig"))
    (tmp_path / "experiment/titled.yaml").write_text("# café\n---\n# @package _global_\nseed: 7\n", "utf-8")
    (tmp_path / "experiment/broken.yaml").write_text("env:\n\tnum_envs: 8\n")
    (tmp_path / "experiment/crlf.yaml").write_bytes(b"# @package _global_\r\nseed: 7\r\n")
    assert command("run", "-cd", ".", "experiment=crlf", "-c", "job", cwd=tmp_path).stdout.startswith("seed: 7")
    for name in ("windows", "titled"):  # Hydra does not see their package lines
        assert "very first line" in command("run", "-cd", ".", f"experiment={name}", cwd=tmp_path).stderr
    errors = command("run", "-cd", ".", "experiment=broken", cwd=tmp_path).stderr
    assert "broken.yaml" in errors and "line 2" in errors and "Traceback" not in errors
