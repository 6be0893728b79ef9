"""The losses of one tile's examples."""

import math

from esper.compiled.format import IGNORED, Loss
from esper.compiled.kernels.functions import exp
from esper.compiled.kernels.vectors import Pointer, Record, Row, kernel, log, row_of, table_at, total, where

_NEGLIGIBLE = 1e-20  # a smaller probability would only breed denormal numbers, which are slow


@kernel
def judge(job: Record, values: Pointer, gradients: Pointer, used: Row, weight: float) -> tuple[float, ...]:
    """The summed loss, the right answers and all answers. Adds `weight` × each example's gradient."""
    outputs, targets, rows = values + job.output.value, values + (job.target.value + 1), table_at(job.output_table)
    if job.loss == Loss.CROSS_ENTROPY:
        used = where(targets[0] == IGNORED, 0, used)
    to_outputs, count, share = gradients + job.output.gradient, job.outputs, used * weight
    loss = hits = row_of(0)
    if job.loss == Loss.SQUARED_ERROR:
        for k in range(count):
            error = outputs[rows[k]] - targets[k]
            loss += error * error / count
            if weight:
                to_outputs[rows[k]] += error * share * (2 / count)
    else:
        labels, largest = targets[0], outputs[rows[0]]
        guess, normalizer, right = row_of(0), row_of(0), row_of(math.nan)  # for a label that the head lacks
        for k in range(count):
            logit = outputs[rows[k]]
            guess, largest = where(logit > largest, k, guess), where(logit > largest, logit, largest)
            right = where(labels == k, logit, right)
        for k in range(count):
            normalizer += exp(outputs[rows[k]] - largest)
        loss, hits = log(normalizer) + (largest - right), where(guess == labels, 1, 0)
        for k in range(count if weight else 0):
            probability = exp(outputs[rows[k]] - largest) / normalizer
            to_outputs[rows[k]] += (where(probability < _NEGLIGIBLE, 0, probability) - where(labels == k, 1, 0)) * share
    return total(where(used > 0, loss, 0)), total(hits * used), total(used)
