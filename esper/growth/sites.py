"""A site is where a seed joins the host: at a module's output, at the input, or across the host's width."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor

from esper.common.trees import tree_flatten, tree_leaves, tree_unflatten


class Kind(StrEnum):
    FEATURE_MAP = "feature_map"  # [batch, width, *positions]
    TOKENS = "tokens"  # [batch, *positions, width]
    VECTOR = "vector"  # [batch, width]


class Mixing(StrEnum):
    """What a seed may read at one position without leaking the future, or padding, into it."""

    FREE = "free"
    CAUSAL = "causal"
    NONE = "none"


class Role(StrEnum):
    """A seed is a branch from one point of the forward pass to another, zero at first."""

    FEATURES = "features"  # from a module's output to itself
    INPUT = "input"  # from the first weight layer's input to itself
    WIDTH = "width"  # for each pair of consecutive weight layers, from the first's input to the second's output


@dataclass(frozen=True)
class Layer:
    """A linear layer or a convolution of the host."""

    name: str
    rank: int  # of a convolution; 0 for a linear layer
    inputs: int
    outputs: int
    geometry: str = "{}"  # a convolution's other arguments, as JSON


@dataclass(frozen=True, repr=False)
class Pair:
    first: Layer
    second: Layer
    between: tuple[tuple[str, str], ...]  # each operation's name, and its arguments as JSON
    shape: tuple[int, ...]  # of one example at the first layer's input

    def __repr__(self) -> str:
        return " → ".join([self.first.name, *(name for name, _ in self.between), self.second.name])


@dataclass(frozen=True)
class Site:
    """For the width, the kind and the sizes are those at the end of its middle pair, where the sensors read."""

    name: str
    kind: Kind
    width: int
    positions: tuple[int, ...]
    mixing: Mixing = Mixing.NONE  # a vector is FREE if its entries have an order
    depth: float = 0.5  # the share of the host's weight layers that run before it
    role: Role = Role.FEATURES
    layer: str = ""  # for the input: the layer that takes it
    # For the width:
    pairs: tuple[Pair, ...] = ()
    left_out: tuple[str, ...] = ()  # the other pairs, each with the reason
    host_parameters: int = 0

    @property
    def modules(self) -> list[str]:
        """Those of the host that it is wired to."""
        return [layer.name for pair in self.pairs for layer in (pair.first, pair.second)] or [self.layer or self.name]

    @property
    def watched_pair(self) -> int:
        return (len(self.pairs) - 1) // 2

    def renamed(self, rename: Callable[[str], str]) -> "Site":
        """The same site, in a host whose modules have other names."""

        def moved(layer: Layer) -> Layer:
            return replace(layer, name=rename(layer.name))

        if self.role is Role.WIDTH:
            return replace(
                self, pairs=tuple(replace(p, first=moved(p.first), second=moved(p.second)) for p in self.pairs)
            )
        return replace(self, layer=rename(self.layer)) if self.layer else replace(self, name=rename(self.name))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one example's features."""
        return (self.width, *self.positions) if self.kind is Kind.FEATURE_MAP else (*self.positions, self.width)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def canonical(self, features: Tensor) -> Tensor:
        """`[batch, width, position]`, whatever the kind."""
        channels_first = features if self.kind is Kind.FEATURE_MAP else features.movedim(-1, 1)
        return channels_first.reshape(*channels_first.shape[:2], -1)


def features_of(output: Any) -> Tensor:
    """A module's features: its output, or the first tensor of a tuple, dict or Hugging Face output; empty if none."""
    if isinstance(output, Tensor):
        return output
    return next((leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)), torch.empty(0))


def with_features(output: Any, features: Tensor) -> Any:
    """`output` with its features replaced."""
    if isinstance(output, Tensor):
        return features
    old = features_of(output)
    leaves, structure = tree_flatten(output)
    return tree_unflatten([features if leaf is old else leaf for leaf in leaves], structure)
