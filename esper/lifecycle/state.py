"""What each slot holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

import torch
from torch import Tensor

from esper.common.records import Record


class Stage(IntEnum):
    UNKNOWN = 0
    DORMANT = 1
    GERMINATED = 2
    TRAINING = 3
    BLENDING = 4
    HOLDING = 6
    FOSSILIZED = 7
    PRUNED = 8
    EMBARGOED = 9
    RESETTING = 10


_STAGE_VALUES = torch.tensor(list(Stage))


def by_stage(values: Mapping[Stage, Any], otherwise: Any = False) -> Tensor:
    """A table to look stages up in with `take`, which is one call where comparing takes several."""
    return torch.tensor([values.get(stage, otherwise) for stage in range(max(Stage) + 1)])  # type: ignore[call-overload]


_LIVE_STAGES = dict.fromkeys((Stage.GERMINATED, Stage.TRAINING, Stage.BLENDING, Stage.HOLDING), True)
_IS_LIVE, _IS_ACTIVE = by_stage(_LIVE_STAGES), by_stage(_LIVE_STAGES | {Stage.FOSSILIZED: True})


def stage_one_hot(stage: Tensor) -> Tensor:
    """`[..., 10]`, in the order of `Stage`. The values have a gap, so they cannot serve as indices."""
    one_hot = stage[..., None] == _STAGE_VALUES
    known = one_hot.any(-1)
    if not known.all():
        raise ValueError(f"Not a stage: {stage[~known].unique().tolist()}")
    return one_hot


@dataclass
class SlotState(Record):
    """Every field is `[env, slot]`."""

    stage: Tensor
    age: Tensor  # steps trained in this stage, or on this ramp
    blueprint: Tensor  # index into the catalog, -1 when inactive
    blend: Tensor  # index into CHOICES["blend"]
    dwell: Tensor
    seed_lr: Tensor
    tempo: Tensor
    alpha: Tensor
    alpha_start: Tensor
    alpha_target: Tensor
    # What the gates read. The env sets these from its measurements.
    healthy: Tensor
    unstable: Tensor
    measured: Tensor

    @classmethod
    def empty(cls, envs: int, slots: int, stage: Stage = Stage.DORMANT) -> Self:
        def full(value: float) -> Tensor:
            return torch.full((envs, slots), value)

        return cls(
            stage=full(int(stage)),
            age=full(0),
            blueprint=full(-1),
            blend=full(0),
            dwell=full(0.0),
            seed_lr=full(0.0),
            tempo=full(0.0),
            alpha=full(0.0),
            alpha_start=full(0.0),
            alpha_target=full(0.0),
            healthy=full(False),
            unstable=full(False),
            measured=full(False),
        )

    @property
    def active(self) -> Tensor:
        return _IS_ACTIVE.take(self.stage)

    @property
    def live(self) -> Tensor:
        """Active, and not yet permanent."""
        return _IS_LIVE.take(self.stage)

    @property
    def blended(self) -> Tensor:
        return self.alpha > 0

    @property
    def fading(self) -> Tensor:
        """Pruned after it was blended, and on its way to alpha 0."""
        return (self.stage == Stage.BLENDING) & (self.alpha_target == 0)
