"""Learning from arrays in memory, on a host that Esper builds to fit them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from esper.common.errors import EsperError
from esper.common.randomness import generator
from esper.config.schema import GrowthConfig
from esper.growth.calls import Signature
from esper.tasks.base import Arrays, IndexedTask, Instance, Splits
from esper.tasks.hosts import mlp, pooled_cnn
from esper.tasks.objectives import Regression
from esper.user.batches import Batch

MAX_HELD_OUT = 2000


class Prepare(nn.Module):
    """From inputs as the user stores them to standardized float32, channels first."""

    scale: Tensor
    shift: Tensor

    def __init__(self, sample: Tensor, channel_axis: int | None) -> None:
        super().__init__()
        self.channel_axis = channel_axis
        channels = self.arrange(sample).double().transpose(0, 1).flatten(1)
        std, mean = torch.std_mean(channels, 1, correction=0)
        std = torch.where(std > 1e-6 * mean.abs(), std, 1)  # a constant channel is only centred
        # One for each entry, not each channel: a broadcast over three channels would not vectorize.
        entries = self.arrange(torch.empty_like(sample[:1], dtype=torch.float32))
        per_channel = (-1, *[1] * (entries.ndim - 2))
        self.register_buffer("scale", entries.clone().copy_((1 / std).view(per_channel)))
        self.register_buffer("shift", entries.clone().copy_(mean.view(per_channel)))

    def arrange(self, inputs: Tensor) -> Tensor:
        return inputs[:, None] if self.channel_axis is None else inputs.movedim(self.channel_axis, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        # A copy, not a cast, so that an exported graph takes any type.
        floats = torch.empty_like(inputs, dtype=torch.float32).copy_(inputs)
        return (self.arrange(floats) - self.shift) * self.scale


class Packaged(nn.Module):
    """A grown host that takes the user's raw inputs and gives logits in the order of the sorted labels."""

    columns: Tensor

    def __init__(self, prepare: Prepare, host: nn.Module, columns: Tensor) -> None:
        super().__init__()
        self.prepare, self.host = prepare, host
        self.register_buffer("columns", columns)

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.host(self.prepare(inputs))
        return logits.index_select(1, self.columns)


@dataclass
class _Raw(Arrays):
    """Kept in their stored type, which for images is a quarter of the size."""

    prepare: Prepare

    def take(self, indices: Tensor) -> Batch:
        inputs, labels = super().take(indices)
        prepared = self.prepare.forward(inputs)
        return prepared.contiguous(memory_format=torch.channels_last) if prepared.ndim == 4 else prepared, labels


class ArrayTask(IndexedTask):
    def __init__(
        self, config: GrowthConfig, parts: list[Arrays], channel_axis: int | None, labels: list[Any], columns: Tensor
    ) -> None:
        """`parts` are train, validation and test. The targets' value `columns[k]` stands for `labels[k]`."""
        super().__init__(config)
        self.labels, self.columns = labels, columns
        self.prepare = Prepare(parts[0].inputs[:2000], channel_axis).to(self.device)
        self._splits = [_Raw(part.inputs.to(self.device), part.targets.to(self.device), self.prepare) for part in parts]
        self.channels, *self.positions = self.prepare.arrange(parts[0].inputs[:1]).shape[1:]

    def splits(self, instance: Instance) -> Splits:
        return Splits(*self._splits)

    def new_host(self, instance: Instance) -> nn.Module:
        if self.positions:
            return pooled_cnn(self.channels, len(self.columns), rank=len(self.positions))
        return mlp(self.channels, len(self.columns))

    def site_names(self, instance: Instance) -> list[str]:
        inside = "act" if self.positions else "linear"
        usual = ["block2", "block1", "block3", f"block2.{inside}", f"block3.{inside}"]
        return super().site_names(instance) or usual

    def package(self, model: nn.Module) -> nn.Module:
        return Packaged(self.prepare, model, self.columns.to(self.device)).eval()

    def example_call(self) -> Signature:
        return Signature((self._splits[1].inputs[:2],))

    def metadata(self) -> dict[str, Any]:
        mean, std = (t.reshape(self.channels, -1)[:, 0].tolist() for t in (self.prepare.shift, 1 / self.prepare.scale))
        return {"labels": self.labels, "input_shape": list(self._splits[0].inputs.shape[1:]), "mean": mean, "std": std}


class InOwnUnits(nn.Module):
    """A grown host that takes the user's raw inputs and predicts in the units of their targets."""

    mean: Tensor
    std: Tensor

    def __init__(self, prepare: Prepare, host: nn.Module, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.prepare, self.host = prepare, host
        self.register_buffer("mean", mean)
        self.register_buffer("std", std)

    def forward(self, inputs: Tensor) -> Tensor:
        standardized: Tensor = self.host(self.prepare(inputs))
        return standardized.reshape(-1, *self.mean.shape) * self.std + self.mean


class ArrayRegression(ArrayTask):
    """The host learns targets that are standardized by the training rows."""

    objective = Regression()

    def __init__(self, config: GrowthConfig, parts: list[Arrays], channel_axis: int | None) -> None:
        std, mean = torch.std_mean(parts[0].targets.double(), 0)
        if not std.all():
            raise EsperError("A target has the same value in every training row, so there is nothing to predict.")
        scaled = [Arrays(part.inputs, ((part.targets - mean) / std).float()) for part in parts]
        super().__init__(config, scaled, channel_axis, [], torch.arange(mean.numel()))
        self._mean, self._std = mean.float().to(self.device), std.float().to(self.device)

    def package(self, model: nn.Module) -> nn.Module:
        return InOwnUnits(self.prepare, model, self._mean, self._std).eval()

    def metadata(self) -> dict[str, Any]:
        target = {"target_mean": self._mean.tolist(), "target_std": self._std.tolist()}
        return {key: value for key, value in super().metadata().items() if key != "labels"} | target


def benchmark_task(
    config: GrowthConfig, train: Arrays, test: Arrays, channel_axis: int | None, kind: type[ArrayTask] = ArrayTask
) -> ArrayTask:
    """For a data set with an official test split and labels from 0. Validation comes out of the training rows."""
    train = train[torch.randperm(len(train), generator=generator("split"))]
    held, classes = min(MAX_HELD_OUT, len(train) // 6), int(max(train.targets.max(), test.targets.max())) + 1
    return kind(config, [train[held:], train[:held], test], channel_axis, list(range(classes)), torch.arange(classes))
