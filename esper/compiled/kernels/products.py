"""Linear layers and convolutions: each output is the product of a row of weights with a window of input rows.

All three passes work on four outputs at a time, and on as many windows or weights as the registers hold sums for.
Where fewer are left, the last one stands in for the rest.
"""

from esper.compiled.format import ABSENT
from esper.compiled.kernels.vectors import (
    PIECES,
    SPANNED,
    Pointer,
    Record,
    Row,
    first_of,
    first_totals,
    inlined,
    kernel,
    lane,
    last_of,
    last_totals,
    piece_at,
    piece_of,
    row_of,
    span_of,
    table_at,
    total,
    where,
)

_WINDOWS_IN_CACHE = 64


@inlined
def _four(first: int, count: int) -> tuple[int, int, int, int]:
    return first, min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)


@inlined
def _rectified(row: Row, slope: float) -> Row:
    return row if slope == 1 else where(row < 0, row * slope, row)


@inlined
def _walk(op: Record, tiles: int, stride: int) -> tuple[int, int, int, int, int]:
    """Turns, the windows in each, and a window's steps through the table, the inputs and the outputs.

    A layer with one window has its tiles stand in for windows, so that they share each read of the weights.
    """
    return (1, tiles, 0, stride, stride) if op.count == 1 else (tiles, op.count, op.size, 0, op.groups * op.outputs)


