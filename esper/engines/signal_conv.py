"""1-D convolutions of batch-last features, as batched matrix products.

oneDNN takes about 150 µs to set up a convolution, and autograd a few for each view, which is longer than these
take to run. So whole chains of them, for several buckets of envs, are one node that works in memory order.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Geometry = tuple[int, ...]  # kernel, stride, padding, dilation
Bags = tuple[Tensor, Tensor]
_POINTWISE = (1, 1, 0, 1)


@lru_cache(maxsize=1024)
def _unfolding(channels: int, length: int, geometry: Geometry, device: torch.device) -> tuple[int, Bags, Bags]:
    """The output length, the (channel, position) row that each column reads, and the reverse."""
    kernel, stride, padding, dilation = geometry
    steps = (length + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
    position = dilation * torch.arange(kernel)[:, None] + stride * torch.arange(steps) - padding
    inside = ((position >= 0) & (position < length)).expand(channels, -1, -1).flatten()
    source = (length * torch.arange(channels)[:, None, None] + position).flatten()[inside]
    readers = inside.nonzero().flatten()[source.argsort(stable=True)]

    def bags(members: Tensor, sizes: Tensor) -> Bags:
        return members.int().to(device), F.pad(sizes.cumsum(0), (1, 0)).int().to(device)

    return steps, bags(source, inside), bags(readers, source.bincount(minlength=channels * length))


def _sum_rows(rows: Tensor, bags: Bags) -> Tensor:
    # One pass does the padding (an empty bag is zeros), the stride and the overlaps.
    return torch._embedding_bag_forward_only(rows, *bags, False, 0, False, None, True)[0]


class Link(NamedTuple):
    """A convolution, and the slope of the leaky ReLU after it, if there is one."""

    geometry: Geometry
    slope: float | None
    weight: Tensor  # [group, out, in × kernel]
    bias: Tensor | None  # [group, out, 1]


def run_chains(features: Tensor, widths: Sequence[int], chains: Sequence[Sequence[Link]]) -> Tensor:
    """Chain `k` takes the next `widths[k]` channels. The outputs, which must be of one length, are concatenated."""
    weights = [tensor for chain in chains for link in chain for tensor in (link.weight, link.bias)]
    return _Chains.apply(features, widths, chains, *weights)


class _Chains(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, widths: Sequence[int], chains: Sequence[Sequence[Link]], *weights: Any
    ) -> Tensor:
        batch, _, length = features.shape
        device, outputs, ctx.tapes = features.device, [], []
        for values, chain in zip(features.permute(1, 2, 0).contiguous().split_with_sizes(widths), chains, strict=True):
            steps, tape = length, []
            for geometry, slope, weight, bias in chain:
                folding = None
                if geometry != _POINTWISE:
                    values = values.view(-1, batch)
                    steps, unfolding, folding = _unfolding(values.shape[0] // steps, steps, geometry, device)
                    values = _sum_rows(values, unfolding)
                columns = values.view(weight.shape[0], -1, steps * batch)
                values = torch.bmm(weight, columns) if bias is None else torch.baddbmm(bias, weight, columns)
                if slope is not None:
                    torch._C._nn.leaky_relu_(values, slope)
                tape.append((weight, bias is not None, columns, folding, slope, None if slope is None else values))
            outputs.append(values.view(-1, steps, batch))
            ctx.tapes.append(tape)
        ctx.widths, ctx.length = [output.shape[0] for output in outputs], length
        # Detached, because autograd forbids in-place changes to a view made in here.
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).permute(2, 0, 1).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        batch, to_features, to_weights = gradient.shape[0], [], []
        shares = gradient.permute(1, 2, 0).contiguous().split_with_sizes(ctx.widths)
        while ctx.tapes:
            tape = ctx.tapes.pop()
            values = shares[len(ctx.tapes)]
            while tape:
                weight, has_bias, columns, folding, slope, output = tape.pop()
                values = values.view(weight.shape[0], weight.shape[1], -1)
                if slope is not None:
                    values = torch.ops.aten.leaky_relu_backward.default(values, output, slope, True)
                to_weights += [values.sum(2, keepdim=True) if has_bias else None, torch.bmm(values, columns.mT)]
                if tape or ctx.needs_input_grad[0]:
                    values = torch.bmm(weight.mT, values)
                    values = _sum_rows(values.view(-1, batch), folding) if folding else values
            to_features.append(values)
        if not ctx.needs_input_grad[0]:
            return None, None, None, *reversed(to_weights)
        rows = [values.view(-1, ctx.length, batch) for values in reversed(to_features)]
        return ((torch.cat(rows) if len(rows) > 1 else rows[0]).permute(2, 0, 1), None, None, *reversed(to_weights))
