"""Choosing the model that comes back. Every figure reported is measured on the model as it is delivered."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor

from esper.growth.catalog import count_parameters
from esper.growth.course import Course
from esper.growth.grafts import Graft, graft, grafts_of, seed_for, ungraft
from esper.growth.hosts import write_weights
from esper.growth.plan import Plan, PlannedSeed
from esper.user.validation import Figures, Validator, inspecting

log = logging.getLogger(__name__)


class Candidate(TypedDict):
    """The model at one step. It holds only tensors and plain containers, to go in a checkpoint."""

    step: int
    score: float
    loss: float
    weights: dict[str, Tensor]
    plan: list[dict[str, Any]]
    seeds: list[dict[str, Tensor]]  # the weights of each in the plan


def rank(score: float, loss: float, grown: bool = False) -> tuple[float, ...]:
    """Higher is better. Accuracy often ties, and the loss then decides."""
    return (score, -grown, -loss) if math.isfinite(score) and math.isfinite(loss) else (-math.inf,)


@dataclass
class Verdict:
    candidate: Candidate  # less the seeds that did not pay
    figures: Figures
    score: float
    contributions: list[float]  # in points
    parameters: list[int]

    @property
    def plan(self) -> Plan:
        return [PlannedSeed(**seed) for seed in self.candidate["plan"]]


class Delivery:
    """Puts candidates into a model that no `Grower` is attached to, as the user would get them."""

    def __init__(self, validator: Validator, course: Course, random_seed: int, inherited: int) -> None:
        self.validator, self.model, self._course, self._random_seed = validator, validator.model, course, random_seed
        self._inherited = inherited

    def install(self, candidate: Candidate) -> list[Graft]:
        ungraft(self.model, keep=self._inherited)
        write_weights(self.model, candidate["weights"])
        sites, grafts = {site.name: site for site in self._course.catalog.sites}, []
        for planned, weights in zip(candidate["plan"], candidate["seeds"], strict=True):
            seed = seed_for(site := sites[planned["site"]], planned["blueprint"], planned["blend"], weights)
            grafts.append(graft(self.model, site, seed, planned["alpha"]))
            write_weights(seed, weights)
        return grafts

    def measure(self, candidate: Candidate) -> list[Figures]:
        """The candidate, and then the same without each of its seeds."""
        grafts = self.install(candidate)
        with inspecting(self.model, self._random_seed):
            return self.validator.measure([nullcontext, *(partial(_muted, each) for each in grafts)])

    def judge(self, candidate: Candidate, expect_its_loss: bool) -> Verdict:
        """Drops, worst first, each seed whose removal does not lower the score."""
        while True:
            whole, *without = self.measure(candidate)
            if expect_its_loss and not math.isclose(whole.loss, candidate["loss"], rel_tol=1e-2, abs_tol=1e-6):
                log.warning(
                    "The model of step %d had a validation loss of %.4g, and now has %.4g: the loss or the data must "
                    "change over time. The result gives the second figure.",
                    *(candidate["step"], candidate["loss"], whole.loss),
                )
            expect_its_loss, points = False, self.validator.points(whole)
            sizes = [count_parameters(each) for each in [*grafts_of(self.model).values()][self._inherited :]]
            rents = self._course.rent(torch.tensor([sizes], dtype=torch.float64))[0].tolist()
            gains = [points - self.validator.points(figures) for figures in without]
            profits = [
                gain - rent if math.isfinite(gain) else math.inf for gain, rent in zip(gains, rents, strict=True)
            ]
            if min(profits, default=1) > 0:
                return Verdict(candidate, whole, points - sum(rents), gains, sizes)
            worst, candidate = profits.index(min(profits)), candidate.copy()
            candidate["plan"] = [seed for index, seed in enumerate(candidate["plan"]) if index != worst]
            candidate["seeds"] = [seed for index, seed in enumerate(candidate["seeds"]) if index != worst]

    def choose(self, verdicts: Sequence[Verdict]) -> Verdict:
        """Leaves the best in the model. At equal scores, one without seeds wins."""
        best = max(verdicts, key=lambda each: rank(each.score, each.figures.loss, bool(each.plan)))
        self.install(best.candidate)
        return best


@contextmanager
def _muted(seed: Graft) -> Iterator[None]:
    alpha, seed.alpha = seed.alpha, 0.0
    try:
        yield
    finally:
        seed.alpha = alpha
