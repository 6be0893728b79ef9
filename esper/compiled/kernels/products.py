"""Linear layers and convolutions: each output is the product of a row of weights with a window of input rows.

All three passes work on four outputs at a time, which keeps eight sums in registers on AVX2. Where fewer are left,
the last one stands in for the rest.
"""

from esper.compiled.format import ABSENT
from esper.compiled.kernels.vectors import (
    Pointer,
    Record,
    half_of,
    halves_at,
    inlined,
    kernel,
    lane,
    row_of,
    table_at,
    total,
    totals,
    where,
)

_WINDOWS_IN_CACHE = 64


@inlined
def _four(first: int, count: int) -> tuple[int, int, int, int]:
    return first, min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)


@kernel
def product(op: Record, values: Pointer, state: Pointer) -> None:
    groups, size, outputs, slope, has_bias = op.groups, op.size, op.outputs, op.slope, op.bias != ABSENT
    x, windows = values + op.a.value, op.count
    for group in range(groups):
        weights, bias = state + (op.weight + group * outputs * size), state + (op.bias + group * outputs)
        table, out = table_at(op.a_table) + group * windows * size, values + (op.out.value + 1 + group * outputs)
        for chunk in range(0, windows, _WINDOWS_IN_CACHE // 4):
            for first in range(0, outputs, 4):
                a, b, c, d = _four(first, outputs)
                wa, wb, wc, wd = weights + a * size, weights + b * size, weights + c * size, weights + d * size
                for window in range(chunk, min(chunk + _WINDOWS_IN_CACHE // 4, windows)):
                    rows, y = table + window * size, out + window * groups * outputs
                    ya = yb = yc = yd = row_of(0)
                    if has_bias:
                        ya, yb, yc, yd = row_of(bias[a]), row_of(bias[b]), row_of(bias[c]), row_of(bias[d])
                    for k in range(size):
                        row = x[rows[k]]
                        ya += row * wa[k]
                        yb += row * wb[k]
                        yc += row * wc[k]
                        yd += row * wd[k]
                    if slope != 1:
                        ya, yb = where(ya < 0, ya * slope, ya), where(yb < 0, yb * slope, yb)
                        yc, yd = where(yc < 0, yc * slope, yc), where(yd < 0, yd * slope, yd)
                    y[a], y[b], y[c], y[d] = ya, yb, yc, yd


@kernel
def product_to_input(op: Record, gradients: Pointer, state: Pointer) -> None:
    groups, size, outputs = op.groups, op.size, op.outputs
    dx, windows = gradients + op.a.gradient, op.count
    for group in range(groups):
        weights, table = state + (op.weight + group * outputs * size), table_at(op.a_table) + group * windows * size
        out = gradients + (op.out.gradient + 1 + group * outputs)
        for chunk in range(0, windows, _WINDOWS_IN_CACHE // 4):
            for first in range(0, outputs, 4):
                a, b, c, d = _four(first, outputs)
                wa, wb, wc, wd = weights + a * size, weights + b * size, weights + c * size, weights + d * size
                for window in range(chunk, min(chunk + _WINDOWS_IN_CACHE // 4, windows)):
                    rows, dy = table + window * size, out + window * groups * outputs
                    da, db, dc, dd = dy[a], dy[b], dy[c], dy[d]
                    if d == c:
                        db, dc, dd = db if b > a else row_of(0), dc if c > b else row_of(0), row_of(0)
                    for k in range(size):
                        row = rows[k]
                        dx[row] = dx[row] + da * wa[k] + db * wb[k] + dc * wc[k] + dd * wd[k]


@kernel
def product_to_weights(op: Record, values: Pointer, gradients: Pointer, tiles: int, stride: int, to: Pointer) -> None:
    """Sums over all tiles before it sums over lanes, which is the slow part where there are few windows."""
    groups, size, outputs, windows = op.groups, op.size, op.outputs, op.count
    across, at_once = groups * outputs, max(_WINDOWS_IN_CACHE // tiles, 1)
    for group in range(groups):
        table, inputs = table_at(op.a_table) + group * windows * size, values + op.a.value
        out, to_weights = gradients + (op.out.gradient + 1 + group * outputs), to + (op.weight + group * outputs * size)
        for piece in range((windows + at_once - 1) // at_once):
            chunk = piece * at_once
            # The longer of the two loops goes inside. Each has steps through the table, the inputs and the outputs.
            inner, within, outer, between = min(at_once, windows - chunk), (size, 0, across), tiles, (0, stride, stride)
            if inner < outer:
                inner, within, outer, between = outer, between, inner, within
            for first in range(0, outputs, 4):
                a, b, c, d = _four(first, outputs)
                for k in range(0, size, 2):
                    has_pair = k + 1 < size
                    a0 = b0 = c0 = d0 = a1 = b1 = c1 = d1 = half_of(0)
                    for turn in range(outer):
                        rows, x = table + (chunk * size + k + turn * between[0]), inputs + turn * between[1]
                        dy = out + (chunk * across + turn * between[2])
                        for _ in range(inner):
                            left, right = halves_at(x + rows[0]), halves_at(x + rows[int(has_pair)])
                            for half in range(2):
                                x0, x1 = left[half], right[half]
                                da, db = halves_at(dy + a)[half], halves_at(dy + b)[half]
                                dc, dd = halves_at(dy + c)[half], halves_at(dy + d)[half]
                                a0, b0, c0, d0 = a0 + da * x0, b0 + db * x0, c0 + dc * x0, d0 + dd * x0
                                a1, b1, c1, d1 = a1 + da * x1, b1 + db * x1, c1 + dc * x1, d1 + dd * x1
                            rows, x, dy = rows + within[0], x + within[1], dy + within[2]
                    sums = totals(a0, a1, b0, b1, c0, c1, d0, d1)
                    for number in range(4):
                        if first + number < outputs:
                            pair = to_weights + ((first + number) * size + k)
                            pair[0] += lane(sums, 2 * number)
                            if has_pair:
                                pair[1] += lane(sums, 2 * number + 1)
    if op.bias != ABSENT:
        for output in range(across):
            summed = row_of(0)
            for tile in range(tiles):
                dy = gradients + (tile * stride + op.out.gradient + 1 + output)
                for window in range(windows):
                    summed += dy[window * across]
            to[op.bias + output] += total(summed)
