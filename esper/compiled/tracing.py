"""Lowering a module by running it once and watching its calls to torch, so that it is never written twice."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from esper.common.trees import tensors_in
from esper.compiled.calls import EXAMPLES, Call, Scattered
from esper.compiled.format import IGNORED, Loss
from esper.compiled.ops import Fragment, Joint, Unsupported, Value
from esper.compiled.purity import python_state, refuse_hooks, refuse_side_effects
from esper.compiled.rules import RULES
from esper.compiled.weights import Layout, is_counter
from esper.growth.sites import Site
from esper.growth.wiring import Branch, splice

# These tell only of shapes and types.
_QUESTIONS = {"__get__", "__len__", "size", "dim", "numel", "is_floating_point", "is_contiguous", "promote_types"}
_UNTRACED = (Tensor.detach, Tensor.requires_grad_)  # their results are refused only if they are used
_KEEP_TARGETS = {"view", "view_as", "reshape", "reshape_as", "flatten", "squeeze", "unsqueeze", "long", "float", "to"}
_LOSSES = {F.cross_entropy: Loss.CROSS_ENTROPY, F.mse_loss: Loss.SQUARED_ERROR}
_PLAIN_LOSS = {"reduction": "mean", "ignore_index": IGNORED, "label_smoothing": 0}  # all other options are None
_signature = cache(inspect.signature)


class _Tracer(TorchFunctionMode):
    def __init__(
        self, module: nn.Module, layout: Layout, given: Value, dtype: torch.dtype, targets: Tensor | None
    ) -> None:
        super().__init__()
        self.call, self.given, self.dtype = Call(module, layout), given, dtype
        self.counters = {id(buffer): name for name, buffer in module.named_buffers() if is_counter(name)}
        self.counted: list[str] = []
        self.targets = {} if targets is None else {id(targets): targets}  # and the same in other shapes
        self.loss: tuple[Tensor, Loss, Value] | None = None
        self.failure: Unsupported | None = None  # kept, in case the module catches it

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs := kwargs or {})), function.__name__
        if function is Tensor.add_ and id(args[0]) in self.counters and args[1:] == (1,):
            self.counted.append(self.counters[id(args[0])])
        elif name in _KEEP_TARGETS and args and id(args[0]) in self.targets:
            self.targets[id(result)] = result
        elif function not in _UNTRACED and (name not in _QUESTIONS or isinstance(result, Tensor)):
            try:
                refuse_side_effects(_Tracer.run.__code__)
                (self._note_loss if function in _LOSSES else self._lower)(function, result, args, kwargs)
            except Unsupported as error:
                self.failure = self.failure or error
                raise
        return result

    def _lower(self, function: Any, result: Any, args: Any, kwargs: dict[str, Any]) -> None:
        name, call = function.__name__.strip("_"), self.call
        if function not in RULES or not torch.is_grad_enabled():
            raise Unsupported(f"it calls `{name}`" + (" without gradients" if function in RULES else ""))
        try:
            _signature(RULES[function]).bind(call, *args, **kwargs)
        except TypeError:
            raise Unsupported(f"it calls `{name}` with unusual arguments") from None
        call.function, call.result = function, result
        lowered = RULES[function](call, *args, **kwargs)
        for tensor, traced in zip(tensors_in(result), lowered if isinstance(lowered, list) else [lowered], strict=True):
            if isinstance(traced, Value | Scattered) and not self._can_hold(tensor, traced):
                raise Unsupported(f"its `{name}` does not give float32 examples along the first axis")
            call.bind(tensor, traced)

    def _can_hold(self, tensor: Tensor, view: Value | Scattered) -> bool:
        """The kernels have only floats, so whole numbers must be the inputs as they came."""
        is_input = view.buffer is self.given.buffer and not self.dtype.is_floating_point
        types = (torch.float32, *(self.dtype, torch.int64) * is_input)
        return tensor.dtype in types and (isinstance(view, Scattered) or tensor.shape == (EXAMPLES, *view.index.shape))

    def _note_loss(self, function: Any, result: Tensor, args: Any, options: dict[str, Any]) -> None:
        """torch passes a loss's two tensors by position, and its options by name."""
        (output, targets), loss = args, _LOSSES[function]
        for name, value in options.items():
            if value is not None and (isinstance(value, Tensor) or value != _PLAIN_LOSS.get(name)):
                raise Unsupported(f"its loss has `{name}` set")
        class_axis = 1 if loss is Loss.CROSS_ENTROPY else None
        shape = output.shape[:1] + output.shape[2:] if class_axis else output.shape
        if id(targets) not in self.targets or targets.shape != shape or not shape:
            raise Unsupported("its loss does not compare the output with labels, or with the targets, of each example")
        self.loss = result, loss, self.call.answers(output, class_axis)

    def at_site(self, slot: int, features: Tensor, branch: Branch | None = None) -> Tensor:
        call = self.call
        number, source = (branch.number, call.value(branch.source)) if branch else (None, None)
        if any(isinstance(op, Joint) and (op.slot, op.branch) == (slot, number) for op in call.ops):
            raise Unsupported("it runs a layer with a slot more than once")
        grown = features.detach()
        call.bind(grown, call.joint(slot, call.value(features), number, source))
        return grown

    def run(self, module: nn.Module, forward: Callable[[Tensor], Any]) -> Any:
        self.call.bind(example := torch.zeros(EXAMPLES, *self.given.index.shape, dtype=self.dtype), self.given)
        before = python_state(module)
        try:
            with torch.enable_grad(), self:
                output = forward(example)
        except Unsupported:
            raise
        except Exception as error:  # the user's code, which may raise anything
            raise self.failure or Unsupported(f"it fails on a batch of {EXAMPLES} ({error})") from error
        if self.failure or python_state(module) != before:
            raise self.failure or Unsupported("it changes its own attributes, or draws random numbers, as it runs")
        return output


def lower_seed(seed: nn.Module, layout: Layout, branch: int | None, given: Value) -> Fragment:
    """One pass in the module's present mode, which may change its buffers."""
    refuse_hooks(seed)
    tracer = _Tracer(seed, layout, given, torch.float32, None)
    output = tracer.call.value(tracer.run(seed, partial(seed, branch=branch)))
    return Fragment(given, output, tracer.call.ops, tracer.counted).without_copies()


def lower_host(
    host: nn.Module,
    layout: Layout,
    objective: Callable[..., Tensor],
    batch: tuple[Tensor, Tensor],
    sites: Sequence[Site],
) -> tuple[Fragment, Loss]:
    """Likewise, for `objective(host, batch)`. The fragment ends where the loss begins."""
    refuse_hooks(host)
    shape, targets = tuple(batch[0].shape[1:]), batch[1].new_zeros(EXAMPLES, *batch[1].shape[1:])
    given = Value.new(shape, channels_last=len(shape) > 1)
    tracer = _Tracer(host, layout, given, batch[0].dtype, targets)
    handles = [each for slot, site in enumerate(sites) for each in splice(host, site, partial(tracer.at_site, slot))]
    try:
        result = tracer.run(host, lambda inputs: objective(host, (inputs, targets)))
    finally:
        for handle in handles:
            handle.remove()
    if tracer.loss is None or tracer.loss[0] is not result:
        raise Unsupported("its loss is neither a plain cross-entropy nor a squared error")
    return Fragment(given, tracer.loss[2], tracer.call.ops, tracer.counted).without_copies(), tracer.loss[1]
