"""The records through which Python tells the kernels what to run.

Every value is a number of rows, and a row holds one feature of 16 examples, a tile, so that each loop is vectorized
whatever the shapes. An op finds its inputs through tables of row numbers, which makes every view free. Row 0 of each
buffer is zeros, for padding. Fields that hold an address say what lies there.
"""

from enum import IntEnum
from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_features

LANES = 16
IS_WIDE = bool(get_host_cpu_features().get("avx512f"))  # whether one register holds a row
ABSENT = -1  # in place of an offset
IGNORED = -100  # torch's label for an example that does not count
MOMENTS = 13  # the fields of `growth.sensors.Moments`


class Kind(IntEnum):
    PRODUCT = 0  # linear layers and convolutions
    MAP = 1
    ADD = 2  # a + p × b
    MULTIPLY = 3
    SPREAD = 4  # a parameter, as a value
    SUM = 5
    MAX = 6
    STANDARDIZE = 7  # within each example
    BATCH_NORM = 8
    EMBED = 9  # `variant` is the number of tokens
    DOT = 10  # p × the sum of a × b over a window
    SOFTMAX = 11
    BLEND = 12  # a + alpha × b
    RELEASE = 13  # hands an isolated seed its gradient
    LEAK = 14  # hands the host a share of an isolated seed's gradient
    TAP = 15  # keeps a value or its gradient for the sensors


class Function(IntEnum):
    """Of a MAP, with the op's `p` and `q`."""

    LINEAR = 0  # p × x + q
    CLAMP = 1
    SIGMOID = 2
    TANH = 3
    GELU = 4
    ELU = 5
    SOFTPLUS = 6
    SIN = 7
    EXP = 8
    SQRT = 9
    RECIPROCAL = 10


class Tapped(IntEnum):
    FEATURES = 0
    CHANGE = 1
    GRADIENT = 2
    GRADIENT_BEFORE = 3


class Wanted(IntEnum):
    """When a buffer's gradient is worked out."""

    NEVER = 0
    FOR_SENSORS = 1
    ALWAYS = 2


class Loss(IntEnum):
    CROSS_ENTROPY = 0
    SQUARED_ERROR = 1


def _record(integers: str, **others: Any) -> np.dtype[np.void]:
    return np.dtype([*((name, np.int64) for name in integers.split()), *others.items()], align=True)


OPERAND = _record("value gradient rows wanted")  # the first two are where its row 0 lies in a tile
OP = _record(
    "kind variant "
    "a_table b_table "  # addresses of int32 row numbers
    "groups count size outputs "  # a_table is [group, count, size]; a PRODUCT has `outputs` for each entry of those two
    "weight bias mean variance "  # offsets in the owner's state
    "owner learns",  # 0 for the host, 1 + k for the seed in slot k; whether its weights get a gradient
    a=OPERAND,
    b=OPERAND,
    out=OPERAND,
    p=np.float32,
    q=np.float32,
    slope=np.float32,  # of a leaky ReLU on the output; 1 for none
)
ADAM = np.dtype([(name, np.float64) for name in ("lr", "beta1", "beta2", "eps", "decay", "decoupled_decay")])
SEGMENT = _record("offset size group learns steps")  # one parameter
OWNER = _record(
    "state size "  # the address of float32 [4, size]: weights, Adam's two moments, gradients
    "segments segment_count "  # an address
    "settings groups "  # the address of ADAM [minibatch, group]
    "probe",  # the op from which to run again with this seed muted, or ABSENT
    alpha=np.float32,
    lr_scale=np.float32,
    clip=np.float32,
)
SENSOR = _record("store width positions examples")  # `store` is a row of the scratch memory
PROGRAM = _record(
    "trains "  # else it validates
    "ops op_count sensors sensor_count owner_count "  # addresses, and lengths
    "rows tiles "  # in a tile; in a pass
    "loss output_table outputs",  # the table is [answer, output]
    input=OPERAND,
    target=OPERAND,
    output=OPERAND,
    penalty=np.float32,  # on an isolated seed's squared output
)
WORK = _record(
    "inputs targets "  # addresses of float32 [example, feature] and [example, target]
    "indices batches size "  # the address of int64 [batch, size]
    "owners "  # an address
    "results "  # that of float32 [minibatch, 1 + owner], losses and norms; or of float64 [owner, 3], as from `judge`
    "moments "  # that of float32 [slot, moment]; 0 unless the sensors are to read the last minibatch
    "first learns "  # the first minibatch's number in its step; whether weights are updated
    "scratch"  # an address
)
JOB = np.dtype([(name, part[name]) for part in (WORK, PROGRAM) for name in part.names or ()], align=True)
