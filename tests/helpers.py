"""Small envs, tasks and commands for the tests."""

import copy
import csv
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
from omegaconf import read_write
from torch import nn

import esper
from esper.config.loading import compose, validate
from esper.config.schema import RunConfig
from esper.controllers.schedule import FixedSchedules, Planting
from esper.env.vector import GrowthEnv
from esper.growth.course import Course
from esper.lifecycle.actions import CHOICES, HEADS, OPTION_HEADS
from esper.tasks.base import Arrays, IndexedTask, Splits
from esper.tasks.hosts import pooled_cnn

MAP_BLUEPRINTS = [
    "norm",
    "channel_attention",
    "mixer",
    "depthwise",
    "bottleneck",
    "conv_small",
    "conv_light",
    "conv_heavy",
]
SMALL = ("env.num_envs=4", "env.group_size=2", "env.episode_length=10", "env.batches_per_step=3", "env.workers=1")


def quick_config(*overrides):
    """`load_config`, but Hydra, which is slow, composes only once for all that differ in nested values alone."""
    values = [each for each in overrides if re.fullmatch(r"\w+\.[\w.]+=[^{]*", each)]  # YAML reads dicts otherwise
    raw = copy.deepcopy(compose("run", *(each for each in overrides if each not in values)))
    with read_write(raw):
        raw.merge_with_dotlist(values)
    return validate(RunConfig, raw)


def small_config(*overrides):
    return quick_config(*SMALL, "env.precision=float32", *overrides)


@cache
def small_env(*overrides):
    return GrowthEnv(small_config(*overrides))


class Synthetic(IndexedTask):
    """Noise, labelled by a fixed random projection."""

    shape = (2, 12, 12)

    def __init__(self, config):
        super().__init__(config)
        draw = torch.Generator().manual_seed(0)
        inputs = torch.randn(512, *self.shape, generator=draw)
        labels = (inputs.flatten(1) @ torch.randn(inputs[0].numel(), 4, generator=draw)).argmax(1)
        self.data = Arrays(inputs.to(self.device), labels.to(self.device))

    def splits(self, instance):
        return Splits(self.data[:320], self.data[320:416], self.data[416:])

    def new_host(self, instance):
        return pooled_cnn(2, 4, (4, 8, 8), rank=len(self.shape) - 1)


class SyntheticSignals(Synthetic):
    shape = (2, 16)


class SyntheticDropout(Synthetic):
    def new_host(self, instance):
        host = super().new_host(instance)
        host.block2.append(nn.Dropout(0.3))
        return host


def synthetic(name="Synthetic"):
    return ("task=fashion_mnist", f"task.loader=helpers.{name}", "env.batch_size=16")


def mixed_schedules(blueprints=MAP_BLUEPRINTS, envs=4):
    """Every blueprint and blend, with the envs out of step with each other."""
    return FixedSchedules(
        [
            [
                Planting(
                    step=(env + slot) % 4,
                    slot=slot,
                    blueprint=blueprints[(3 * env + slot) % len(blueprints)],
                    blend=CHOICES["blend"][(env + slot) % 3],
                    dwell=CHOICES["dwell"][env % 3],
                    seed_lr=CHOICES["seed_lr"][slot],
                    alpha_target=CHOICES["alpha_target"][(env + 2 * slot) % 3],
                    hold=env,
                )
                for slot in range(3)
            ]
            for env in range(envs)
        ]
    )


def action(episodes, op, slot=0, **options):
    """The same action for every env, with the options given by value."""
    choices = CHOICES | {"blueprint": episodes.catalog.names}
    options = {"alpha_target": 1, "seed_lr": 1} | options
    row = [op, slot, *(choices[head].index(options[head]) if head in options else 0 for head in OPTION_HEADS)]
    return torch.tensor(row).expand(episodes.count, len(HEADS)).clone()


def scripted(episodes, script):
    """Play `{step: (op, slot, options)}`, waiting otherwise. Returns the rewards."""
    rewards = []
    while not episodes.done:
        op, slot, options = script.get(episodes.steps, (0, 0, {}))
        rewards.append(episodes.step(action(episodes, op, slot, **options)))
        assert episodes.last_success.all(), f"illegal at step {episodes.steps - 1}"
    return rewards


def command(module, *arguments, cwd, **keywords):
    """Run one of Esper's commands as a user would."""
    environment = (
        os.environ | {"PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1"} | keywords.pop("env", {})
    )
    line = [sys.executable, "-m", f"esper.{module}", *map(str, arguments)]
    return subprocess.run(line, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300, **keywords)


def read_metrics(folder):
    with (folder / "metrics.csv").open() as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def planting(*blueprints):
    """One blueprint for each slot, from the first step on."""
    blends = ("gate", "multiply", "add")
    return FixedSchedules([[Planting(step=0, slot=n, blueprint=b, blend=blends[n]) for n, b in enumerate(blueprints)]])


def keeping_every_seed():
    """Pays seeds a rent instead of charging it, for tests that need a grown model whether or not growing helped."""
    return patch.object(Course, "rent", lambda course, parameters: -10.0 * parameters)


def grow(model, train, val, *blueprints, **options):
    """With blueprints, plants one in each slot and keeps them all; else it is `esper.grow`, briefly."""
    options = {"steps": 7, "batch_size": 16, "progress": False} | options
    if not blueprints:
        return esper.grow(model, train, val, **options)
    with keeping_every_seed():
        return esper.grow(
            model, train, val, controller=planting(*blueprints), **{"compare": False, "slots": 3} | options
        )


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def accuracy(logits, labels):
    return 100 * (logits.argmax(-1) == labels)[labels != -100].double().mean().item()
