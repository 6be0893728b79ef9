"""Which rows each output of a convolution or a pool reads."""

from collections.abc import Sequence

import numpy as np

from esper.compiled.ops import Index

OUTSIDE = -1
Sizes = int | Sequence[int]


def per_axis(value: Sizes, rank: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * rank if len(values) == 1 else values


def sliding(index: Index, outputs: Sequence[int], kernel: Sizes, stride: Sizes, padding: Sizes, gap: Sizes) -> Index:
    """`[channel, *output position, entry]` from `[channel, *position]`, with OUTSIDE beyond the edges."""
    settings = zip(outputs, *(per_axis(each, len(outputs)) for each in (kernel, stride, padding, gap)), strict=True)
    reach = [step * np.arange(count)[:, None] + gap * np.arange(size) - pad for count, size, step, pad, gap in settings]
    return _gathered(index, reach)


def adaptive(index: Index, outputs: Sequence[int]) -> Index:
    """Likewise, for windows that share the positions out."""
    reach = []
    for length, count in zip(index.shape[1:], outputs, strict=True):
        starts, ends = np.arange(count) * length // count, -(-np.arange(1, count + 1) * length // count)
        places = starts[:, None] + np.arange((ends - starts).max())
        reach.append(np.where(places < ends[:, None], places, OUTSIDE))
    return _gathered(index, reach)


def _gathered(index: Index, reach: list[Index]) -> Index:
    rank = len(reach)
    windows = np.full((len(index), *(length + 1 for length in index.shape[1:])), OUTSIDE, np.int32)
    windows[(slice(None), *[slice(-1)] * rank)] = index
    for axis in range(rank, 0, -1):
        places = reach[axis - 1]
        windows = windows.take(np.where((places >= 0) & (places < index.shape[axis]), places, -1), axis)
    windows = windows.transpose(0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2))
    return windows.reshape(*windows.shape[: 1 + rank], -1)
