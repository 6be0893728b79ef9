"""Layers that apply each env's own weights to features stacked along the channel axis.

Features are `[batch, env × width, *positions]`, on which activations, pooling and residual sums already
treat envs apart. Only layers with weights, or that look across channels, need a form here.

In memory, images are channels-last, which is what oneDNN and cuDNN want. Anything smaller is batch-last:
such tensors are too narrow to vectorize along any other axis, and their convolutions become one `baddbmm`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.growth.layers import ChannelAffine


class Unfusable(Exception):
    """Says why a module has no stacked form."""


def to_rows(features: Tensor, envs: int) -> Tensor:
    """View features, in memory order, as `[outer, env, inner]`."""
    if features.ndim == 4:
        return features.permute(0, 2, 3, 1).reshape(-1, envs, features.shape[1] // envs)
    return features.movedim(0, -1).reshape(1, envs, -1)


def from_rows(rows: Tensor, batch: int, positions: tuple[int, ...]) -> Tensor:
    if len(positions) == 2:
        return rows.reshape(batch, *positions, -1).permute(0, 3, 1, 2)
    return rows.reshape(-1, *positions, batch).movedim(-1, 0)


def stack_inputs(inputs: list[Tensor]) -> Tensor:
    """One `[batch, width, *positions]` tensor for each env, stacked and laid out."""
    if inputs[0].ndim == 4:
        return torch.cat([tensor.permute(0, 2, 3, 1) for tensor in inputs], 3).permute(0, 3, 1, 2)
    return torch.stack(inputs).movedim(1, -1).flatten(0, 1).contiguous().movedim(-1, 0)


class _BatchLastConv(torch.autograd.Function):
    """A 1-D convolution with `weight` as `[group, out, in × kernel]`. One node spares autograd a dozen views."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple[int, ...]) -> Tensor:
        kernel, stride, padding, dilation = geometry
        batch, channels, length = features.shape
        steps = (length + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        columns = features.permute(1, 2, 0)
        if geometry != (1, 1, 0, 1):
            columns = torch.constant_pad_nd(columns, (0, 0, padding, padding)) if padding else columns
            across, along, example = columns.stride()
            columns = columns.as_strided(
                (channels, kernel, steps, batch), (across, along * dilation, along * stride, example)
            )
        columns = columns.reshape(len(weight), -1, steps * batch)
        ctx.save_for_backward(columns, weight)
        ctx.geometry, ctx.sizes = geometry, (batch, channels, length, steps)
        output = torch.bmm(weight, columns) if bias is None else torch.baddbmm(bias, weight, columns)
        # Detached, because autograd forbids in-place changes to a view made in here.
        return output.view(-1, steps, batch).permute(2, 0, 1).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None, None]:
        columns, weight = ctx.saved_tensors
        (kernel, stride, padding, dilation), (batch, channels, length, steps) = ctx.geometry, ctx.sizes
        gradient = gradient.permute(1, 2, 0).reshape(len(weight), -1, steps * batch)
        to_features = None
        if ctx.needs_input_grad[0]:
            to_columns = torch.bmm(weight.mT, gradient)
            if ctx.geometry == (1, 1, 0, 1):
                to_features = to_columns.view(channels, length, batch).permute(2, 0, 1)
            else:
                padded = gradient.new_zeros(channels, length + 2 * padding, batch)
                window = ((channels, steps, batch), (padded.stride(0), stride * batch, 1))
                for tap, share in enumerate(to_columns.view(channels, kernel, steps, batch).unbind(1)):
                    padded.as_strided(*window, tap * dilation * batch).add_(share)
                to_features = padded.as_strided((batch, channels, length), (1, padded.stride(0), batch), padding * batch)
        to_bias = gradient.sum(2, keepdim=True) if ctx.needs_input_grad[2] else None
        return to_features, torch.bmm(gradient, columns.mT), to_bias, None


class StackedLayer(nn.Module):
    """Its tensors are set from outside, each shaped as `shape` says, for any number of envs."""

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
        self.padding = layer._reversed_padding_repeated_twice[::-2]


