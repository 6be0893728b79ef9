"""Paired comparisons."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

_RESAMPLES = 4999


class Lead(NamedTuple):
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:+.2f} [{self.low:+.2f}, {self.high:+.2f}]"


def paired_lead(differences: Tensor) -> Lead:
    """The mean of `[unit]` or `[policy seed, unit]` differences, with a 95 % bootstrap interval.

    A unit is an instance or a data set. Policy seeds and units are both resampled, each on its own, since they cross.
    A NaN is a pair that does not count, and each unit weighs the same however many of its pairs do.
    """
    table = np.atleast_2d(differences.double().numpy())
    draw, (seeds, units) = np.random.default_rng(0), table.shape
    times_drawn = [draw.multinomial(size, np.full(size, 1 / size), _RESAMPLES) for size in (seeds, units)]
    low, high = np.nanpercentile(_mean(table, *times_drawn), [2.5, 97.5])
    return Lead(_mean(table, np.ones((1, seeds)), np.ones((1, units))).item(), float(low), float(high))


def _mean(table: np.ndarray, of_seeds: np.ndarray, of_units: np.ndarray) -> np.ndarray:
    """One for each row of weights."""
    pairs = of_seeds @ ~np.isnan(table)
    of_units = of_units * (pairs > 0)
    with np.errstate(invalid="ignore"):
        means: np.ndarray = (of_units * (of_seeds @ np.nan_to_num(table)) / pairs.clip(min=1)).sum(1) / of_units.sum(1)
    return means
