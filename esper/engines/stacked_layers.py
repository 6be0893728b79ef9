"""Layers that apply each env's own weights to stacked features (see `layouts`).

Only layers that have weights, look across channels, or are slow in these layouts need a form here.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.engines.layouts import Buckets
from esper.engines.signal_conv import Link, run_chains
from esper.growth.layers import ChannelAffine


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


class Conv1d(_Conv):
    slope: float | None = None  # of a leaky ReLU that has been folded in

    def __init__(self, layer: nn.Conv1d) -> None:
        super().__init__(layer)
        self.geometry = (*layer.kernel_size, *layer.stride, *self.padding, *layer.dilation)

    def shape(self, name: str, single: torch.Size) -> tuple[int, ...]:
        return (-1, single[0] // self.layer.groups, math.prod(single[1:]))

    def forward(self, features: Tensor) -> Tensor:
        # Envs that share an input are one group with more outputs.
        groups = features.shape[1] // self.layer.in_channels * self.layer.groups
        weight, bias = (
            t if t is None or len(t) == groups else t.view(groups, -1, t.shape[2]) for t in (self.weight, self.bias)
        )
        return run_chains(features, [features.shape[1]], [[Link(self.geometry, self.slope, weight, bias)]])


def as_chain(module: nn.Module) -> list[Link] | None:
    """A bound module's links, if it is only 1-D convolutions with leaky ReLUs between them."""
    layers: list[Any] = list(module) if type(module) is nn.Sequential else []
    convs, between = layers[::2], layers[1::2]
    if len(convs) != len(between) + 1 or not all(type(conv) is Conv1d for conv in convs):
        return None
    if not all(type(layer) is nn.LeakyReLU and layer.negative_slope >= 0 for layer in between):
        return None
    slopes = [*(layer.negative_slope for layer in between), None]
    return [Link(conv.geometry, slope, conv.weight, conv.bias) for conv, slope in zip(convs, slopes, strict=True)]


class Conv2d(_Conv):
    def forward(self, features: Tensor) -> Tensor:
        layer = self.layer
        groups = features.shape[1] // layer.in_channels * layer.groups
        return F.conv2d(features, self.weight, self.bias, layer.stride, self.padding, layer.dilation, groups)


class Linear(StackedLayer):
    def shape(self, name: str, single: torch.Size) -> tuple[int, ...]:
        return (-1, single[0], math.prod(single[1:]))

    def forward(self, features: Tensor) -> Tensor:
        batch, envs = features.shape[0], self.weight.shape[0]
        weight, bias = self.weight, self.bias
        if features.ndim == 2:
            columns = features.T.reshape(envs, -1, batch)
        else:  # on a feature map the layer runs across positions, once for each channel
            columns, width = features.permute(1, 2, 0), features.shape[1] // envs
            weight, bias = (
                None if t is None else t[:, None].expand(-1, width, -1, -1).flatten(0, 1) for t in (weight, bias)
            )
        output = torch.bmm(weight, columns) if bias is None else torch.baddbmm(bias, weight, columns)
        return output.view(-1, batch).T if features.ndim == 2 else output.permute(2, 0, 1)


class BatchNorm(StackedLayer):
    running_mean: Any = None
    running_var: Any = None

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        if layer.momentum is None or not layer.track_running_stats:
            raise Unfusable("it has a BatchNorm without a moving average")

    def forward(self, features: Tensor) -> Tensor:
        tensors = (self.running_mean, self.running_var, self.weight, self.bias)
        settings = (self.training, self.layer.momentum, self.layer.eps)
        if features.ndim == 4:
            return F.batch_norm(features, *tensors, *settings)
        return F.batch_norm(features.movedim(0, -1)[None], *tensors, *settings)[0].movedim(-1, 0)


class GroupNorm(StackedLayer):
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
            output = _StandardizeColumns.apply(features.movedim(0, -1).reshape(groups, -1, batch), eps)
            output = output.view(*features.shape[1:], batch).movedim(-1, 0)
        return output if self.weight is None else _scale_and_shift(output, self.weight, self.bias)


