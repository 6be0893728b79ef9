"""Splitting the user's batches into the model's inputs and the targets. No value is ever changed."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from esper.common.errors import EsperError
from esper.common.trees import tensors_in, tree_map_only
from esper.growth.calls import LABEL_KEYS, Signature, parameters_of

Batch = tuple[Any, Any]  # the inputs, and the targets or None
IGNORED = -100  # torch's label for a position that is not scored
_WEIGHT_KEYS = ("sample_weight", "sample_weights", "weight", "weights")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Weighted(NamedTuple):
    targets: Any
    weights: Tensor


def signature_of(inputs: Any) -> Signature:
    if isinstance(inputs, dict):
        return Signature((), inputs)
    return Signature(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,))


def is_text(value: Any) -> bool:
    return isinstance(value, tuple | list) and bool(value) and all(isinstance(each, str) for each in value)


def narrowed(batch: Any) -> Any:
    """NumPy's default type is float64, which a float32 model cannot take."""
    return tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.dtype == torch.float64 else tensor, batch)


@dataclass(frozen=True)
class BatchReader:
    parameters: Mapping[str, inspect.Parameter]  # of `forward`
    device: torch.device
    dtype: torch.dtype  # the model's
    has_loss: bool  # whether the user gave one
    takes_weights: bool  # whether the loss can use sample weights
    # Which of several readings this is; see `alternatives`.
    entries: Literal["by name", "only tensor", "dict", "dict with labels"] = "by name"
    cast: Literal["float64", "floats", "numbers"] = "float64"  # the inputs that take the model's type
    cast_targets: bool = False
    labels: tuple[str, ...] | None = None  # the text label of each class
    classes: int | None = None  # of the head, once known
    ignored: int = IGNORED

    @classmethod
    def of(cls, model: nn.Module, has_loss: bool, takes_weights: bool) -> "BatchReader":
        like = next(weight for weight in model.parameters() if weight.is_floating_point())
        return cls(parameters_of(model), like.device, like.dtype, has_loss, takes_weights)

    def alternatives(self, example: Any) -> Iterator["BatchReader"]:
        """The readings to try on the model, the most literal first."""
        if isinstance(example, tuple | list) and not self.has_loss and self._might_end_in_weights(example):
            raise EsperError(
                "The batches are ambiguous: they could end in labels and sample weights, or in an optional input and "
                "labels. Give dicts, with the inputs by name, `labels`, and any `sample_weight`."
            )
        mapping = example[0] if isinstance(example, tuple | list) and len(example) <= 2 else example
        forms: list[Any] = ["by name"]
        required = [p.name for p in self.parameters.values() if p.kind in _POSITIONAL and p.default is p.empty]
        if isinstance(mapping, Mapping) and not (required and required[0] in mapping):
            named = not required and (self.takes_any_keyword or self.parameters.keys() & mapping.keys())
            forms = [*forms * bool(named), "only tensor", "dict", "dict with labels"]
        casts: tuple[Any, ...] = ("float64", "floats", "numbers")
        for cast, cast_targets, form in product(casts, (False, True)[: 1 + self.has_loss], forms):
            yield replace(self, entries=form, cast=cast, cast_targets=cast_targets)

    def _might_end_in_weights(self, batch: Sequence[Any]) -> bool:
        if not 2 < len(batch) <= 1 + self._positional_inputs:
            return False
        *_, labels, weights = batch
        filled = [*self.parameters.values()][: len(batch) - 1][-1]
        optional = filled.default is not filled.empty or filled.kind is filled.VAR_POSITIONAL
        per_example = isinstance(weights, Tensor) and weights.is_floating_point() and weights.ndim == 1
        return optional and per_example and (is_text(labels) or (isinstance(labels, Tensor) and labels.ndim == 1))

    @property
    def takes_any_keyword(self) -> bool:
        return any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values())

    def __call__(self, raw: Any) -> Batch:
        inputs, targets, _ = self.split(raw)
        self.check(inputs, targets)
        return self.place(inputs, targets)

    def unchecked(self, raw: Any) -> Batch:
        return self.place(*self.split(raw)[:2])

    def place(self, inputs: Any, targets: Any) -> Batch:
        def moved(tensor: Tensor, cast: bool) -> Tensor:
            if tensor.dtype == torch.float64 != self.dtype and not cast:
                return tensor.to(self.device, torch.float32)
            return tensor.to(self.device, self.dtype if cast else None)

        def place_input(tensor: Tensor) -> Tensor:
            return moved(tensor, self.cast == "numbers" or (self.cast == "floats" and tensor.is_floating_point()))

        def place_target(tensor: Tensor) -> Tensor:
            tensor = moved(tensor, self.cast_targets)
            return tensor if self.has_loss or tensor.is_floating_point() else tensor.long()

        if isinstance(inputs, Tensor) and isinstance(targets, Tensor):  # the usual case, without the tree walk
            return place_input(inputs), place_target(targets)
        return tree_map_only(Tensor, place_input, inputs), tree_map_only(Tensor, place_target, targets)

    def check(self, inputs: Any, targets: Any) -> None:
        for name, part in (("inputs", inputs), ("targets", targets)):
            for tensor in tensors_in(part):
                # The sum is a cheap first look. Infinities may be meant, as in an attention mask.
                if tensor.is_floating_point() and tensor.sum().isnan() and tensor.isnan().any():
                    raise EsperError(f"The {name} contain NaN. Drop or fill in those rows.")
        if isinstance(targets, Weighted):
            targets, weights = targets
            if not self.has_loss and not (
                isinstance(weights, Tensor) and weights.is_floating_point() and weights.min() >= 0
            ):
                raise EsperError(
                    "The batches have one more entry than the model takes, and it is not sample weights, which are "
                    "floats of at least 0. Leave it out, or pass `loss(output, targets, extra)`."
                )
        if self.classes is not None:
            check_labels(targets, self.classes, self.ignored)

    def split(self, raw: Any) -> tuple[Any, Any, list[str]]:
        """The inputs, the targets, and the keys of any entries that neither the model nor the loss gets."""
        weights, dropped = None, list[str]()
        if isinstance(raw, Mapping):
            key = next((key for key in LABEL_KEYS if key in raw), None)
            weight_key = next((key for key in self._weight_keys if key in raw), None)
            left_out = () if self.entries == "dict with labels" else (key, weight_key)
            inputs: Any = {name: value for name, value in raw.items() if name not in left_out}
            targets, weights = raw.get(key), raw.get(weight_key)
        elif isinstance(raw, tuple | list) and len(raw) > 1:
            if len(raw) - 1 > self._positional_inputs >= 1 or (len(raw) > 2 and self.has_loss and self.takes_weights):
                *raw, weights = raw
            inputs, targets = raw[0] if len(raw) == 2 else tuple(raw[:-1]), raw[-1]
        else:
            inputs, targets = raw[0] if isinstance(raw, tuple | list) else raw, None
        unlabelled = targets is None and self.has_loss
        if unlabelled:
            targets = dict(raw) if isinstance(raw, Mapping) else inputs
        if isinstance(inputs, Mapping):
            inputs, dropped = self._arguments(inputs)
        if self.labels is not None:
            targets = self._encoded(targets)
        return inputs, targets if weights is None else Weighted(targets, weights), [] if unlabelled else dropped

    @cached_property
    def _positional_inputs(self) -> float:
        if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in self.parameters.values()):
            return math.inf
        names = [name for name, parameter in self.parameters.items() if parameter.kind in _POSITIONAL]
        # A second argument called `y` may well be an input, but one called `labels` is not.
        return next((n for n, name in enumerate(names) if n and name in LABEL_KEYS and name != "y"), len(names))

    @cached_property
    def _weight_keys(self) -> list[str]:
        gets_all = self.takes_any_keyword or self.entries.startswith("dict")  # then a plain `weight` is an input
        keys = _WEIGHT_KEYS[:2] if gets_all else _WEIGHT_KEYS
        return [key for key in keys if key not in self.parameters and self.takes_weights]

    def _arguments(self, entries: Mapping[str, Any]) -> tuple[Any, list[str]]:
        if self.entries.startswith("dict"):
            return (dict(entries),), []
        if self.entries == "only tensor":
            (only,) = (name for name, value in entries.items() if isinstance(value, Tensor))
            return entries[only], [name for name in entries if name != only]
        wanted = {
            n: v for n, v in entries.items() if n in self.parameters or (self.takes_any_keyword and not is_text(v))
        }
        return wanted, [name for name in entries if name not in wanted]

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {label: code for code, label in enumerate(self.labels or ())}

    def _encoded(self, labels: Any) -> Tensor:
        try:
            return torch.tensor([self._codes[label] for label in labels])
        except KeyError as error:
            raise EsperError(f"The label {error} was not in the data when it was first read.") from None


def check_labels(labels: Tensor, classes: int, ignored: int = IGNORED) -> None:
    whole = labels.long()
    if labels.is_floating_point() and not whole.to(labels.dtype).equal(labels):
        raise EsperError("The targets are not whole numbers, so this is not classification. Pass `loss`.")
    low, high = (int(bound) for bound in whole.aminmax())
    if low < 0 or high >= classes:
        low, high = (int(bound) for bound in whole.masked_fill((whole == ignored) | (whole == IGNORED), 0).aminmax())
    if low < 0 or high >= classes:
        raise EsperError(
            f"The labels include {low if low < 0 else high}, but the model's head has {classes} outputs, for labels "
            f"0 to {classes - 1}. Renumber the labels, or resize the head."
        )
