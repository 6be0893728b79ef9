"""The workloads that the benchmark times."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from esper.common.randomness import derive_seed
from esper.config.loading import load_config
from esper.config.schema import GrowthConfig, RunConfig
from esper.controllers.schedule import FixedSchedules, Planting
from esper.growth.blueprints import WIDENINGS
from esper.tasks.arrays import ArrayTask
from esper.tasks.base import Arrays, IndexedTask, Instance, Pool, Splits
from esper.tasks.hosts import CausalTransformer, mlp, pooled_cnn, strided_cnn
from esper.tasks.mnist1d import Mnist1d


class _WideTask(ArrayTask):
    def new_host(self, instance: Instance) -> nn.Module:
        return pooled_cnn(3, 10, (64, 128, 256))


def noise_images(config: GrowthConfig, kind: type[ArrayTask] = ArrayTask) -> ArrayTask:
    """3 × 32 × 32 noise, channels-last, whose tint hints at the class.

    Speed does not depend on what the pixels show. But a host that could only memorize would end at a chaotic loss,
    which the two sides could not be compared by.
    """
    env, draw = config.env, torch.Generator().manual_seed(0)
    held = env.validation_examples or 256
    labels = torch.arange(held + 25 * env.batch_size * (env.batches_per_step or 1)) % 10
    tints = torch.randn(10, 3, generator=draw)[labels] + torch.randn(len(labels), 3, generator=draw)
    pixels = torch.randint(128, (len(labels), 32, 32, 3), dtype=torch.uint8, generator=draw)
    data = Arrays(pixels + (64 + 12 * tints).clamp(0, 127).byte()[:, None, None], labels)
    return kind(config, [data[held:], data[:held], data[:held]], -1, list(range(10)), torch.arange(10))


def wide_noise_images(config: GrowthConfig) -> ArrayTask:
    return noise_images(config, _WideTask)


class SmallHosts(Mnist1d):
    """64 hosts, no two alike, on MNIST-1D as vectors, as signals, and folded into 5 × 8 images."""

    hosts_differ = True

    def architectures(self) -> list[Instance]:
        return [self.instance(0, "train", number) for number in range(len(_SMALL_HOSTS))]

    def instance(self, seed: int, pool: Pool, index: int) -> Instance:
        return Instance(derive_seed(seed, pool, index), architecture=index % len(_SMALL_HOSTS))

    def new_host(self, instance: Instance) -> nn.Module:
        return _SMALL_HOSTS[instance.architecture][1]()

    def splits(self, instance: Instance) -> Splits:
        shape, parts = _SMALL_HOSTS[instance.architecture][0], vars(super().splits(instance)).values()
        return Splits(*(Arrays(part.inputs.view(-1, *shape), part.targets) for part in parts))


_SMALL_HOSTS = [
    *(((40,), partial(mlp, 40, 10, width, depth)) for width in (8, 12, 16, 24, 32, 40, 48, 64) for depth in (1, 2, 3)),
    *(((1, 40), partial(strided_cnn, k, w)) for w in (4, 6, 8, 12, 16) for k in ((5, 3), (5, 3, 3), (7, 5), (3, 3, 3))),
    *(
        ((1, 5, 8), partial(pooled_cnn, 1, 10, [width * share for share in shares]))
        for width in (3, 4, 5, 6, 8)
        for shares in ((1, 1), (1, 2), (1, 1, 2), (1, 2, 2))
    ),
]


class SmallTransformer(IndexedTask):
    """The next byte of Esper's manual, from the 16 before it."""

    def __init__(self, config: GrowthConfig) -> None:
        super().__init__(config)
        text = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("docs/*.md")))
        windows = torch.tensor(list(text), device=self.device).clamp(max=127).unfold(0, 17, 17)
        self._data = Arrays(windows[:, :-1], windows[:, 1:])

    def splits(self, instance: Instance) -> Splits:
        return Splits(self._data[256:], self._data[:256], self._data[:256])

    def new_host(self, instance: Instance) -> nn.Module:
        return CausalTransformer(128, 16, 16, 2)


@dataclass(frozen=True)
class Case:
    label: str
    target: str
    overrides: str
    baseline_envs: int  # the baseline is linear in the envs, so each round times only this many, in rotation
    trial_steps: int | None = None  # of the warm-up, and of the trials that find the baseline's fastest way

    def config(self, *overrides: str) -> RunConfig:
        # The budget is lifted so that one schedule fits every host.
        return load_config("env.param_budget=100000000", "env.precision=float32", *self.overrides.split(), *overrides)


_ONE = "env.num_envs=1 env.group_size=1"
_MIXED = "task.loader=cases.SmallHosts slots.names=[width] env.group_size=1"
_TOKENS = _MIXED.replace("SmallHosts", "SmallTransformer") + " env.num_envs=6"
_IMAGES = "task=fashion_mnist task.loader=cases.noise_images"
_WIDE = _IMAGES.replace("noise", "wide_noise") + " env.num_envs=2 env.group_size=2"
CASES = {
    "mnist1d": Case("`mnist1d`, 64 envs", "15 ×", "", 16),
    "mixed": Case("64 different small hosts, widened", "10 ×", _MIXED, 64),
    "one": Case("`mnist1d`, one env", "10 ×", _ONE, 1),
    "tokens": Case("a transformer of width 16 on 16 tokens, widened, 6 envs", "10 ×", _TOKENS, 6),
    "images": Case("8 → 16 → 32 CNN on 3×32×32, 8 envs", "2 ×", f"{_IMAGES} env.num_envs=8", 8),
    "one_image": Case("the same, one env", "2 ×", f"{_IMAGES} {_ONE}", 1),
    "wide": Case("64 → 128 → 256 CNN, 2 envs", "1 ×", _WIDE, 2, 3),
    "bfloat16": Case("the same in bfloat16", "1 ×", f"{_WIDE} env.precision=bfloat16", 2, 3),
    "short_steps": Case(
        "the same in float32, with one minibatch a step",
        "1 ×",
        f"{_WIDE} env.batches_per_step=1 env.validation_examples=32",
        2,
        3,
    ),
    "five": Case("`mnist1d`, 5 slots, 64 envs", "", "slots=five", 16),
}


def schedule(config: GrowthConfig) -> FixedSchedules:
    """The committed schedule, stretched to the episode's length. A width slot on its own is widened at once."""
    if config.slots.names == ["width"]:
        return FixedSchedules([[Planting(step=0, slot=0, blueprint=name, hold=8)] for name in WIDENINGS])
    stored = json.loads(Path(__file__).with_name("schedule.json").read_text())
    stretch = config.env.episode_length // 25
    return FixedSchedules(
        [
            [Planting(**seed | {"step": seed["step"] * stretch, "hold": seed["hold"] * stretch}) for seed in seeds]
            for seeds in stored["five" if config.slots.count == 5 else "three"]
        ]
    )
