"""The suite's hosts: each kind as a user would write it, at any width."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import nn

from esper.growth.catalog import count_parameters
from esper.tasks.hosts import CausalTransformer, mlp, pooled_cnn

MAX_WIDTH = 1024


@dataclass(frozen=True)
class Shape:
    kind: str
    depth: int
    width: int
    inputs: tuple[int, ...]  # of one example, before any flattening
    outputs: int

    def build(self) -> nn.Module:
        return KINDS[self.kind].build(self)

    @property
    def parameters(self) -> int:
        return _parameters(self)

    def resized(self, parameters: float) -> "Shape":
        """At the width that comes nearest to having that many parameters."""
        step = KINDS[self.kind].width_step
        widths = range(step, MAX_WIDTH, step)
        above = bisect_left(widths, parameters, key=lambda width: replace(self, width=width).parameters)
        near = (replace(self, width=width) for width in widths[max(above - 1, 0) : above + 1])
        return min(near, key=lambda shape: abs(shape.parameters - parameters))

    @property
    def sites(self) -> list[str]:
        """Best first."""
        if self.kind == "transformer":  # its input is tokens, so the embedding stands in for that slot
            return ["width", "embedding", "blocks.0", "blocks.0.attention", "blocks.0.mlp"]
        inside = "linear" if self.kind == "mlp" else "act"
        blocks = ["block1", "block2", f"block2.{inside}"] if self.depth == 2 else ["block2", "block1", "block3"]
        return ["width", "input", *blocks]


@cache
def _parameters(shape: Shape) -> int:
    with torch.device("meta"):
        return count_parameters(shape.build())


def _mlp(shape: Shape) -> nn.Module:
    return mlp(math.prod(shape.inputs), shape.outputs, shape.width, shape.depth)


def _cnn(shape: Shape, flat: bool) -> nn.Module:
    channels, *positions = shape.inputs
    widths = [shape.width, *[2 * shape.width] * (shape.depth - 1)]
    host = pooled_cnn(channels, shape.outputs, widths, rank=len(positions))
    if flat:
        del host.pool
        left = math.prod(math.ceil(size / 2**shape.depth) for size in positions)
        host.head = nn.Linear(widths[-1] * left, shape.outputs)
    return host


def _transformer(shape: Shape) -> nn.Module:
    return CausalTransformer(shape.outputs, shape.inputs[0], shape.width, shape.depth)


class Kind(NamedTuple):
    build: Callable[[Shape], nn.Module]
    widths: tuple[int, ...]  # from too small to ample
    depths: tuple[int, ...] = (2, 3)
    width_step: int = 1


KINDS = {
    "mlp": Kind(_mlp, (8, 16, 32, 64, 128)),
    "pooled_1d": Kind(partial(_cnn, flat=False), (2, 4, 8, 16)),
    "flat_1d": Kind(partial(_cnn, flat=True), (2, 4, 8, 16)),
    "pooled_2d": Kind(partial(_cnn, flat=False), (2, 4, 8, 16)),
    "flat_2d": Kind(partial(_cnn, flat=True), (2, 4, 8, 16)),
    "transformer": Kind(_transformer, (8, 16, 32), depths=(1, 2), width_step=2),  # it has two heads
}
