"""The user's `metric`: a torchmetrics `Metric`, or a function of outputs and targets with its direction."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from esper.common.errors import EsperError
from esper.common.trees import tensors_in, tree_map, tree_map_only
from esper.growth.calls import LABEL_KEYS
from esper.user.averaging import Predictions
from esper.user.ranks import Ranks

_MAX_KEPT_BYTES = 2**30
_USE_A_METRIC = "Pass a torchmetrics Metric, which needs only one batch at a time."


def targets_of(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return next((batch[key] for key in LABEL_KEYS if key in batch), batch)
    return batch[-1] if isinstance(batch, tuple | list) else batch


def as_the_loss_paired_them(outputs: Any, targets: Any, seen: Predictions | None) -> tuple[Any, Any]:
    """A causal model's loss shifts the labels by one. A metric on the unshifted ones would reward copying."""
    if seen is None or not isinstance(outputs, Tensor) or not isinstance(targets, Tensor) or targets.ndim != 2:
        return outputs, targets
    scores, labels = seen.scores.movedim(1, -1), seen.labels
    if outputs.shape[:-1] != targets.shape or labels.numel() % len(targets) or scores.shape[-1] != outputs.shape[-1]:
        return outputs, targets
    scores, labels = scores.reshape(len(targets), -1, scores.shape[-1]), labels.reshape(len(targets), -1)
    shifted = targets[:, 1:].to(labels)
    if labels[:, : shifted.shape[1]].equal(shifted) and not labels.equal(targets.to(labels)):
        return scores[:, : shifted.shape[1]], shifted
    return outputs, targets


class UserMetric:
    def __init__(self, metric: Any, ranks: Ranks) -> None:
        metric, direction = metric if isinstance(metric, tuple) and len(metric) == 2 else (metric, None)
        higher = {"max": True, "min": False}.get(str(direction), getattr(metric, "higher_is_better", None))
        if not callable(metric) or isinstance(metric, type) or higher is None or direction not in ("max", "min", None):
            raise EsperError(
                '`metric` must be a torchmetrics Metric, or come with its direction: metric=(function, "min") or "max".'
            )
        self._metric, self._ranks, self.higher_is_better = metric, ranks, bool(higher)
        self.name = getattr(metric, "__name__", type(metric).__name__).replace("<lambda>", "metric")

    def start(self, device: torch.device) -> Any:
        """Something with `update` and `compute`, for one pass. The user's own object is never touched."""
        if not hasattr(self._metric, "compute"):
            return _OnAllOutputs(self._metric, self._ranks)
        fresh = copy.deepcopy(self._metric).to(device)
        fresh.reset()
        if self._ranks.count == 1:
            fresh.distributed_available_fn = lambda: False
        return fresh

    def value(self, accumulated: Any) -> float:
        value = accumulated.compute()
        if isinstance(value, Mapping | tuple | list | None) or torch.as_tensor(value).numel() != 1:
            raise EsperError(f"The metric must give one number, and {self.name} gives {value!r:.80}.")
        return float(value)


class _OnAllOutputs:
    """Calls the function once, on everything: the mean of an RMSE or an AUC over batches would be another number."""

    def __init__(self, function: Callable[[Any, Any], Any], ranks: Ranks) -> None:
        self._function, self._ranks, self._bytes = function, ranks, 0
        self._batches: list[Any] = []

    def update(self, outputs: Any, targets: Any) -> None:
        self._batches.append(tree_map_only(Tensor, lambda tensor: tensor.cpu(), (outputs, targets)))
        self._bytes += sum(tensor.nbytes for tensor in tensors_in(self._batches[-1]))
        if self._bytes > _MAX_KEPT_BYTES:
            raise EsperError(f"A metric function gets all validation outputs, and these exceed 1 GiB. {_USE_A_METRIC}")

    def compute(self) -> Any:
        def join(*parts: Any) -> Any:
            if not isinstance(parts[0], Tensor):
                return parts[0]
            return torch.cat(parts) if parts[0].ndim else torch.stack(parts)

        try:
            outputs, targets = tree_map(join, *(batch for own in self._ranks.gathered(self._batches) for batch in own))
        except (RuntimeError, ValueError):
            raise EsperError(f"A metric function needs batches whose outputs can be joined. {_USE_A_METRIC}") from None
        return self._function(outputs, targets)
