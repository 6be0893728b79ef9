"""The features that a policy reads. docs/observations.md gives each feature's formula."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from esper.common.records import Record
from esper.growth.course import Course
from esper.growth.sensors import SENSORS
from esper.growth.sites import Kind, Site
from esper.lifecycle.actions import CHOICES, Op
from esper.lifecycle.masks import Masks
from esper.lifecycle.state import Stage, stage_one_hot

BOUND = 10.0
HISTORY = 5
# Each entry names one or more features and computes them, as [env(, slot)] or [env(, slot), feature].
Table = dict[tuple[str, ...], Callable[[Course], Tensor]]


def _log_loss(loss: Tensor) -> Tensor:
    return loss.sign() * loss.abs().clamp(max=BOUND).log1p() / math.log(1 + BOUND)


def _points(change: Tensor) -> Tensor:
    return change.clamp(-BOUND, BOUND) / BOUND


def _recent(history: Tensor) -> Tensor:
    return F.pad(history, (HISTORY, 0))[:, -HISTORY:]


def _quality_change(c: Course) -> Tensor:
    return c.qualities[:, -1] - c.qualities[:, max(c.steps - 1, 0)]


def _stabilized(c: Course) -> Tensor:
    """The validation loss fell by under 3 % in each of the last three steps."""
    losses = c.losses[:, -4:]
    return (-losses.diff() < 0.03 * losses[:, :-1].abs()).all(1) & (c.steps >= 3)


def _above_chance(c: Course) -> Tensor:
    chance = (100 / c.facts.classes.clamp(min=2)) * (c.facts.classes > 0)
    return ((c.now.quality - chance) / (100 - chance)).clamp(min=-1)


def _log_error(quality: Tensor) -> Tensor:
    return (100 - quality).clamp(0.3, 200).log10()


def _log_ratio(loss: Tensor, other: Tensor) -> Tensor:
    return (loss.abs() / other.abs()).log10().clamp(-3, 1)


def _of_sites(describe: Callable[[Site], list[float]]) -> Callable[[Course], Tensor]:
    described = lru_cache(1024)(lambda catalog: torch.tensor([describe(site) for site in catalog.sites]))
    return lambda c: torch.stack([described(catalog) for catalog in c.catalogs])


_LAGS = range(HISTORY - 1, -1, -1)
_LAST_OPS = tuple(f"last_op_{op.name.lower()}" for op in Op)
_STAGES = tuple(f"stage_{stage.name.lower()}" for stage in Stage)
_KINDS = tuple(f"kind_{kind}" for kind in Kind)
_BLENDS = tuple(f"blend_{blend}" for blend in CHOICES["blend"])

_BASE: Table = {
    ("progress",): lambda c: torch.full((c.count,), c.steps / c.length),
    ("val_loss",): lambda c: _log_loss(c.now.loss),
    ("val_accuracy",): lambda c: c.now.quality / 100,
    tuple(f"loss_lag_{lag}" for lag in _LAGS): lambda c: _log_loss(_recent(c.losses)),
    tuple(f"accuracy_lag_{lag}" for lag in _LAGS): lambda c: _recent(c.qualities) / 100,
    ("share_training",): lambda c: (c.state.stage == Stage.TRAINING).float().mean(1),
    ("share_blending",): lambda c: (c.state.stage == Stage.BLENDING).float().mean(1),
    ("share_holding",): lambda c: (c.state.stage == Stage.HOLDING).float().mean(1),
    ("host_stabilized",): _stabilized,
    ("train_loss",): lambda c: _log_loss(c.now.train_loss),
    ("generalization_gap",): lambda c: _log_loss(c.now.loss) - _log_loss(c.now.train_loss),
    ("accuracy_change",): lambda c: _points(_quality_change(c)),
    ("best_accuracy",): lambda c: c.qualities.amax(1) / 100,
    ("steps_since_best",): lambda c: (c.steps - c.qualities.argmax(1)) / c.length,
    ("added_params",): lambda c: c.seed_parameters.sum(1) / c.facts.parameters,
    ("budget_left",): lambda c: 1 - c.seed_parameters.sum(1) / c.facts.budget.clamp(min=1),
    ("last_action_success",): lambda c: c.last_success,
    _LAST_OPS: lambda c: F.one_hot(c.last_op, len(Op)),
}
_SLOT: Table = {
    ("active",): lambda c: c.state.active,
    _STAGES: lambda c: stage_one_hot(c.state.stage),
    ("alpha",): lambda c: c.state.alpha,
    ("alpha_target",): lambda c: c.state.alpha_target,
    ("tempo",): lambda c: c.state.tempo / c.length,
    ("contribution",): lambda c: c.ledger.contribution / 100,
    ("contribution_change",): lambda c: _points(c.ledger.contribution_change),
    ("counterfactual_fresh",): lambda c: c.settings.gamma**c.ledger.since_measured * c.state.measured,
    ("gradient_norm",): lambda c: c.now.gradient_norm.log1p(),
    ("gradient_health",): lambda c: c.ledger.health,
    ("gradient_health_prev",): lambda c: c.ledger.previous_health,
    ("has_vanishing",): lambda c: c.now.vanishing > 0,
    ("has_exploding",): lambda c: c.now.exploding > 0,
    ("epochs_in_stage_norm",): lambda c: c.ledger.stage_steps / c.length,
    ("alpha_stability_gradient",): lambda c: c.ledger.alpha_stability,
    ("blend_duration",): lambda c: c.ledger.blended_steps / c.length,
    ("alpha_contribution_corr",): lambda c: c.ledger.correlation,
    ("stage_efficiency",): lambda c: _points(c.ledger.stage_gain / c.ledger.stage_steps.clamp(min=1)),
    ("seed_lr",): lambda c: c.state.seed_lr / max(CHOICES["seed_lr"]),
    ("seed_convergence_rate",): lambda c: c.ledger.convergence,
    ("seed_params",): lambda c: c.seed_parameters / c.facts.parameters[:, None],
}
_SITE: Table = {
    ("depth", "log_width", "log_positions", *_KINDS): _of_sites(
        lambda s: [s.depth, math.log10(s.width), math.log10(math.prod(s.positions)), *(s.kind is k for k in Kind)]
    ),
    tuple(SENSORS): lambda c: c.now.sensors,
    _BLENDS: lambda c: F.one_hot(c.state.blend, len(_BLENDS)) * c.state.active[..., None],
    ("dwell",): lambda c: c.state.dwell / max(CHOICES["dwell"]),
    ("seed_progress",): lambda c: (c.ledger.movement / c.settings.seed_lr).log1p(),
}
# These mean the same on any task.
_TASK: Table = {
    ("log_host_parameters",): lambda c: c.facts.parameters.log10(),
    ("log_examples",): lambda c: c.facts.examples.log10(),
    ("log_examples_per_parameter",): lambda c: (c.facts.examples / c.facts.parameters).log10(),
    ("log_classes",): lambda c: c.facts.classes.clamp(min=1).log10(),
    ("has_classes",): lambda c: c.facts.classes > 0,
    ("log_steps",): lambda c: torch.full((c.count,), math.log10(c.length)),
    ("quality_above_chance",): _above_chance,
    ("log_error",): lambda c: _log_error(c.now.quality),
    ("train_accuracy",): lambda c: c.train_quality.clamp(min=-100) / 100,
    ("log_train_error",): lambda c: _log_error(c.train_quality),
    ("loss_fall_rate",): lambda c: -_log_ratio(c.now.loss, c.losses[:, max(c.steps - 1, 0)]),
    ("loss_left",): lambda c: _log_ratio(c.now.loss, c.losses[:, 0]),
    ("train_loss_left",): lambda c: _log_ratio(c.now.train_loss, c.losses[:, 0]),
}
# The raw quantities that are clamped to ±BOUND on their way in.
CLAMPED: dict[str, Callable[[Course], Tensor]] = {
    "raw_val_loss": lambda c: c.now.loss,
    "raw_train_loss": lambda c: c.now.train_loss,
    "raw_accuracy_change": _quality_change,
}

BASE_FEATURES, SLOT_FEATURES, SITE_FEATURES, TASK_FEATURES = (
    tuple(name for names in table for name in names) for table in (_BASE, _SLOT, _SITE, _TASK)
)
# These are 0 or 1 and need no scaling, which would blow a rare one up and wipe a constant one out.
FLAGS = frozenset(
    {"host_stabilized", "last_action_success", "active", "has_vanishing", "has_exploding", "has_classes"}
    | {*_LAST_OPS, *_STAGES, *_KINDS, *_BLENDS}
)


@dataclass
class Features(Record):
    base: Tensor  # [env, feature], with the action feedback
    slots: Tensor  # [env, slot, feature], zero when inactive
    sites: Tensor  # [env, slot, feature]
    task: Tensor  # [env, feature]; NaN for what is unknown
    costs: Tensor  # [env, slot, blueprint]: as a share of the host's parameters, or 0 where it does not fit
    blueprint: Tensor  # [env, slot], -1 when inactive
    masks: Masks
    unclamped: Tensor  # [env, CLAMPED], for diagnostics only

    @property
    def flat(self) -> Tensor:
        """`[env, 31 + 30 × slots]`."""
        return torch.cat([self.base, self.slots.flatten(-2)], -1)

    @classmethod
    def of(cls, course: Course) -> Self:
        def compute(table: Table, rank: int, unknown: float = 0) -> Tensor:
            columns = (feature(course) for feature in table.values())
            values = torch.cat([c if c.ndim == rank else c[..., None] for c in columns], -1).float()
            return values.nan_to_num(unknown, unknown, unknown)

        return cls(
            base=compute(_BASE, 2),
            slots=compute(_SLOT, 3) * course.state.active[..., None],
            sites=compute(_SITE, 3),
            task=compute(_TASK, 2, unknown=math.nan),
            costs=course.prices.costs / course.facts.parameters[:, None, None],
            blueprint=course.state.blueprint.clone(),
            masks=course.masks.clone(),
            unclamped=torch.stack([raw(course) for raw in CLAMPED.values()], -1),
        )
