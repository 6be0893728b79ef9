"""The batches that `grow` trains and validates on. A step's batches follow from the random seed and its number."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import count, groupby, islice
from typing import Any

import torch
from torch import Tensor

from esper.common.errors import EsperError
from esper.common.randomness import generator, seeded_everywhere
from esper.common.trees import tensors_in
from esper.user.averaging import size_of
from esper.user.batches import BatchReader
from esper.user.data import Columns, Rows, Source, step_indices
from esper.user.loaders import fair_sample, is_plain_loader, one_pass, row_numbers, tensors_behind

Read = Callable[[Any], Any]


def checking(reader: BatchReader, source: Source) -> Read:
    """How to read the source's batches. Data in memory is checked now, and a stream as it is read."""
    if not isinstance(source, Columns):
        return reader
    row_size = 1 + sum(column[0].numel() for column in tensors_in(source.tree))
    for rows in torch.arange(len(source)).split(max(2**24 // row_size, 1)):
        reader.check(*reader.split(source.take(rows))[:2])
    return reader.unchecked


def _by_row(source: Source) -> Columns | Rows | None:
    """The data, if any of its rows can be read at will."""
    if isinstance(source, Columns | Rows):
        return source
    return None if (tensors := tensors_behind(source)) is None else Columns(tensors)


@dataclass
class ValidationFeed:
    """All of the source, or a random `limit` examples of it; the same ones on every pass."""

    source: Source
    read: Read
    batch_size: int
    limit: int | None = None

    @cached_property
    def _stream(self) -> Any:
        return fair_sample(self.source, self.limit) if self.limit else self.source

    @property
    def by_row(self) -> Columns | Rows | None:
        return _by_row(self.source)

    @property
    def is_whole(self) -> bool:
        if isinstance(self.source, Columns | Rows):
            return self.limit is None or len(self.source) <= self.limit
        return self._stream is self.source

    def __iter__(self) -> Iterator[Any]:
        if isinstance(source := self.source, Columns | Rows):
            order = torch.randperm(len(source), generator=generator("rows", "validation"))[: self.limit]
            yield from (self.read(source.take(rows)) for rows in order.split(self.batch_size))
        else:
            with one_pass(self._stream, "validation") as batches:
                yield from map(self.read, batches)


@dataclass
class TrainingFeed:
    source: Source
    read: Read
    batch_size: int
    batches_per_step: int | None  # None: a full pass
    random_seed: int
    position: tuple[int, int] = (0, 0)  # in an endless stream: the pass, and the batches read of it

    @cached_property
    def count(self) -> int:
        """Batches in a step. Only a stream of unknown length has to be read for this."""
        source: Any = self.source
        if self.batches_per_step:
            return self.batches_per_step
        if isinstance(source, Columns | Rows):
            return math.ceil(len(source) / self.batch_size)
        if is_plain_loader(source) and hasattr(source.sampler, "__len__"):
            lone = not source.drop_last and len(source) > 1 and len(source.sampler) % source.batch_size == 1
            return len(source) - lone
        with seeded_everywhere("count"):
            return sum(1 for _ in self._pass(0))

    def batches(self, step: int) -> Iterator[Any]:
        if isinstance(source := self.source, Columns | Rows):
            return (self.read(source.take(indices)) for indices in self._indices(step))
        return map(self.read if self.by_row is None else self.take, self._streamed(step))

    @cached_property
    def by_row(self) -> Columns | Rows | None:
        """A loader over tensors is asked only for the numbers of its rows."""
        return _by_row(self.source)

    def rows(self, step: int) -> list[Tensor]:
        """With `by_row`, in place of `batches`: `[batch, example]` for each run of batches of one size."""
        if self.by_row is self.source:
            return [self._indices(step)]
        return [torch.stack(list(run)) for _, run in groupby(self._streamed(step), size_of)]

    def take(self, rows: Tensor) -> Any:
        assert self.by_row is not None
        batch = self.by_row.take(rows)
        return self.read(batch if self.by_row is self.source else list(batch))  # as a loader would collate it

    def _indices(self, step: int) -> Tensor:
        rows = len(self._order)
        return self._order[step_indices(self.random_seed, step, rows, self.count, min(self.batch_size, rows))]

    def _streamed(self, step: int) -> Iterator[Any]:
        return self._pass(step) if self.batches_per_step is None else islice(self._endless, self.batches_per_step)

    def close(self) -> None:
        if "_endless" in vars(self):
            self._endless.close()

    @cached_property
    def _order(self) -> torch.Tensor:
        return torch.randperm(len(self.source), generator=generator("rows", "train"))  # type: ignore[arg-type]

    def _pass(self, number: int) -> Generator[Any, None, None]:
        source: Any = self.source if self.by_row is None else row_numbers(self.source)
        if hasattr(getattr(source, "sampler", None), "set_epoch"):
            source.sampler.set_epoch(number)
        largest = 0
        with one_pass(source, self.random_seed, number) as batches:
            for batch in batches:
                largest = max(largest, size := size_of(batch))
                if size > 1 or largest == 1:  # a leftover batch of one would break BatchNorm
                    yield batch
        if not largest:
            raise EsperError("`train` came up empty on a later pass. It must be readable again and again.")

    @cached_property
    def _endless(self) -> Generator[Any, None, None]:
        def stream() -> Generator[Any, None, None]:
            while True:
                number, skipped = self.position
                with closing(self._pass(number)) as batches:
                    for index in count():
                        # A pass spans steps, so each read has its own random stream, which a resumed run can repeat.
                        with seeded_everywhere(self.random_seed, "read", number, index):
                            batch = next(batches, None)
                        if batch is None:
                            break
                        if index >= skipped:
                            self.position = number, index + 1
                            yield batch
                self.position = number + 1, 0

        return stream()
