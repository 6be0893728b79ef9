"""New hidden units between pairs of a host's layers, as side branches, so that no layer has to be resized."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.growth.layers import zeroed
from esper.growth.sites import Layer, Pair, Site

ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "relu": F.relu,
    "identity": torch.clone,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda values: values * torch.sigmoid(1.702 * values),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    **{name: getattr(F, name) for name in ("gelu", "silu", "elu", "selu", "relu6", "hardswish", "mish", "softplus")},
    "leaky_relu": F.leaky_relu,
}
# Each treats the channels apart, and so works on any number of them.
RESHAPES: dict[str, Callable[..., Tensor]] = {
    **{
        f"{pool}_pool{rank}d": getattr(F, f"{pool}_pool{rank}d")
        for pool in ("max", "avg", "adaptive_max", "adaptive_avg")
        for rank in (1, 2, 3)
    },
    "pad": F.pad,
    "interpolate": F.interpolate,
    "mean": torch.mean,
    "amax": torch.amax,
    "flatten": torch.flatten,
}
NORMS: dict[str, Callable[..., nn.Module]] = {
    "batch_norm": lambda units, rank: getattr(nn, f"BatchNorm{max(rank, 1)}d")(units),
    "instance_norm": lambda units, rank: nn.GroupNorm(units, units),
    "group_norm": lambda units, rank: nn.GroupNorm(1, units),
    "layer_norm": lambda units, rank: nn.LayerNorm(units),
    "rms_norm": lambda units, rank: nn.RMSNorm(units),
}
GATE = "gate"  # multiplies by another layer on the same input, as in SwiGLU


class _Operation(nn.Module):
    def __init__(self, name: str, arguments: list[Any], options: dict[str, Any]) -> None:
        super().__init__()
        self.name, self.arguments, self.options = name, arguments, options

    def forward(self, values: Tensor) -> Tensor:
        function = ACTIVATIONS[self.name] if self.name in ACTIVATIONS else RESHAPES[self.name]
        return function(values, *self.arguments, **self.options)

    def extra_repr(self) -> str:
        return self.name


def _like(layer: Layer, inputs: int, outputs: int, bias: bool) -> nn.Module:
    if not layer.rank:
        return nn.Linear(inputs, outputs, bias)
    made: nn.Module = getattr(nn, f"Conv{layer.rank}d")(inputs, outputs, bias=bias, **json.loads(layer.geometry))
    return made


class NewUnits(nn.Module):
    """One pair's branch: both layers and all that lies between them, `units` wide."""

    def __init__(self, pair: Pair, units: int) -> None:
        super().__init__()
        first, second = pair.first, pair.second
        self.first = _like(first, first.inputs, units, bias=True)
        self.between, self._gate_at = nn.ModuleList(), -1
        for name, stored in pair.between:
            arguments, options = json.loads(stored)
            if name == GATE:
                self._gate_at = len(self.between)
                self.between.append(_like(first, first.inputs, units, bias=True))
            elif name in NORMS:
                self.between.append(NORMS[name](units, *arguments))
            else:
                self.between.append(
                    nn.Dropout(*arguments) if name == "dropout" else _Operation(name, arguments, options)
                )
        # After a flatten, each unit has an entry for every position.
        self.second = zeroed(_like(second, units * (second.inputs // first.outputs), second.outputs, bias=False))

    def forward(self, source: Tensor) -> Tensor:
        values = self.first(source)
        for place, operation in enumerate(self.between):
            values = values * operation(source) if place == self._gate_at else operation(values)
        change: Tensor = self.second(values)
        return change


def widening(site: Site, share: float) -> nn.ModuleList:
    """A branch for each pair. All layers widen in proportion, by about `share` of the host's parameters in all."""
    with torch.device("meta"):
        as_wide_again = sum(weight.numel() for p in site.pairs for weight in NewUnits(p, p.first.outputs).parameters())
    ratio = share * site.host_parameters / as_wide_again
    return nn.ModuleList(NewUnits(pair, max(round(ratio * pair.first.outputs), 2)) for pair in site.pairs)


def is_hidden(name: str) -> bool:
    """Of a widening's parameters: all but those of its output layers."""
    return ".second." not in name


def hidden_weights(branches: nn.Module) -> list[nn.Parameter]:
    return [weight for name, weight in branches.named_parameters() if is_hidden(name)]
