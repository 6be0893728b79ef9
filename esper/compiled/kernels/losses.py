"""The losses of one tile's examples."""

import math

from esper.compiled.format import IGNORED, Loss
from esper.compiled.kernels.functions import exp, unless_negligible
from esper.compiled.kernels.vectors import Pointer, Record, Row, kernel, log, row_of, table_at, total, where


@kernel
def judge(job: Record, values: Pointer, gradients: Pointer, used: Row, weight: float) -> tuple[float, ...]:
    """The summed loss, the right answers and all answers. Adds `weight` × each answer's gradient."""
    outputs, targets, rows = values + job.output.value, values + (job.target.value + 1), table_at(job.output_table)
    to_outputs, count = gradients + job.output.gradient, job.outputs
    loss = hits = answers = row_of(0)
    if job.loss == Loss.SQUARED_ERROR:
        for k in range(count):
            error = outputs[rows[k]] - targets[k]
            loss += error * error / count
            if weight:
                to_outputs[rows[k]] += error * (used * weight) * (2 / count)
        return total(where(used > 0, loss, 0)), total(hits), total(used)
    for position in range(job.target.rows):
        labels, largest = targets[position], outputs[rows[0]]
        counts = where(labels == IGNORED, 0, used)
        guess, normalizer, right = row_of(0), row_of(0), row_of(math.nan)  # for a label that the head lacks
        for k in range(count):
            logit = outputs[rows[k]]
            guess, largest = where(logit > largest, k, guess), where(logit > largest, logit, largest)
            right = where(labels == k, logit, right)
        for k in range(count):
            normalizer += exp(outputs[rows[k]] - largest)
        loss += where(counts > 0, log(normalizer) + (largest - right), 0)
        hits, answers = hits + where(guess == labels, counts, 0), answers + counts
        for k in range(count if weight else 0):
            probability = unless_negligible(exp(outputs[rows[k]] - largest)) / normalizer
            to_outputs[rows[k]] += (probability - where(labels == k, 1, 0)) * (counts * weight)
        rows = rows + count
    return total(loss), total(hits), total(answers)
