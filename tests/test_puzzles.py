import pytest
import torch
from helpers import assert_equal, small_config, small_env

from esper.analysis.outcomes import run_episodes
from esper.common.errors import EsperError
from esper.tasks import puzzles
from esper.tasks.base import load_task
from esper.tasks.puzzles import SHAPES, TRAIN_ROWS


def tensors(splits):
    return [(part.inputs, part.targets) for part in vars(splits).values()]


def test_every_puzzle_suits_its_host_and_follows_from_its_instance():
    task, state = load_task(small_config("task=puzzles")), torch.get_rng_state()
    for instance in (task.instance(0, "train", index) for index in range(40)):
        first, outputs = tensors(task.splits(instance)), SHAPES[instance.architecture].outputs
        puzzles._generated.cache_clear()
        assert_equal(tensors(task.splits(instance)), first)
        inputs, targets = (torch.cat(each) for each in zip(*first, strict=True))
        assert len(inputs.unique(dim=0)) == TRAIN_ROWS[instance.variant] + 1024
        assert task.build_host(instance)(inputs[:2]).shape == (2, outputs)
        assert task.by_accuracy(instance) == (outputs > 1)
        if outputs > 1:
            assert (targets.bincount() / len(targets)).tolist() == pytest.approx([1 / outputs] * outputs, abs=0.002)
        else:
            assert [targets.mean().item(), targets.std().item()] == pytest.approx([0, 1], abs=1e-4)
    assert torch.get_rng_state().equal(state)


def test_hosts_learn_puzzles_in_an_env():
    env = small_env("task=puzzles", "task.optimizer.lr=0.02", "env.batches_per_step=30", "env.num_envs=8")
    instances = [each for each in env.instances("train", range(16)) if not env.setup.task.by_accuracy(each)]
    outcomes = run_episodes(env, env.controller("heuristic"), instances, "validation")[0]
    assert outcomes.quality.max() > 50  # 100 × R²


@pytest.mark.parametrize("override", ["task.data.path=mine.npz", "env.batches_per_step=null"])
def test_settings_that_puzzles_cannot_follow_are_refused(override):
    with pytest.raises(EsperError, match=override.split("=")[0]):
        load_task(small_config("task=puzzles", override))
