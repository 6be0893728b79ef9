"""Handling a host that belongs to someone else: looking inside it, running it without a trace, saving its state."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from esper.common.errors import EsperError
from esper.common.trees import tensors_in

COMPILED_CHILD = "_orig_mod"  # where `torch.compile` keeps the module that it wraps
_TORCHS = frozenset(vars(nn.Module()))  # the attributes that every module has
_TALLIES = (int, float, str, Tensor, np.ndarray, list, deque, type(None))
_MAX_TALLY = 2**20  # elements; anything larger is data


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
        copied = copy.deepcopy(model, memo)
    except (RuntimeError, TypeError) as error:
        raise EsperError(f"Esper needs a copy of this model, and copy.deepcopy fails on it: {error}") from error
    for module in copied.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # cuDNN wants them in one block, and `deepcopy` scatters them
    return copied


def avoid_nested_tensors(host: nn.Module) -> None:
    """With a padding mask, an encoder in eval mode would hand nested tensors to the seeds."""
    for module in host.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def let_gradients_through_rnns(host: nn.Module) -> list[RemovableHandle]:
    """cuDNN has no backward pass for an RNN in eval mode, so it runs in training mode without dropout instead."""
    dropouts: dict[nn.RNNBase, float] = {}

    def before(rnn: nn.RNNBase, inputs: Any) -> None:
        if not rnn.training and torch.is_grad_enabled():
            dropouts[rnn], rnn.dropout, rnn.training = rnn.dropout, 0.0, True

    def after(rnn: nn.RNNBase, inputs: Any, output: Any) -> None:
        if rnn in dropouts:
            rnn.dropout, rnn.training = dropouts.pop(rnn), False

    rnns = [module for module in host.modules() if isinstance(module, nn.RNNBase) and device_of(module).type == "cuda"]
    return [
        handle
        for rnn in rnns
        for handle in (rnn.register_forward_pre_hook(before), rnn.register_forward_hook(after, always_call=True))
    ]


def _stand_in(value: Any) -> Any:
    """A copy of whatever a pass may change in place: tallies, meters, metrics, and the containers that hold them."""
    if isinstance(value, nn.Parameter):  # even a frozen one: an RNN's list must hold the weights that cuDNN laid out
        return value
    if isinstance(value, Tensor):
        return value.clone() if not value.requires_grad and value.numel() <= _MAX_TALLY else value
    if isinstance(value, np.ndarray):
        return value.copy() if value.size <= _MAX_TALLY else value
    if type(value) in (dict, defaultdict, OrderedDict, Counter):
        copied = value.copy()
        for key in copied:
            copied[key] = _stand_in(copied[key])
        return copied
    if type(value) is list and len(value) <= 16:  # a longer one is data, or outputs that are only ever added to
        return [_stand_in(each) for each in value]
    if type(value) in (list, deque, set):
        return value.copy()
    if isinstance(value, nn.Module):  # one that the module tree does not hold
        return copy.deepcopy(value) if hasattr(value, "compute") else value
    fields = {} if callable(value) else getattr(value, "__dict__", {})
    if (
        fields
        and all(isinstance(each, _TALLIES) for each in fields.values())
        and (meter := copy.copy(value)) is not value
    ):
        vars(meter).update(_stand_in(fields))
        return meter
    return value


@contextmanager
def undisturbed(*models: nn.Module) -> Iterator[None]:
    """Afterwards, modes, buffers, attributes, kept outputs and torchmetrics states are as they were before."""
    saved = [(module, dict(vars(module))) for model in models for module in model.modules()]
    try:
        for module, attributes in saved:
            vars(module).update({name: _stand_in(value) for name, value in attributes.items() if name not in _TORCHS})
            vars(module).update(
                {name: attributes[name].copy() for name in _TORCHS if type(attributes.get(name)) is dict}
            )
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.clone())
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


def has_gradient_hook(weight: Tensor) -> bool:
    """Torch has no public way to ask, and a copy of the weight has none."""
    return any(getattr(weight, name, None) for name in ("_backward_hooks", "_post_accumulate_grad_hooks"))
