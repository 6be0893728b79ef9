"""Ops that make each row of one or two others, for one tile. Backward passes add to their inputs' gradients."""

import numpy as np

from esper.compiled.format import Kind
from esper.compiled.kernels.functions import derivative_of, leaky, value_of
from esper.compiled.kernels.vectors import Pointer, Record, Row, absolute, kernel, row_of, table_at, total, where


@kernel
def elementwise(op: Record, values: Pointer, state: Pointer, p: float) -> None:
    """`p` stands in for the op's own, as a BLEND's changes from step to step."""
    a, b, out = values + op.a.value, values + op.b.value, values + (op.out.value + 1)
    of_a, of_b, count, function, q = table_at(op.a_table), table_at(op.b_table), op.count, op.variant, op.q
    if op.kind == Kind.MAP:
        for row in range(count):
            out[row] = value_of(function, a[of_a[row]], p, q)
    elif op.kind == Kind.MULTIPLY:
        for row in range(count):
            out[row] = a[of_a[row]] * b[of_b[row]]
    elif op.kind == Kind.SPREAD:
        weights = state + op.weight
        for row in range(count):
            out[row] = row_of(weights[row])
    elif p == 0:  # a muted seed's output may hold anything
        for row in range(count):
            out[row] = a[of_a[row]]
    else:
        for row in range(count):
            out[row] = a[of_a[row]] + b[of_b[row]] * p


@kernel
def elementwise_backward(
    op: Record, values: Pointer, gradients: Pointer, to_state: Pointer, p: float, to_a: bool, to_b: bool
) -> None:
    a, b, out = values + op.a.value, values + op.b.value, values + (op.out.value + 1)
    da, db, dy = gradients + op.a.gradient, gradients + op.b.gradient, gradients + (op.out.gradient + 1)
    of_a, of_b, count, function, q = table_at(op.a_table), table_at(op.b_table), op.count, op.variant, op.q
    if op.kind == Kind.MAP:
        for row in range(count):
            da[of_a[row]] += dy[row] * derivative_of(function, a[of_a[row]], out[row], p, q)
    elif op.kind == Kind.MULTIPLY:
        for row in range(count):
            if to_a:
                da[of_a[row]] += dy[row] * b[of_b[row]]
            if to_b:
                db[of_b[row]] += dy[row] * a[of_a[row]]
    elif op.kind == Kind.SPREAD:
        to_weights = to_state + op.weight
        for row in range(count):
            to_weights[row] += total(dy[row])
    elif op.kind == Kind.LEAK:
        for row in range(count):
            da[row + 1] += where(absolute(dy[row]) < np.inf, dy[row] * p, 0)
    else:
        for row in range(count):
            if to_a:
                da[of_a[row]] += dy[row]
            if to_b:
                db[of_b[row]] += dy[row] * p


@kernel
def release(op: Record, values: Pointer, gradients: Pointer, penalty: Row) -> None:
    """The gradient of `growth.isolation.release`. `penalty` is zero in lanes that hold no example."""
    change, to_change, of_change = values + op.b.value, gradients + op.b.gradient, table_at(op.b_table)
    dy, twice = gradients + (op.out.gradient + 1), penalty * 2
    for row in range(op.count):
        to_change[of_change[row]] += dy[row] + change[of_change[row]] * twice


@kernel
def rectify(op: Record, values: Pointer) -> None:
    out, slope = values + (op.out.value + 1), op.slope
    for row in range(op.out.rows):
        out[row] = leaky(out[row], out[row], slope)


@kernel
def rectify_backward(op: Record, values: Pointer, gradients: Pointer) -> None:
    out, dy, slope = values + (op.out.value + 1), gradients + (op.out.gradient + 1), op.slope
    for row in range(op.out.rows):
        dy[row] = leaky(dy[row], out[row], slope)
