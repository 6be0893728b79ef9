from dataclasses import replace

import pytest
import torch
from helpers import mixed_schedules, small_env, synthetic

from esper.controllers.tamiyo import PolicySpec, Tamiyo
from esper.env.episodes import Moment, play
from esper.env.rollout import collect
from esper.growth.features import BASE_FEATURES
from esper.growth.governor import diverged
from esper.lifecycle.state import Stage


def poison(patch, env, victim, at_step):
    """Give one env's host NaN inputs for one step."""
    task = env.setup.task
    read, calls = task.train_rows, []

    def train_rows(instance, step):
        examples, rows = read(instance, step)
        spoil = (instance, step) == (victim, at_step) and not calls
        calls.extend([1] * spoil)
        return replace(examples, inputs=examples.inputs * torch.nan) if spoil else examples, rows

    patch.setattr(task, "train_rows", train_rows)


@pytest.mark.parametrize("engine", ["compiled", "fused", "loop"])
@pytest.mark.parametrize("host", [(), synthetic()], ids=["mnist1d", "BatchNorm"])
def test_an_env_driven_to_nan_is_rolled_back_and_no_other_notices(engine, host, monkeypatch):
    env = small_env(*host, f"env.engine={engine}")
    instances = env.instances("train", range(4))
    clean = play(env.start(instances), mixed_schedules())

    poison(monkeypatch, env, instances[1], at_step=6)
    episodes, controller = env.start(instances), mixed_schedules()
    controller.reset(episodes.observe())
    for _ in range(6):
        episodes.step(controller.act(episodes.observe()))
    host_before = {k: v for k, v in episodes.deliver(1).state_dict().items() if "seed_" not in k}
    assert episodes.state.live[1].all()
    assert episodes.step(controller.act(episodes.observe())).penalty.tolist() == [0, -10, 0, 0]
    assert (episodes.state.stage[1] == Stage.PRUNED).all()
    torch.testing.assert_close(episodes.deliver(1).state_dict(), host_before, atol=0, rtol=0)
    feedback = dict(zip(BASE_FEATURES, episodes.observe().features.base[1].tolist(), strict=True))
    assert feedback["last_action_success"] == feedback["last_op_wait"] == 1

    while not episodes.done:
        episodes.step(controller.act(episodes.observe()))
    assert episodes.losses.isfinite().all() and Moment.stack(episodes.history, 1).rolled_back.sum() == 1
    torch.testing.assert_close(episodes.losses[[0, 2, 3]], clean.losses[[0, 2, 3]], atol=1e-5, rtol=0)


def test_the_penalty_reaches_the_buffer(monkeypatch):
    env = small_env("reward=sparse", "env.group_size=1")
    instances = env.instances("train", range(2))
    poison(monkeypatch, env, instances[0], at_step=3)
    rollout = collect(env, Tamiyo(PolicySpec.of(env.config.policy, [env.setup.catalog])), instances)
    assert rollout.reward[:, 3].tolist() == [-10, 0]


def test_a_finite_loss_must_be_far_above_both_the_entry_and_the_recent_ones():
    env = small_env()
    now = env.start(env.instances("train", range(4))).now
    history = torch.tensor([[2.0, 0.1, 0.1], [2, 0.1, 0.1], [2, 5, 5], [-2, -3, -3]])
    assert diverged(replace(now, loss=torch.tensor([5.9, 6.1, 14, -1])), history, 3).tolist() == [
        False,
        True,
        False,
        False,
    ]


def test_an_outlier_that_only_the_last_validation_sees_is_no_divergence(monkeypatch):
    env = small_env()
    splits = env.setup.task.splits

    def with_an_outlier(instance):
        parts = splits(instance)
        parts.validation.inputs = parts.validation.inputs.index_fill(0, torch.tensor([999]), 1e6)
        return parts

    monkeypatch.setattr(env.setup.task, "splits", with_an_outlier)
    episodes = play(env.start(env.instances("train", range(4))), mixed_schedules())
    assert (episodes.losses[:, -1] > 3 * episodes.losses[:, :-1].amax(1)).any()
    assert not Moment.stack(episodes.history, 1).rolled_back.any()
