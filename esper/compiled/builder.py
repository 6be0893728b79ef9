"""The primitive ops, as functions of values."""

import numpy as np

from esper.compiled.format import ABSENT, Function, Kind
from esper.compiled.ops import Buffer, Index, Joint, Op, Value


class Builder:
    """Each method adds ops and returns their result. A weight is its offset in the module's state."""

    def __init__(self) -> None:
        self.ops: list[Op | Joint] = []

    def map(
        self, x: Value, function: Function = Function.LINEAR, p: float = 1, q: float = 0, slope: float = 1
    ) -> Value:
        out = _shaped_like(x.index.shape, x)
        self.ops.append(Op(Kind.MAP, out.buffer, x.buffer, x.table_for(out), variant=function, p=p, q=q, slope=slope))
        return out

    def add(self, a: Value, b: Value, factor: float = 1) -> Value:
        return self._pairwise(Kind.ADD, a, b, factor)

    def multiply(self, a: Value, b: Value) -> Value:
        return self._pairwise(Kind.MULTIPLY, a, b, 1)

    def _pairwise(self, kind: Kind, a: Value, b: Value, p: float) -> Value:
        out = _shaped_like(np.broadcast_shapes(a.index.shape, b.index.shape), a, b)
        self.ops.append(Op(kind, out.buffer, a.buffer, a.table_for(out), b.buffer, b.table_for(out), p=p))
        return out

    def spread(self, weight: int, shape: tuple[int, ...]) -> Value:
        out = Value.new(shape)
        self.ops.append(Op(Kind.SPREAD, out.buffer, weight=weight))
        return out

    def product(self, x: Value, windows: Index, out: Value, weight: int, bias: int) -> Value:
        """`windows` is `[group, position, entry]`, and the rows of `out` run over position, group and output."""
        outputs = out.buffer.rows // (windows.shape[0] * windows.shape[1])
        self.ops.append(Op(Kind.PRODUCT, out.buffer, x.buffer, windows, outputs=outputs, weight=weight, bias=bias))
        return out

    def embed(self, tokens: Value, weight: int, vocabulary: int, width: int, padding: int) -> Value:
        out = Value.new((*tokens.index.shape, width))
        table = tokens.index.ravel()
        self.ops.append(
            Op(
                Kind.EMBED,
                out.buffer,
                tokens.buffer,
                table,
                variant=vocabulary,
                outputs=width,
                weight=weight,
                q=padding,
            )
        )
        return out

    def dot(self, a: Value, b: Value, factor: float = 1) -> Value:
        """Along the last axis. The others broadcast."""
        of_a, of_b = np.broadcast_arrays(a.index, b.index)
        out = Value.new(of_a.shape[:-1])
        of_a, of_b = (np.array(each.reshape(out.buffer.rows, -1), np.int32, order="C") for each in (of_a, of_b))
        self.ops.append(Op(Kind.DOT, out.buffer, a.buffer, of_a, b.buffer, of_b, p=factor))
        return out

    def softmax(self, x: Value) -> Value:
        """Along the last axis, of a value that holds each row of its buffer once. It may end in zeros, for a mask."""
        out = x.like()
        self.ops.append(Op(Kind.SOFTMAX, out.buffer, x.buffer, x.index.reshape(-1, x.index.shape[-1])))
        return out

    def pool(self, x: Value, windows: Index, factors: np.ndarray | float | None) -> Value:
        """Over the last axis of `windows`: the maximum if `factors` is None, else the sum times its factor."""
        shape = windows.shape[:-1]
        out = Value.new(shape, channels_last=len(shape) > 1)
        order = np.argsort(out.index, axis=None)
        scale = None if factors is None else np.broadcast_to(factors, shape).ravel()[order].astype(np.float32)
        kind, table = Kind.MAX if factors is None else Kind.SUM, windows.reshape(len(order), -1)[order]
        self.ops.append(Op(kind, out.buffer, x.buffer, table, b_table=scale))
        return out

    def standardize(self, x: Value, groups: int, eps: float, centres: bool = True) -> Value:
        """Each of `groups` runs of the entries, apart."""
        table = x.index.reshape(groups, -1)
        order = table.argsort(1, kind="stable")  # so that the output keeps the input's order in memory
        index = (1 + order.argsort(1) + table.shape[1] * np.arange(groups)[:, None]).astype(np.int32)
        out = Value(Buffer(table.size, spare=groups), index.reshape(x.index.shape))
        table = np.take_along_axis(table, order, 1)
        self.ops.append(Op(Kind.STANDARDIZE, out.buffer, x.buffer, table, variant=centres, p=eps))
        return out

    def batch_norm(self, x: Value, weights: list[int], from_batch: bool, momentum: float, eps: float) -> Value:
        """`weights` are the scale, the shift, and the running mean and variance."""
        channels = len(x.index)
        out, table = Value.new(x.index.shape, True, spare=4 * channels), x.index.reshape(channels, -1).T
        op = Op(Kind.BATCH_NORM, out.buffer, x.buffer, table, variant=from_batch, p=eps, q=momentum)
        op.weight, op.bias, op.mean, op.variance = weights
        self.ops.append(op)
        return out

    def affine(self, x: Value, weight: int, bias: int, shape: tuple[int, ...]) -> Value:
        x = x if weight == ABSENT else self.multiply(x, self.spread(weight, shape))
        return x if bias == ABSENT else self.add(x, self.spread(bias, shape))

    def joint(self, slot: int, features: Value, branch: int | None, source: Value | None) -> Value:
        features = self.map(features)  # the copy is dropped again if nothing else reads the features
        grown = features.like()
        self.ops.append(Joint(slot, branch, features, source or features, grown.buffer))
        return grown


def _shaped_like(shape: tuple[int, ...], *operands: Value) -> Value:
    """In the order of an operand where that can be, so that both are read straight through."""
    model = next((each for each in operands if each.index.shape == shape and each.is_whole), None)
    return Value.new(shape) if model is None else model.like()
