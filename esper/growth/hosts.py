"""Handling a host that belongs to someone else: looking inside it, running it without a trace, saving its state."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from esper.common.errors import EsperError
from esper.common.trees import tensors_in

COMPILED_CHILD = "_orig_mod"  # where `torch.compile` keeps the module that it wraps


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside any wrappers that only distribute or compile it."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif COMPILED_CHILD in (children := dict(model.named_children())):
            model = children[COMPILED_CHILD]
        else:
            return model


def device_of(host: nn.Module) -> torch.device:
    return next(host.parameters()).device


def usable_device(name: str | torch.device, setting: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:  # a build of torch without CUDA asserts
        raise EsperError(f"{setting}={name} cannot be used: {str(error).splitlines()[0].partition('. ')[0]}") from None


def copy_of(model: nn.Module, share: Collection[str] = ()) -> nn.Module:
    """The parameters named in `share` are not copied."""
    # `deepcopy` refuses a tensor with a history, such as a kept loss or the weight that `weight_norm` computes.
    held = [value for module in model.modules() for name, value in vars(module).items() if not name.startswith("__")]
    memo = {id(tensor): tensor.detach().clone() for tensor in tensors_in(held) if not tensor.is_leaf}
    memo |= {id(parameter): parameter for name, parameter in model.named_parameters() if name in share}
    try:
        return copy.deepcopy(model, memo)
    except (RuntimeError, TypeError) as error:
        raise EsperError(f"Esper needs a copy of this model, and copy.deepcopy fails on it: {error}") from error


def avoid_nested_tensors(host: nn.Module) -> None:
    """With a padding mask, an encoder in eval mode would hand nested tensors to the seeds."""
    for module in host.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


@contextmanager
def undisturbed(*models: nn.Module) -> Iterator[None]:
    """Afterwards, modes, buffers, attributes, kept outputs and torchmetrics states are as they were before."""
    saved = [(module, dict(vars(module))) for model in models for module in model.modules()]
    try:
        for module, attributes in saved:
            vars(module).update({k: v.copy() for k, v in attributes.items() if type(v) in (list, dict, defaultdict)})
            states: Any = module.metric_state if hasattr(type(module), "metric_state") else {}
            for name, value in [*module.named_buffers(recurse=False), *states.items()]:
                if isinstance(value, Tensor):
                    setattr(module, name, value.clone())
        yield
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)


@contextmanager
def requiring_grad(parameters: Collection[nn.Parameter], required: bool) -> Iterator[None]:
    changed = [each for each in parameters if each.is_floating_point() and each.requires_grad != required]
    for parameter in changed:
        parameter.requires_grad_(required)
    try:
        yield
    finally:
        for parameter in changed:
            parameter.requires_grad_(not required)


def frozen_names(host: nn.Module) -> set[str]:
    return {name for name, parameter in host.named_parameters() if not parameter.requires_grad}


def read_weights(module: nn.Module, skip: Collection[str] = (), device: str | None = None) -> dict[str, Tensor]:
    """Copies of the parameters and buffers."""
    named = chain(module.named_parameters(), module.named_buffers())
    return {name: tensor.detach().to(device, copy=True) for name, tensor in named if name not in skip}


@torch.no_grad()
def write_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    for name, parameter in module.named_parameters():
        if name in weights:
            parameter.copy_(weights[name])
    for name, buffer in module.named_buffers():
        if name in weights:  # a buffer may be a cache that has changed its size
            buffer.data = weights[name].to(buffer.device, copy=True)
