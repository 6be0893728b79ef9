"""What lowering makes of a module: ops on buffers of rows, with joints where the seeds come in."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esper.compiled.format import ABSENT, Function, Kind

Index = NDArray[Any]  # of row numbers, from 1; 0 stands for a zero


class Unsupported(Exception):
    """Says why the compiled engine cannot run something."""


@dataclass(eq=False)
class Buffer:
    rows: int
    spare: int = 0  # more rows, for the op that fills it


@dataclass(eq=False)
class Value:
    """One example's view of a buffer."""

    buffer: Buffer
    index: Index

    @classmethod
    def new(cls, shape: tuple[int, ...], channels_last: bool = False, spare: int = 0) -> "Value":
        rows = np.arange(1, 1 + np.prod(shape, dtype=int), dtype=np.int32)
        index = np.moveaxis(rows.reshape(*shape[1:], shape[0]), -1, 0) if channels_last else rows.reshape(shape)
        return cls(Buffer(len(rows), spare), index)

    @cached_property
    def is_whole(self) -> bool:
        """Whether it holds each row of its buffer once."""
        rows = self.buffer.rows
        return self.index.size == rows and bool(np.bincount(self.index.ravel(), minlength=rows + 1)[1:].all())

    def like(self) -> "Value":
        """The same view of a new buffer."""
        return Value(Buffer(self.buffer.rows), self.index)

    def table_for(self, out: "Value") -> Index:
        """For each row of `out`, in order, the row of this value that broadcasts to it."""
        table = np.empty(out.buffer.rows, np.int32)
        table[out.index - 1] = self.index
        return table


@dataclass(eq=False)
class Op:
    """The fields are those of `format.OP`."""

    kind: Kind
    out: Buffer
    a: Buffer | None = None
    a_table: Index | None = None
    b: Buffer | None = None
    b_table: Index | None = None
    variant: int = 0
    outputs: int = 0
    weight: int = ABSENT
    bias: int = ABSENT
    mean: int = ABSENT
    variance: int = ABSENT
    p: float = 1.0
    q: float = 0.0
    slope: float = 1.0

    def __post_init__(self) -> None:
        self.a_table = None if self.a_table is None else np.ascontiguousarray(self.a_table, np.int32)

    @cached_property
    def fixed_fields(self) -> tuple[int, ...]:
        """The start of its record, which is the same in every program."""
        shape = (self.out.rows,) if self.a_table is None else self.a_table.shape
        sizes = {1: (1, *shape, 1), 2: (1, *shape), 3: shape}[len(shape)]
        addresses = (0 if table is None else table.ctypes.data for table in (self.a_table, self.b_table))
        weights = self.weight, self.bias, self.mean, self.variance
        return int(self.kind), int(self.variant), *addresses, *sizes, self.outputs, *weights

    @property
    def is_copy(self) -> bool:
        """Of a whole buffer, in its own order, and perhaps rectified."""
        if (self.kind, self.variant, self.p, self.q) != (Kind.MAP, Function.LINEAR, 1, 0):
            return False
        return self.a is not None and np.array_equal(self.a_table, np.arange(1, self.a.rows + 1))  # type: ignore[arg-type]


@dataclass(eq=False)
class Joint:
    """Where a seed's change joins the host. Nothing else reads the buffer of `features`."""

    slot: int
    branch: int | None
    features: Value
    source: Value
    grown: Buffer  # laid out like the features
    ops: dict[object, Op] = field(default_factory=dict, init=False)  # made by the linker, for any program to share


@dataclass(eq=False)
class Fragment:
    """One forward pass of one module."""

    input: Value
    output: Value
    ops: list[Op | Joint]
    counted: list[str] = field(default_factory=list)  # BatchNorm's counters that the pass adds 1 to

    def without_copies(self) -> "Fragment":
        """Drops each copy of a buffer that nothing else reads. Its leaky ReLU moves into the op before it."""
        readers = Counter(buffer for op in self.ops for buffer in _reads(op)) + Counter([self.output.buffer])
        renamed: dict[Any, Any] = {}
        makers: dict[Buffer | None, Op] = {}
        kept: list[Op | Joint] = []

        def moved(value: Value) -> Value:
            return Value(renamed.get(value.buffer, value.buffer), value.index)

        for op in self.ops:
            if isinstance(op, Joint):
                kept.append(replace(op, features=moved(op.features), source=moved(op.source)))
                continue
            is_needless = op.is_copy and readers[op.a] == 1
            op.a, op.b = renamed.get(op.a, op.a), renamed.get(op.b, op.b)
            maker = makers.get(op.a)
            if is_needless and op.slope != 1 and maker and maker.slope == 1 and maker.kind in _CAN_RECTIFY:
                maker.slope, op.slope = op.slope, 1
            if is_needless and op.slope == 1:
                renamed[op.out] = op.a
            else:
                kept.append(op)
                makers[op.out] = op
        return replace(self, output=moved(self.output), ops=kept)


_CAN_RECTIFY = (Kind.PRODUCT, Kind.BATCH_NORM, Kind.ADD, Kind.SUM)  # their backward passes do not read their outputs


def _reads(op: Op | Joint) -> list[Buffer | None]:
    if isinstance(op, Op):
        return [op.a, op.b]
    return [op.features.buffer, None if op.branch is None else op.source.buffer]
