"""A user's data, as arrays, a Dataset or a DataLoader, behind one interface."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, SequentialSampler, TensorDataset, default_collate

from esper.common.errors import EsperError
from esper.common.randomness import generator
from esper.common.trees import tensors_in, tree_map
from esper.tasks.user_objective import LABEL_KEYS

log = logging.getLogger(__name__)


@dataclass
class Columns:
    """Tensors of one length, in any tuple or dict."""

    tree: Any

    def __len__(self) -> int:
        return len(tensors_in(self.tree)[0])

    def take(self, indices: Tensor) -> Any:
        if type(self.tree) is tuple and all(isinstance(column, Tensor) for column in self.tree):
            return tuple(column[indices.to(column.device)] for column in self.tree)
        return tree_map(lambda column: column[indices.to(column.device)], self.tree)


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


def open_source(data: Any, name: str, batch_size: int) -> Source:
    source: Source
    if isinstance(data, Iterator):
        raise EsperError(f"`{name}` can be read only once. Pass a DataLoader, a Dataset or tensors.")
    if type(data) is TensorDataset:
        data = tuple(data.tensors)
    if isinstance(data, list) and len(data) == 2 and all(isinstance(part, Tensor | np.ndarray) for part in data):
        data = tuple(data)
    if isinstance(data, tuple | Mapping | Tensor | np.ndarray):
        source = Columns(_as_tensors(data, name))
        lengths = sorted({len(column) for column in tensors_in(source.tree)})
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


def _as_tensors(data: Any, name: str) -> Any:
    if isinstance(data, Mapping):
        return {key: _as_tensors(value, name) for key, value in data.items()}
    if isinstance(data, tuple):
        return tuple(_as_tensors(part, name) for part in data)
    if isinstance(data, Tensor):
        return data.detach().long() if data.dtype in (torch.uint16, torch.uint32, torch.uint64) else data.detach()
    array = np.asarray(data)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise EsperError(
            f"`{name}` holds {array.dtype} values, which a model cannot take or produce. Encode them as numbers."
        )
    wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1  # torch can hardly compute with these
    return torch.from_numpy(np.require(array, np.int64 if wide_unsigned else array.dtype.newbyteorder("="), ["C", "W"]))


def first_batch(source: Source, name: str, batch_size: int) -> Any:
    if isinstance(source, Columns | Rows):
        return source.take(torch.arange(min(batch_size, len(source))))
    for batch in source:
        return batch
    raise EsperError(f"`{name}` is empty.")


def _like(loader: DataLoader[Any], sampler: Any) -> DataLoader[Any]:
    names = ("batch_size", "collate_fn", "num_workers", "pin_memory", "worker_init_fn", "persistent_workers")
    return DataLoader(loader.dataset, sampler=sampler, **{name: getattr(loader, name) for name in names})


def _is_plain_loader(source: Source) -> bool:
    return (
        type(source) is DataLoader and source.batch_size is not None and not isinstance(source.dataset, IterableDataset)
    )


def fair_sample(source: Any, limit: int | None) -> Any:
    """A loader over `limit` random examples. A prefix could hold a single class, so any other stream stays whole."""
    if limit is None or not _is_plain_loader(source) or len(indices := sorted(source.sampler)) <= limit:
        return source
    return _like(source, [indices[i] for i in torch.randperm(len(indices), generator=generator("monitor"))[:limit]])


def unsorted(source: Any, example: Any) -> Any:
    """A loader that walks through rows sorted by class would train on one class at a time, so it gets shuffled."""
    if not _is_plain_loader(source) or not isinstance(source.sampler, SequentialSampler):
        return source
    keyed = [example[key] for key in LABEL_KEYS if key in example] if isinstance(example, Mapping) else []
    labels = keyed[0] if keyed else example[-1] if isinstance(example, tuple | list) else None
    if not isinstance(labels, Tensor) or labels.is_floating_point() or not 8 <= len(labels) == labels.numel():
        return source
    steps = labels.flatten().long().diff()
    if (steps < 0).any() and (steps > 0).any():
        return source
    log.warning("The training rows come sorted by class, so they are shuffled.")
    return _like(source, torch.utils.data.RandomSampler(source.dataset))
