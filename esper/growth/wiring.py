"""How a site is wired into a host. Seeds in training, delivered seeds and probes all go through `splice`.

The hooks are classes, not closures, so that a copy of the host gets a copy of the seed.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from esper.common.errors import EsperError
from esper.growth.sites import Role, Site, features_of, with_features


class Branch(NamedTuple):
    """One of a seed's several branches, and the tensor that it starts from."""

    number: int
    source: Tensor


Grow = Callable[..., Tensor]  # of the features and, if they are not their own source, a Branch


def uncompiled(function: Grow | Callable[..., None]) -> Any:
    """`torch.compile` steps out of its graph for it."""
    return torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function


def splice(host: nn.Module, site: Site, grow: Grow) -> list[RemovableHandle]:
    """Pass the site's features through `grow`, until the handles are removed.

    Whatever the order of planting, a layer's input is grown before a branch reads it, and branches join a layer's
    output before any seed there reads that.
    """
    _make_compiled_code_see_hooks()
    if site.role is Role.FEATURES:
        return [host.get_submodule(site.name).register_forward_hook(_OutputHook(grow))]
    if site.role is Role.INPUT:
        return [host.get_submodule(site.layer).register_forward_pre_hook(_InputHook(grow))]
    handles = []
    for number, pair in enumerate(site.pairs):
        source = _Source()
        handles.append(host.get_submodule(pair.first.name).register_forward_hook(source))
        second = host.get_submodule(pair.second.name)
        handles.append(second.register_forward_hook(_BranchHook(grow, number, source), prepend=True))
    return handles


@dataclass(eq=False)
class _InputHook:
    grow: Grow

    def __call__(self, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return self.grow(inputs[0]), *inputs[1:]


class _Source:
    """Holds the first layer's input until the second has run. Threads that share the model each have their own."""

    def __init__(self) -> None:
        self._held = threading.local()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Source, ()

    def __call__(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        uncompiled(self._hold)(inputs[0])

    def _hold(self, tensor: Tensor | None) -> None:
        self._held.tensor = tensor

    def take(self, training: bool) -> Tensor:
        tensor: Tensor | None = getattr(self._held, "tensor", None)
        if tensor is None:
            raise EsperError("A widened layer ran without the layer before it, whose input its new units need.")
        # In training, a gradient checkpoint may run the second layer again without the first.
        self._hold(tensor.detach().requires_grad_(tensor.requires_grad) if training else None)
        return tensor


@dataclass(eq=False)
class _BranchHook:
    grow: Grow
    number: int
    source: _Source

    def __call__(self, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        source: Tensor = uncompiled(self.source.take)(module.training)
        return self.grow(output, Branch(self.number, source))


@dataclass(eq=False)
class _OutputHook:
    grow: Grow

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        return with_features(output, self.grow(features_of(output)))


def _make_compiled_code_see_hooks() -> None:
    """By default `torch.compile` would run a grown model on the code that it compiled for an ungrown one."""
    config = import_module("torch._dynamo.config")  # the setting has no public home
    if config.skip_nnmodule_hook_guards:
        config.skip_nnmodule_hook_guards = False  # type: ignore[attr-defined]
        torch.compiler.reset()
