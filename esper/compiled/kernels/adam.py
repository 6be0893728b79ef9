"""Clipping, and torch's Adam and AdamW."""

import math

from esper.compiled.format import ADAM, LANES, SEGMENT
from esper.compiled.kernels.vectors import Record, absolute, kernel, reader_of, row_of, rows_at, sqrt, total, where

_segment_at, _settings_at = reader_of(SEGMENT), reader_of(ADAM)
_NEGLIGIBLE = 1e-30  # a dead unit's moments would decay into denormal numbers, which are slow


@kernel
def update(owner: Record, minibatch: int, learns: bool, skips_non_finite: bool) -> float:
    """Applies and clears the gradients. Returns their norm before clipping."""
    weights, rows = rows_at(owner.state), owner.size // LANES
    means, squares, gradients = weights + rows, weights + 2 * rows, weights + 3 * rows
    summed = row_of(0)
    for number in range(owner.segment_count):
        segment = _segment_at(owner.segments, number)
        for row in range(segment.offset // LANES, (segment.offset + segment.learns * segment.size) // LANES):
            summed += gradients[row] * gradients[row]
    norm = math.sqrt(total(summed))
    shrink = owner.clip / (norm + 1e-6)
    shrink = 1.0 if shrink > 1 or owner.clip == math.inf else shrink
    for number in range(owner.segment_count if learns and (math.isfinite(norm) or not skips_non_finite) else 0):
        segment = _segment_at(owner.segments, number)
        if not segment.learns:
            continue
        segment.steps += 1
        adam = _settings_at(owner.settings, minibatch * owner.groups + segment.group)
        lr, eps, decay, steps = adam.lr * owner.lr_scale, row_of(adam.eps), row_of(adam.decay), float(segment.steps)
        pace, kept = row_of(lr / (1 - adam.beta1**steps)), row_of(1 - lr * adam.decoupled_decay)
        unbias = row_of(1 / math.sqrt(1 - adam.beta2**steps))
        new1, old2, new2 = row_of(1 - adam.beta1), row_of(adam.beta2), row_of(1 - adam.beta2)
        for row in range(segment.offset // LANES, (segment.offset + segment.size) // LANES):
            gradient = gradients[row] * shrink + weights[row] * decay
            mean, square = means[row] + (gradient - means[row]) * new1, squares[row] * old2 + gradient * gradient * new2
            means[row], squares[row] = (
                where(absolute(mean) < _NEGLIGIBLE, 0, mean),
                where(square < _NEGLIGIBLE, 0, square),
            )
            weights[row] = weights[row] * kept - pace * mean / (sqrt(square) * unbias + eps)
    for row in range(rows):
        gradients[row] = row_of(0)
    return norm
