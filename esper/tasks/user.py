"""A task made of a user's own model and data."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from esper.common.errors import EsperError
from esper.common.randomness import generator, seeded
from esper.common.trees import tensors_in, tree_map_only
from esper.config.schema import GrowthConfig
from esper.growth.discovery import Trace
from esper.growth.export import Signature
from esper.growth.mixing import probe_mixing
from esper.growth.sites import Site
from esper.tasks.base import IndexedTask, Instance, Split, Splits
from esper.tasks.objectives import Batch
from esper.tasks.user_data import Columns, Rows, Source, fair_sample, first_batch, unsorted
from esper.tasks.user_objective import BatchReader, Loss, signature_of


@dataclass
class Selection:
    """Some rows of a source, in a fixed order, read as checked batches."""

    source: Columns | Rows
    rows: Tensor
    read: Callable[[Any], Batch]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Tensor) -> Batch:
        return self.read(self.source.take(self.rows[indices.cpu()]))


class UserTask(IndexedTask):
    """Arrays and Datasets are read by index, as in any task. Loaders are streamed, and serve a single env."""

    def __init__(
        self,
        config: GrowthConfig,
        make_host: Callable[[], nn.Module],
        sources: dict[str, Source],
        loss: Loss | None = None,
        rows: dict[str, Tensor] | None = None,
    ) -> None:
        """`sources` has "train", "validation" and perhaps "test"; `rows` limits each to some of its rows."""
        super().__init__(config)
        self._make_host = make_host
        self.final_splits = ("validation", "test") if "test" in sources else ("validation",)
        host = self.build_host(Instance(0))
        if next(host.parameters(), None) is None:
            raise EsperError("The model has no parameters, and so no usable site.")
        with seeded("first batch", device=self.device):
            examples = {name: first_batch(source, name, config.env.batch_size) for name, source in sources.items()}
            self._read = BatchReader(host, examples["train"], loss)
        self.objective = self._read.objective
        self._example = self._read(examples["validation"])

        self._indexed: dict[str, Selection] = {}
        self._streams: dict[str, Iterable[Any]] = {}
        for name, source in sources.items():
            if isinstance(source, Columns):
                self._read.check_whole(source.tree)
            if isinstance(source, Columns | Rows):
                order = rows[name] if rows else torch.randperm(len(source), generator=generator("rows", name))
                self._indexed[name] = Selection(source, order, self._read)
            else:
                self._streams[name] = unsorted(source, examples[name]) if name == "train" else source
        if "validation" in self._streams:
            with seeded("monitor"):
                self._streams["monitor"] = fair_sample(sources["validation"], config.env.validation_examples)
        self._endless: Iterator[Batch] | None = None

    def new_host(self, instance: Instance) -> nn.Module:
        return self._make_host()

    def splits(self, instance: Instance) -> Splits:
        return Splits(*(self._indexed.get(name) for name in ("train", "validation", "test")))  # type: ignore[arg-type]

    def train_batches(self, instance: Instance, step: int) -> Iterator[Batch]:
        if "train" in self._indexed:
            return super().train_batches(instance, step)
        if self.config.env.batches_per_step is None:
            return self._one_pass()
        self._endless = self._endless or (batch for _ in iter(int, 1) for batch in self._one_pass())
        return islice(self._endless, self.config.env.batches_per_step)

    def _one_pass(self) -> Iterator[Batch]:
        largest = 0
        for batch in map(self._read, self._streams["train"]):
            size = self.objective.batch_size(batch)
            largest = max(largest, size)
            if size > 1 or largest == 1:  # a leftover batch of one would break BatchNorm
                yield batch
        if not largest:
            raise EsperError("`train` came up empty on a later pass. It must be readable again and again.")

    def eval_batches(self, instance: Instance, split: Split) -> Iterator[Batch]:
        if split in self._streams:
            return map(self._read, self._streams[split])
        return super().eval_batches(instance, split)

    def example_batch(self) -> Batch:
        return self._example

    def example_call(self) -> Signature:
        return signature_of(self._example[0])

    def with_mixing(self, host: nn.Module, trace: Trace, sites: list[Site]) -> list[Site]:
        inputs = self._example[0]
        tensors = tensors_in(inputs)
        positional = [site for site in trace.usable() if math.prod(site.positions) > 1]
        # A second input may be a mask or a length, whose effect these few examples need not show.
        if len(tensors) != 1 or not positional:
            return sites

        def forward(replacement: Tensor) -> Any:
            return self.objective.forward(host, (tree_map_only(Tensor, lambda _: replacement, inputs), None))

        verdicts = probe_mixing(host, forward, tensors[0], sites, positional[-1])
        return [replace(site, mixing=verdict) for site, verdict in zip(sites, verdicts, strict=True)]
