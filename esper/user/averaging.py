"""Averaging a loss over batches, by watching how the loss itself was reduced.

A batch's loss may be a sum, or a mean over examples, tokens or weights. Only the right weight for each batch gives
the figure that one large batch would, and the calls that made the loss show that weight.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from esper.common.errors import EsperError
from esper.common.trees import tensors_in

_KEEPS_VALUE = {"to", "float", "double", "type", "clone", "detach", "contiguous", "squeeze", "mean", "sum"}
_DIVIDES = {"div", "idiv", "truediv", "itruediv", "true_divide"}


class _Evidence(IntEnum):
    """When terms are combined, the one whose reduction is surest speaks for the whole."""

    SUM = 0
    MEAN = 1
    QUOTIENT = 2
    LIBRARY_LOSS = 3


class Predictions(NamedTuple):
    scores: Tensor  # [example, class, ...]
    labels: Tensor
    ignored: int


@dataclass(frozen=True)
class Reduction:
    evidence: _Evidence
    count: float | Tensor | None  # what the loss is a mean over; None for a sum
    unit: str = "example"
    predictions: Predictions | None = None  # only of a loss that is nothing but an unweighted cross-entropy

    @property
    def classes(self) -> int:
        return self.predictions.scores.shape[1] if self.predictions else 0


def size_of(batch: Any) -> int:
    """The number of examples, by the first tensor."""
    if type(batch) in (tuple, list) and batch and isinstance(batch[0], Tensor) and batch[0].ndim:
        return batch[0].shape[0]  # the usual case, without the tree walk
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 1)


def checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        got = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise EsperError(f"The loss must return a scalar float tensor, such as the mean over the batch, not {got}.")
    return loss


def watch(compute: Callable[[], Tensor], examples: int) -> tuple[Tensor, Reduction]:
    """The loss, and how it was reduced. One that shows nothing is taken for a mean over the examples."""
    with _Watcher(examples) as watcher:
        loss = compute()
    return checked(loss), watcher.reduction_of(loss) or Reduction(_Evidence.SUM, examples)


class _Watcher(TorchFunctionMode):
    def __init__(self, examples: int) -> None:
        super().__init__()
        self._examples = examples
        self._reduced: dict[int, tuple[Tensor, Reduction]] = {}  # each is held, so that its id stays its own

    def reduction_of(self, value: Any) -> Reduction | None:
        return self._reduced[id(value)][1] if id(value) in self._reduced else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and args:
            name = getattr(func, "__name__", "").strip("_")
            found = (
                self._of_vector(name, args, result) if result.ndim else self._of_scalar(func, name, args, kwargs or {})
            )
            if found:
                self._reduced[id(result)] = result, found
        return result

    def _of_vector(self, name: str, args: Any, result: Tensor) -> Reduction | None:
        """Terms that have been reduced over the examples, and are yet to be added up."""
        if name == "mean" and args[0].shape == (self._examples, *result.shape) and result.shape[0] != self._examples:
            return Reduction(_Evidence.MEAN, self._examples)
        if not self._reduced:
            return None
        alike = args[0] if name == "stack" else [each for each in args if getattr(each, "shape", None) == result.shape]
        return self._strongest(alike)

    def _strongest(self, values: Any) -> Reduction | None:
        terms = [reduction for value in values if (reduction := self.reduction_of(value))]
        return replace(max(terms, key=lambda term: term.evidence), predictions=None) if terms else None

    def _of_scalar(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Reduction | None:
        first, known = args[0], self.reduction_of(args[0])
        if "reduction" in kwargs:
            return _of_library_loss(func, args, kwargs)
        if name == "sum" and not known and first.ndim:
            return Reduction(_Evidence.SUM, None)
        if name == "mean" and not known and first.ndim:
            return Reduction(_Evidence.MEAN, first.numel(), "example" if first.numel() == self._examples else "element")
        if name in _KEEPS_VALUE:
            return known
        if known and known.count is None and len(args) > 1:
            # A constant factor, such as a half, leaves a sum a sum.
            other = args[1]
            if name in _DIVIDES and (isinstance(other, Tensor) or other >= self._examples):
                return Reduction(_Evidence.QUOTIENT, other, "counted element")
            if name in ("mul", "rmul") and isinstance(other, float) and abs(other * self._examples - 1) < 1e-9:
                return Reduction(_Evidence.QUOTIENT, self._examples)
        return self._strongest(args)


def _of_library_loss(func: Any, args: Any, kwargs: dict[str, Any]) -> Reduction:
    """torch passes the options of `torch.nn.functional`'s losses by name."""
    scores, summed = args[0], kwargs["reduction"] == "sum"
    if func not in (F.cross_entropy, F.nll_loss) or scores.ndim < 2:
        by_element = kwargs["reduction"] == "mean" and func is not F.ctc_loss
        count = scores.numel() if by_element else len(args[1] if func is F.ctc_loss and args[1].ndim > 1 else scores)
        unit = "element" if by_element and not summed and scores.ndim and count > len(scores) else "example"
        return Reduction(_Evidence.LIBRARY_LOSS, None if summed else count, unit)
    soft, weight, ignored = args[1].ndim == scores.ndim, kwargs.get("weight"), kwargs.get("ignore_index", -100)
    labels = args[1].argmax(1) if soft else args[1]
    predictions = Predictions(scores, labels, ignored) if weight is None else None
    if summed:
        return Reduction(_Evidence.LIBRARY_LOSS, None, "example", predictions)
    scored = labels != ignored
    count = scored.sum() if weight is None or soft else weight[labels[scored]].sum()
    return Reduction(_Evidence.LIBRARY_LOSS, count, "label", predictions)


def totals(loss: Tensor, reduction: Reduction, examples: int, with_hits: bool = True) -> list[float]:
    """To be summed over batches: the loss times its weight, that weight, the right labels, and all labels."""
    value, weight = loss.item(), float(examples if reduction.count is None else reduction.count)
    if not weight:  # every label is ignored, and the mean over none is NaN
        return [0.0] * 4
    counts = [0.0, 0.0]
    if with_hits and reduction.predictions:
        scores, labels, ignored = reduction.predictions
        scored = labels != ignored
        counts = [float(((scores.argmax(1) == labels) & scored).sum()), float(scored.sum())]
    return [value if reduction.count is None else value * weight, weight, *counts]
