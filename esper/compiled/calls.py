"""What a lowering rule knows: the call to torch that it stands for, and what is behind each tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from esper.common.trees import tensors_in
from esper.compiled.builder import Builder
from esper.compiled.format import ABSENT
from esper.compiled.ops import Buffer, Index, Unsupported, Value
from esper.compiled.weights import Layout, float_tensors

EXAMPLES = 3  # in the batch that is traced
_EXAMPLE_STRIDE = 2**32


@dataclass
class Scattered:
    """A view of all the examples, which may lie on any axis. Only other views and the loss can take one."""

    buffer: Buffer
    marked: Index  # each row number, plus its example's mark

    @classmethod
    def of(cls, value: "Value | Scattered") -> "Scattered":
        if isinstance(value, Scattered):
            return value
        return cls(value.buffer, np.add.outer(_EXAMPLE_STRIDE * np.arange(EXAMPLES), value.index))

    def gathered(self) -> "Value | Scattered":
        """A value if the examples are on the first axis, each with the same view of its own rows."""
        examples, rows = np.divmod(self.marked, _EXAMPLE_STRIDE)
        if rows.shape[:1] != (EXAMPLES,) or (rows != rows[0]).any():
            return self
        is_mixed = ((range(EXAMPLES) != examples.T) & (rows.T > 0)).any()
        return self if is_mixed else Value(self.buffer, np.asarray(rows[0], np.int32))


@dataclass
class WeightView:
    offset: int
    index: Index  # of the weight's entries, from 1


class Positions:
    """An `arange`, or a view of one. The traced tensor holds the numbers, which no example changes."""


Traced = Value | Scattered | WeightView | Positions


class Call(Builder):
    function: Callable[..., Any]
    result: Any  # torch's own

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        super().__init__()
        self._offsets = {id(tensor): layout.places[name].start for name, tensor in float_tensors(module)}
        self._known: dict[int, tuple[Tensor, Traced | None]] = {}  # holding the tensor keeps its id from being reused

    def bind(self, tensor: Tensor, traced: Traced) -> None:
        if id(tensor) in self._offsets:
            raise Unsupported("it changes a weight in its forward pass")
        old = _buffer_of(self._known[id(tensor)][1]) if id(tensor) in self._known else None
        if old and old is not _buffer_of(traced):
            # It was changed in place, and so were its other views, which have no value now.
            for key, (view, _) in [each for each in self._known.items() if _buffer_of(each[1][1]) is old]:
                if view.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr():
                    self._known[key] = view, None
        self._known[id(tensor)] = tensor, traced

    def behind(self, tensor: Any) -> Traced:
        if id(tensor) in self._offsets:
            return WeightView(self.weight(tensor), np.arange(1, 1 + tensor.numel()).reshape(tensor.shape))
        if id(tensor) not in self._known:
            raise Unsupported("it works on a constant or a detached tensor in place of the examples")
        if (traced := self._known[id(tensor)][1]) is None:
            raise Unsupported("it changes a tensor in place and then reads another view of it")
        return traced

    def examples(self, tensor: Any) -> Value | Scattered:
        if not isinstance(traced := self.behind(tensor), Value | Scattered):
            raise Unsupported("it works on a weight or a constant in place of the examples")
        return traced

    def value(self, tensor: Any) -> Value:
        return _on_first_axis(self.examples(tensor))

    def answers(self, scores: Tensor, class_axis: int | None) -> Value:
        """`[answer, class]` for each example. With no `class_axis`, all of its outputs make one answer."""
        view = Scattered.of(self.examples(scores))
        marked = view.marked if class_axis is None else np.moveaxis(view.marked, class_axis, -1)
        size = marked.size // EXAMPLES if class_axis is None else marked.shape[-1]
        return _on_first_axis(Scattered(view.buffer, marked.reshape(EXAMPLES, -1, size)).gathered())

    def weight(self, tensor: Tensor | None) -> int:
        if tensor is not None and id(tensor) not in self._offsets:
            raise Unsupported("it uses a weight that is neither a parameter nor a buffer")
        return ABSENT if tensor is None else self._offsets[id(tensor)]

    def operand(self, tensor: Tensor) -> Value:
        """Of an elementwise op: examples, or a weight that broadcasts over them."""
        has_all_axes, traced = tensor.ndim == self.result.ndim, self.behind(tensor)
        if isinstance(traced, WeightView) and not (has_all_axes and (traced.index != traced.index[:1]).any()):
            index = np.asarray(traced.index[0] if has_all_axes else traced.index, np.int32)
            return Value(self.spread(traced.offset, (int(index.max()),)).buffer, index)
        if isinstance(traced, Value) and not has_all_axes:
            raise Unsupported("it broadcasts one example against another")
        return self.value(tensor)

    def rearranged(self, tensor: Tensor, *args: Any, **kwargs: Any) -> list[Traced]:
        """Makes the same call on the row numbers."""

        def moved(index: Index) -> list[Index]:
            views = self.function(torch.from_numpy(np.array(index, np.float64, order="C")), *args, **kwargs)
            return [each.numpy().astype(np.int64) for each in tensors_in(views)]

        traced = self.behind(tensor)
        if isinstance(traced, Positions):
            return [traced for _ in tensors_in(self.result)]
        if isinstance(traced, WeightView):
            return [WeightView(traced.offset, index) for index in moved(traced.index)]
        return [Scattered(traced.buffer, marked).gathered() for marked in moved(Scattered.of(traced).marked)]


def _buffer_of(traced: Traced | None) -> Buffer | None:
    return traced.buffer if isinstance(traced, Value | Scattered) else None


def _on_first_axis(view: Value | Scattered) -> Value:
    if isinstance(view, Scattered):
        raise Unsupported("it moves the examples off the first axis")
    return view