@kernel
def product(op: Record, values: Pointer, tiles: int, stride: int, state: Pointer) -> None:
    groups, size, outputs, slope, has_bias = op.groups, op.size, op.outputs, op.slope, op.bias != ABSENT
    turns, windows, in_table, in_inputs, in_outputs = _walk(op, tiles, stride)
    for turn in range(turns * groups):
        own, group = values + turn // groups * stride, turn % groups
        weights, bias = state + (op.weight + group * outputs * size), state + (op.bias + group * outputs)
        table, out = table_at(op.a_table) + group * op.count * size, own + (op.out.value + 1 + group * outputs)
        for chunk in range(0, windows, _WINDOWS_IN_CACHE // 4):
            for first in range(0, outputs, 4):
                a, b, c, d = _four(first, outputs)
                wa, wb, wc, wd = weights + a * size, weights + b * size, weights + c * size, weights + d * size
                for window in range(chunk, min(chunk + _WINDOWS_IN_CACHE // 4, windows), SPANNED):
                    last = min(window + SPANNED, windows) - 1 if SPANNED > 1 else window
                    rows, last_rows = table + window * in_table, table + last * in_table
                    x, last_x = own + (op.a.value + window * in_inputs), own + (op.a.value + last * in_inputs)
                    ya = yb = yc = yd = span_of(0, 0)
                    if has_bias:
                        ya, yb, yc, yd = ya + bias[a], yb + bias[b], yc + bias[c], yd + bias[d]
                    for k in range(size):
                        span = span_of(x[rows[k]], last_x[last_rows[k]])
                        ya += span * wa[k]
                        yb += span * wb[k]
                        yc += span * wc[k]
                        yd += span * wd[k]
                    y = out + window * in_outputs
                    y[a], y[b] = _rectified(first_of(ya), slope), _rectified(first_of(yb), slope)
                    y[c], y[d] = _rectified(first_of(yc), slope), _rectified(first_of(yd), slope)
                    if last > window:
                        y = y + in_outputs
                        y[a], y[b] = _rectified(last_of(ya), slope), _rectified(last_of(yb), slope)
                        y[c], y[d] = _rectified(last_of(yc), slope), _rectified(last_of(yd), slope)


@kernel
def product_to_input(op: Record, gradients: Pointer, tiles: int, stride: int, state: Pointer) -> None:
    groups, size, outputs = op.groups, op.size, op.outputs
    turns, windows, in_table, in_inputs, in_outputs = _walk(op, tiles, stride)
    for turn in range(turns * groups):
        own, group = gradients + turn // groups * stride, turn % groups
        weights, table = state + (op.weight + group * outputs * size), table_at(op.a_table) + group * op.count * size
        inputs, out = own + op.a.gradient, own + (op.out.gradient + 1 + group * outputs)
        for chunk in range(0, windows, _WINDOWS_IN_CACHE // 4):
            for first in range(0, outputs, 4):
                a, b, c, d = _four(first, outputs)
                wa, wb, wc, wd = weights + a * size, weights + b * size, weights + c * size, weights + d * size
                for window in range(chunk, min(chunk + _WINDOWS_IN_CACHE // 4, windows), SPANNED):
                    last = min(window + SPANNED, windows) - 1 if SPANNED > 1 else window
                    rows, last_rows = table + window * in_table, table + last * in_table
                    dx, last_dx = inputs + window * in_inputs, inputs + last * in_inputs
                    dy, last_dy = out + window * in_outputs, out + last * in_outputs
                    da, db = span_of(dy[a], last_dy[a]), span_of(dy[b], last_dy[b])
                    dc, dd = span_of(dy[c], last_dy[c]), span_of(dy[d], last_dy[d])
                    if d == c:
                        db, dc, dd = db if b > a else span_of(0, 0), dc if c > b else span_of(0, 0), span_of(0, 0)
                    for k in range(size):
                        at, last_at, ka, kb, kc, kd = rows[k], last_rows[k], wa[k], wb[k], wc[k], wd[k]
                        dx[at] = dx[at] + first_of(da) * ka + first_of(db) * kb + first_of(dc) * kc + first_of(dd) * kd
                        if last > window:
                            summed = last_dx[last_at] + last_of(da) * ka + last_of(db) * kb
                            last_dx[last_at] = summed + last_of(dc) * kc + last_of(dd) * kd


@inlined
def _add_pairs(sums: Row, to: Pointer, size: int, outputs_left: int, entries_left: int) -> None:
    for number in range(4):
        if number < outputs_left:
            to[number * size] += lane(sums, 2 * number)
            if entries_left > 1:
                to[number * size + 1] += lane(sums, 2 * number + 1)


@kernel
def product_to_weights(op: Record, values: Pointer, gradients: Pointer, tiles: int, stride: int, to: Pointer) -> None:
    """Sums over all tiles before it sums over lanes, which is the slow part where there are few windows."""
    groups, size, outputs, windows = op.groups, op.size, op.outputs, op.count
    across, at_once = groups * outputs, max(_WINDOWS_IN_CACHE // tiles, 1)
    for group in range(groups):
        table, inputs = table_at(op.a_table) + group * windows * size, values + op.a.value
        out, to_weights = gradients + (op.out.gradient + 1 + group * outputs), to + (op.weight + group * outputs * size)
        for part in range((windows + at_once - 1) // at_once):
            chunk = part * at_once
            # The longer of the two loops goes inside. Each has steps through the table, the inputs and the outputs.
            inner, within, outer, between = min(at_once, windows - chunk), (size, 0, across), tiles, (0, stride, stride)
            if inner < outer:
                inner, within, outer, between = outer, between, inner, within
            for first in range(0, outputs, 4):
                a, b, c, d = _four(first, outputs)
                for k in range(0, size, 2 * SPANNED):
                    _, second, third, fourth = _four(0, size - k)
                    a0 = b0 = c0 = d0 = a1 = b1 = c1 = d1 = piece_of(0)
                    for turn in range(outer):
                        rows, x = table + (chunk * size + k + turn * between[0]), inputs + turn * between[1]
                        dy = out + (chunk * across + turn * between[2])
                        for _ in range(inner):
                            for piece in range(PIECES):
                                x0 = piece_at(x + rows[0], x + rows[third], piece)
                                x1 = piece_at(x + rows[second], x + rows[fourth], piece)
                                da, db = piece_at(dy + a, dy + a, piece), piece_at(dy + b, dy + b, piece)
                                dc, dd = piece_at(dy + c, dy + c, piece), piece_at(dy + d, dy + d, piece)
                                a0, b0, c0, d0 = a0 + da * x0, b0 + db * x0, c0 + dc * x0, d0 + dd * x0
                                a1, b1, c1, d1 = a1 + da * x1, b1 + db * x1, c1 + dc * x1, d1 + dd * x1
                            rows, x, dy = rows + within[0], x + within[1], dy + within[2]
                    block = to_weights + (first * size + k)
                    _add_pairs(first_totals(a0, a1, b0, b1, c0, c1, d0, d1), block, size, outputs - first, size - k)
                    if SPANNED > 1 and size - k > 2:
                        sums = last_totals(a0, a1, b0, b1, c0, c1, d0, d1)
                        _add_pairs(sums, block + 2, size, outputs - first, size - k - 2)
    if op.bias != ABSENT:
        for output in range(across):
            summed = row_of(0)
            for tile in range(tiles):
                dy = gradients + (tile * stride + op.out.gradient + 1 + output)
                for window in range(windows):
                    summed += dy[window * across]
            to[op.bias + output] += total(summed)
