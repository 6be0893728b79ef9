"""Deriving, from an ordinary module, one that runs many copies of it with different weights at once."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from esper.engines.stacked_layers import STACKED_FORMS, BatchNorm, MaxPool2d, StackedLayer, Unfusable


@dataclass(frozen=True)
class Part:
    """One tensor of a module, and its place in the vector that holds them all."""

    name: str
    shape: torch.Size
    offset: int
    learned: bool
    stacked_shape: tuple[int, ...]
    # BatchNorm wants float32 weights and statistics whatever the features' type.
    keeps_float32: bool

    @property
    def size(self) -> int:
        return self.shape.numel()


class Stacked:
    """A copy of `template` whose layers are replaced by their stacked forms. Its own `forward` runs as written."""

    def __init__(self, template: nn.Module, sites: Sequence[str] = ()) -> None:
        self.module = copy.deepcopy(template)
        self.parts: list[Part] = []
        self.size = 0
        self._slots: list[tuple[dict[str, Tensor], str]] = []
        if len(template.state_dict()) != len({id(t) for t in template.state_dict(keep_vars=True).values()}):
            raise Unfusable("it shares weights between layers")
        # A dense convolution that comes first serves all envs from one copy of their common input.
        first = next(layer for layer in template.modules() if type(layer) is not nn.Sequential)
        self.shares_input = type(first) in (nn.Conv1d, nn.Conv2d) and first.groups == 1
        for path, layer in list(self.module.named_modules()):
            if type(layer) in STACKED_FORMS:
                self._replace(path, layer)
            elif [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]:
                raise Unfusable(f"{type(layer).__name__} has no fused form")
        _pool_before_relu(self.module, sites)

    def _replace(self, path: str, layer: nn.Module) -> None:
        stacked: StackedLayer = STACKED_FORMS[type(layer)](layer)
        for name, tensor in layer.state_dict(keep_vars=True).items():
            if tensor.is_floating_point():
                shape, norm = stacked.shape(name, tensor.shape), isinstance(stacked, BatchNorm)
                full_name = f"{path}.{name}".lstrip(".")
                self.parts.append(Part(full_name, tensor.shape, self.size, tensor.requires_grad, shape, norm))
                self._slots.append((stacked.__dict__, name))
                self.size += tensor.numel()
        if path:
            self.module.set_submodule(path, stacked)
        else:
            self.module = stacked

    def bind(self, tensors: Iterable[Tensor]) -> None:
        """Use these stacked tensors, one for each part."""
        for (attributes, name), tensor in zip(self._slots, tensors, strict=True):
            attributes[name] = tensor

    def from_rows(self, rows: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """The tensors to bind for the vectors in `rows`, `[env, size]`."""
        return [
            rows[:, part.offset : part.offset + part.size]
            .to(torch.float32 if part.keeps_float32 else dtype)
            .reshape(part.stacked_shape)
            .contiguous()
            for part in self.parts
        ]

    def flatten(self, module: nn.Module) -> tuple[Tensor, Tensor]:
        """A module's vector, and which of its entries are padding.

        A kernel narrower than the template's sits in the middle of zeros, which is the same convolution.
        """
        state = module.state_dict()
        values = torch.zeros(self.size, device=next(iter(state.values())).device if state else None)
        padding = torch.ones_like(values, dtype=torch.bool)
        for part in self.parts:
            _window(values, part, state[part.name].shape).copy_(state[part.name])
            _window(padding, part, state[part.name].shape).fill_(False)
        return values, padding

    def unflatten(self, values: Tensor, module: nn.Module) -> None:
        state = module.state_dict()
        for part in self.parts:
            state[part.name].copy_(_window(values, part, state[part.name].shape))


def _pool_before_relu(module: nn.Module, sites: Sequence[str]) -> None:
    """The two commute, and the ReLU's work shrinks. Neighbours in a Sequential are swapped unless one is a site."""
    for path, layers in list(module.named_modules()):
        # `named_children` skips a layer that is listed twice, which would make strangers look like neighbours.
        if type(layers) is not nn.Sequential or len(names := [n for n, _ in layers.named_children()]) != len(layers):
            continue
        for first, second in pairwise(names):
            one, other = layers.get_submodule(first), layers.get_submodule(second)
            if not {f"{path}.{name}".lstrip(".") for name in (first, second)}.isdisjoint(sites):
                continue
            if type(one) is nn.ReLU and isinstance(other, MaxPool2d):
                layers.set_submodule(first, other)
                layers.set_submodule(second, one)


def _window(values: Tensor, part: Part, shape: Sequence[int]) -> Tensor:
    whole = values[part.offset : part.offset + part.size].view(part.shape)
    if shape == part.shape:
        return whole
    return whole[
        tuple(slice((full - size) // 2, (full + size) // 2) for full, size in zip(part.shape, shape, strict=True))
    ]
