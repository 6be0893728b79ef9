"""The hosts and data of `seeds.py`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import nn

from esper.common.randomness import generator
from esper.config.loading import load_config
from esper.config.schema import GrowthConfig
from esper.growth.catalog import count_parameters
from esper.growth.sites import Mixing
from esper.tasks.base import Arrays, IndexedTask, Instance, Splits, load_task
from esper.tasks.hosts import CausalTransformer, mlp, pooled_cnn, strided_cnn
from esper.tasks.suite.sources import keel


def letter() -> Splits:
    rows = keel("letter")
    x, y = vars(rows[torch.randperm(len(rows), generator=generator("split"))]).values()
    data = Arrays((x - x[:14_000].mean(0)) / x[:14_000].std(0), y)
    return Splits(data[:14_000], data[14_000:16_000], data[16_000:])


def of_task(*overrides: str) -> Splits:
    """For `mnist1d`, its standard type with 4,000 training examples."""
    task = load_task(load_config(*overrides))
    return task.splits(task.architectures()[0])


def flat_cnn(width: int) -> nn.Module:
    host = strided_cnn((5, 3, 3), width)
    del host.pool
    host.head = nn.Linear(5 * width, 10)
    return host


@dataclass(frozen=True)
class Case:
    data: Callable[[], Splits]
    host: Callable[[int], nn.Module]
    width: int
    site: str  # the one in the middle
    batches_per_step: int = 40
    batch_size: int = 64
    mixing: Mixing = Mixing.FREE
    width_step: int = 1

    def width_for(self, multiple: float) -> int:
        """The narrowest host with at least that many times the parameters."""
        width, wanted = self.width, multiple * count_parameters(self.host(self.width))
        while count_parameters(self.host(width)) < wanted:
            width += self.width_step
        return width


CASES = {
    "letter, MLP": Case(letter, lambda width: mlp(16, 26, width), 16, "block2"),
    "MNIST-1D, pooled CNN": Case(of_task, partial(strided_cnn, (5, 3, 3)), 8, "block2"),
    "MNIST-1D, flat head": Case(of_task, flat_cnn, 8, "block2"),
    "Fashion-MNIST, CNN": Case(
        partial(of_task, "task=fashion_mnist"),
        lambda width: pooled_cnn(1, 10, (width // 4, width // 2, width)),
        32,
        "block2",
        20,
    ),
    "MNIST-1D, MLP": Case(partial(of_task, "task=mnist1d_vectors"), lambda width: mlp(40, 10, width), 16, "block2"),
    "text, transformer": Case(
        partial(of_task, "task=text", "task.data.path=/usr/share/games/fortunes/cookie"),
        lambda width: CausalTransformer(256, 64, width, 3),
        *(32, "blocks.1", 30, 16, Mixing.CAUSAL, 2),
    ),
}


@cache
def splits_of(name: str) -> Splits:
    return CASES[name].data()


class CaseTask(IndexedTask):
    eval_batch_size = 250

    def __init__(self, config: GrowthConfig, name: str, multiple: float) -> None:
        super().__init__(config)
        self.name, self.mixing, self.width = name, CASES[name].mixing, CASES[name].width_for(multiple)

    def splits(self, instance: Instance) -> Splits:
        return splits_of(self.name)

    def new_host(self, instance: Instance) -> nn.Module:
        return CASES[self.name].host(self.width)
