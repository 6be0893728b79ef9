"""Looking up tokens, for one tile. `host.CompiledHost` has checked that each is in range."""

from esper.compiled.format import LANES
from esper.compiled.kernels.vectors import Pointer, Record, floats_at, kernel, table_at


@kernel
def embed(op: Record, values: Pointer, state: Pointer) -> None:
    width = op.outputs
    for position in range(op.count):
        tokens = floats_at(values + (op.a.value + table_at(op.a_table)[position]))
        out = floats_at(values + (op.out.value + 1 + position * width))
        for lane in range(LANES):
            weights = state + (op.weight + int(tokens[lane]) * width)
            for k in range(width):
                out[k * LANES + lane] = weights[k]


@kernel
def embed_backward(op: Record, values: Pointer, gradients: Pointer, to_state: Pointer) -> None:
    """`q` is the token for padding, which learns nothing."""
    width = op.outputs
    for position in range(op.count):
        tokens = floats_at(values + (op.a.value + table_at(op.a_table)[position]))
        dy = floats_at(gradients + (op.out.gradient + 1 + position * width))
        for lane in range(LANES):
            to_weights = to_state + (op.weight + int(tokens[lane]) * width)
            for k in range(width if tokens[lane] != op.q else 0):
                to_weights[k] += dy[k * LANES + lane]
