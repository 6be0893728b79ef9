"""What a controller sees. docs/observations.md gives each feature's formula."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from esper.engine.sensors import SENSORS
from esper.growth.sites import Kind, Site
from esper.lifecycle.actions import CHOICES, Op
from esper.lifecycle.masks import Masks
from esper.lifecycle.state import Stage, stage_one_hot
from esper.records import Record

if TYPE_CHECKING:
    from esper.env.episodes import Episodes

BOUND = 10.0
HISTORY = 5
# Each entry names one or more features and computes them, as [env(, slot)] or [env(, slot), feature].
Table = dict[tuple[str, ...], Callable[["Episodes"], Tensor]]


def _log_loss(loss: Tensor) -> Tensor:
    return loss.sign() * loss.abs().clamp(max=BOUND).log1p() / math.log(1 + BOUND)


def _points(change: Tensor) -> Tensor:
    return change.clamp(-BOUND, BOUND) / BOUND


def _recent(history: Tensor) -> Tensor:
    return F.pad(history, (HISTORY, 0))[:, -HISTORY:]


def _quality_change(e: Episodes) -> Tensor:
    return e.qualities[:, -1] - e.qualities[:, max(e.steps - 1, 0)]


def _stabilized(e: Episodes) -> Tensor:
    """The validation loss fell by under 3 % in each of the last three steps."""
    losses = e.losses[:, -4:]
    return (-losses.diff() < 0.03 * losses[:, :-1].abs()).all(1) & (e.steps >= 3)


def _of_sites(describe: Callable[[Site], list[float]]) -> Callable[[Episodes], Tensor]:
    return lambda e: torch.tensor([describe(site) for site in e.setup.sites]).expand(e.count, -1, -1)


_LAGS = range(HISTORY - 1, -1, -1)
_LAST_OPS = tuple(f"last_op_{op.name.lower()}" for op in Op)
_STAGES = tuple(f"stage_{stage.name.lower()}" for stage in Stage)
_KINDS = tuple(f"kind_{kind}" for kind in Kind)
_BLENDS = tuple(f"blend_{blend}" for blend in CHOICES["blend"])

_BASE: Table = {
    ("progress",): lambda e: torch.full((e.count,), e.steps / e.length),
    ("val_loss",): lambda e: _log_loss(e.now.loss),
    ("val_accuracy",): lambda e: e.now.quality / 100,
    tuple(f"loss_lag_{lag}" for lag in _LAGS): lambda e: _log_loss(_recent(e.losses)),
    tuple(f"accuracy_lag_{lag}" for lag in _LAGS): lambda e: _recent(e.qualities) / 100,
    ("share_training",): lambda e: (e.state.stage == Stage.TRAINING).float().mean(1),
    ("share_blending",): lambda e: (e.state.stage == Stage.BLENDING).float().mean(1),
    ("share_holding",): lambda e: (e.state.stage == Stage.HOLDING).float().mean(1),
    ("host_stabilized",): _stabilized,
    ("train_loss",): lambda e: _log_loss(e.now.train_loss),
    ("generalization_gap",): lambda e: _log_loss(e.now.loss) - _log_loss(e.now.train_loss),
    ("accuracy_change",): lambda e: _points(_quality_change(e)),
    ("best_accuracy",): lambda e: e.qualities.amax(1) / 100,
    ("steps_since_best",): lambda e: (e.steps - e.qualities.argmax(1)) / e.length,
    ("added_params",): lambda e: e.seed_parameters.sum(1) / e.host_parameters,
    ("budget_left",): lambda e: 1 - e.seed_parameters.sum(1) / e.budget.clamp(min=1),
    ("last_action_success",): lambda e: e.last_success,
    _LAST_OPS: lambda e: F.one_hot(e.last_op, len(Op)),
}
_SLOT: Table = {
    ("active",): lambda e: e.state.active,
    _STAGES: lambda e: stage_one_hot(e.state.stage),
    ("alpha",): lambda e: e.state.alpha,
    ("alpha_target",): lambda e: e.state.alpha_target,
    ("tempo",): lambda e: e.state.tempo / e.length,
    ("contribution",): lambda e: e.ledger.contribution / 100,
    ("contribution_change",): lambda e: _points(e.ledger.contribution_change),
    ("counterfactual_fresh",): lambda e: e.gamma**e.ledger.since_measured * e.state.measured,
    ("gradient_norm",): lambda e: e.now.gradient_norm.log1p(),
    ("gradient_health",): lambda e: e.ledger.health,
    ("gradient_health_prev",): lambda e: e.ledger.previous_health,
    ("has_vanishing",): lambda e: e.now.vanishing > 0,
    ("has_exploding",): lambda e: e.now.exploding > 0,
    ("epochs_in_stage_norm",): lambda e: e.ledger.stage_steps / e.length,
    ("alpha_stability_gradient",): lambda e: e.ledger.alpha_stability,
    ("blend_duration",): lambda e: e.ledger.blended_steps / e.length,
    ("alpha_contribution_corr",): lambda e: e.ledger.correlation,
    ("stage_efficiency",): lambda e: _points(e.ledger.stage_gain / e.ledger.stage_steps.clamp(min=1)),
    ("seed_lr",): lambda e: e.state.seed_lr / max(CHOICES["seed_lr"]),
    ("seed_convergence_rate",): lambda e: e.ledger.convergence,
    ("seed_params",): lambda e: e.seed_parameters / e.host_parameters[:, None],
}
_SITE: Table = {
    ("depth", "log_width", "log_positions", *_KINDS): _of_sites(
        lambda s: [s.depth, math.log10(s.width), math.log10(math.prod(s.positions)), *(s.kind is k for k in Kind)]
    ),
    tuple(SENSORS): lambda e: e.now.sensors,
    _BLENDS: lambda e: F.one_hot(e.state.blend, len(_BLENDS)) * e.state.active[..., None],
    ("dwell",): lambda e: e.state.dwell / max(CHOICES["dwell"]),
    ("seed_progress",): lambda e: (e.ledger.movement / e.setup.config.task.seed_lr).log1p(),
}
# The raw quantities that are clamped to ±BOUND on their way in.
CLAMPED: dict[str, Callable[[Episodes], Tensor]] = {
    "raw_val_loss": lambda e: e.now.loss,
    "raw_train_loss": lambda e: e.now.train_loss,
    "raw_accuracy_change": _quality_change,
}

BASE_FEATURES, SLOT_FEATURES, SITE_FEATURES = (
    tuple(name for names in table for name in names) for table in (_BASE, _SLOT, _SITE)
)
# These are 0 or 1 and need no scaling, which would blow a rare one up and wipe a constant one out.
FLAGS = frozenset(
    {"host_stabilized", "last_action_success", "active", "has_vanishing", "has_exploding"}
    | {*_LAST_OPS, *_STAGES, *_KINDS, *_BLENDS}
)


@dataclass
class Observation(Record):
    base: Tensor  # [env, feature], with the action feedback
    slots: Tensor  # [env, slot, feature], zero when inactive
    sites: Tensor  # [env, slot, feature]
    blueprint: Tensor  # [env, slot], -1 when inactive
    masks: Masks
    unclamped: Tensor  # [env, CLAMPED], for diagnostics only

    @property
    def features(self) -> Tensor:
        """`[env, 31 + 30 × slots]`."""
        return torch.cat([self.base, self.slots.flatten(-2)], -1)


def observe(episodes: Episodes) -> Observation:
    def compute(table: Table, rank: int) -> Tensor:
        columns = (feature(episodes) for feature in table.values())
        return torch.cat([c if c.ndim == rank else c[..., None] for c in columns], -1).float().nan_to_num(0, 0, 0)

    return Observation(
        base=compute(_BASE, 2),
        slots=compute(_SLOT, 3) * episodes.state.active[..., None],
        sites=compute(_SITE, 3),
        blueprint=episodes.state.blueprint,
        masks=episodes.masks,
        unclamped=torch.stack([raw(episodes) for raw in CLAMPED.values()], -1),
    )
