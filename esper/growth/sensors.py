"""Measurements of the host at a site, taken on the last minibatch of a step."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

_TINY = 1e-20
_MAX_ELEMENTS = 16_384  # for each env: enough for a steady reading, however large the host
_ALL = (1, 2, 3)


class Moments(NamedTuple):
    """The sums behind the sensors. Each is a mean over a site's entries, unless it says otherwise."""

    power: Tensor  # of the features
    spread: Tensor  # their power around each entry's mean over the examples
    between: Tensor  # that of those means around each channel's
    neighbours: Tensor  # the product of centred features at neighbouring positions
    live_units: Tensor  # the share of channels that are ever positive
    trace: Tensor  # of the channels' covariance, unscaled
    squared_covariance: Tensor  # summed over its entries
    highest_rank: Tensor  # that it could have
    gradient_power: Tensor
    gradient_neighbours: Tensor
    coverage: Tensor  # the share of positions that get a gradient
    leak_power: Tensor  # of what the slot adds to the gradient
    seed_loss: Tensor  # gradient · change + penalty × change², which an isolated seed minimizes

    @classmethod
    def of(cls, features: Tensor, gradient: Tensor, gradient_before: Tensor, change: Tensor, penalty: float) -> Self:
        """Tensors are `[env, width, position, example]`.

        The gradients are of one example's loss, after and before the slot. `change` is the seed's at alpha 1.
        """
        means = features.mean(3, keepdim=True)
        centred = features - means
        channels = centred.flatten(2)
        short_side = channels if channels.shape[1] <= channels.shape[2] else channels.mT
        covariance = short_side @ short_side.mT
        return cls(
            power=_power(features),
            spread=_power(centred),
            between=_power(means - means.mean(2, keepdim=True)),
            neighbours=_with_neighbours(centred),
            live_units=(features.amax((2, 3)) > 0).float().mean(1),
            trace=covariance.diagonal(dim1=1, dim2=2).sum(-1),
            squared_covariance=covariance.square().sum((1, 2)),
            highest_rank=features.new_full((len(features),), covariance.shape[1]),
            gradient_power=_power(gradient),
            gradient_neighbours=_with_neighbours(gradient),
            coverage=(gradient.abs().amax(3).amax(1) > 0).float().mean(1),
            leak_power=_power(gradient_before - gradient),
            seed_loss=_dot(gradient.add(change, alpha=penalty), change),
        )


def sensors_of(moments: Tensor, penalty: float) -> Tensor:
    """`[..., sensor]` from `[..., moment]`. In NumPy, whose calls cost less, as there are only a few numbers."""
    named = Moments(*np.moveaxis(moments.numpy() + _FLOORS, -1, 0))
    with np.errstate(all="ignore"):
        readings = np.stack([sensor(named, penalty) for sensor in SENSORS.values()], -1)
    return torch.from_numpy(readings).nan_to_num(0, 0, 0)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).mean(_ALL)


def _power(values: Tensor) -> Tensor:
    return _dot(values, values)


def _with_neighbours(values: Tensor) -> Tensor:
    return _dot(values[:, :, 1:], values[:, :, :-1])


def _seed_fit(moments: Moments, penalty: float) -> Any:
    """The share that the seed has reached of the best possible fall in its loss."""
    return np.fmax(-4 * penalty * moments.seed_loss / moments.gradient_power, -10)


_DIVISORS = ("power", "spread", "between", "squared_covariance", "gradient_power", "leak_power")
_FLOORS = np.array([_TINY * (name in _DIVISORS) for name in Moments._fields], np.float32)
SENSORS: dict[str, Callable[[Moments, float], Any]] = {
    "gradient_size": lambda m, _: np.log10(m.gradient_power) / 2,
    "activation_size": lambda m, _: np.log10(m.power) / 2,
    "live_units": lambda m, _: m.live_units,
    "gradient_coverage": lambda m, _: m.coverage,
    "effective_rank": lambda m, _: m.trace * m.trace / m.squared_covariance / m.highest_rank,
    "neighbour_correlation": lambda m, _: m.neighbours / m.spread,
    "gradient_neighbour_correlation": lambda m, _: m.gradient_neighbours / m.gradient_power,
    "position_dependence": lambda m, _: m.between / (m.between + m.spread),
    "seed_fit": _seed_fit,
    "gradient_leak": lambda m, _: np.log1p(np.sqrt(m.leak_power / m.gradient_power)),
}


def examples_read(size: int) -> int:
    """How many of a batch's examples the sensors read, at a site with `size` features for each."""
    return max(_MAX_ELEMENTS // size, 4)


class Tap:
    """Collects one site's tensors during a forward and backward pass."""

    def __init__(self, arrange: Callable[[Tensor], Tensor]) -> None:
        """`arrange` views the site's features as `[env, width, position, example]`."""
        self._arrange = arrange
        self._tensors: dict[str, Tensor] = {}
        self._batch_size = 0
        self.entry: Tensor | None = None

    def keep(self, name: str, tensor: Tensor) -> None:
        arranged = self._arrange(tensor.detach())
        self._batch_size = arranged.shape[-1]
        examples = examples_read(arranged[0, ..., 0].numel())
        self._tensors[name] = arranged[..., :examples].to(torch.float32, copy=True)

    def around(self, features: Tensor, grow: Callable[[Tensor], Tensor]) -> Tensor:
        """`grow(features)`, watched on both sides."""
        if not torch.is_grad_enabled():  # a reentrant checkpoint's first pass; it runs again, with gradients
            return grow(features)
        self.entry = features if features.requires_grad else features.detach().requires_grad_()  # a frozen host's
        self.keep("features", self.entry)
        self.entry.register_hook(partial(self.keep, "gradient_before"))
        grown = grow(self.entry).clone()  # the host may go on to change it in place
        grown.register_hook(partial(self.keep, "gradient"))
        return grown

    def read(self, penalty: float) -> Tensor:
        """`[env, sensor]`, on the CPU."""
        self.entry = None  # its hook holds this tap, in a cycle that the garbage collector cannot see
        kept = self._tensors
        if "features" not in kept:  # the host skipped this site
            return torch.zeros(1, len(SENSORS))
        zeros = torch.zeros_like(kept["features"])  # no seed here, or no path from here to the loss
        after, before = (kept.get(name, zeros) * self._batch_size for name in ("gradient", "gradient_before"))
        moments = Moments.of(kept["features"], after, before, kept.get("change", zeros), penalty)
        return sensors_of(torch.stack(moments, -1).cpu(), penalty)
