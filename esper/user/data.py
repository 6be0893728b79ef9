"""A user's data, as arrays, a Dataset or a DataLoader, behind one interface."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from esper.common.errors import EsperError
from esper.common.randomness import generator
from esper.common.trees import tree_leaves, tree_map
from esper.user.loaders import one_pass


@dataclass
class Columns:
    """Tensors, or arrays of strings, of one length, in any tuple or dict."""

    tree: Any

    def __len__(self) -> int:
        return len(tree_leaves(self.tree)[0])

    def take(self, indices: Tensor) -> Any:
        def rows(column: Any) -> Any:
            return (
                column.index_select(0, indices.to(column.device, non_blocking=column.is_cuda))
                if isinstance(column, Tensor)
                else column[indices.numpy()].tolist()
            )

        if type(self.tree) is tuple and all(isinstance(column, Tensor) for column in self.tree):
            return tuple(map(rows, self.tree))
        return tree_map(rows, self.tree)


@dataclass
class Rows:
    """A Dataset that is read one example at a time, and never held in memory."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, indices: Tensor) -> Any:
        try:
            return default_collate([self.dataset[index] for index in indices.tolist()])
        except RuntimeError as error:
            raise EsperError(
                f"The examples cannot be batched ({error}). Pass a DataLoader with a collate_fn."
            ) from error


Source = Columns | Rows | Iterable[Any]  # the last yields batches


def examples_in(source: Any) -> int | None:
    """None for a stream, whose length may count anything."""
    rows = source.dataset if isinstance(source, DataLoader) else source
    has_rows = isinstance(rows, Columns | Rows | Dataset) and not isinstance(rows, IterableDataset)
    return (len(rows) or None) if has_rows and isinstance(rows, Sized) else None


def open_source(data: Any, name: str, batch_size: int) -> Source:
    source: Source
    if isinstance(data, Iterator):
        raise EsperError(f"`{name}` can be read only once. Pass a DataLoader, a Dataset or tensors.")
    if type(data) is TensorDataset:
        data = tuple(data.tensors)
    if isinstance(data, list) and len(data) == 2 and all(isinstance(part, Tensor | np.ndarray) for part in data):
        data = tuple(data)
    if isinstance(data, list) and data and _might_be_a_batch(data[0]):
        raise EsperError(
            f"`{name}` is a list that could hold batches or examples. Pass DataLoader({name}, batch_size=None) for "
            f"the first, or DataLoader({name}, {batch_size}) for the second."
        )
    if isinstance(data, tuple | Mapping | Tensor | np.ndarray):
        source = Columns(_as_tensors(data, name))
        lengths = sorted({len(column) for column in tree_leaves(source.tree)})
        if len(lengths) != 1:
            raise EsperError(f"The arrays in `{name}` have different lengths: {lengths}.")
    elif isinstance(data, IterableDataset):
        source = DataLoader(data, batch_size)
    elif isinstance(data, Dataset) or (isinstance(data, Sized) and "__getitem__" in dir(data)):
        source = Rows(data)
    elif isinstance(data, Iterable):
        source = data
    else:
        raise EsperError(f"`{name}` is a {type(data).__name__}. Pass a DataLoader, a Dataset or (x, y) tensors.")
    if isinstance(source, Columns | Rows) and not len(source):
        raise EsperError(f"`{name}` is empty.")
    return source


def _might_be_a_batch(item: Any) -> bool:
    tensors = [
        leaf for leaf in tree_leaves(dict(item) if isinstance(item, Mapping) else item) if isinstance(leaf, Tensor)
    ]
    return len(tensors) > 1 and len({tensor.shape[:1] for tensor in tensors}) == 1 and any(t.ndim > 1 for t in tensors)


def _as_tensors(data: Any, name: str) -> Any:
    if isinstance(data, Mapping):
        return {key: _as_tensors(value, name) for key, value in data.items()}
    if isinstance(data, tuple):
        return tuple(_as_tensors(part, name) for part in data)
    if isinstance(data, Tensor):
        return data.detach().long() if data.dtype in (torch.uint16, torch.uint32, torch.uint64) else data.detach()
    array = np.asarray(data)
    if array.ndim == 1 and array.dtype.kind in "USO" and all(isinstance(each, str | bytes) for each in array):
        return np.array([each.decode() if isinstance(each, bytes) else each for each in array], str)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise EsperError(
            f"`{name}` holds {array.dtype} values, which a model cannot take or produce. Encode them as numbers."
        )
    wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1  # torch can hardly compute with these
    return torch.from_numpy(np.require(array, np.int64 if wide_unsigned else array.dtype.newbyteorder("="), ["C", "W"]))


def first_batch(source: Source, name: str, batch_size: int) -> Any:
    if isinstance(source, Columns | Rows):
        return source.take(torch.arange(min(batch_size, len(source))))
    with one_pass(source, "first batch") as batches:
        for batch in batches:
            return batch
    raise EsperError(f"`{name}` is empty.")


def step_indices(random_seed: int, step: int, rows: int, batches: int, size: int) -> Tensor:
    """`[batch, example]`, from one stream of reshuffled passes cut into whole batches: no batch is ever short."""
    count = batches * size
    first, offset = divmod(step * count, rows)
    passes = range(first, first + math.ceil((offset + count) / rows))
    shuffled = _shuffled if rows > _SHORT_PASS else _shuffled_short
    order = torch.cat([shuffled(random_seed, number, rows) for number in passes])
    return order[offset : offset + count].view(batches, size)


def _order(random_seed: int, number: int, size: int) -> Tensor:
    return torch.randperm(size, generator=generator(random_seed, "order", number))


# A pass spans steps, and in each step every instance takes its turn.
_SHORT_PASS = 2**16
_shuffled, _shuffled_short = lru_cache(2)(_order), lru_cache(256)(_order)
