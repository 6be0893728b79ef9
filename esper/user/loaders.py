"""Reading the user's DataLoaders without changing them."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    TensorDataset,
    default_collate,
)

from esper.common.randomness import derive_seed, generator

log = logging.getLogger(__name__)

_SETTINGS = (
    *("batch_size", "drop_last", "collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "generator", "prefetch_factor", "persistent_workers", "in_order"),
)


@contextmanager
def one_pass(source: Iterable[Any], *keys: int | str) -> Iterator[Iterator[Any]]:
    """An iterator whose order follows from `keys` and the global RNGs. The loader's own generators are put back."""
    if isinstance(source, DataLoader) and source.persistent_workers:
        # Kept workers would carry their random state from pass to pass, and from Esper's passes into the user's.
        source = copy.copy(source)
        vars(source)["persistent_workers"] = False
    holders = [
        source,
        getattr(source, "sampler", None),
        getattr(getattr(source, "batch_sampler", None), "sampler", None),
    ]
    found = {getattr(holder, "generator", None) for holder in holders}
    states = {each: each.get_state() for each in found if isinstance(each, torch.Generator)}
    try:
        for each in states:
            each.manual_seed(derive_seed(*keys))
        yield iter(source)
    finally:
        for each, state in states.items():
            each.set_state(state)


def is_plain_loader(source: Any) -> bool:
    return type(source) is DataLoader and bool(source.batch_size) and not isinstance(source.dataset, IterableDataset)


class _RowNumbers(Dataset[int]):
    def __init__(self, rows: int) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return self.rows

    def __getitems__(self, indices: list[int]) -> list[int]:
        return indices


def tensors_behind(source: Any) -> tuple[Tensor, ...] | None:
    """Those of a loader that does nothing but pick rows of tensors."""
    if is_plain_loader(source) and type(source.dataset) is TensorDataset and source.collate_fn is default_collate:
        return tuple(tensor.detach() for tensor in source.dataset.tensors)
    return None


def row_numbers(loader: Any) -> DataLoader[int]:
    """A loader that gives, for each of this one's batches, the numbers of its rows."""
    numbers: DataLoader[int] = copy.copy(loader)
    vars(numbers).update(dataset=_RowNumbers(len(loader.dataset)), collate_fn=_as_tensor, pin_memory=False)
    vars(numbers).update(num_workers=0, timeout=0, persistent_workers=False, prefetch_factor=None)
    return numbers


def _as_tensor(indices: list[int]) -> Tensor:
    return torch.from_numpy(np.array(indices, np.int64))


def _resampled(loader: DataLoader[Any], sampler: Any, **changes: Any) -> DataLoader[Any]:
    return DataLoader(loader.dataset, sampler=sampler, **{name: getattr(loader, name) for name in _SETTINGS} | changes)


def fair_sample(source: Any, limit: int) -> Any:
    """A loader over `limit` random examples. A prefix could hold a single class, so any other stream stays whole."""
    if not is_plain_loader(source):
        return source
    with one_pass(source.sampler, "monitor") as order:
        indices = sorted(order)
    if len(indices) <= limit:
        return source
    chosen = torch.randperm(len(indices), generator=generator("monitor"))[:limit]
    return _resampled(source, [indices[place] for place in chosen], drop_last=False)


def unsorted(source: Any, labels_of: Callable[[Any], Any]) -> Any:
    """A loader that walks through rows sorted by class would train on one class at a time, so it gets shuffled."""
    if not is_plain_loader(source) or not isinstance(source.sampler, SequentialSampler):
        return source
    runs: dict[Any, None] = {}
    with one_pass(source, "sorted") as batches:
        for labels in map(labels_of, batches):
            if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.shape[1:].numel() != 1:
                return source
            for label in labels.flatten().unique_consecutive().tolist():
                if label in runs and label != next(reversed(runs)):  # a class has come back
                    return source
                runs[label] = None
    if not 2 <= len(runs) <= len(source.dataset) // 2:
        return source
    log.warning("The training rows come sorted by class, so they are shuffled.")
    return _resampled(source, RandomSampler(source.dataset))
