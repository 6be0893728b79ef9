"""The sums behind `growth.sensors.Moments`. A site's store is `[tapped, tile, width, position]` rows."""

from esper.compiled.format import LANES, Tapped
from esper.compiled.kernels.vectors import (
    Pointer,
    Record,
    absolute,
    floats_at,
    inlined,
    kernel,
    row_of,
    table_at,
    total,
    where,
)


@inlined
def tiles_for(examples: int) -> int:
    return (examples + LANES - 1) // LANES


@kernel
def keep(op: Record, sensor: Record, scratch: Pointer, tile: int, source: Pointer, factor: float) -> None:
    """Lanes past the examples that the sensors read become zero."""
    tiles, count, rows = tiles_for(sensor.examples), op.count, table_at(op.a_table)
    if tile < tiles:
        store, reads = scratch + (sensor.store + (op.variant * tiles + tile) * count), sensor.examples - tile * LANES
        is_read = scratch[0] < reads
        for row in range(count):
            store[row] = where(is_read, source[rows[row]] * factor, 0)


@kernel
def _squared_covariance(centred: Pointer, width: int, positions: int, examples: int) -> float:
    """Summed over its entries. It is the same between channels as between columns, so the smaller is taken."""
    tiles, size, result = tiles_for(examples), width * positions, 0.0
    if width <= positions * examples:
        for one in range(width):
            for other in range(one + 1):
                dot = row_of(0)
                for tile in range(tiles):
                    left, right = centred + (tile * size + one * positions), centred + (tile * size + other * positions)
                    for position in range(positions):
                        dot += left[position] * right[position]
                result += (2.0 if one != other else 1.0) * total(dot) * total(dot)
        return result
    for column in range(positions * examples):
        example, position = column // positions, column % positions
        single = floats_at(centred + (example // LANES * size + position)) + example % LANES
        for columns in range(tiles * positions):
            dot, others = row_of(0), centred + (columns // positions * size + columns % positions)
            for channel in range(width):
                dot += others[channel * positions] * single[channel * positions * LANES]
            result += total(dot * dot)
    return result


@kernel
def read(sensor: Record, scratch: Pointer, penalty: float, moments: Pointer) -> None:
    """Fills `moments`, in the order of its fields. Row 0 of `scratch` counts the lanes."""
    width, positions, examples = sensor.width, sensor.positions, sensor.examples
    tiles, size = tiles_for(examples), width * positions
    features, change = scratch + sensor.store, scratch + (sensor.store + Tapped.CHANGE.value * tiles * size)
    gradient = scratch + (sensor.store + Tapped.GRADIENT.value * tiles * size)
    before = scratch + (sensor.store + Tapped.GRADIENT_BEFORE.value * tiles * size)
    power = gradient_power = spread = neighbours = gradient_neighbours = seed_loss = leak = row_of(0)
    live, covered, between = 0, 0, 0.0
    for channel in range(width):
        positive, first_mean, sum_of_means, sum_of_squares = row_of(0), 0.0, 0.0, 0.0
        for position in range(positions):
            at, summed = channel * positions + position, row_of(0)
            for tile in range(tiles):
                summed += features[at + tile * size]
            mean = total(summed) / examples
            first_mean = first_mean if position else mean
            gap = mean - first_mean
            sum_of_means, sum_of_squares = sum_of_means + gap, sum_of_squares + gap * gap
            for tile in range(tiles):
                row = at + tile * size
                x, g, c, leaked = features[row], gradient[row], change[row], before[row] - gradient[row]
                features[row] = centred = where(scratch[0] < examples - tile * LANES, x - mean, 0)
                positive, power, spread = where(x > 0, 1, positive), power + x * x, spread + centred * centred
                gradient_power, leak = gradient_power + g * g, leak + leaked * leaked
                seed_loss += (g + c * penalty) * c
                if position:
                    neighbours += centred * features[row - 1]
                    gradient_neighbours += g * gradient[row - 1]
        live += total(positive) > 0
        between += sum_of_squares - sum_of_means * sum_of_means / positions
    for position in range(positions):
        reached = row_of(0)
        for line in range(tiles * width):
            reached = where(absolute(gradient[line * positions + position]) > 0, 1, reached)
        covered += total(reached) > 0
    entries, pairs = size * examples, width * (positions - 1) * examples
    moments[0], moments[1], moments[2] = total(power) / entries, total(spread) / entries, between / size
    moments[3], moments[4], moments[5] = total(neighbours) / pairs, live / width, total(spread)
    moments[6], moments[7] = _squared_covariance(features, width, positions, examples), min(width, positions * examples)
    moments[8], moments[9] = total(gradient_power) / entries, total(gradient_neighbours) / pairs
    moments[10], moments[11], moments[12] = covered / positions, total(leak) / entries, total(seed_loss) / entries
