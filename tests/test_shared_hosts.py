"""Envs on one instance share a host in the compiled engine until their seeds differ, and none can tell."""

import pytest
import torch
from helpers import assert_equal, small_env, synthetic

from esper.compiled.host import run_jobs
from esper.controllers.schedule import FixedSchedules, Planting
from esper.controllers.simple import NoGrowth
from esper.env.episodes import play

FIRST = {"step": 1, "slot": 0, "blueprint": "conv_light"}
CHANGES = [{}, {}, {"blend": "gate"}, {"seed_lr": 2}, {"tempo": 5}, {"blueprint": "norm"}, {"step": 2}]
SCHEDULES = [
    *([Planting(**FIRST | change)] for change in CHANGES),
    [Planting(**FIRST), Planting(step=4, slot=1, blueprint="depthwise")],  # parts once both optimizers have a history
    [],
]


def compiled_env(*host):
    return small_env(*host, "env.engine=compiled")


@pytest.mark.parametrize("host", [(), synthetic()], ids=["mnist1d", "BatchNorm"])
def test_each_env_ends_as_it_would_alone(host):
    env = compiled_env(*host)
    instances = env.instances("train", [1, 0] * len(SCHEDULES))
    schedules = [schedule for schedule in SCHEDULES for _ in range(2)]
    together = play(env.start(instances), FixedSchedules(schedules))
    models = [together.deliver(number).state_dict() for number in range(together.count)]
    assert len(together.losses[1::2].unique(dim=0)) == len(SCHEDULES) - 1
    for number in range(1, together.count, 2):
        alone = play(env.start([instances[number]]), FixedSchedules([schedules[number]]))
        assert_equal(alone.losses[0], together.losses[number])
        assert_equal(vars(alone.now[0]), vars(together.now[number]))
        assert_equal(alone.seed_flops[0] + alone.host_flops[0], (together.seed_flops + together.host_flops)[number])
        assert_equal(alone.deliver(0).state_dict(), models[number])


def test_a_shared_host_trains_once(monkeypatch):
    env, calls = compiled_env(), []
    instances = env.instances("train", [0, 0, 0, 1])
    env.start(instances)  # sets the engine up
    monkeypatch.setattr("esper.engines.compiled.run_jobs", lambda jobs: calls.append(run_jobs(jobs)))
    play(env.start(instances), NoGrowth())
    assert len(calls) == 2 * (1 + env.config.env.episode_length)


def test_one_of_the_envs_that_share_a_host_can_be_probed_or_rolled_back():
    env = compiled_env()
    episodes = play(env.start(env.instances("train", [0, 0, 0])), FixedSchedules(SCHEDULES[:1]))
    probe = torch.zeros(3, 3, dtype=torch.bool)
    probe[1, 0] = True
    loss = episodes.measure_whole("monitor", probe)[0].loss
    assert (loss[:, 1] != loss[:, 0]).tolist() == [False, True, False] and len(loss[:, 0].unique()) == 1

    report = episodes.engine.roll_back(episodes.seeds, torch.tensor([True, False, False]), 9, "monitor")
    assert_equal(report.validation.loss[:, 0], torch.stack([episodes.losses[0, -2], loss[1, 0], loss[2, 0]]))
