"""Finding a host's sites, with their kinds and widths, from one traced batch."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from esper.errors import EsperError, unknown
from esper.growth.sites import Kind, Site, features_of


@dataclass
class _Call:
    name: str
    site: Site | None  # None when the output is no kind of features that a seed can take
    node: Any  # the output's place in the autograd graph
    depth: int  # weight layers run so far


@dataclass
class _Layer:
    """The layer that last set the width of the features."""

    width: int
    channels_first: bool
    node: Any


def _describe_layer(module: nn.Module, features: Tensor) -> _Layer | None:
    """Goes by the weight's shape, not the class, so that other libraries' layers count too."""
    weight = next((parameter for parameter in module.parameters(recurse=False) if parameter.ndim > 1), None)
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase | nn.LayerNorm):
        channels_first = False
    elif isinstance(module, nn.modules.batchnorm._NormBase | nn.GroupNorm):
        channels_first = True
    elif weight is not None and next(module.children(), None) is None:
        channels_first = weight.ndim > 2
    else:
        return None
    return _Layer(features.shape[1 if channels_first else -1], channels_first, features.grad_fn)


def _describe_site(name: str, features: Tensor, layer: _Layer | None) -> Site | None:
    if features.ndim == 2:
        return Site(name, Kind.VECTOR, features.shape[1], ())
    if layer is None or features.ndim > 5:
        return None
    first, last = features.shape[1] == layer.width, features.shape[-1] == layer.width
    if first and last:  # either axis could be the width, unless no axis has moved since the layer
        if layer.width > 1 and _axes_moved(features.grad_fn, since=layer.node):
            return None
        first, last = layer.channels_first, not layer.channels_first
    if first:
        return Site(name, Kind.FEATURE_MAP, layer.width, tuple(features.shape[2:]))
    return Site(name, Kind.TOKENS, layer.width, tuple(features.shape[1:-1])) if last else None


def _axes_moved(node: Any, since: Any) -> bool:
    if node is None or since is None or not node.next_functions or node._sequence_nr() <= since._sequence_nr():
        return False
    moves = any(word in node.name() for word in ("Permute", "Transpose", "View", "Reshape"))
    return moves or any(_axes_moved(source, since) for source, _ in node.next_functions)


class Trace:
    """One forward pass of `host`, which must be a throwaway copy. `loss` runs it on a batch.

    Sites come back with `Mixing.NONE`: shapes cannot show that anything more is safe.
    """

    def __init__(self, host: nn.Module, loss: Callable[[nn.Module], Tensor]) -> None:
        self._names = [name for name, _ in host.named_modules() if name]
        self._calls: list[_Call] = []
        self._layer: _Layer | None = None
        self._depth = 0
        hooks = [host.get_submodule(name).register_forward_hook(partial(self._record, name)) for name in self._names]
        for parameter in host.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        with torch.enable_grad():
            self._edges = _graph_edges(loss(host.eval()).grad_fn)
        for hook in hooks:
            hook.remove()
        for call in self._calls:
            call.site = call.site and replace(call.site, depth=call.depth / max(self._depth, 1))
        self._runs = Counter(call.name for call in self._calls)
        self._reached = {source for source, _ in self._edges}

    def _record(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        features = features_of(output)
        if not features.is_floating_point() or features.ndim < 2:
            self._calls.append(_Call(name, None, None, self._depth))
            return
        if layer := _describe_layer(module, features):
            self._layer = layer
            self._depth += any(parameter.ndim > 1 for parameter in module.parameters())
        self._calls.append(_Call(name, _describe_site(name, features, self._layer), features.grad_fn, self._depth))

    def _obstacle(self, call: _Call) -> str | None:
        if self._runs[call.name] > 1:
            return "runs more than once in a forward pass"
        if call.site is None:
            return "does not return a feature map, tokens or a vector"
        if call.node is not None and call.node not in self._reached:
            return "has no effect on the loss"
        return None

    def usable(self) -> list[Site]:
        """Every module that could be a site, in the order in which they run."""
        return [call.site for call in self._calls if call.site and not self._obstacle(call)]

    def named(self, patterns: Sequence[str]) -> list[Site]:
        """The sites with these names or glob patterns; a `*` stays within one level of a dotted name."""
        usable = {site.name for site in self.usable()}
        chosen: set[str] = set()
        for pattern in patterns:
            matches = [n for n in self._names if n.count(".") == pattern.count(".") and fnmatchcase(n, pattern)]
            if not matches:
                raise unknown("module", pattern, self._names)
            if not usable.intersection(matches):
                reasons = (self._obstacle(call) for call in self._calls if call.name == matches[0])
                raise EsperError(f"{matches[0]!r} cannot be a slot: it {next(reasons, 'is never called')}.")
            chosen.update(matches)
        return [site for site in self.usable() if site.name in chosen]

    def best(self, count: int) -> list[Site]:
        """Up to `count` sites, spread over the host's depth, at the ends of its blocks."""
        calls = [c for c in self._calls if c.node is not None and not self._obstacle(c) and 0 < c.depth < self._depth]
        if not calls:
            raise EsperError(
                "The model has no usable site: no module between two of its weight layers returns a feature "
                "map, tokens or a vector. Name a module yourself with `slots` (`slots.names` in a config)."
            )
        spans = [(target._sequence_nr(), source._sequence_nr()) for source, target in self._edges if target]
        # A site that no skip connection bypasses sees all of the signal.
        bypasses = {c.name: sum(start < c.node._sequence_nr() < end for start, end in spans) for c in calls}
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


def _graph_edges(root: Any) -> list[tuple[Any, Any]]:
    """(operation, operation that made its input) pairs; the second is None for a parameter or a constant."""
    edges, seen, pending = [], {root}, [root] if root else []
    while pending:
        node = pending.pop()
        for source, _ in node.next_functions:
            computed = source if source is not None and source.next_functions else None
            edges.append((node, computed))
            if computed is not None and computed not in seen:
                seen.add(computed)
                pending.append(computed)
    return edges
