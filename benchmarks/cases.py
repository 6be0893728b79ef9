"""The workloads that the benchmark times."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from esper.config.loading import load_config
from esper.config.schema import GrowthConfig, RunConfig
from esper.controllers.schedule import FixedSchedules, Planting
from esper.tasks.arrays import ArrayTask, benchmark_task
from esper.tasks.base import Arrays, Instance
from esper.tasks.hosts import pooled_cnn


class _WideTask(ArrayTask):
    def new_host(self, instance: Instance) -> nn.Module:
        return pooled_cnn(3, 10, (64, 128, 256))


def noise_images(config: GrowthConfig, kind: type[ArrayTask] = ArrayTask) -> ArrayTask:
    """3 × 32 × 32 noise, channels-last: speed does not depend on what the pixels show."""
    count = 6 * (config.env.validation_examples or 256)  # a sixth becomes the validation set
    draw = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (count, 32, 32, 3), dtype=torch.uint8, generator=draw)
    data = Arrays(pixels, torch.arange(count) % 10)
    return benchmark_task(config, data, data, -1, kind)


def wide_noise_images(config: GrowthConfig) -> ArrayTask:
    return noise_images(config, _WideTask)


@dataclass(frozen=True)
class Case:
    label: str
    target: float
    overrides: str
    baseline_envs: int  # the baseline is linear in the envs, so each round times only this many, in rotation

    def config(self, *overrides: str) -> RunConfig:
        # The budget is lifted so that one schedule fits every host.
        return load_config("env.param_budget=100000000", *self.overrides.split(), *overrides)


_IMAGES = "task=fashion_mnist task.loader=cases.noise_images"
_WIDE = _IMAGES.replace("noise", "wide_noise") + " env.batches_per_step=1 env.validation_examples=32"
CASES = {
    "mnist1d": Case("`mnist1d`, 64 envs", 10, "", 16),
    "images": Case("8 → 16 → 32 CNN, 8 envs", 3, f"{_IMAGES} env.num_envs=8", 4),
    "images_apart": Case("the same, each env on its own data", 0, f"{_IMAGES} env.num_envs=8 env.group_size=1", 2),
    "one": Case("`mnist1d`, one env", 1, "env.num_envs=1 env.group_size=1", 1),
    "one_image": Case("8 → 16 → 32 CNN, one env", 1, f"{_IMAGES} env.num_envs=1 env.group_size=1", 1),
    "wide": Case("64 → 128 → 256 CNN, 2 envs", 1, f"{_WIDE} env.num_envs=2 env.group_size=2", 2),
    "five": Case("`mnist1d`, 5 slots, 64 envs", 1, "slots=five", 4),
}


def schedule(config: GrowthConfig) -> FixedSchedules:
    """The committed schedule, stretched to the episode's length."""
    stored = json.loads(Path(__file__).with_name("schedule.json").read_text())
    stretch = config.env.episode_length // 25
    return FixedSchedules(
        [
            [Planting(**seed | {"step": seed["step"] * stretch, "hold": seed["hold"] * stretch}) for seed in seeds]
            for seeds in stored["five" if config.slots.count == 5 else "three"]
        ]
    )
