"""Finding the sites that no module's output gives: the host's input, and the pairs of layers that can be widened.

Every torch call between two weight layers is followed, so it makes no difference whether the host uses modules or
functions. An activation is known by its values, however it is computed.
"""

import json
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from esper.common.trees import tensors_in
from esper.growth.grafts import grafts_of, is_leaf, own_modules
from esper.growth.hosts import undisturbed
from esper.growth.sites import Kind, Layer, Mixing, Pair, Role, Site
from esper.growth.widening import ACTIVATIONS, GATE, NORMS, RESHAPES, NewUnits

Step = tuple[str, str]
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SAMPLE = 2**16  # values by which an activation is recognized
_GEOMETRY = ("kernel_size", "stride", "padding", "dilation", "padding_mode")


def _step(name: str, *arguments: Any, **options: Any) -> Step:
    return name, json.dumps([arguments, options])


def _describe(name: str, module: Any) -> Layer | None:
    """None for a layer that a branch cannot copy, such as a subclass that computes something else."""
    if type(module).forward is nn.Linear.forward:
        return Layer(name, 0, module.in_features, module.out_features)
    if type(module).__name__ == "Conv1D" and hasattr(module, "nf"):  # GPT-2's linear layer, stored transposed
        return Layer(name, 0, module.weight.shape[0], module.nf)
    if any(type(module).forward is kind.forward for kind in _CONVOLUTIONS) and module.groups == 1:
        geometry = json.dumps({key: getattr(module, key) for key in _GEOMETRY})
        return Layer(name, len(module.kernel_size), module.in_channels, module.out_channels, geometry)
    return None


@dataclass(frozen=True, eq=False)
class _Flow:
    """How a tensor came from the output of a weight layer."""

    origin: int  # among the calls of weight layers
    steps: tuple[Step, ...] = ()
    base: Tensor | None = None  # its values after the last step; any elementwise calls since are not yet in `steps`
    obstacle: str | None = None


@dataclass
class _LayerCall:
    name: str
    layer: Layer | None
    source: Tensor
    arrives: _Flow | None  # None if no weight layer comes before it
    output_shape: torch.Size


