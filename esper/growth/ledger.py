"""What an env remembers of its measurements."""

from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from esper.common.records import Record
from esper.common.settings import LifecycleConfig
from esper.growth.reports import Report
from esper.lifecycle.state import SlotState

_TINY = 1e-12


@dataclass
class Measurement(Record):
    """One step's report from the engine, summed up."""

    # [env]
    loss: Tensor
    quality: Tensor
    train_loss: Tensor
    train_variance: Tensor
    # [env, slot]
    contribution: Tensor
    gradient_norm: Tensor
    vanishing: Tensor  # the share of minibatches
    exploding: Tensor
    movement: Tensor
    sensors: Tensor  # [env, slot, sensor]

    @classmethod
    def of(cls, report: Report, quality: Tensor, config: LifecycleConfig) -> Self:
        """`quality` is `[env, 1 + slot]`, like the report's losses."""
        training, norms = report.training, report.training.seed_norms
        return cls(
            loss=report.validation.loss[:, 0],
            quality=quality[:, 0],
            train_loss=training.losses.mean(1),
            train_variance=training.losses.var(1, correction=0),
            contribution=(quality[:, :1] - quality[:, 1:]).nan_to_num(0, 0, 0),
            gradient_norm=norms.nan_to_num(config.exploding_norm).clamp(max=config.exploding_norm).mean(2),
            vanishing=(norms < config.vanishing_norm).float().mean(2),
            exploding=1 - (norms <= config.exploding_norm).float().mean(2),  # NaN counts
            movement=training.movement.nan_to_num(0, 0, 0),
            sensors=training.sensors,
        )


@dataclass
class SeedLedger(Record):
    """The history of each slot's present seed. Every field is `[env, slot]`."""

    contribution: Tensor
    contribution_change: Tensor
    measurements: Tensor
    since_measured: Tensor
    health: Tensor
    previous_health: Tensor
    alpha_stability: Tensor
    blended_steps: Tensor
    stage_steps: Tensor
    stage_gain: Tensor
    movement: Tensor
    convergence: Tensor
    # Welford's sums for the correlation of alpha with contribution
    mean_alpha: Tensor
    mean_contribution: Tensor
    alpha_spread: Tensor
    contribution_spread: Tensor
    covariance: Tensor

    @classmethod
    def new(cls, envs: int, slots: int) -> Self:
        ledger = cls(**{field.name: torch.zeros(envs, slots) for field in fields(cls)})
        ledger.health += 1
        return ledger

    @property
    def correlation(self) -> Tensor:
        return self.covariance / (self.alpha_spread * self.contribution_spread + _TINY).sqrt()

    def after(self, old: SlotState, new: SlotState, before: Measurement, now: Measurement) -> "SeedLedger":
        """The ledger after a step that went from `old` and `before` to `new` and `now`."""
        blended = new.blended
        is_probed = blended & new.live
        probed, contribution = is_probed.float(), torch.where(is_probed, now.contribution, self.contribution)
        measurements = self.measurements + probed
        alpha_gap = (new.alpha - self.mean_alpha) * probed
        contribution_gap = (contribution - self.mean_contribution) * probed
        share = measurements.clamp(min=1).reciprocal()
        rest = 1 - share

        alpha_change = new.alpha - old.alpha
        variance_change = _relative_change(before.train_variance, now.train_variance)[:, None]
        same_stage = (new.stage == old.stage).float()
        updated = SeedLedger(
            contribution=contribution,
            contribution_change=contribution - self.contribution,
            measurements=measurements,
            since_measured=(self.since_measured + 1) * ~is_probed,
            health=1 - now.vanishing - now.exploding,
            previous_health=self.health,
            alpha_stability=torch.where(
                alpha_change != 0, (variance_change / alpha_change).tanh(), self.alpha_stability
            ),
            blended_steps=self.blended_steps + blended,
            stage_steps=self.stage_steps * same_stage + 1,
            stage_gain=self.stage_gain * same_stage + (now.quality - before.quality)[:, None],
            movement=now.movement,
            convergence=-_relative_change(self.movement, now.movement) * (self.movement > 0),
            mean_alpha=self.mean_alpha + alpha_gap * share,
            mean_contribution=self.mean_contribution + contribution_gap * share,
            alpha_spread=self.alpha_spread + alpha_gap.square() * rest,
            contribution_spread=self.contribution_spread + contribution_gap.square() * rest,
            covariance=self.covariance + alpha_gap * contribution_gap * rest,
        )
        return SeedLedger(*torch.stack(list(vars(updated).values())).where(new.active, _NEW_LEDGER))


_NEW_LEDGER = torch.stack(list(vars(SeedLedger.new(1, 1)).values()))


def _relative_change(before: Tensor, now: Tensor) -> Tensor:
    return ((now - before) / (now + before + _TINY)).nan_to_num(0, 0, 0)
