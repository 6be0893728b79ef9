"""All that a controller gets. It holds no model and no data, so no test data can reach a decision through it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from torch import Tensor

from esper.growth.course import Course
from esper.growth.features import Features
from esper.growth.sites import Site
from esper.lifecycle.masks import Masks
from esper.lifecycle.state import SlotState


@dataclass(frozen=True)
class Observation:
    """Of several hosts that train side by side, or of a single one. Its tensors are copies."""

    step: int  # steps finished
    steps: int  # steps in all
    sites: tuple[Site, ...]  # one for each slot; where the hosts differ, this and `fits` are the first one's
    blueprints: tuple[str, ...]  # those on offer; the blueprint head indexes them
    fits: Tensor  # [slot, blueprint]: whether it suits the site and, on its own, the budget
    state: SlotState
    masks: Masks
    losses: Tensor  # [env, 1 + step], on validation data, from before the first step on
    qualities: Tensor  # likewise, in points
    train_loss: Tensor  # [env]
    contribution: Tensor  # [env, slot], in points, as last measured
    rent: Tensor  # [env, slot]: the points that the slot's seed must earn
    noise: Tensor  # [env, head]: uniform numbers that follow from the random seed
    _course: Course = field(repr=False)

    @property
    def envs(self) -> int:
        return len(self.losses)

    @property
    def sites_by_env(self) -> list[tuple[Site, ...]]:
        return [tuple(catalog.sites) for catalog in self._course.catalogs]

    @property
    def costs(self) -> Tensor:
        """`[env, slot, blueprint]`: the parameters that each would add, or 0 where it does not fit."""
        return self._course.prices.costs

    @cached_property
    def features(self) -> Features:
        """Worked out on demand, as controllers that follow rules never ask."""
        return Features.of(self._course)

    @classmethod
    def of(cls, course: Course) -> Self:
        return cls(
            step=course.steps,
            steps=course.length,
            sites=tuple(course.catalog.sites),
            blueprints=tuple(course.catalog.names),
            fits=course.catalog.fits.clone(),
            state=course.state.clone(),
            masks=course.masks.clone(),
            losses=course.losses.clone(),
            qualities=course.qualities.clone(),
            train_loss=course.now.train_loss.clone(),
            contribution=course.ledger.contribution.clone(),
            rent=course.rent(course.seed_parameters),
            noise=course.noise[min(course.steps, course.length - 1)].clone(),
            _course=course.as_of_now(),
        )
