"""Working out how a user's model is called and judged, from one of its batches."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.common.errors import EsperError
from esper.common.trees import tensors_in, tree_map_only
from esper.growth.export import Signature
from esper.growth.sites import features_of
from esper.tasks.objectives import IGNORED, Batch, Classification, Objective

LABEL_KEYS = ("labels", "label", "y", "targets", "target")
Loss = Callable[[Any, Any], Tensor]


def signature_of(inputs: Any) -> Signature:
    if isinstance(inputs, dict):
        return Signature((), inputs)
    return Signature(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,))


class _UserObjective(Objective):
    def forward(self, host: nn.Module, batch: Batch) -> Any:
        call = signature_of(batch[0])
        return host(*call.args, **call.kwargs)

    def batch_size(self, batch: Batch) -> int:
        return len(batch[0] if isinstance(batch[0], Tensor) else tensors_in(batch[0])[0])


@dataclass
class UserClassification(_UserObjective, Classification):
    classes: int
    class_axis: int = -1
    shifted: bool = False  # position t predicts label t + 1, as in Hugging Face's causal models

    def _aligned(self, output: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = features_of(output)
        logits = logits if self.class_axis == -1 else logits.movedim(self.class_axis, -1)
        return (logits[:, :-1], targets[:, 1:]) if self.shifted else (logits, targets)

    def loss(self, output: Any, targets: Tensor) -> Tensor:
        return super().loss(*self._aligned(output, targets))

    def totals(self, output: Any, targets: Tensor) -> Tensor:
        return super().totals(*self._aligned(output, targets))


@dataclass
class UserLoss(_UserObjective):
    function: Loss

    def loss(self, output: Any, targets: Any) -> Tensor:
        return self.function(output, targets)

    def totals(self, output: Any, targets: Any) -> Tensor:
        loss, size = (
            self.loss(output, targets).float(),
            len(tensors_in(targets)[0]) if tensors_in(targets) else len(targets),
        )
        return torch.stack([loss * size, torch.zeros_like(loss), torch.full_like(loss, size)])


class ModelLoss(UserLoss):
    """For a model that takes `labels` and returns its `loss`, of some kind other than cross-entropy."""

    def __init__(self) -> None:
        super().__init__(lambda output, targets: output["loss"])

    def forward(self, host: nn.Module, batch: Batch) -> Any:
        call = signature_of(batch[0])
        return host(*call.args, **call.kwargs, labels=batch[1])


class BatchReader:
    """Splits the user's batches into inputs and targets, and checks them. No value is ever changed."""

    def __init__(self, host: nn.Module, example: Any, loss: Loss | None) -> None:
        """`host` must be a throwaway copy, on the device that training will use."""
        self._device = next(host.parameters()).device
        self._parameters = inspect.signature(host.forward).parameters
        self._narrow = False
        self.objective: Objective = UserLoss(loss) if loss else ModelLoss()
        self._has_loss = loss is not None
        inputs, targets = self(example)
        if any(t.dtype == torch.float64 for t in tensors_in((inputs, targets))):
            # NumPy's default type, which a float32 model cannot take.
            self._narrow = all(parameter.dtype != torch.float64 for parameter in host.parameters())
        batch = self(example)
        try:
            with torch.no_grad():
                if loss is None:
                    self.objective = self._infer(host.eval(), batch)
                value = self.objective(host.eval(), self(example))
        except EsperError:
            raise
        except Exception as error:  # the user's code, which may raise anything
            shapes = ", ".join(f"{t.dtype} {list(t.shape)}" for t in tensors_in(batch[0]))
            raise EsperError(
                f"The model or its loss fails on a batch of {shapes}: {type(error).__name__}: {error}. "
                "Your own model gets its data as it is, so convert it first if it needs that."
            ) from error
        if not isinstance(value, Tensor) or value.ndim:
            raise EsperError("The loss must return a scalar tensor: the mean over the batch.")

    def __call__(self, raw: Any) -> Batch:
        inputs, targets = self._split(raw)
        self.check((inputs, targets))
        if isinstance(self.objective, UserClassification):
            targets = targets.long()
            targets = targets[:, 0] if targets.shape[1:] == (1,) else targets

        def place(tensor: Tensor) -> Tensor:
            return tensor.to(self._device, torch.float32 if self._narrow and tensor.dtype == torch.float64 else None)

        if isinstance(inputs, Tensor) and isinstance(targets, Tensor):  # the usual case, without the tree walk
            return place(inputs), place(targets)
        moved: Batch = tree_map_only(Tensor, place, (inputs, targets))
        return moved

    def check(self, batch: Batch) -> None:
        for name, part in zip(("inputs", "targets"), batch, strict=True):
            for tensor in [part] if isinstance(part, Tensor) else tensors_in(part):
                # The sum is a cheap first look. Infinities may be meant, as in an attention mask.
                if tensor.is_floating_point() and tensor.sum().isnan() and tensor.isnan().any():
                    raise EsperError(f"The {name} contain NaN. Drop or fill in those rows.")
        if isinstance(self.objective, UserClassification):
            _check_labels(batch[1], self.objective.classes)

    def check_whole(self, raw: Any) -> None:
        self.check(self._split(raw))

    def _split(self, raw: Any) -> Batch:
        inputs: Any
        if isinstance(raw, Mapping):
            key = next((key for key in LABEL_KEYS if key in raw), None)
            inputs, targets = ({k: v for k, v in raw.items() if k != key}, dict(raw) if key is None else raw[key])
        elif isinstance(raw, tuple | list) and len(raw) > 1:
            key, inputs, targets = "", raw[0] if len(raw) == 2 else tuple(raw[:-1]), raw[-1]
        else:
            key, inputs = None, raw[0] if isinstance(raw, tuple | list) else raw
            targets = inputs
        if key is None and not self._has_loss:
            raise EsperError(f"The batches have no labels. Give (x, y) pairs, a key out of {LABEL_KEYS}, or `loss`.")
        return self._arguments(inputs) if isinstance(inputs, Mapping) else inputs, targets

    def _arguments(self, inputs: Mapping[str, Any]) -> Any:
        """The entries that `forward` names; failing that, all the tensors, as its one argument."""
        tensors = {key: value for key, value in inputs.items() if isinstance(value, Tensor)}
        if named := {key: value for key, value in tensors.items() if key in self._parameters}:
            return named
        kinds = {parameter.kind for parameter in self._parameters.values()}
        if kinds <= {inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL}:
            return tensors
        # A model that wants the dict itself says so by its argument's name, or by there being several entries.
        wants_dict = len(tensors) != 1 or next(iter(self._parameters)) in ("batch", "data", "features", "inputs")
        return (tensors,) if wants_dict else next(iter(tensors.values()))

    def _infer(self, host: nn.Module, batch: Batch) -> Objective:
        targets = batch[1]
        if not isinstance(targets, Tensor):
            raise EsperError(
                "The labels are not numbers, so the model's head cannot produce them. Encode them as 0, 1, ..."
            )
        takes_labels = "labels" in self._parameters
        if takes_labels and (targets.is_floating_point() or "decoder_input_ids" in self._parameters):
            return ModelLoss()
        logits = features_of(UserLoss(F.cross_entropy).forward(host, batch))
        candidates = [
            UserClassification(logits.shape[axis], axis)
            for axis in ((1, -1) if logits.ndim > 3 else (-1, 1))
            if logits.ndim > 1 and logits.shape[axis] > 1 and _without(logits.shape, axis) == _squeezed(targets, logits)
        ]
        if not candidates:
            if takes_labels:
                return ModelLoss()
            raise EsperError(
                f"An output of shape {list(logits.shape)} with targets of shape {list(targets.shape)} is not "
                "classification. Pass `loss`, a function of the output and the targets."
            )
        objective = candidates[0]
        _check_labels(targets, objective.classes)
        if not takes_labels:
            return objective
        # The model knows its own loss. Where that is a cross-entropy, accuracy can be measured too.
        labels = targets.long()
        own = ModelLoss().forward(host, (batch[0], labels))
        if not isinstance(own, Mapping) or "loss" not in own:
            return objective
        for option in [objective, *([UserClassification(objective.classes, shifted=True)] if labels.ndim == 2 else [])]:
            if torch.allclose(option.loss(logits, labels), own["loss"].float(), rtol=1e-5, atol=0):
                return option
        return ModelLoss()


def _without(shape: torch.Size, axis: int) -> list[int]:
    return [size for index, size in enumerate(shape) if index != axis % len(shape)]


def _squeezed(targets: Tensor, logits: Tensor) -> list[int]:
    """The targets' shape, less the axis that makes labels a column."""
    return list((targets.squeeze(1) if targets.ndim == logits.ndim else targets).shape)


def _check_labels(labels: Tensor, classes: int) -> None:
    whole = labels.long()
    if labels.is_floating_point() and not whole.to(labels.dtype).equal(labels):
        raise EsperError("The targets are not whole numbers, so this is not classification. Pass `loss`.")
    low, high = (int(bound) for bound in whole.aminmax())
    if low < 0:
        low = int(whole.masked_fill(whole == IGNORED, 0).min())
    if low < 0 or high >= classes:
        raise EsperError(
            f"The labels include {low if low < 0 else high}, but the model's head has {classes} outputs, for labels "
            f"0 to {classes - 1}. Renumber the labels, or resize the head."
        )
