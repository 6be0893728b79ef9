"""A task made of a user's own host and data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.common.randomness import seeded
from esper.common.trees import tensors_in
from esper.config.schema import GrowthConfig
from esper.growth.calls import Signature
from esper.growth.discovery import Trace
from esper.growth.mixing import with_mixing
from esper.growth.sites import Site
from esper.tasks.base import IndexedTask, Instance, Splits
from esper.tasks.objectives import Classification, Objective, Regression
from esper.user.averaging import size_of, totals, watch
from esper.user.batches import IGNORED, Batch, signature_of
from esper.user.checks import check_model
from esper.user.data import Columns, Rows, first_batch
from esper.user.feeds import ValidationFeed, checking
from esper.user.objective import CrossEntropy, understand


@dataclass
class Selection:
    """Some rows of a source, in a fixed order, read as checked batches."""

    source: Columns | Rows
    rows: Tensor
    read: Callable[[object], Batch]

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Tensor) -> Batch:
        return self.read(self.source.take(self.rows[indices.cpu()]))


@dataclass
class _Inferred(Objective):
    loss: Callable[[nn.Module, Batch], Tensor]
    has_accuracy: bool

    def __call__(self, host: nn.Module, batch: Batch) -> Tensor:
        loss, labels = self.loss(host, batch), batch[1]
        # The mean over no labels is NaN, which the governor would take for a divergence.
        return loss.where((labels != IGNORED).any(), 0) if self.has_accuracy and isinstance(labels, Tensor) else loss

    def totals(self, host: nn.Module, batch: Batch) -> Tensor:
        loss, reduction = watch(partial(self.loss, host, batch), size_of(batch))
        summed, weight, hits, _ = totals(loss, reduction, size_of(batch))
        return torch.tensor([summed, hits, weight], device=loss.device)


class _InferredRegression(_Inferred, Regression):
    pass


def _squared_error(output: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(output.reshape(targets.shape), targets.to(output.dtype))


@torch.no_grad()
def _objective(host: nn.Module, loss: Callable[..., Tensor], batch: Batch, source: Columns | Rows) -> Objective:
    """`Classification`, which the fast engines take, if it is a tensor of logits and a label each, none ignored."""
    inputs, targets = batch
    if isinstance(loss, CrossEntropy) and not any(loss.probabilities.values()) and isinstance(inputs, Tensor):
        labels = tensors_in(source.tree)[-1] if isinstance(source, Columns) else targets
        one_each = isinstance(targets, Tensor) and targets.ndim == 1 and not targets.is_floating_point()
        if one_each and not (labels.double() == IGNORED).any() and isinstance(host(inputs), Tensor):
            return Classification()
    return _Inferred(loss, watch(partial(loss, host, batch), size_of(batch))[1].predictions is not None)


class UserTask(IndexedTask):
    def __init__(
        self, config: GrowthConfig, make_host: Callable[[], nn.Module], source: Columns | Rows, rows: Sequence[Tensor]
    ) -> None:
        """`rows` are those of training, validation and test."""
        super().__init__(config)
        self._lazy_input: Signature | None = None
        self._make_host, size = make_host, config.env.batch_size
        check_model(host := self.build_host(Instance(0)))
        given = _squared_error if config.task.data.labels == "quantity" else None
        is_lazy = any(map(nn.parameter.is_lazy, host.parameters()))
        with seeded("first batch", device=self.device):
            example = first_batch(source, "the data", size)
            reader, loss = understand(host, example, given, lambda: ValidationFeed(source, lambda batch: batch, size))
            batch = reader(example)
            self.objective = _InferredRegression(loss, False) if given else _objective(host.eval(), loss, batch, source)
        self._lazy_input = signature_of(batch[0]) if is_lazy else None
        self._labels = reader.labels
        read = checking(reader, source)
        self._splits = Splits(*(Selection(source, part, read) for part in rows))

    def new_host(self, instance: Instance) -> nn.Module:
        host = self._make_host()
        if self._lazy_input is not None:
            with torch.no_grad():
                self._lazy_input.on(host.to(self.device).eval())
        return host

    def splits(self, instance: Instance) -> Splits:
        return self._splits

    def example_call(self) -> Signature:
        return signature_of(self.example_batch()[0])

    def metadata(self) -> dict[str, Any]:
        return {"labels": list(self._labels)} if self._labels else {}

    def with_mixing(self, host: nn.Module, trace: Trace, sites: list[Site]) -> list[Site]:
        return with_mixing(host, self.example_call(), trace, sites)
