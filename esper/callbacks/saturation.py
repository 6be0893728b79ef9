"""Watching how often each clamp bites."""

import logging
from typing import Any

import torch
from lightning import Callback, Trainer
from pydantic import validate_call
from torch import Tensor

from esper.common.settings import Share
from esper.env.rollout import Rollout
from esper.growth.features import BOUND, CLAMPED, FLAGS

log = logging.getLogger(__name__)


class ClampingSaturation(Callback):
    """For each clamped quantity, the share of its raw values at the lower bound and at the upper."""

    @validate_call
    def __init__(self, warn_above: Share) -> None:
        self.warn_above = warn_above
        self._warned: set[str] = set()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, rollout: Rollout, batch_idx: int) -> None:
        inputs, names = outputs["inputs"], module.policy.spec.features
        groups: list[tuple[list[str], Tensor]] = [
            (list(CLAMPED), rollout.features.unclamped),
            (names["base"], inputs.base),
            (names["slots"], inputs.slots[rollout.features.blueprint >= 0]),
            (names["sites"], inputs.sites),
            (names.get("task", []), inputs.task),
        ]
        for features, raw in groups:
            raw = raw.flatten(0, -2)
            counts = module.total(
                torch.stack([raw <= -BOUND, raw >= BOUND, torch.ones_like(raw, dtype=torch.bool)]).sum(1)
            )
            for bound, shares in zip(("lower", "upper"), (counts[:2] / counts[2].clamp(min=1)).tolist(), strict=True):
                for feature, share in zip(features, shares, strict=True):
                    if feature not in FLAGS:
                        module.metrics[f"saturation/{feature}_{bound}"] = share
                        self._warn_once(feature, bound, share)

    def _warn_once(self, feature: str, bound: str, share: float) -> None:
        if share > self.warn_above and feature + bound not in self._warned:
            self._warned.add(feature + bound)
            log.warning("%s is at its %s bound in %.0f %% of observations.", feature, bound, 100 * share)
