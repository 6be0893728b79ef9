"""Measuring the user's model on validation data, without leaving a trace on it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from esper.common.errors import EsperError
from esper.common.randomness import seeded_everywhere
from esper.common.trees import tree_map_only
from esper.growth.calls import logits_of, only_call, watching_calls, wholes
from esper.growth.course import percent_fall
from esper.growth.hosts import device_of, undisturbed
from esper.user.averaging import Reduction, size_of, totals, watch
from esper.user.batches import Weighted
from esper.user.loaders import one_pass
from esper.user.metrics import UserMetric, as_the_loss_paired_them, targets_of
from esper.user.ranks import Ranks

Loss = Callable[[Any, Any], Tensor]  # of the model and a batch
FALL_IN_LOSS = "fall in loss (%)"


class Figures(NamedTuple):
    loss: float
    value: float | None  # the metric in its own units, or accuracy in points


@contextmanager
def inspecting(model: nn.Module, random_seed: int, *seeds: nn.Module) -> Iterator[None]:
    """Run the model in eval mode, so that its owner's training cannot tell."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        undisturbed(model, *seeds),
        seeded_everywhere(random_seed, "evaluate", device=device_of(model)),
        torch.compiler.set_stance("force_eager"),
    ):
        model.eval()
        yield


class Validator:
    entry: Figures  # of the model as it came; set by whoever measures it first
    reduction: Reduction  # of the first batch
    batch_size: int  # likewise

    def __init__(
        self, model: nn.Module, loss: Loss, batches: Iterable[Any], metric: Any, ranks: Ranks, use_accuracy: bool
    ) -> None:
        """With `use_accuracy` and no `metric`, a loss that is a plain cross-entropy is judged by accuracy."""
        self.model, self.loss, self.batches, self.ranks = model, loss, batches, ranks
        self.metric = None if metric is None else UserMetric(metric, ranks)
        self._use_accuracy = use_accuracy

    def first_batch(self) -> Any:
        """Call inside `inspecting`. It also shows what kind of loss this is."""
        with one_pass(self.batches, "validation") as batches:
            batch = next(batches, None)
        if batch is None:
            raise EsperError("`val` is empty.")
        self.batch_size = size_of(batch)
        try:
            self.reduction = watch(lambda: self.loss(self.model, batch), self.batch_size)[1]
        except EsperError:
            raise
        except Exception as error:  # the user's code, which may raise anything
            raise EsperError(
                f"The loss fails on the first validation batch: {type(error).__name__}: {error}"
            ) from error
        return batch

    @property
    def name(self) -> str:
        if self.metric:
            return self.metric.name
        return "accuracy" if self._use_accuracy and self.reduction.predictions else FALL_IN_LOSS

    @property
    def by_accuracy(self) -> bool:
        return self.metric is None and self.name != FALL_IN_LOSS

    @property
    def higher_is_better(self) -> bool:
        return self.metric is None or self.metric.higher_is_better

    def measure(self, variants: Sequence[Callable[[], AbstractContextManager[Any]]] = (nullcontext,)) -> list[Figures]:
        """Call inside `inspecting`. One pass over the data serves every variant of the model."""
        sums = [[0.0] * 4 for _ in variants]
        metrics = [self.metric.start(device_of(self.model)) if self.metric else None for _ in variants]
        by_accuracy = self.by_accuracy
        watched = wholes(self.model) if self.metric else []
        with one_pass(self.batches, "validation") as batches, watching_calls(self.model, watched) as calls:
            for batch in batches:
                size = size_of(batch)
                for column, variant in enumerate(variants):
                    with variant():
                        loss, reduction = watch(partial(self.loss, self.model, batch), size)
                    if self.reduction.count is None:  # in a short last batch, a halved sum could pass for a mean
                        reduction = replace(reduction, count=None)
                    parts = totals(loss, reduction, size, by_accuracy)
                    sums[column] = [total + part for total, part in zip(sums[column], parts, strict=True)]
                    if self.metric:
                        self._feed(metrics[column], calls, batch, reduction)
        figures = []
        for (total, weight, hits, labels), metric in zip(
            self.ranks.total(torch.tensor(sums, dtype=torch.float64)).tolist(), metrics, strict=True
        ):
            if not weight:
                raise EsperError("`val` came up empty, or every label in it is ignored. It is read at every step.")
            value = 100 * hits / max(labels, 1) if by_accuracy else None
            if self.metric:  # which may refuse the NaNs of a model that has diverged
                value = self.metric.value(metric) if math.isfinite(total) else math.nan
            figures.append(Figures(total / weight, value))
        return figures

    def _feed(self, metric: Any, calls: list[Any], batch: Any, reduction: Reduction) -> None:
        if (call := only_call(calls)) is None:
            raise EsperError("`metric` needs the model's outputs, so the loss must call the whole model exactly once.")
        calls.clear()
        outputs, targets = logits_of(call[1]), targets_of(batch)
        targets = targets.targets if isinstance(targets, Weighted) else targets
        outputs, targets = as_the_loss_paired_them(outputs, targets, reduction.predictions)
        if isinstance(outputs, Tensor) and outputs.is_floating_point() and outputs.isnan().any():
            return
        try:
            metric.update(outputs, tree_map_only(Tensor, lambda tensor: tensor.to(device_of(self.model)), targets))
        except EsperError:
            raise
        except Exception as error:  # the user's code
            raise EsperError(f"The metric fails on the outputs and targets: {type(error).__name__}: {error}") from error

    def quality(self, figures: Figures) -> float:
        """As it is reported."""
        return _fall(self.entry.loss, figures.loss) if figures.value is None else figures.value

    def points(self, figures: Figures) -> float:
        """On the scale of the rent: higher is better, and 100 is about the whole range."""
        if self.metric is None or figures.value is None or self.entry.value is None:
            return self.quality(figures)
        if not self.metric.higher_is_better:
            return _fall(self.entry.value, figures.value)
        return figures.value * (100 if self.entry.value <= 1 else 1)


def _fall(entry: float, now: float) -> float:
    if not entry:  # there is no share of nothing
        return -100 * now
    return percent_fall(*torch.tensor([entry, now], dtype=torch.float64)).item()
