"""Image classification on a small CNN."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from esper.config import GrowthConfig
from esper.randomness import generator
from esper.tasks.base import Arrays, IndexedTask, Instance, Splits
from esper.tasks.hosts import pooled_cnn
from esper.tasks.objectives import Batch

MAX_VALIDATION = 2000


@dataclass
class Images(Arrays):
    """`[image, height, width, channel]` bytes, turned into floats a batch at a time."""

    mean: float
    std: float

    def take(self, indices: Tensor) -> Batch:
        pixels, labels = super().take(indices)
        return pixels.permute(0, 3, 1, 2).float().sub_(self.mean).div_(self.std), labels


class ImageTask(IndexedTask):
    def __init__(self, config: GrowthConfig, train: Arrays, test: Arrays) -> None:
        super().__init__(config)
        self.channels, self.classes = train.inputs.shape[-1], int(train.targets.max()) + 1
        train = train[torch.randperm(len(train), generator=generator("split"))]
        held = min(MAX_VALIDATION, len(train) // 6)
        sample = train.inputs[held:][:2000].float()
        mean, std = sample.mean().item(), sample.std().item()
        parts = (train[held:], train[:held], test)
        self._splits = Splits(*(Images(p.inputs.to(self.device), p.targets.to(self.device), mean, std) for p in parts))

    def splits(self, instance: Instance) -> Splits:
        return self._splits

    def new_host(self, instance: Instance) -> nn.Module:
        return pooled_cnn(self.channels, self.classes)
