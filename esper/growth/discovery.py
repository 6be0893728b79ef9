"""Finding a host's sites, with their kinds and widths, from one traced batch."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from esper.common.errors import EsperError, unknown
from esper.growth.grafts import is_leaf, own_modules
from esper.growth.graph import Graph
from esper.growth.hosts import requiring_grad, undisturbed
from esper.growth.pairs import LayerTrace
from esper.growth.sites import Kind, Role, Site, features_of, with_features

_CHANNEL_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d, nn.GroupNorm),
)
_MOVES_AXES = ("Permute", "Transpose", "View", "Reshape")


@dataclass
class _Layer:
    """The layer that last set the width of the features."""

    width: int
    channels_first: bool
    node: Any


@dataclass
class _Call:
    name: str
    shape: torch.Size | None  # None when the output holds no float features
    node: Any  # the output's place in the autograd graph
    layer: _Layer | None
    depth: int  # weight layers run so far
    site: Site | None = None


def _describe_layer(module: nn.Module, features: Tensor) -> _Layer | None:
    """Goes by the weight's shape, not the class, so that other libraries' layers count too."""
    weight = next((parameter for parameter in module.parameters(recurse=False) if parameter.ndim > 1), None)
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase | nn.LayerNorm):
        channels_first = False
    elif isinstance(module, _CHANNEL_NORMS):
        channels_first = True
    elif weight is not None and is_leaf(module):
        channels_first = weight.ndim > 2
    else:
        return None
    return _Layer(features.shape[1 if channels_first else -1], channels_first, features.grad_fn)


def _describe_site(call: _Call, graph: Graph) -> Site | None:
    name, shape, layer = call.name, call.shape, call.layer
    if shape is not None and len(shape) == 2:
        return Site(name, Kind.VECTOR, shape[1], ())
    if shape is None or layer is None or len(shape) > 5:
        return None
    first, last = shape[1] == layer.width, shape[-1] == layer.width
    if first and last:  # either axis could be the width, unless no axis has moved since the layer
        since = graph.between(layer.node, call.node)
        if layer.width > 1 and any(word in node.name() for node in since for word in _MOVES_AXES):
            return None
        first, last = layer.channels_first, not layer.channels_first
    if first:
        return Site(name, Kind.FEATURE_MAP, layer.width, tuple(shape[2:]))
    return Site(name, Kind.TOKENS, layer.width, tuple(shape[1:-1])) if last else None


class Trace:
    """One forward pass of `host`, which is left as it was. `loss` runs it on a batch.

    Sites come back with `Mixing.NONE`: shapes cannot show that anything more is safe.
    """

    def __init__(self, host: nn.Module, loss: Callable[[nn.Module], Tensor]) -> None:
        self._host, self._loss = host, loss
        self._names = [name for name in own_modules(host) if name]
        self._calls: list[_Call] = []
        self._layer: _Layer | None = None
        self._depth = 0
        self._weight_layers: dict[Any, str] = {}  # by their outputs' places in the graph
        with ExitStack() as stack:
            for context in (undisturbed(host), requiring_grad(list(host.parameters()), True), torch.enable_grad()):
                stack.enter_context(context)
            for name in self._names:
                if not isinstance(module := host.get_submodule(name), torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_hook(partial(self._record, name)))
            self.graph = Graph(loss(host.eval()).grad_fn)
        for call in self._calls:
            site = _describe_site(call, self.graph)
            call.site = site and replace(site, depth=call.depth / max(self._depth, 1))
        self._runs = Counter(call.name for call in self._calls)

    def _record(self, name: str, module: nn.Module, inputs: Any, output: Any) -> Any:
        features = features_of(output)
        if not features.is_floating_point() or features.ndim < 2:
            self._calls.append(_Call(name, None, None, None, self._depth))
            return output
        # The copy shows whether the loss reads this output, and not just the same tensor by a way inside the module.
        features = features.clone()
        if layer := _describe_layer(module, features):
            self._layer = layer
            if any(weight.ndim > 1 for each in own_modules(module).values() for weight in each.parameters(False)):
                self._depth += 1
                self._weight_layers[features.grad_fn] = name
        self._calls.append(_Call(name, features.shape, features.grad_fn, self._layer, self._depth))
        return with_features(output, features)

    def _obstacle(self, call: _Call) -> str | None:
        if self._runs[call.name] > 1:
            return "runs more than once in a forward pass"
        if call.site is None:
            return "does not return a feature map, tokens or a vector"
        if call.node is not None and call.node not in self.graph.place:
            return "has no effect on the loss"
        return None

    @cached_property
    def layers(self) -> LayerTrace:
        return LayerTrace(self._host, self._loss)

    def last_layers(self) -> list[str]:
        """The weight layers that reach the loss through no other."""
        return [self._weight_layers[node] for node in self.graph.nearest(self._weight_layers)]

    def usable(self) -> list[Site]:
        """Every module that could be a site, in the order in which they run."""
        return [call.site for call in self._calls if call.site and not self._obstacle(call)]

    def named(self, patterns: Sequence[str]) -> list[Site]:
        """The sites with these names or glob patterns; a `*` stays within one level of a dotted name.

        "input" and "width" name those two sites, which come last.
        """
        usable = {site.name for site in self.usable()}
        chosen: set[str] = set()
        spanning = []
        for pattern in dict.fromkeys(patterns):
            if pattern.rstrip("_") in (Role.INPUT, Role.WIDTH) and pattern not in self._names:
                if isinstance(site := self.layers.site(Role(pattern.rstrip("_"))), str):
                    raise EsperError(f"{pattern!r} cannot be a slot: {site}.")
                spanning.append(site)
                continue
            matches = [n for n in self._names if n.count(".") == pattern.count(".") and fnmatchcase(n, pattern)]
            if not matches:
                raise unknown("module", pattern, self._names)
            if not usable.intersection(matches):
                reasons = (self._obstacle(call) for call in self._calls if call.name == matches[0])
                raise EsperError(f"{matches[0]!r} cannot be a slot: it {next(reasons, 'is never called')}.")
            chosen.update(matches)
        return [site for site in self.usable() if site.name in chosen] + sorted(spanning, key=lambda site: site.role)

    def best(self, count: int) -> list[Site]:
        """Up to `count` sites, spread over the host's depth, at the ends of its blocks."""
        calls = [c for c in self._calls if c.node is not None and not self._obstacle(c) and 0 < c.depth < self._depth]
        if not calls and self._runs and min(self._runs.values()) > 1:
            raise EsperError("The model has no usable site: the loss runs each of its modules more than once.")
        if not calls:
            raise EsperError(
                "The model has no usable site: no module between two of its weight layers returns a feature "
                "map, tokens or a vector. Name a module yourself with `slots` (`slots.names` in a config)."
            )
        # A site that no skip connection bypasses sees all of the signal.
        bypasses = {call.name: self.graph.bypasses(call.node) for call in calls}
        fewest = min(bypasses.values())
        by_depth: dict[int, Site] = {}
        for call in calls:
            assert call.site is not None
            earlier = by_depth.get(call.depth)
            pooled_away = earlier and math.prod(earlier.positions) > 1 and math.prod(call.site.positions) == 1
            if bypasses[call.name] == fewest and not pooled_away:
                by_depth[call.depth] = call.site
        sites = list(by_depth.values())
        count = min(count, len(sites))
        return [sites[math.ceil((index + 1) * len(sites) / count) - 1] for index in range(count)]
