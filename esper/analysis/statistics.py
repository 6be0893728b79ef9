"""Paired comparisons."""

from typing import NamedTuple

import numpy as np
from scipy import stats
from torch import Tensor


class Lead(NamedTuple):
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:+.2f} [{self.low:+.2f}, {self.high:+.2f}]"


def paired_lead(differences: Tensor) -> Lead:
    """The mean of `[instance]` or `[policy seed, instance]` differences, with a 95 % bootstrap interval.

    Policy seeds and instances are both resampled, each on its own, since every seed meets every instance.
    """
    table = np.atleast_2d(differences.double().numpy())
    axes = [np.arange(size) for size in table.shape if size > 1]
    if not axes:
        return Lead(*[table.item()] * 3)
    interval = stats.bootstrap(
        axes,
        lambda *picks: table.squeeze()[np.ix_(*picks)].mean(),
        vectorized=False,
        n_resamples=4999,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return Lead(float(table.mean()), float(interval.low), float(interval.high))