class _Follower(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_LayerCall] = []
        self._flows: dict[int, tuple[Tensor, _Flow]] = {}  # each tensor is held, so that its id stays its own
        self._inside = 0  # weight layers under way, whose own calls are not followed

    def enter(self, module: nn.Module, inputs: Any) -> None:
        self._inside += 1

    def leave(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._inside == 1 and (outputs := tensors_in(output)):
            source = inputs[0] if inputs and isinstance(inputs[0], Tensor) else None
            layer = None if source is None else _describe(name, module)
            arrives = self._settled(source) if id(source) in self._flows else None
            self.calls.append(
                _LayerCall(name, layer, outputs[0] if source is None else source, arrives, outputs[0].shape)
            )
            for each in outputs:
                self._flows[id(each)] = each, _Flow(len(self.calls) - 1, base=each.clone())
        self._inside -= 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._inside and (results := tensors_in(result)):
            tensors = tensors_in((args, kwargs))
            if any(id(tensor) in self._flows for tensor in tensors):
                flow = self._after(getattr(func, "__name__", "").strip("_"), args, kwargs or {}, tensors, result)
                self._flows |= {id(each): (each, flow) for each in results}
        return result

    def _after(self, name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], result: Any) -> _Flow:
        flows = list(
            {flow: None for tensor in tensors if id(tensor) in self._flows for flow in self._flows[id(tensor)][1:]}
        )
        latest = max(flows, key=lambda flow: flow.origin)

        def blocked(reason: str) -> _Flow:
            return _Flow(latest.origin, obstacle=latest.obstacle or reason)

        if len(flows) > 1:
            gated = self._gated(tensors[0], tensors[1], result) if name == "mul" and len(tensors) == 2 else None
            return gated or blocked("another signal joins in between them")
        if latest.base is None or not isinstance(result, Tensor):
            return blocked(f"`{name}` lies between them")
        if args and id(args[0]) in self._flows and (step := _mirrored(name, args, kwargs, result)):
            before = self._settled(args[0])
            return before if before.obstacle else _Flow(latest.origin, (*before.steps, step), result.clone())
        if result.shape != latest.base.shape:
            return blocked(f"`{name}` lies between them")
        if name != "prelu" and any(id(tensor) not in self._flows and tensor.numel() > 1 for tensor in tensors):
            return blocked("another tensor, such as a mask, joins in between them")
        return latest

    def _settled(self, tensor: Any) -> _Flow:
        """The tensor's flow, with the activation that leads from its base to it."""
        flow = self._flows[id(tensor)][1]
        if flow.base is None or tensor.equal(flow.base):
            return flow
        before, after = (values.flatten()[:: 1 + tensor.numel() // _SAMPLE].float() for values in (flow.base, tensor))
        slope = round(float(after[before.argmin()] / before.min()), 3) if before.min() < 0 else 0.01
        options = {name: [slope] * (name == "leaky_relu") for name in ACTIVATIONS}
        errors = {name: float((ACTIVATIONS[name](before, *options[name]) - after).abs().max()) for name in options}
        best = min(errors, key=errors.__getitem__)
        if not errors[best] <= 0.01 * float(after.abs().max()):
            return _Flow(flow.origin, obstacle="the function between them is no known activation")
        return replace(flow, steps=(*flow.steps, _step(best, *options[best])))

    def _gated(self, left: Tensor, right: Tensor, result: Tensor) -> _Flow | None:
        linear, active = sorted((self._settled(left), self._settled(right)), key=lambda flow: len(flow.steps))
        one, other = self.calls[linear.origin], self.calls[active.origin]
        if linear.obstacle or active.obstacle or linear.steps or one.source is not other.source or one is other:
            return None
        return _Flow(active.origin, (*active.steps, _step(GATE)), result.clone())


def _mirrored(name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> Step | None:
    """The step that does to new units what this call does to the host's."""
    values = args[0]
    if name in NORMS:
        return _step(name, values.ndim - 2)
    if name.startswith("dropout"):
        return _step("dropout", kwargs.get("p", 0.5))
    if (
        name in ("flatten", "view", "reshape", "squeeze")
        and values.ndim > result.ndim == 2
        and len(result) == len(values)
    ):
        return _step("flatten", 1)
    if name not in RESHAPES or name == "flatten" or tensors_in((args[1:], kwargs)) or kwargs.get("size"):
        return None
    if "pool" in name and result.shape[2:].numel() == 1 and not name.startswith("adaptive"):
        return _step(f"adaptive_{name}", 1)  # the host may have taken the window from the size of its input
    return _step(name, *(list(each) if isinstance(each, tuple) else each for each in args[1:]), **kwargs)


class LayerTrace:
    """One forward pass of `host`, which is left as it was."""

    def __init__(self, host: nn.Module, loss: Callable[[nn.Module], Tensor]) -> None:
        modules, follower = own_modules(host), _Follower()
        with ExitStack() as stack, undisturbed(host), torch.no_grad():
            for each in grafts_of(host).values():  # the host's own layers are what is widened
                each.alpha = 0.0
            for name, module in modules.items():
                if any(weight.ndim > 1 for weight in module.parameters(False)) and _is_layer(module):
                    stack.enter_context(module.register_forward_pre_hook(follower.enter))
                    stack.enter_context(module.register_forward_hook(partial(follower.leave, name)))
            with follower:
                loss(host.eval())
        self._calls, self._runs = follower.calls, Counter(call.name for call in follower.calls)
        self._taken, self._size = set(modules), sum(weight.numel() for weight in host.parameters())

    def name_for(self, role: Role) -> str:
        name = str(role)
        while name in self._taken:
            name += "_"
        return name

    def site(self, role: Role) -> Site | str:
        """The site, or why there is none."""
        return self._input() if role is Role.INPUT else self._width()

    def _input(self) -> Site | str:
        call = self._calls[0] if self._calls else None
        if call is None or call.layer is None or self._runs[call.name] > 1 or call.source.ndim < 2:
            return "the first weight layer is not a linear layer or a convolution that runs once"
        site = _site_at(self.name_for(Role.INPUT), call.layer, call.source.shape)
        mixing = Mixing.FREE if site.kind is Kind.VECTOR and _has_an_order(call.source) else Mixing.NONE
        return replace(site, role=Role.INPUT, layer=call.name, depth=0.0, mixing=mixing)

    def _width(self) -> Site | str:
        pairs, ends, left_out = [], [], []
        for call in self._calls:
            if call.arrives is not None:
                found = self._pair(first := self._calls[call.arrives.origin], call, call.arrives)
                if isinstance(found, str):
                    left_out.append(f"{first.name} → {call.name}: {found}")
                else:
                    pairs.append(found)
                    ends.append(_site_at(self.name_for(Role.WIDTH), found.second, call.output_shape))
        left_out = list(dict.fromkeys(left_out))
        if not pairs:
            return "; ".join(["no two layers form a pair that can be widened", *left_out[:3]])
        whole = {"pairs": tuple(pairs), "left_out": tuple(left_out), "host_parameters": self._size}
        return replace(ends[(len(pairs) - 1) // 2], role=Role.WIDTH, **whole)  # type: ignore[arg-type]

    def _pair(self, first: _LayerCall, second: _LayerCall, flow: _Flow) -> Pair | str:
        if first.layer is None or second.layer is None:
            return f"{(second if first.layer else first).name} is not a plain linear layer or ungrouped convolution"
        if flow.obstacle:
            return flow.obstacle
        if max(self._runs[first.name], self._runs[second.name]) > 1:
            return "one of them runs more than once"
        pair = Pair(first.layer, second.layer, flow.steps, tuple(first.source.shape[1:]))
        try:  # with a width that is not the host's
            with torch.device("meta"):
                shape = NewUnits(pair, first.layer.outputs + 1).eval()(torch.empty(first.source.shape)).shape
        except (RuntimeError, ValueError):
            shape = None
        return pair if shape == second.output_shape else "what lies between them depends on the first's width"


def _is_layer(module: nn.Module) -> bool:
    """Not a block that merely holds a matrix of its own, such as a table of positions, beside its layers."""
    return is_leaf(module) or isinstance(module, nn.MultiheadAttention | nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)


def _site_at(name: str, layer: Layer, shape: torch.Size) -> Site:
    if layer.rank:
        return Site(name, Kind.FEATURE_MAP, shape[1], tuple(shape[2:]))
    return Site(name, Kind.TOKENS if len(shape) > 2 else Kind.VECTOR, shape[-1], tuple(shape[1:-1]))


def _has_an_order(rows: Tensor) -> bool:
    """Whether each column is like its neighbour and unlike distant ones, as in a signal and not in a table."""
    centred = rows.float() - rows.float().mean(0)
    columns = centred[:, centred.norm(dim=0) > 0]
    if min(columns.shape) < 16:
        return False
    columns = columns / columns.norm(dim=0)
    near, far = ((columns[:, gap:] * columns[:, :-gap]).sum(0) for gap in (1, columns.shape[1] // 3))
    return bool(near.quantile(0.1) > 0.3 and near.mean() > far.abs().mean() + 0.3)
