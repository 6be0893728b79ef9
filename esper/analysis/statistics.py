"""Paired comparisons."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

_RESAMPLES = 4999
FEWEST_UNITS = 10  # for an interval; a bootstrap of fewer claims more than they show
NO_INTERVAL = f"An interval needs {FEWEST_UNITS} instances or, in a task that has several, {FEWEST_UNITS} data sets."


class Lead(NamedTuple):
    mean: float
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        return f"{self.mean:+.2f}" + ("" if self.low is None else f" [{self.low:+.2f}, {self.high:+.2f}]")


class Units:
    """Instances that share their data are not independent, so they count as one unit. Each unit weighs the same."""

    def __init__(self, labels: Sequence[Hashable], counts: Tensor | None = None) -> None:
        """`counts` is `[policy, instance]`: the pairs to take in. By default they are all, of one policy."""
        self.counts = torch.ones(1, len(labels), dtype=torch.bool) if counts is None else counts
        counted = [label for label, used in zip(labels, self.counts.any(0).tolist(), strict=True) if used]
        index = {label: number for number, label in enumerate(dict.fromkeys(counted))}
        self.labels, self._unit_of = list(index), torch.tensor([index.get(label, 0) for label in labels])

    def means(self, values: Tensor) -> Tensor:
        """`[policy, unit]`, with NaN where nothing counts."""
        empty = torch.zeros(len(self.counts), len(self.labels), dtype=torch.float64)
        summed = empty.index_add(1, self._unit_of, values.double().where(self.counts, 0))
        return summed / empty.index_add(1, self._unit_of, self.counts.double())

    def mean(self, values: Tensor) -> float:
        return self.means(values).nanmean(0).mean().item()

    def lead(self, differences: Tensor) -> Lead:
        return paired_lead(self.means(differences))


def paired_lead(differences: Tensor) -> Lead:
    """The mean of `[unit]` or `[policy seed, unit]` differences, with a 95 % bootstrap interval if there are enough.

    Policy seeds and units are both resampled, each on its own, since they cross. A NaN is a pair that does not count,
    and each unit weighs the same however many of its pairs do.
    """
    table = np.atleast_2d(differences.double().numpy())
    draw, (seeds, units) = np.random.default_rng(0), table.shape
    mean = _mean(table, np.ones((1, seeds)), np.ones((1, units))).item()
    if units < FEWEST_UNITS:
        return Lead(mean)
    times_drawn = [draw.multinomial(size, np.full(size, 1 / size), _RESAMPLES) for size in (seeds, units)]
    # Plain percentiles are too narrow for a small sample, so they are moved out (Hesterberg, 2015).
    tail = stats.norm.sf((units / (units - 1)) ** 0.5 * stats.t.isf(0.025, units - 1))
    low, high = np.nanquantile(_mean(table, *times_drawn), [tail, 1 - tail])
    return Lead(mean, float(low), float(high))


def _mean(table: np.ndarray, of_seeds: np.ndarray, of_units: np.ndarray) -> np.ndarray:
    """One for each row of weights."""
    pairs = of_seeds @ ~np.isnan(table)
    of_units = of_units * (pairs > 0)
    with np.errstate(invalid="ignore"):
        means: np.ndarray = (of_units * (of_seeds @ np.nan_to_num(table)) / pairs.clip(min=1)).sum(1) / of_units.sum(1)
    return means
