"""Refusing models and data that no Grower can take."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from esper.common.errors import EsperError
from esper.growth.hosts import unwrapped


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise EsperError(f"`model` must be an nn.Module, not a {type(model).__name__}.")
    if isinstance(unwrapped(model), torch.jit.ScriptModule):
        raise EsperError(
            "A TorchScript model cannot take seeds. Pass the module from before torch.jit.script or trace."
        )
    if not any(parameter.is_floating_point() for parameter in model.parameters()):
        raise EsperError("The model has no parameters, and so no usable site.")


def check_batches(val: Any) -> None:
    if isinstance(val, Iterator):
        raise EsperError("`val` can be read only once. Pass a DataLoader or a list of batches.")
    columns = isinstance(val, Mapping) or (isinstance(val, tuple) and any(isinstance(part, Tensor) for part in val))
    examples = isinstance(val, Tensor | Dataset) and not isinstance(val, IterableDataset)
    if columns or examples or not isinstance(val, Iterable):
        raise EsperError("`val` must yield batches. Pass a DataLoader, or a list of them such as [(x, y)].")
