"""Running statistics, for observations and for rewards."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from esper.growth.features import FLAGS

# Sums a tensor over all processes.
Reduce = Callable[[Tensor], Tensor]


class RunningMoments(nn.Module):
    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(size, dtype=torch.float64))

    def update(self, values: Tensor, reduce: Reduce = lambda total: total) -> None:
        """Merge in new rows (Chan et al., 1979). Only they are reduced, or history would count twice."""
        gap = (values.double() - self.mean).nan_to_num(0)
        rows, first, second = reduce(torch.stack([torch.ones_like(gap).sum(0), gap.sum(0), gap.square().sum(0)]))
        total = self.count + rows[0]
        shift = first / total.clamp(min=1)
        variance = (self.count * self.variance + second) / total.clamp(min=1) - shift.square()
        self.variance.copy_(torch.where(total > 0, variance.clamp(min=0), self.variance))
        self.mean += shift
        self.count.copy_(total)


class Normalizer(RunningMoments):
    """Standardizes named features, leaving flags as they are. An unknown value counts as the mean. The caller clips."""

    is_flag: Tensor

    def __init__(self, names: Sequence[str], floor: float = 1e-4) -> None:
        """`floor` is added to each variance, so that a feature that has barely moved does not explode when it does."""
        super().__init__(len(names))
        self.floor = floor
        self.register_buffer("is_flag", torch.tensor([name in FLAGS for name in names]))

    def forward(self, values: Tensor) -> Tensor:
        scale = (self.variance + self.floor).rsqrt().masked_fill(self.is_flag, 1)
        return (values - self.mean.masked_fill(self.is_flag, 0).float()).nan_to_num(0) * scale.float()
