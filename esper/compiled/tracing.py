"""Lowering a module by running it once and watching its calls to torch, so that it is never written twice."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from esper.common.trees import tensors_in
from esper.compiled.calls import EXAMPLES, Call
from esper.compiled.ops import Fragment, Joint, Unsupported, Value
from esper.compiled.rules import RULES
from esper.compiled.weights import Layout, is_counter
from esper.growth.sites import Site
from esper.growth.wiring import Branch, splice

_QUESTIONS = {
    "__get__",
    "__len__",
    "size",
    "dim",
    "numel",
    "is_floating_point",
    "is_contiguous",
}  # about shape and type
_UNTRACED = (Tensor.detach, Tensor.requires_grad_)  # their results are refused only if they are used
_signature = cache(inspect.signature)


class _Tracer(TorchFunctionMode):
    def __init__(self, module: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.call = Call(module, layout)
        self.counters = {id(buffer): name for name, buffer in module.named_buffers() if is_counter(name)}
        self.counted: list[str] = []
        self.failure: Unsupported | None = None  # kept, in case the module catches it

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        if function is Tensor.add_ and id(args[0]) in self.counters and args[1:] == (1,):
            self.counted.append(self.counters[id(args[0])])
        elif function not in _UNTRACED and (function.__name__ not in _QUESTIONS or isinstance(result, Tensor)):
            try:
                self._lower(function, result, args, kwargs)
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
        for tensor, value in zip(tensors_in(result), lowered if isinstance(lowered, list) else [lowered], strict=True):
            if tensor.dtype != torch.float32 or tensor.shape != (EXAMPLES, *value.index.shape):
                raise Unsupported(f"its `{name}` does not give float32 examples along the first axis")
            call.bind(tensor, value)

    def at_site(self, slot: int, features: Tensor, branch: Branch | None = None) -> Tensor:
        call = self.call
        number, source = (branch.number, call.value(branch.source)) if branch else (None, None)
        if any(isinstance(op, Joint) and (op.slot, op.branch) == (slot, number) for op in call.ops):
            raise Unsupported("it runs a layer with a slot more than once")
        grown = features.detach()
        call.bind(grown, call.joint(slot, call.value(features), number, source))
        return grown


def lower(
    module: nn.Module, layout: Layout, run: Callable[[Tensor], Any], given: Value, sites: Sequence[Site] = ()
) -> Fragment:
    """The pass that `run` makes through `module`, in its present mode. It may change the module's buffers."""
    tracer, example = _Tracer(module, layout), torch.zeros(EXAMPLES, *given.index.shape)
    tracer.call.bind(example, given)
    handles = [each for slot, site in enumerate(sites) for each in splice(module, site, partial(tracer.at_site, slot))]
    try:
        with torch.enable_grad(), tracer:
            output = run(example)
    except Unsupported:
        raise
    except Exception as error:  # the user's code, which may raise anything
        raise tracer.failure or Unsupported(f"it fails on a batch of {EXAMPLES} ({error})") from error
    finally:
        for handle in handles:
            handle.remove()
    if tracer.failure or not isinstance(output, Tensor):
        raise tracer.failure or Unsupported(f"it returns a {type(output).__name__}, not one tensor")
    return Fragment(given, tracer.call.value(output), tracer.call.ops, tracer.counted).without_copies()
