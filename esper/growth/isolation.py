"""How a seed learns from the task without touching the host.

`shield` and `release` take tensors shaped `[seed, ...]`, in which `isolated` indexes the seeds that are not blended.
Those rows are overwritten, never multiplied by zero, because 0 × NaN is NaN.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from esper.growth.blends import blended

# The share of an isolated seed's input gradient that reaches the host.
LEAK = {"full": 0.0, "partial": 0.1, "none": 1.0}


class _Shield(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, isolated: Tensor, leak: float) -> Tensor:
        ctx.isolated, ctx.leak = isolated, leak
        return features.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        shielded = gradient.clone().index_fill_(0, ctx.isolated, 0)
        if ctx.leak:
            shielded.index_add_(0, ctx.isolated, gradient[ctx.isolated].nan_to_num(0, 0, 0), alpha=ctx.leak)
        return shielded, None, None


class _Release(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, change: Tensor, alpha: Tensor, isolated: Tensor, penalty: float) -> Tensor:
        ctx.save_for_backward(change)
        ctx.alpha, ctx.isolated, ctx.penalty = alpha, isolated, penalty
        return (change * alpha).index_fill_(0, isolated, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (change,) = ctx.saved_tensors
        hidden = (ctx.alpha == 0).to(change.dtype)
        return ((gradient * (ctx.alpha + hidden)).addcmul_(change, hidden, value=2 * ctx.penalty), None, None, None)


def shield(features: Tensor, isolated: Tensor, leak: float) -> Tensor:
    """The seeds' input, which passes back only `leak` of an isolated seed's gradient."""
    return _Shield.apply(features, isolated, leak) if len(isolated) else features


def release(change: Tensor, alpha: Tensor, isolated: Tensor, penalty: float) -> Tensor:
    """`alpha × change`, which is zero for an isolated seed.

    An isolated seed still gets the task's gradient at its slot. That alone is a loss linear in its output,
    which would grow without bound, so `penalty × change²` is added to it.
    """
    return _Release.apply(change, alpha, isolated, penalty) if len(isolated) else change * alpha


def grow_alone(
    features: Tensor, source: Tensor, seed: Callable[[Tensor], Tensor], alpha: float, leak: float, penalty: float
) -> tuple[Tensor, Tensor]:
    """One host's grown features, and the change that its seed makes of `source`."""
    if alpha > 0:
        change = seed(source)
        return blended(features, change, alpha), change
    only = torch.zeros(1, dtype=torch.long, device=features.device)
    change = seed(shield(source[None], only, leak).squeeze(0)).to(features.dtype)
    return features + release(change[None], change.new_zeros(()), only, penalty).squeeze(0), change
