"""A site is a module of the host whose output a seed can change."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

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


@dataclass(frozen=True)
class Site:
    name: str
    kind: Kind
    width: int
    positions: tuple[int, ...]
    mixing: Mixing = Mixing.NONE
    depth: float = 0.5  # the share of the host's weight layers that run before it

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


def splice(host: nn.Module, site: Site, grow: Callable[[Tensor], Tensor]) -> list[RemovableHandle]:
    """Pass the site's features through `grow`, until the handles are removed.

    Only this function knows how a site is wired into a host: seeds in training, delivered seeds and probes all use it.
    """
    _make_compiled_code_see_hooks()
    return [host.get_submodule(site.name).register_forward_hook(_OutputHook(grow))]


@dataclass(eq=False)
class _OutputHook:
    """A class, not a closure, so that a copy of the host gets a copy of the seed."""

    grow: Callable[[Tensor], Tensor]

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        return with_features(output, self.grow(features_of(output)))


def _make_compiled_code_see_hooks() -> None:
    """By default `torch.compile` would run a grown model on the code that it compiled for an ungrown one."""
    config = import_module("torch._dynamo.config")  # the setting has no public home
    if config.skip_nnmodule_hook_guards:
        config.skip_nnmodule_hook_guards = False  # type: ignore[attr-defined]
        torch.compiler.reset()
