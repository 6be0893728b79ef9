"""The interpreter: it runs a program's ops forward and backward, over a step's minibatches or the validation data.

The scratch memory holds, in rows: the lanes' numbers; which lanes are used, for each tile; the values of each tile;
their gradients; a flag for each row of a tile; and the sensors' stores.
"""

import math
from typing import Any

import numpy as np

from esper.compiled.format import ABSENT, IGNORED, JOB, LANES, MOMENTS, OP, OWNER, SENSOR, Kind, Loss, Tapped, Wanted
from esper.compiled.kernels.adam import update
from esper.compiled.kernels.attention import dot, dot_backward, softmax, softmax_backward
from esper.compiled.kernels.elementwise import elementwise, elementwise_backward, rectify, rectify_backward, release
from esper.compiled.kernels.embeddings import embed, embed_backward
from esper.compiled.kernels.losses import judge
from esper.compiled.kernels.norms import batch_norm, batch_norm_backward, standardize, standardize_backward
from esper.compiled.kernels.pools import pool, pool_backward
from esper.compiled.kernels.products import product, product_to_input, product_to_weights
from esper.compiled.kernels.taps import keep, read, tiles_for
from esper.compiled.kernels.vectors import (
    Pointer,
    Record,
    doubles_at,
    flags_at,
    floats_at,
    indices_at,
    inlined,
    kernel,
    reader_of,
    row_of,
    rows_at,
    where,
)

_job_at, _op_at, _owner_at, _sensor_at = map(reader_of, (JOB, OP, OWNER, SENSOR))
_ZERO: Any = np.float32(0)
_ROWS_IN_CACHE = 64


@inlined
def _memory(job: Record) -> tuple[Pointer, Pointer, Pointer, Pointer]:
    used = rows_at(job.scratch) + 1
    values = used + job.tiles
    return used, values, values + job.tiles * job.rows, flags_at(values + 2 * job.tiles * job.rows)


@kernel
def _transpose(examples: Pointer, indices: Pointer, last: int, to: Pointer, rows: int) -> None:
    for start in range(0, rows, _ROWS_IN_CACHE):
        for lane in range(LANES):
            source = examples + indices[min(lane, last)] * rows
            for row in range(start, min(start + _ROWS_IN_CACHE, rows)):
                floats_at(to + row)[lane] = source[row]


@kernel
def _load(job: Record, indices: Pointer, examples: int) -> None:
    """Spare lanes repeat the last example, so that they hold nothing worse than the others."""
    used, values, _, _ = _memory(job)
    for tile in range(tiles_for(examples)):
        used[tile] = where(rows_at(job.scratch)[0] < examples - tile * LANES, 1, 0)
        own, first, last = values + tile * job.rows, indices + tile * LANES, examples - 1 - tile * LANES
        _transpose(floats_at(job.inputs), first, last, own + (job.input.value + 1), job.input.rows)
        _transpose(floats_at(job.targets), first, last, own + (job.target.value + 1), job.target.rows)


@kernel
def _forward(job: Record, tiles: int, start: int, muted: int) -> None:
    used, values, _, _ = _memory(job)
    for number in range(start, job.op_count):
        op = _op_at(job.ops, number)
        kind, owner = op.kind, _owner_at(job.owners, op.owner)
        if kind > Kind.BLEND or (op.owner == muted and kind != Kind.BLEND):
            continue
        state, p = floats_at(owner.state), owner.alpha if kind == Kind.BLEND else op.p
        p = _ZERO if op.owner == muted else p
        if kind == Kind.PRODUCT:  # which rectifies its sums while it has them at hand
            product(op, values, tiles, job.rows, state)
            continue
        if kind == Kind.BATCH_NORM:
            batch_norm(op, values, tiles, job.rows, used, state, job.learns != 0)
        for tile in range(tiles):
            own = values + tile * job.rows
            if kind == Kind.SUM or kind == Kind.MAX:
                pool(op, own)
            elif kind == Kind.STANDARDIZE:
                standardize(op, own)
            elif kind == Kind.EMBED:
                embed(op, own, state)
            elif kind == Kind.DOT:
                dot(op, own)
            elif kind == Kind.SOFTMAX:
                softmax(op, own)
            elif kind != Kind.BATCH_NORM:
                elementwise(op, own, state, p)
            if op.slope != 1:
                rectify(op, own)


@kernel
def _claim(job: Record, operand: Record, tiles: int, needed: int) -> bool:
    """Whether the operand gets a gradient. The first op to add to one clears it."""
    _, _, gradients, is_begun = _memory(job)
    if operand.wanted >= needed and not is_begun[operand.gradient]:
        is_begun[operand.gradient] = 1
        for tile in range(tiles):
            own = gradients + (tile * job.rows + operand.gradient)
            for row in range(operand.rows + 1):
                own[row] = row_of(0)
    return bool(operand.wanted >= needed)


