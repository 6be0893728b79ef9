"""How a host is run on a batch and judged."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = tuple[Any, Any]  # inputs and targets
IGNORED = -100  # torch's label for a position that is not scored


class Objective(ABC):
    has_accuracy = False

    def forward(self, host: nn.Module, batch: Batch) -> Any:
        return host(batch[0])

    @abstractmethod
    def loss(self, output: Any, targets: Any) -> Tensor:
        """The mean over the batch."""

    @abstractmethod
    def totals(self, output: Any, targets: Any) -> Tensor:
        """The summed loss, the number of right answers, and the number of answers."""

    @abstractmethod
    def batch_size(self, batch: Batch) -> int: ...

    def __call__(self, host: nn.Module, batch: Batch) -> Tensor:
        return self.loss(self.forward(host, batch), batch[1])


class Classification(Objective):
    """Cross-entropy on logits `[..., class]`: one label for an example, or one for each token."""

    has_accuracy = True

    def loss(self, output: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(output.flatten(0, -2).float(), targets.flatten())

    def totals(self, output: Tensor, targets: Tensor) -> Tensor:
        logits, labels = output.flatten(0, -2).float(), targets.flatten()
        summed = F.cross_entropy(logits, labels, reduction="sum")
        return torch.stack([summed, (logits.max(-1).indices == labels).sum(), (labels != IGNORED).sum()])

    def batch_size(self, batch: Batch) -> int:
        return len(batch[1])
