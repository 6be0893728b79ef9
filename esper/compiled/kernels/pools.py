"""Sums, means and maxima over windows of rows, for one tile. `b_table` holds each sum's factor, as a float."""

from esper.compiled.format import Kind
from esper.compiled.kernels.vectors import Pointer, Record, floats_at, kernel, row_of, table_at, where


@kernel
def pool(op: Record, values: Pointer) -> None:
    x, out, size, sums = values + op.a.value, values + (op.out.value + 1), op.size, op.kind == Kind.SUM
    table, factors = table_at(op.a_table), floats_at(op.b_table)
    for window in range(op.count):
        rows = table + window * size
        result = x[rows[0]]
        if sums:
            for k in range(1, size):
                result += x[rows[k]]
            result *= factors[window]
        else:
            for k in range(1, size):
                other = x[rows[k]]
                result = where(other > result, other, where(other == other, result, other))  # a NaN wins
        out[window] = result


@kernel
def pool_backward(op: Record, values: Pointer, gradients: Pointer) -> None:
    x, out, size, sums = values + op.a.value, values + (op.out.value + 1), op.size, op.kind == Kind.SUM
    dx, dy = gradients + op.a.gradient, gradients + (op.out.gradient + 1)
    table, factors = table_at(op.a_table), floats_at(op.b_table)
    for window in range(op.count):
        rows, left = table + window * size, dy[window]
        if sums:
            left *= factors[window]
            for k in range(size):
                dx[rows[k]] += left
        else:
            largest = out[window]
            for k in range(size):  # the first of equal maxima gets it all, as in torch
                is_largest = x[rows[k]] == largest
                dx[rows[k]] += where(is_largest, left, 0)
                left = where(is_largest, row_of(0), left)
