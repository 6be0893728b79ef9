"""Layers that apply each env's own weights to stacked features (see `layouts`).

Only layers that have weights, look across channels, or are slow on stacked images need a form here.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.engines.layouts import Buckets
from esper.growth.layers import ChannelAffine, Curve


class Unfusable(Exception):
    """Says why a module has no stacked form."""


class StackedLayer(nn.Module):
    """Its tensors are set from outside, each shaped as `shape` says, for any number of envs."""

    layer: Any
    weight: Any = None
    bias: Any = None

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.__dict__["layer"] = layer  # for its settings; not a child, so that its weights stay out of sight

    def shape(self, name: str, single: torch.Size) -> tuple[int, ...]:
        """The shape of a stacked tensor, from that of one env's. The first axis grows with the envs."""
        return (-1, *single[1:])


class _Conv(StackedLayer):
    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        if layer.padding_mode != "zeros" or (layer.padding == "same" and any(k % 2 == 0 for k in layer.kernel_size)):
            raise Unfusable("it pads a convolution unevenly, or with other values than zeros")
        reach = [(size - 1) * gap // 2 for size, gap in zip(layer.kernel_size, layer.dilation, strict=True)]
        self.padding = {"same": reach, "valid": [0] * len(reach)}.get(layer.padding) or list(layer.padding)
        self.convolve = F.conv1d if len(reach) == 1 else F.conv2d

    def forward(self, features: Tensor) -> Tensor:
        layer = self.layer
        # Envs that share an input are one group with more outputs.
        groups = features.shape[1] // layer.in_channels * layer.groups
        return self.convolve(features, self.weight, self.bias, layer.stride, self.padding, layer.dilation, groups)


class _Linear(StackedLayer):
    def shape(self, name: str, single: torch.Size) -> tuple[int, ...]:
        return (-1, *single)

    def forward(self, features: Tensor) -> Tensor:
        # On a feature map the layer runs across positions, once for each channel.
        batch, (envs, _, inputs), weight = len(features), self.weight.shape, self.weight.mT
        vectors = features.reshape(batch, envs, -1, inputs).transpose(0, 1).flatten(1, 2)
        output = vectors.bmm(weight) if self.bias is None else self.bias[:, None].baddbmm(vectors, weight)
        return output.view(envs, batch, -1).transpose(0, 1).contiguous().view(*features.shape[:-1], -1)


class BatchNorm(StackedLayer):
    running_mean: Any = None
    running_var: Any = None

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        if layer.momentum is None or not layer.track_running_stats:
            raise Unfusable("it has a BatchNorm without a moving average")

    def forward(self, features: Tensor) -> Tensor:
        # On a GPU, `F.batch_norm` calls cuDNN, which crashes on stacked images.
        tensors = (self.weight, self.bias, self.running_mean, self.running_var)
        return torch.native_batch_norm(features, *tensors, self.training, self.layer.momentum, self.layer.eps)[0]


class _GroupNorm(StackedLayer):
    """Also LayerNorm on vectors, which is GroupNorm with one group."""

    def __init__(self, layer: nn.GroupNorm | nn.LayerNorm) -> None:
        super().__init__(layer)
        if isinstance(layer, nn.GroupNorm):
            self.group_width = layer.num_channels // layer.num_groups
        else:
            self.group_width = layer.normalized_shape[0]

    def forward(self, features: Tensor) -> Tensor:
        batch, groups, eps = features.shape[0], features.shape[1] // self.group_width, self.layer.eps
        if features.ndim == 4:
            buckets = Buckets([groups], batch, features.shape[2:])
            grouped = buckets.join(features).view(groups * batch, -1)
            (output,) = buckets.split(F.layer_norm(grouped, grouped.shape[1:], eps=eps).view(groups, -1))
        else:
            output = F.group_norm(features, groups, eps=eps)
        return output if self.weight is None else _scale_and_shift(output, self.weight, self.bias)


def _scale_and_shift(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """By channel. An image goes a line of pixels at a time, which is long enough to vectorize."""
    bias = torch.zeros_like(weight) if bias is None else bias
    if features.ndim == 4:
        pixels, across = features.permute(0, 2, 3, 1), features.shape[3]
        lines = torch.addcmul(bias.view(-1).repeat(across), pixels.flatten(2), weight.view(-1).repeat(across))
        return lines.view(pixels.shape).permute(0, 3, 1, 2)
    by_channel = (-1, *[1] * (features.ndim - 2))
    return torch.addcmul(bias.view(by_channel), features, weight.view(by_channel))


class _ChannelAffine(StackedLayer):
    def forward(self, features: Tensor) -> Tensor:
        return _scale_and_shift(features, self.weight, self.bias)


class _Channelwise(StackedLayer):
    """For a layer whose weights have the channels as their first axis, so that its own `forward` serves."""

    def forward(self, features: Tensor) -> Tensor:
        output: Tensor = type(self.layer).forward(self, features)
        return output


class _Unflatten(StackedLayer):
    def forward(self, features: Tensor) -> Tensor:
        axis, sizes = self.layer.dim, self.layer.unflattened_size
        return features.unflatten(axis, (-1, *sizes[1:]) if axis % features.ndim == 1 else sizes)


class MaxPool2d(StackedLayer):
    """Torch's own always works out the indices, which only a backward pass needs."""

    def forward(self, features: Tensor) -> Tensor:
        layer, (batch, channels, height, width) = self.layer, features.shape
        settings = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
        halves = settings == (2, 2, 0, 1) and height % 2 == width % 2 == 0
        if features.requires_grad or not halves:
            pooled: Tensor = layer.forward(features)
            return pooled
        pairs = features.permute(0, 2, 3, 1).reshape(batch, height // 2, 2, width // 2, 2, channels)
        return torch.maximum(*torch.maximum(*pairs.unbind(2)).unbind(3)).permute(0, 3, 1, 2)


STACKED_FORMS: dict[type[nn.Module], Callable[[Any], StackedLayer]] = {
    nn.Conv1d: _Conv,
    nn.Conv2d: _Conv,
    nn.Linear: _Linear,
    nn.BatchNorm1d: BatchNorm,
    nn.BatchNorm2d: BatchNorm,
    nn.GroupNorm: _GroupNorm,
    nn.LayerNorm: _GroupNorm,
    nn.MaxPool2d: MaxPool2d,
    nn.Unflatten: _Unflatten,
    ChannelAffine: _ChannelAffine,
    Curve: _Channelwise,
}