@kernel
def _backward(job: Record, tiles: int, first_tile: int, needed: int) -> None:
    used, values, gradients, is_begun = _memory(job)
    for number in range(job.op_count - 1, -1, -1):
        op = _op_at(job.ops, number)
        kind, owner = op.kind, _owner_at(job.owners, op.owner)
        if kind == Kind.TAP:
            of_gradient = op.variant >= Tapped.GRADIENT
            if needed == Wanted.FOR_SENSORS and (is_begun[op.a.gradient] or not of_gradient):
                source, sensor = gradients + op.a.gradient if of_gradient else values + op.a.value, op.owner - 1
                for tile in range(tiles):
                    factor, own = job.size if of_gradient else 1, source + tile * job.rows
                    keep(op, _sensor_at(job.sensors, sensor), rows_at(job.scratch), first_tile + tile, own, factor)
            continue
        if not is_begun[op.out.gradient]:
            continue
        to_a, to_b = _claim(job, op.a, tiles, needed), _claim(job, op.b, tiles, needed)
        if not (to_a or to_b or op.learns):
            continue
        state = floats_at(owner.state)
        to_state = state + 3 * owner.size
        for tile in range(tiles):
            own, to_own = values + tile * job.rows, gradients + tile * job.rows
            if op.slope != 1:
                rectify_backward(op, own, to_own)
            if kind == Kind.SUM or kind == Kind.MAX:
                pool_backward(op, own, to_own)
            elif kind == Kind.STANDARDIZE:
                standardize_backward(op, own, to_own)
            elif kind == Kind.EMBED:
                embed_backward(op, own, to_own, to_state)
            elif kind == Kind.DOT:
                dot_backward(op, own, to_own, to_a, to_b)
            elif kind == Kind.SOFTMAX:
                softmax_backward(op, own, to_own)
            elif kind == Kind.RELEASE:
                release(op, own, to_own, used[tile] * (job.penalty / job.size))
            elif kind != Kind.BATCH_NORM and kind != Kind.PRODUCT:
                elementwise_backward(op, own, to_own, to_state, owner.alpha if kind == Kind.BLEND else op.p, to_a, to_b)
        if kind == Kind.PRODUCT and to_a:
            product_to_input(op, gradients, tiles, job.rows, state)
        if kind == Kind.PRODUCT and op.learns:
            product_to_weights(op, values, gradients, tiles, job.rows, to_state)
        elif kind == Kind.BATCH_NORM:
            batch_norm_backward(op, values, gradients, tiles, job.rows, used, to_state, to_a)


@inlined
def _run_minibatch(job: Record, indices: Pointer, needed: int) -> tuple[float, float]:
    """The mean loss and the share of right answers. Validation is one batch, and adds to the results instead."""
    used, values, gradients, is_begun = _memory(job)
    summed, right, results, counted = 0.0, 0.0, doubles_at(job.results), job.size
    if job.trains and job.loss == Loss.CROSS_ENTROPY:
        counted = 0
        for example in range(job.size):
            for position in range(job.target.rows):
                counted += floats_at(job.targets)[indices[example] * job.target.rows + position] != IGNORED
    for piece in range((tiles_for(job.size) + job.tiles - 1) // job.tiles):
        start = piece * job.tiles * LANES
        examples = min(job.size - start, job.tiles * LANES)
        tiles, muted, first_op = tiles_for(examples), ABSENT, 0
        _load(job, indices + start, examples)
        for row in range(job.rows * job.trains):
            is_begun[row] = 0
        weight = 1 / counted if job.trains and _claim(job, job.output, tiles, needed) else 0.0
        while first_op != ABSENT:
            _forward(job, tiles, first_op, muted)
            for tile in range(tiles):
                loss, hits, answers = judge(
                    job, values + tile * job.rows, gradients + tile * job.rows, used[tile], weight
                )
                summed, right = summed + loss, right + hits
                if not job.trains:
                    totals = results + 3 * max(muted, 0)
                    totals[0], totals[1], totals[2] = totals[0] + loss, totals[1] + hits, totals[2] + answers
            # The latest probe comes first, so that each finds all that lies before its seed as it was.
            limit, first_op = job.op_count if muted == ABSENT else first_op, ABSENT
            for number in range(1, job.owner_count * (1 - job.trains)):
                probe = _owner_at(job.owners, number).probe
                if probe > first_op and probe < limit:
                    muted, first_op = number, probe
        if job.trains:
            _backward(job, tiles, start // LANES, needed)
    return summed / counted, right / counted


@inlined
def _prepare(job: Record) -> None:
    """The scratch memory is left over from another program."""
    scratch, (_, values, _, _) = rows_at(job.scratch), _memory(job)
    for lane in range(LANES):
        floats_at(scratch)[lane] = lane
    for tile in range(job.tiles):
        values[tile * job.rows + job.input.value] = row_of(0)
        for number in range(job.op_count):
            values[tile * job.rows + _op_at(job.ops, number).out.value] = row_of(0)
    for slot in range(job.sensor_count if job.moments else 0):
        sensor = _sensor_at(job.sensors, slot)
        for row in range(4 * tiles_for(sensor.examples) * sensor.width * sensor.positions):
            scratch[sensor.store + row] = row_of(0)


def run(jobs: int, count: int, scratch: int) -> None:
    """The entry point. `jobs` is the address of an array of JOB."""
    for number in range(count):
        job = _job_at(jobs, number)
        job.scratch = scratch
        _prepare(job)
        for batch in range(job.batches):
            needed = Wanted.FOR_SENSORS.value if job.moments and batch == job.batches - 1 else Wanted.ALWAYS.value
            loss, accuracy = _run_minibatch(job, indices_at(job.indices) + batch * job.size, needed)
            if job.trains:
                results = floats_at(job.results) + (job.first + batch) * (2 + job.owner_count)
                results[0], learns = loss, job.learns != 0 and math.isfinite(loss)
                results[1 + job.owner_count] = accuracy
                for owner in range(job.owner_count):
                    results[1 + owner] = update(_owner_at(job.owners, owner), job.first + batch, learns, owner > 0)
        for slot in range(job.sensor_count if job.moments else 0):
            moments = floats_at(job.moments) + slot * MOMENTS
            read(_sensor_at(job.sensors, slot), rows_at(job.scratch), job.penalty, moments)
