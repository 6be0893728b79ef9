"""Working out how a user's model is called and judged, from one of its batches.

A loss that the user gives comes first, then the model's own. Cross-entropy is inferred only where there is one
reading; anything else is refused.
"""

import inspect
import logging
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.common.errors import EsperError
from esper.common.trees import tensors_in
from esper.growth.calls import LABEL_KEYS, logits_of
from esper.growth.hosts import let_gradients_through_rnns, requiring_grad, undisturbed
from esper.user.averaging import checked, size_of, watch
from esper.user.batches import IGNORED, Batch, BatchReader, Weighted, check_labels, is_text, signature_of

log = logging.getLogger(__name__)

_PASS_LOSS = "Pass `loss`, a function of the output and the targets"
_BROADCAST = "Using a target size"  # how torch's losses warn of it


def _call(model: nn.Module, inputs: Any, **more: Any) -> Any:
    if isinstance(inputs, Tensor):
        return model(inputs, **more)
    call = signature_of(inputs)
    return model(*call.args, **call.kwargs, **more)


@dataclass
class GivenLoss:
    function: Callable[..., Tensor]

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        output, targets = _call(model, batch[0]), batch[1]
        if isinstance(targets, Weighted) and self.takes_weights:
            return self.function(output, *targets)
        return self.function(output, targets)

    @cached_property
    def takes_weights(self) -> bool:
        try:
            parameters = inspect.signature(getattr(self.function, "forward", self.function)).parameters.values()
        except ValueError:  # a built-in with no signature
            return False
        # An optional `weight` is torch's name for the weights of the classes.
        names = ("weights", "sample_weight", "sample_weights")
        third = [
            each for each in list(parameters)[2:3] if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        ]
        return any(each.default is each.empty or each.name in names for each in third)


@dataclass
class OwnLoss:
    keyword: str | None  # under which the model takes the labels; None if they are among its inputs

    def __call__(self, model: nn.Module, batch: Batch) -> Any:
        return loss_in(_call(model, batch[0], **({self.keyword: batch[1]} if self.keyword else {})))


