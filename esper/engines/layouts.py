"""How the fused engine lays features out.

Stacked features are `[batch, env × width, *positions]`, on which activations, pooling and residual sums already
treat envs apart. In memory, images are channels-last, which oneDNN and cuDNN want, and the rest is contiguous.
Rows are the same numbers as `[env, rest]`, for picking envs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def _swap_leading(tensor: Tensor) -> Tensor:
    """`[a, b, width]` to a contiguous `[b, a, width]`."""
    tensor = tensor.contiguous()
    aligned = tensor.shape[2] * tensor.itemsize % 16 == tensor.storage_offset() * tensor.itemsize % 16 == 0
    if tensor.is_cpu and aligned and 1 not in tensor.shape[:2]:
        # Copied as 16-byte numbers, since a copy pays for each run of an image's channels.
        return tensor.view(torch.complex128).transpose(0, 1).contiguous().view(tensor.dtype)
    return tensor.transpose(0, 1).contiguous()


def to_rows(features: Tensor, envs: int) -> Tensor:
    if features.ndim == 4:
        return _swap_leading(features.permute(0, 2, 3, 1).reshape(-1, envs, features.shape[1] // envs)).view(envs, -1)
    return _swap_leading(features.reshape(len(features), envs, -1)).view(envs, -1)


def from_rows(rows: Tensor, batch: int, positions: Sequence[int]) -> Tensor:
    if len(positions) == 2:
        pixels = _swap_leading(rows.view(len(rows), batch * positions[0] * positions[1], -1))
        return pixels.view(batch, *positions, -1).permute(0, 3, 1, 2)
    return _swap_leading(rows.view(len(rows), batch, -1)).view(batch, -1, *positions)


def stack_inputs(inputs: Sequence[Tensor], source: Tensor) -> Tensor:
    """Stacked features in which env `e` gets `inputs[source[e]]`."""
    rows = torch.cat([to_rows(each, 1) for each in inputs])
    return from_rows(rows.index_select(0, source), len(inputs[0]), inputs[0].shape[2:])


@dataclass
class Buckets:
    """Cuts rows into runs of `counts` envs, each as stacked features, and puts them back together."""

    counts: list[int]
    batch: int
    positions: Sequence[int]

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        shares: tuple[Tensor, ...] = _Split.apply(self, rows)
        return shares

    def join(self, *shares: Tensor) -> Tensor:
        return _Join.apply(self, *shares)


# Each is the other's backward pass. Autograd's own would need five nodes a bucket, and would change the layout.
# Results are detached because autograd forbids in-place changes to a view made inside a Function.
def _split(buckets: Buckets, rows: Tensor) -> tuple[Tensor, ...]:
    shares = rows.contiguous().split_with_sizes(buckets.counts)
    return tuple(from_rows(share, buckets.batch, buckets.positions).detach() for share in shares)


def _join(buckets: Buckets, shares: Sequence[Tensor | None]) -> Tensor:
    """A missing share is zeros."""
    like = next(share for share in shares if share is not None)
    size = like.numel() // buckets.counts[[share is like for share in shares].index(True)]
    pairs = zip(shares, buckets.counts, strict=True)
    rows = [like.new_zeros(count, size) if share is None else to_rows(share, count) for share, count in pairs]
    return torch.cat(rows) if len(rows) > 1 else rows[0].detach()


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buckets: Buckets, rows: Tensor) -> tuple[Tensor, ...]:
        ctx.buckets = buckets
        ctx.set_materialize_grads(False)  # its zeros would come in the wrong layout
        return _split(buckets, rows)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, Tensor | None]:
        return None, _join(ctx.buckets, gradients) if any(g is not None for g in gradients) else None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buckets: Buckets, *shares: Tensor) -> Tensor:
        ctx.buckets = buckets
        return _join(buckets, shares)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_split(ctx.buckets, gradient)


class _Reorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.inverse), None, None


def reorder(rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """`rows[order]` for a permutation, whose backward pass then needs no sum."""
    return _Reorder.apply(rows, order, inverse)
