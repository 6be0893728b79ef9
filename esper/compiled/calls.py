"""What a lowering rule knows: the call to torch that it stands for, and the values behind the tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from esper.common.trees import tensors_in
from esper.compiled.builder import Builder
from esper.compiled.format import ABSENT
from esper.compiled.ops import Unsupported, Value
from esper.compiled.weights import Layout, float_tensors

EXAMPLES = 3  # in the batch that is traced
_EXAMPLE_STRIDE = 2**32


class Call(Builder):
    function: Callable[..., Any]
    result: Any  # torch's own

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        super().__init__()
        self._offsets = {id(tensor): layout.places[name].start for name, tensor in float_tensors(module)}
        self._values: dict[int, tuple[Tensor, Value]] = {}  # holding the tensor keeps its id from being used again

    def bind(self, tensor: Tensor, value: Value) -> None:
        if id(tensor) in self._offsets:
            raise Unsupported("it changes a weight in its forward pass")
        if id(tensor) in self._values and (old := self._values[id(tensor)][1].buffer) is not value.buffer:
            # It was changed in place, and so were its other views, which have no value now.
            for key, (view, _) in [each for each in self._values.items() if each[1][1].buffer is old]:
                if view.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr():
                    self._values[key] = view, None  # type: ignore[assignment]
        self._values[id(tensor)] = tensor, value

    def value(self, tensor: Any) -> Value:
        if id(tensor) not in self._values:
            raise Unsupported("it works on a weight, a constant or a detached tensor in place of the examples")
        if (value := self._values[id(tensor)][1]) is None:
            raise Unsupported("it changes a tensor in place and then reads another view of it")
        return value

    def weight(self, tensor: Tensor | None) -> int:
        if tensor is not None and id(tensor) not in self._offsets:
            raise Unsupported("it uses a weight that is neither a parameter nor a buffer")
        return ABSENT if tensor is None else self._offsets[id(tensor)]

    def operand(self, tensor: Tensor) -> Value:
        """Of an elementwise op: examples, or a weight that broadcasts over them."""
        has_all_axes = tensor.ndim == self.result.ndim
        if id(tensor) in self._offsets and not (has_all_axes and len(tensor) != 1):
            return self.spread(self.weight(tensor), tuple(tensor.shape[has_all_axes:]))
        if id(tensor) in self._values and not has_all_axes:
            raise Unsupported("it broadcasts one example against another")
        return self.value(tensor)

    def rearranged(self, tensor: Tensor, *args: Any, **kwargs: Any) -> list[Value]:
        """Makes the same call on the row numbers, each marked with its example."""
        value, marks = self.value(tensor), _EXAMPLE_STRIDE * np.arange(EXAMPLES)
        marked = torch.from_numpy(np.ascontiguousarray(np.add.outer(marks, value.index), np.float64))
        views = []
        for moved in tensors_in(self.function(marked, *args, **kwargs)):
            examples, rows = np.divmod(moved.numpy().astype(np.int64), _EXAMPLE_STRIDE)
            if (
                moved.shape[:1] != (EXAMPLES,)
                or (rows != rows[0]).any()
                or ((range(EXAMPLES) != examples.T) & (rows.T > 0)).any()
            ):
                raise Unsupported(f"its `{self.function.__name__.strip('_')}` moves the examples off the first axis")
            views.append(Value(value.buffer, np.asarray(rows[0], np.int32)))
        return views