class _Conv1d(_Conv):
    def __init__(self, layer: nn.Conv1d) -> None:
        super().__init__(layer)
        self.geometry = (*layer.kernel_size, *layer.stride, *self.padding, *layer.dilation)

    def shape(self, name: str, single: torch.Size) -> tuple[int, ...]:
        return (-1, single[0] // self.layer.groups, math.prod(single[1:]))

    def forward(self, features: Tensor) -> Tensor:
        return _BatchLastConv.apply(features, self.weight, self.bias, self.geometry)


class _Conv2d(_Conv):
    def forward(self, features: Tensor) -> Tensor:
        layer = self.layer
        groups = features.shape[1] // layer.in_channels * layer.groups
        return F.conv2d(features, self.weight, self.bias, layer.stride, self.padding, layer.dilation, groups)


class _Linear(StackedLayer):
    def shape(self, name: str, single: torch.Size) -> tuple[int, ...]:
        return (-1, single[0], math.prod(single[1:]))

    def forward(self, features: Tensor) -> Tensor:
        batch, (envs, outputs, inputs) = len(features), self.weight.shape
        if features.ndim == 2:
            return self._apply_to(features.T.reshape(envs, inputs, batch)).view(-1, batch).T
        # On a feature map the layer runs across positions, with the channels as more examples.
        columns = features.view(batch, envs, -1, inputs).permute(1, 3, 2, 0).reshape(envs, inputs, -1)
        return self._apply_to(columns).view(envs, outputs, -1, batch).transpose(1, 2).flatten(0, 1).permute(2, 0, 1)

    def _apply_to(self, columns: Tensor) -> Tensor:
        return torch.bmm(self.weight, columns) if self.bias is None else torch.baddbmm(self.bias, self.weight, columns)


class _BatchNorm(StackedLayer):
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


class _GroupNorm(StackedLayer):
    """Also LayerNorm on vectors, which is GroupNorm with one group."""

    def __init__(self, layer: nn.GroupNorm | nn.LayerNorm) -> None:
        super().__init__(layer)
        is_group = isinstance(layer, nn.GroupNorm)
        self.group_width = layer.num_channels // layer.num_groups if is_group else layer.normalized_shape[0]  # type: ignore

    def forward(self, features: Tensor) -> Tensor:
        groups = features.shape[1] // self.group_width
        if features.ndim == 4:
            return F.group_norm(features, groups, self.weight, self.bias, self.layer.eps)
        grouped = features.movedim(0, -1).reshape(groups, -1, len(features))
        centred = grouped - grouped.mean(1, keepdim=True)
        normal = centred * ((centred * centred).mean(1, keepdim=True) + self.layer.eps).rsqrt()
        output = from_rows(normal, len(features), features.shape[2:])
        per_channel = (-1, *[1] * (features.ndim - 2))
        output = output if self.weight is None else output * self.weight.view(per_channel)
        return output if self.bias is None else output + self.bias.view(per_channel)


class _ChannelAffine(StackedLayer):
    def forward(self, features: Tensor) -> Tensor:
        return (features * self.weight).add_(self.bias)  # in this order the features decide the layout


class _GlobalPool1d(StackedLayer):
    """Torch's own would hand back a gradient in another layout."""

    def forward(self, features: Tensor) -> Tensor:
        if self.layer.output_size not in (1, (1,)):
            return F.adaptive_avg_pool1d(features, self.layer.output_size)
        return (features.permute(1, 2, 0).sum(1, keepdim=True) / features.shape[2]).permute(2, 0, 1)


STACKED_FORMS: dict[type[nn.Module], Callable[[Any], StackedLayer]] = {
    nn.Conv1d: _Conv1d,
    nn.Conv2d: _Conv2d,
    nn.Linear: _Linear,
    nn.BatchNorm1d: _BatchNorm,
    nn.BatchNorm2d: _BatchNorm,
    nn.GroupNorm: _GroupNorm,
    nn.LayerNorm: _GroupNorm,
    nn.AdaptiveAvgPool1d: _GlobalPool1d,
    ChannelAffine: _ChannelAffine,
}
