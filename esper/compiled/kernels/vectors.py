"""Vectors and pointers for Numba, which would not keep a block of sums in registers by itself.

LLVM maps a vector onto whatever the processor has. A kernel must be unable to raise, which rules out a `range` with a
variable step and a whole-number power.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from esper.compiled.format import IS_WIDE, LANES

F = TypeVar("F", bound=Callable[..., Any])
# For annotations; Numba infers the real types.
Row = Any
Pointer = Any
Record = Any

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


def kernel(function: F, inline: bool = False) -> F:
    """Callable only from other kernels. Dividing by zero gives NaN or infinity, as in torch."""
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(error_model="numpy", forceinline=inline, **options)(function))


def inlined(function: F) -> F:
    return kernel(function, inline=True)


class Vector(types.Type):
    def __init__(self, lanes: int, element: Any = _FLOAT) -> None:
        self.lanes, self.llvm = lanes, ir.VectorType(element, lanes)
        super().__init__(f"Vector({lanes}, {element})")


register_model(Vector)(lambda manager, vector: models.PrimitiveModel(manager, vector, vector.llvm))
ROW, MASK, EIGHT = Vector(LANES), Vector(LANES, ir.IntType(1)), Vector(8)
# Eight registers of sums keep a processor busy, and a wide one has room for sixteen. So a span is two rows there, and
# otherwise one. A piece of a span is all of it there, and otherwise a half.
PIECES, SPANNED = (1, 2) if IS_WIDE else (2, 1)
SPAN, PIECE = Vector(LANES * SPANNED), Vector(LANES * SPANNED // PIECES)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(lanes)), lanes))


def _as_vector(context: Any, builder: Any, value: Any, given: Any, vector: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    empty = ir.Constant(vector.llvm, ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, given, types.float32), _INT(0))
    return _shuffle(builder, first, empty, [0] * vector.lanes)


def _define_operator(function: Any, emit: Callable[..., Any], result: Vector | None = None) -> None:
    def vector_of(left: Any, right: Any) -> Any:
        return next((each for each in (left, right) if isinstance(each, Vector)), None)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, pairs = vector_of(*signature.args), zip(arguments, signature.args, strict=True)
        return emit(builder, *(_as_vector(context, builder, *pair, vector) for pair in pairs))

    type_callable(function)(
        lambda context: lambda left, right: vector_of(left, right) and (result or vector_of(left, right))
    )
    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *operands)(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):  # "contract" lets a product and a sum become one instruction, and allows nothing else
        _define_operator(
            getattr(operator, _prefix + _name),
            lambda builder, a, b, name=_instruction: getattr(builder, name)(a, b, flags=["contract"]),
        )
for _name, _symbol in {"lt": "<", "gt": ">", "eq": "=="}.items():
    _define_operator(getattr(operator, _name), lambda builder, a, b, s=_symbol: builder.fcmp_ordered(s, a, b), MASK)

type_callable(operator.add)(lambda context: lambda left, right: left if isinstance(left, types.CPointer) else None)
lower_builtin(operator.add, types.CPointer, types.Integer)(
    lambda context, builder, signature, arguments: builder.gep(arguments[0], [arguments[1]])
)


def _instruction_for(result: Any, emit: Callable[..., Any], vector: Vector | None = None) -> Any:
    """A function for kernels that emits `emit(builder, *arguments)`. With `vector`, numbers are spread over one."""

    def typer(typing: Any, *given: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            values = cgutils.unpack_tuple(builder, packed[0])
            pairs = zip(values, given, strict=True)
            return emit(
                builder, *([_as_vector(context, builder, *pair, vector) for pair in pairs] if vector else values)
            )

        return result(types.StarArgTuple.from_types(given)), lower

    return intrinsic(typer)


def _call(builder: Any, name: str, *arguments: Any, result: Any = ROW.llvm) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, arguments, fastmath=["reassoc"] if result == _FLOAT else [])


def _piece_at(builder: Any, first: Any, last: Any, number: Any) -> Any:
    if IS_WIDE:
        return _shuffle(builder, builder.load(first), builder.load(last), [*range(PIECE.lanes)])
    return builder.load(builder.gep(builder.bitcast(first, PIECE.llvm.as_pointer()), [number]))


def _totals(row: int, builder: Any, *pieces: Any) -> Any:
    """The sums of one row of eight pieces: of neighbours within each group of four lanes, and then of the groups."""
    level = list(pieces)
    if IS_WIDE:
        halves = [[*range(start, start + 8)] for start in (row * LANES, row * LANES + 8)]
        level = [builder.fadd(*(_shuffle(builder, piece, piece, half) for half in halves)) for piece in pieces]
    within, across = [0, 2, 8, 10, 4, 6, 12, 14], [0, 1, 2, 3, 8, 9, 10, 11]
    for lanes, gap in ((within, 1), (within, 1), (across, 4)):
        level = [
            builder.fadd(_shuffle(builder, a, b, lanes), _shuffle(builder, a, b, [lane + gap for lane in lanes]))
            for a, b in zip(level[::2], level[1::2], strict=True)
        ]
    return level[0]


def _low_bits_as_exponent(builder: Any, row: Any) -> Any:
    integers = ir.VectorType(_INT, LANES)
    return builder.bitcast(builder.shl(builder.bitcast(row, integers), ir.Constant(integers, [23] * LANES)), ROW.llvm)


row_of = _instruction_for(ROW, lambda builder, row: row, ROW)
piece_of = _instruction_for(PIECE, lambda builder, piece: piece, PIECE)
span_of = _instruction_for(SPAN, lambda builder, a, b: _shuffle(builder, a, b, [*range(SPAN.lanes)]), ROW)
first_of = _instruction_for(ROW, lambda builder, span: _shuffle(builder, span, span, [*range(SPAN.lanes)][:LANES]))
last_of = _instruction_for(ROW, lambda builder, span: _shuffle(builder, span, span, [*range(SPAN.lanes)][-LANES:]))
where = _instruction_for(ROW, lambda builder, mask, yes, no: builder.select(mask, yes, no), ROW)
sqrt = _instruction_for(ROW, lambda builder, row: _call(builder, "sqrt", row))
log = _instruction_for(ROW, lambda builder, row: _call(builder, "log", row))
absolute = _instruction_for(ROW, lambda builder, row: _call(builder, "fabs", row))
total = _instruction_for(
    types.float32, lambda builder, row: _call(builder, "vector.reduce.fadd", _FLOAT(-0.0), row, result=_FLOAT)
)
first_totals, last_totals = (_instruction_for(EIGHT, partial(_totals, row)) for row in (0, 1))
piece_at = _instruction_for(PIECE, _piece_at)
lane = _instruction_for(types.float32, lambda builder, vector, index: builder.extract_element(vector, index))
low_bits_as_exponent = _instruction_for(ROW, _low_bits_as_exponent)


def _pointer_to(target: Any, element: Any) -> Any:
    """A function that takes an address, or another pointer."""

    def convert(builder: Any, value: Any) -> Any:
        return (builder.inttoptr if isinstance(value.type, ir.IntType) else builder.bitcast)(
            value, element.as_pointer()
        )

    return _instruction_for(types.CPointer(target), convert)


rows_at = _pointer_to(ROW, ROW.llvm)
floats_at, doubles_at = _pointer_to(types.float32, _FLOAT), _pointer_to(types.float64, ir.DoubleType())
table_at, indices_at = _pointer_to(types.int32, _INT), _pointer_to(types.int64, ir.IntType(64))
flags_at = _pointer_to(types.uint8, ir.IntType(8))


def reader_of(dtype: np.dtype[np.void]) -> Any:
    """A function from an array's address and an index to the record there."""

    def locate(builder: Any, address: Any, index: Any) -> Any:
        start = builder.inttoptr(address, ir.ArrayType(ir.IntType(8), dtype.itemsize).as_pointer())
        return builder.gep(start, [index])

    return _instruction_for(numba.from_dtype(dtype), locate)
