"""How a host is run on a batch and judged."""

import math
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.user.averaging import size_of
from esper.user.batches import IGNORED, Batch


class Objective(ABC):
    has_accuracy = False

    @abstractmethod
    def __call__(self, host: nn.Module, batch: Batch) -> Tensor:
        """The mean loss over the batch."""

    @abstractmethod
    def totals(self, host: nn.Module, batch: Batch) -> Tensor:
        """The summed loss, the number of right answers, and the number of answers."""

    def in_training(self, host: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """The mean loss, and the share of right answers, or NaN where that does not come for free."""
        return self(host, batch), math.nan

    def batch_size(self, batch: Batch) -> int:
        return size_of(batch)


def _logits_and_labels(host: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    return host(batch[0]).flatten(0, -2).float(), batch[1].flatten()


class Classification(Objective):
    """Cross-entropy on logits `[..., class]`: one label for an example, or one for each token."""

    has_accuracy = True

    def __call__(self, host: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(*_logits_and_labels(host, batch))

    def in_training(self, host: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        logits, labels = _logits_and_labels(host, batch)
        right = logits.detach().max(-1).indices == labels
        return F.cross_entropy(logits, labels), right.sum() / (labels != IGNORED).sum()

    def totals(self, host: nn.Module, batch: Batch) -> Tensor:
        logits, labels = _logits_and_labels(host, batch)
        summed = F.cross_entropy(logits, labels, reduction="sum")
        return torch.stack([summed, (logits.max(-1).indices == labels).sum(), (labels != IGNORED).sum()])

    def batch_size(self, batch: Batch) -> int:
        return len(batch[1])


class Regression(Objective):
    """The mean squared error, with as many outputs as there are targets."""

    def __call__(self, host: nn.Module, batch: Batch) -> Tensor:
        return F.mse_loss(host(batch[0]).float().reshape(batch[1].shape), batch[1].float())

    def totals(self, host: nn.Module, batch: Batch) -> Tensor:
        loss, size = self(host, batch), len(batch[1])
        return torch.stack([loss * size, torch.zeros_like(loss), torch.full_like(loss, size)])
