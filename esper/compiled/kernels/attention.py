"""The two halves of attention, for one tile. Row 0 in `a_table` stands for a pair of tokens that is masked."""

import math

from esper.compiled.kernels.functions import exp, unless_negligible
from esper.compiled.kernels.vectors import Pointer, Record, kernel, row_of, table_at, where


@kernel
def dot(op: Record, values: Pointer) -> None:
    a, b, out, size, p = values + op.a.value, values + op.b.value, values + (op.out.value + 1), op.size, op.p
    for row in range(op.count):
        of_a, of_b, summed = table_at(op.a_table) + row * size, table_at(op.b_table) + row * size, row_of(0)
        for k in range(size):
            if of_a[k]:
                summed += a[of_a[k]] * b[of_b[k]]
        out[row] = summed * p


@kernel
def dot_backward(op: Record, values: Pointer, gradients: Pointer, to_a: bool, to_b: bool) -> None:
    a, b, size, p = values + op.a.value, values + op.b.value, op.size, op.p
    da, db, to_out = gradients + op.a.gradient, gradients + op.b.gradient, gradients + (op.out.gradient + 1)
    for row in range(op.count):
        of_a, of_b, dy = table_at(op.a_table) + row * size, table_at(op.b_table) + row * size, to_out[row] * p
        for k in range(size):
            left, right = of_a[k], of_b[k]
            if left and to_a:
                da[left] += dy * b[right]
            if left and to_b:
                db[right] += dy * a[left]


@kernel
def softmax(op: Record, values: Pointer) -> None:
    """The output is laid out like the input, and each window's masked entries come last."""
    x, out, size = values + op.a.value, values + op.out.value, op.size
    for window in range(op.count):
        rows, largest, normalizer, length = table_at(op.a_table) + window * size, row_of(-math.inf), row_of(0), 0
        while length < size and rows[length]:
            largest = where(x[rows[length]] > largest, x[rows[length]], largest)
            length += 1
        for k in range(length):
            out[rows[k]] = power = unless_negligible(exp(x[rows[k]] - largest))
            normalizer += power
        share = 1 / normalizer
        for k in range(length):
            out[rows[k]] *= share


@kernel
def softmax_backward(op: Record, values: Pointer, gradients: Pointer) -> None:
    out, dx, dy, size = values + op.out.value, gradients + op.a.gradient, gradients + op.out.gradient, op.size
    for window in range(op.count):
        rows, along, length = table_at(op.a_table) + window * size, row_of(0), 0
        while length < size and rows[length]:
            along += dy[rows[length]] * out[rows[length]]
            length += 1
        for k in range(length):
            dx[rows[k]] += (dy[rows[k]] - along) * out[rows[k]]
