"""Normalization. `p` is epsilon, and the statistics are kept in spare rows after the output's."""

from esper.compiled.format import ABSENT
from esper.compiled.kernels.vectors import Pointer, Record, kernel, lane, row_of, sqrt, table_at, total


@kernel
def standardize(op: Record, values: Pointer) -> None:
    """Each example's groups of rows, for one tile. `variant` says whether the mean is taken off."""
    x, size, count = values + op.a.value, op.size, op.count
    scales = values + (op.out.value + 1 + count * size)
    for group in range(count):
        rows, out = table_at(op.a_table) + group * size, values + (op.out.value + 1 + group * size)
        mean = squares = row_of(0)
        if op.variant:
            for k in range(size):
                mean += x[rows[k]]
            mean /= size
        for k in range(size):
            centred = x[rows[k]] - mean
            squares += centred * centred
        scales[group] = scale = 1 / sqrt(squares / size + op.p)
        for k in range(size):
            out[k] = (x[rows[k]] - mean) * scale


@kernel
def standardize_backward(op: Record, values: Pointer, gradients: Pointer) -> None:
    dx, size, count = gradients + op.a.gradient, op.size, op.count
    scales = values + (op.out.value + 1 + count * size)
    for group in range(count):
        rows, out = table_at(op.a_table) + group * size, values + (op.out.value + 1 + group * size)
        dy, scale = gradients + (op.out.gradient + 1 + group * size), scales[group]
        mean = along = row_of(0)
        for k in range(size):
            mean += dy[k]
            along += dy[k] * out[k]
        mean, along = mean * (op.variant / size), along / size
        for k in range(size):
            dx[rows[k]] += (dy[k] - mean - out[k] * along) * scale


@kernel
def batch_norm(
    op: Record, values: Pointer, tiles: int, stride: int, used: Pointer, state: Pointer, learns: bool
) -> None:
    """The table is [position, channel]. `variant` says whether the batch's own statistics apply; `q` is the momentum.

    `used` has a row for each tile, which is 1 in the lanes that hold an example.
    """
    table, positions, channels = table_at(op.a_table), op.count, op.size
    means = values + (op.out.value + 1 + positions * channels)
    scales, first, second = means + channels, means + 2 * channels, means + 3 * channels
    count = 0.0
    if op.variant:
        for channel in range(channels):  # any one of the values is close enough to the mean to keep the sums accurate
            means[channel] = row_of(lane(values[op.a.value + table[channel]], 0))
            first[channel] = second[channel] = row_of(0)
        for tile in range(tiles):
            x, mask = values + (tile * stride + op.a.value), used[tile]
            count += total(mask) * positions
            for position in range(positions):
                rows = table + position * channels
                for channel in range(channels):
                    centred = (x[rows[channel]] - means[channel]) * mask
                    first[channel] += centred
                    second[channel] += centred * centred
    for channel in range(channels):
        if op.variant:
            offset = total(first[channel]) / count
            mean, variance = lane(means[channel], 0) + offset, total(second[channel]) / count - offset * offset
            if learns and op.mean != ABSENT:
                state[op.mean + channel] += op.q * (mean - state[op.mean + channel])
                state[op.variance + channel] += op.q * (variance * count / (count - 1) - state[op.variance + channel])
        else:
            mean, variance = state[op.mean + channel], state[op.variance + channel]
        means[channel], scales[channel] = row_of(mean), 1 / sqrt(row_of(variance + op.p))
        first[channel] = scales[channel] * (1 if op.weight == ABSENT else state[op.weight + channel])
        second[channel] = row_of(0 if op.bias == ABSENT else state[op.bias + channel])
    for tile in range(tiles):
        x = values + (tile * stride + op.a.value)
        for position in range(positions):
            rows, out = table + position * channels, values + (tile * stride + op.out.value + 1 + position * channels)
            for channel in range(channels):
                out[channel] = (x[rows[channel]] - means[channel]) * first[channel] + second[channel]


@kernel
def batch_norm_backward(
    op: Record, values: Pointer, gradients: Pointer, tiles: int, stride: int, used: Pointer, to: Pointer, to_a: bool
) -> None:
    table, positions, channels = table_at(op.a_table), op.count, op.size
    means = values + (op.out.value + 1 + positions * channels)
    scales, gains = means + channels, means + 2 * channels
    plain = gradients + (op.out.gradient + 1 + positions * channels)
    along, count = plain + channels, 0.0
    for channel in range(channels):
        plain[channel] = along[channel] = row_of(0)
    for tile in range(tiles):
        x = values + (tile * stride + op.a.value)
        count += total(used[tile]) * positions
        for position in range(positions):
            rows = table + position * channels
            dy = gradients + (tile * stride + op.out.gradient + 1 + position * channels)
            for channel in range(channels):
                plain[channel] += dy[channel]
                along[channel] += dy[channel] * (x[rows[channel]] - means[channel])
    for channel in range(channels):
        to_bias, to_weight = total(plain[channel]), total(along[channel]) * lane(scales[channel], 0)
        if op.weight != ABSENT:
            to[op.weight + channel] += to_weight
        if op.bias != ABSENT:
            to[op.bias + channel] += to_bias
        plain[channel] = row_of(op.variant * to_bias / count)
        along[channel] = scales[channel] * (op.variant * to_weight / count)
    for tile in range(tiles * to_a):
        x, dx, mask = values + (tile * stride + op.a.value), gradients + (tile * stride + op.a.gradient), used[tile]
        for position in range(positions):
            rows = table + position * channels
            dy = gradients + (tile * stride + op.out.gradient + 1 + position * channels)
            for channel in range(channels):
                through_statistics = plain[channel] + (x[rows[channel]] - means[channel]) * along[channel]
                dx[rows[channel]] += (dy[channel] - through_statistics * mask) * gains[channel]
