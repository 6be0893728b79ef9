"""Following the host's learning-rate schedule, whoever sets it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass
class Schedule:
    optimizers: Sequence[torch.optim.Optimizer]
    peak: float = 0.0

    def factor(self) -> float:
        """Where the first optimizer's learning rate stands against its peak."""
        groups = [group for each in self.optimizers[:1] for group in each.param_groups if group.get("lr") is not None]
        now = max((float(group["lr"]) for group in groups), default=1.0)
        # During a warm-up the peak is still to come, and torch's schedulers note it in the groups.
        self.peak = max(self.peak, now, *(float(group.get("max_lr", group.get("initial_lr", 0))) for group in groups))
        return now / self.peak if self.peak else 1.0