@dataclass
class CrossEntropy:
    """Of the one tensor in the output that can be class scores."""

    place: int  # among the output's tensors
    class_axis: int
    soft: bool  # the targets are distributions
    probabilities: dict[bool, bool]  # by `model.training`: whether the model has already applied a softmax

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        targets, weights = batch[1] if isinstance(batch[1], Weighted) else (batch[1], None)
        scores = tensors_in(logits_of(_call(model, batch[0])))[self.place]
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        if self.probabilities[model.training]:
            scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        rows = self._rows(scores)
        targets = self._rows(targets).to(rows.dtype) if self.soft else targets.flatten().long()
        if weights is None:
            return F.cross_entropy(rows, targets)
        weights = weights.reshape(len(weights), -1).expand(-1, len(rows) // len(weights)).flatten()
        weights = weights if self.soft else weights * (targets != IGNORED)
        return (F.cross_entropy(rows, targets, reduction="none") * weights).sum() / weights.sum()

    def _rows(self, scores: Tensor) -> Tensor:
        return scores if scores.ndim == 2 else scores.movedim(self.class_axis, -1).flatten(0, -2)


Objective = GivenLoss | OwnLoss | CrossEntropy


def loss_in(output: Any) -> Tensor | None:
    """What the output calls its loss, or else its only scalar."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    scalars = [tensor for tensor in tensors_in(output) if not tensor.ndim and tensor.is_floating_point()]
    return named if isinstance(named, Tensor) else scalars[0] if len(scalars) == 1 else None


def understand(
    model: nn.Module, example: Any, loss: Callable[..., Tensor] | None, every_batch: Callable[[], Iterable[Any]]
) -> tuple[BatchReader, Objective]:
    """The first reading on which `model`, a copy, runs forward and backward. Its lazy modules get their weights.

    `every_batch` is read only for text labels.
    """
    given = None if loss is None else GivenLoss(loss)
    literal = BatchReader.of(model, given is not None, given is None or given.takes_weights)
    readers = list(literal.alternatives(example))
    sorter = replace(literal, entries="dict")
    if is_text(_bare(sorter.split(example)[1])):
        found = {label for batch in every_batch() for label in _bare(sorter.split(batch)[1])}
        encoding = [replace(reader, labels=_label_order(model, found)) for reader in readers]
        readers = readers + encoding if given else encoding

    failures: list[tuple[Exception, Batch]] = []
    for reader in readers:
        try:
            batch = reader(example)
        except EsperError:
            raise
        except ValueError:  # there is no "only tensor"
            continue
        try:
            reader, objective = _try(model, reader, batch, given)
        except EsperError:
            raise
        except Exception as error:  # the user's code, which may raise anything
            failures.append((error, batch))
            continue
        if dropped := reader.split(example)[2]:
            log.warning("The model does not take %s, so it is left out of the batches.", ", ".join(map(repr, dropped)))
        if reader.cast != "float64":
            log.warning(
                "The model takes only %s inputs, so they are converted. Do the same when you call it.", reader.dtype
            )
        return reader, objective
    cause, batch = failures[0]
    shapes = ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in tensors_in(batch))
    hint = ""
    if given and isinstance(batch[1], Weighted):
        hint = " For sample weights, pass `loss(output, targets, weights)`."
    raise EsperError(
        f"The model or its loss fails on a batch of {shapes}: {type(cause).__name__}: {cause}{hint}"
    ) from cause


def _bare(targets: Any) -> Any:
    return targets.targets if isinstance(targets, Weighted) else targets


def _label_order(model: nn.Module, found: set[str]) -> tuple[str, ...]:
    """A Hugging Face model's own order, if it knows these labels; else the alphabet's."""
    own = getattr(getattr(model, "config", None), "id2label", None) or {}
    return tuple(own[code] for code in sorted(own)) if found <= set(own.values()) else tuple(sorted(found))


def _try(model: nn.Module, reader: BatchReader, batch: Batch, given: GivenLoss | None) -> tuple[BatchReader, Objective]:
    if any(map(nn.parameter.is_lazy, model.parameters())):
        with torch.no_grad():
            _call(model.eval(), batch[0])
    with undisturbed(model), requiring_grad(list(model.parameters()), True), warnings.catch_warnings():
        warnings.filterwarnings("error", _BROADCAST)  # the loss would compare every output with every target
        objective = given or _own_loss(model.eval(), reader, batch) or _cross_entropy(model, batch)
        with torch.no_grad():
            reduction = watch(lambda: objective(model.eval(), batch), size_of(batch))[1]
        with ExitStack() as hooks:
            for handle in let_gradients_through_rnns(model):
                hooks.enter_context(handle)
            loss = checked(objective(model.train(size_of(batch) > 1), batch))
        if not loss.requires_grad:
            raise EsperError("The loss has no gradient: it does not depend on the model's weights, or detaches them.")
        loss.backward()
        model.zero_grad()
    labels = _bare(batch[1])
    if isinstance(objective, CrossEntropy) and not objective.soft:
        with torch.no_grad(), undisturbed(model):
            scores = tensors_in(logits_of(_call(model.eval(), batch[0])))[objective.place]
        reader = replace(reader, classes=scores.shape[objective.class_axis])
    elif isinstance(objective, OwnLoss) and (seen := reduction.predictions) and _are_indices(labels):
        reader = replace(reader, classes=seen.scores.shape[1], ignored=seen.ignored)
    if reader.labels and reader.classes and len(reader.labels) > reader.classes:
        raise EsperError(f"There are {len(reader.labels)} labels, but the model's head has {reader.classes} outputs.")
    return reader, objective


def _are_indices(labels: Any) -> bool:
    return isinstance(labels, Tensor) and not labels.is_floating_point()


@torch.no_grad()
def _own_loss(model: nn.Module, reader: BatchReader, batch: Batch) -> OwnLoss | None:
    inputs, targets = batch
    if targets is None or reader.entries == "dict with labels":
        if OwnLoss(None)(model, batch) is not None:
            return OwnLoss(None)
        if targets is None:
            raise EsperError(f"The batches have no labels. Give (x, y) pairs, a key out of {LABEL_KEYS}, or `loss`.")
        return None
    free = [*reader.parameters][len(signature_of(inputs).args) :]
    named = next((name for name in LABEL_KEYS if name in free), None)
    if named is None and not reader.takes_any_keyword:
        return None
    objective = OwnLoss(named or "labels")
    try:
        loss = objective(model, (inputs, _bare(targets)))
    except TypeError:
        if named:
            raise
        return None  # a wrapper, around a model that takes no labels
    if loss is None or (not named and _ignores_labels(model, batch)):
        return None
    if isinstance(targets, Weighted):
        raise EsperError("The model's own loss cannot take sample weights. Pass `loss(output, targets, weights)`.")
    return objective


def _ignores_labels(model: nn.Module, batch: Batch) -> bool:
    """Then the scalar is something else, such as an auxiliary loss."""
    try:
        return loss_in(_call(model, batch[0])) is not None
    except (TypeError, ValueError, KeyError):  # it cannot run without them
        return False


def _cross_entropy(model: nn.Module, batch: Batch) -> CrossEntropy:
    inputs, targets = batch[0], _bare(batch[1])
    if not isinstance(targets, Tensor):
        raise EsperError(f"The targets are a {type(targets).__name__}, not one tensor of labels. {_PASS_LOSS}.")
    readings, probabilities = set(), {}
    for training in (False, True):  # a model may add a softmax, or more outputs, in only one mode
        output = logits_of(_call(model.train(training and size_of(batch) > 1), inputs))
        place, axis, soft = _only_reading(tensors_in(output), targets)
        scores = tensors_in(output)[place]
        if loss_in(output) is not None:
            raise EsperError(
                f"The model returns a scalar beside its scores, which may belong in the loss. {_PASS_LOSS}."
            )
        probabilities[training] = _is_distribution(scores, axis)
        if not probabilities[training] and _ends_in(scores, "SigmoidBackward", "SoftmaxBackward"):
            raise EsperError(f"The model ends in a sigmoid, or in a softmax over other than its classes. {_PASS_LOSS}.")
        readings.add((place, axis, soft))
    if len(readings) > 1:
        raise EsperError(f"The model returns other outputs in training than in eval mode. {_PASS_LOSS}.")
    if not soft:
        check_labels(targets, scores.shape[axis])
        if any(_are_copied(tokens, targets) for tokens in tensors_in(inputs)):
            raise EsperError(
                "The labels are the inputs, and the model returns no loss of its own, so it would learn to copy. "
                f"For a causal model, shift the labels by one. Or: {_PASS_LOSS}."
            )
    return CrossEntropy(place, axis, soft, probabilities)


def _are_copied(tokens: Tensor, labels: Tensor) -> bool:
    if tokens.shape != labels.shape or tokens.ndim < 2 or not _are_indices(tokens):
        return False
    scored = labels != IGNORED
    return tokens[scored].equal(labels[scored]) and len(tokens[scored].unique()) > 2


def _only_reading(outputs: list[Tensor], targets: Tensor) -> tuple[int, int, bool]:
    readings = []
    for place, scores in enumerate(outputs):
        for axis in {1, scores.ndim - 1} if scores.ndim > 1 and scores.is_floating_point() else ():
            others = scores.shape[:axis] + scores.shape[axis + 1 :]
            if scores.shape[axis] > 1 and targets.shape in (others, (others[0], 1, *others[1:]), (*others, 1)):
                readings.append((place, axis, False))
            elif scores.shape[axis] > 1 and targets.shape == scores.shape and _is_distribution(targets, axis):
                readings.append((place, axis, True))
    shapes = " and ".join(str(list(scores.shape)) for scores in outputs) or "no tensor"
    subject = f"An output of shape {shapes} with targets of shape {list(targets.shape)}"
    if not readings:
        raise EsperError(f"{subject} is not classification. {_PASS_LOSS}.")
    if len(readings) > 1:
        example = f"loss=lambda output, y: F.cross_entropy(output{f'[{readings[-1][0]}]' * (len(outputs) > 1)}, y)"
        raise EsperError(f"{subject} is ambiguous: the classes could be in several places. {_PASS_LOSS}: {example}.")
    return readings[0]


def _is_distribution(values: Tensor, axis: int) -> bool:
    return bool(values.min() >= 0 and (values.float().sum(axis) - 1).abs().max() < 0.02)


def _ends_in(scores: Tensor, *operations: str) -> bool:
    return scores.grad_fn is not None and scores.grad_fn.name().startswith(operations)