class _StandardizeColumns(torch.autograd.Function):
    """Along axis 1 of `[group, value, example]`, which torch's norms would first copy to another layout."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, eps: float) -> Tensor:
        centred = values - values.mean(1, keepdim=True)
        ctx.scale = (centred * centred).mean(1, keepdim=True).add_(eps).rsqrt_()
        ctx.save_for_backward(centred.mul_(ctx.scale))
        return centred

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (normal,) = ctx.saved_tensors
        along = (gradient * normal).mean(1, keepdim=True)
        return (gradient - gradient.mean(1, keepdim=True)).addcmul_(normal, along, value=-1).mul_(ctx.scale), None


def _scale_and_shift(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """By channel, on views whose innermost axis is long enough to vectorize."""
    bias = torch.zeros_like(weight) if bias is None else bias
    if features.ndim == 4:
        pixels, across = features.permute(0, 2, 3, 1), features.shape[3]
        lines = torch.addcmul(bias.view(-1).repeat(across), pixels.flatten(2), weight.view(-1).repeat(across))
        return lines.view(pixels.shape).permute(0, 3, 1, 2)
    channels = features.movedim(0, -1)
    return (channels.flatten(1) * weight.view(-1, 1)).add_(bias.view(-1, 1)).view(channels.shape).movedim(-1, 0)


class _ChannelAffine(StackedLayer):
    def forward(self, features: Tensor) -> Tensor:
        return _scale_and_shift(features, self.weight, self.bias)


class _FastTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        ctx.save_for_backward(output := (2 * features).sigmoid_().mul_(2).sub_(1))
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        to_features: Tensor = torch.ops.aten.tanh_backward(gradient, *ctx.saved_tensors)
        return to_features


class _Tanh(StackedLayer):
    """In float32 torch's own goes to MKL, which is several times slower than a sigmoid on AMD processors."""

    def forward(self, features: Tensor) -> Tensor:
        return _FastTanh.apply(features) if features.dtype == torch.float32 and features.is_cpu else features.tanh()


class MaxPool2d(StackedLayer):
    """Torch's own always works out the indices, which only a backward pass needs."""

    def forward(self, features: Tensor) -> Tensor:
        layer, (batch, channels, height, width) = self.layer, features.shape
        halves = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, height % 2, width % 2) == (
            2,
            2,
            0,
            1,
            0,
            0,
        )
        if features.requires_grad or not halves:
            pooled: Tensor = layer.forward(features)
            return pooled
        pairs = features.permute(0, 2, 3, 1).reshape(batch, height // 2, 2, width // 2, 2, channels)
        return torch.maximum(*torch.maximum(*pairs.unbind(2)).unbind(3)).permute(0, 3, 1, 2)


class _GlobalPool1d(StackedLayer):
    """Torch's own would hand back a gradient in another layout."""

    def forward(self, features: Tensor) -> Tensor:
        if self.layer.output_size not in (1, (1,)):
            return F.adaptive_avg_pool1d(features, self.layer.output_size)
        return (features.permute(1, 2, 0).sum(1, keepdim=True) / features.shape[2]).permute(2, 0, 1)


STACKED_FORMS: dict[type[nn.Module], Callable[[Any], StackedLayer]] = {
    nn.Conv1d: Conv1d,
    nn.Conv2d: Conv2d,
    nn.Linear: Linear,
    nn.BatchNorm1d: BatchNorm,
    nn.BatchNorm2d: BatchNorm,
    nn.GroupNorm: GroupNorm,
    nn.LayerNorm: GroupNorm,
    nn.AdaptiveAvgPool1d: _GlobalPool1d,
    nn.MaxPool2d: MaxPool2d,
    nn.Tanh: _Tanh,
    ChannelAffine: _ChannelAffine,
}
