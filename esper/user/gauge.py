"""A `Grower`'s measurement at the end of a step: validation, each seed's counterfactual, and the sensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from esper.growth.core import GrowerCore
from esper.growth.ledger import Measurement
from esper.growth.reports import Report, Validation
from esper.growth.sensors import SENSORS
from esper.user.averaging import size_of
from esper.user.sensing import sense
from esper.user.validation import Figures, Validator, inspecting


@dataclass
class Gauge:
    core: GrowerCore
    validator: Validator
    batch: Any  # for the sensors
    reentrant: bool
    train_batch_size: int
    always_senses: bool  # else only for the gate on isolated seeds
    shortcut: Callable[[GrowerCore, list[int], bool], list[Figures] | None] | None = None  # a faster validation

    @contextmanager
    def inspecting(self) -> Iterator[None]:
        """With rank 0's buffers."""
        seeds = [slot.seed for slot in self.core.slots if slot.seed is not None]
        self.validator.ranks.share_buffers(seeds)  # for good, as DDP does for the host's
        with inspecting(self.core.host, self.core.random_seed, *seeds):
            self.validator.ranks.share_buffers([self.core.host])
            yield

    def measure(self, probed: list[int], train_losses: Sequence[Tensor], is_entry: bool) -> tuple[Measurement, Figures]:
        core, validator, summed = self.core, self.validator, self.core.current.loss_is_summed
        figures = self.shortcut and self.shortcut(core, probed, validator.by_accuracy)
        examples, sensors = size_of(self.batch) if summed else 1, torch.zeros(len(core.slots), len(SENSORS))
        senses = self.always_senses or any(not slot.alpha for slot in core.planted)
        with self.inspecting() if senses or not figures else nullcontext():
            whole, *muted = figures or validator.measure([partial(core.muting, slot) for slot in (None, *probed)])
            if senses:
                sensors = sense(core, lambda: validator.loss(core.host, self.batch) / examples, self.reentrant)
        if is_entry:
            validator.entry = whole
        without = dict(zip(probed, muted, strict=True))
        columns = [whole, *(without.get(slot, whole) for slot in range(len(core.slots)))]
        points = torch.tensor([[validator.points(figures) for figures in columns]])
        validation = Validation(torch.tensor([[figures.loss for figures in columns]]), points, torch.zeros(1))

        losses = torch.tensor([whole.loss])  # for want of the training loss
        if train_losses:
            losses = torch.hstack(list(train_losses)).flatten().float() / (self.train_batch_size if summed else 1)
            # A batch with every label ignored has a NaN loss and does no harm; one that did shows in validation.
            losses = losses[losses.isfinite()] if losses.isfinite().any() else losses
        training = core.training_report(losses, sensors, examples=0)
        now = Measurement.of(Report(training[None], validation), points, core.settings.lifecycle)
        shared = {
            name: validator.ranks.mean(getattr(now, name)) for name in ("train_loss", "train_variance", "sensors")
        }
        return replace(now, **shared), whole
