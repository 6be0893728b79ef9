"""Measurements of the host at a site, taken on the last minibatch of a step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

_TINY = 1e-20
_MAX_ELEMENTS = 16_384  # for each env: enough for a steady reading, however large the host
_ALL = (1, 2, 3)


@dataclass
class Reading:
    """Tensors are `[env, width, position, example]`."""

    features: Tensor
    gradient: Tensor  # of one example's loss, after the slot
    gradient_before: Tensor  # the same, before the slot
    change: Tensor  # the seed's, at alpha 1; zero without a seed
    penalty: float

    def __post_init__(self) -> None:
        self.means = self.features.mean(3, keepdim=True)
        self.centred = self.features - self.means
        self.spread, self.gradient_power = _power(self.centred), _power(self.gradient)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).mean(_ALL)


def _power(values: Tensor) -> Tensor:
    return _dot(values, values) + _TINY


def _effective_rank(reading: Reading) -> Tensor:
    channels = reading.centred.flatten(2)
    short_side = channels if channels.shape[1] <= channels.shape[2] else channels.mT
    covariance = short_side @ short_side.mT
    trace = covariance.diagonal(dim1=1, dim2=2).sum(-1)
    return trace.square() / (covariance.square().sum((1, 2)) + _TINY) / covariance.shape[1]


def _with_neighbours(values: Tensor) -> Tensor:
    return _dot(values[:, :, 1:], values[:, :, :-1])


def _position_dependence(reading: Reading) -> Tensor:
    between = _power(reading.means - reading.means.mean(2, keepdim=True))
    return between / (between + reading.spread)


def _seed_fit(reading: Reading) -> Tensor:
    # An isolated seed minimizes gradient · change + penalty × change². This is the share of the best
    # possible fall in that loss which it has reached.
    loss = _dot(reading.gradient.add(reading.change, alpha=reading.penalty), reading.change)
    return (-4 * reading.penalty * loss / reading.gradient_power).nan_to_num(-10).clamp(min=-10)


SENSORS: dict[str, Callable[[Reading], Tensor]] = {
    "gradient_size": lambda r: r.gradient_power.log10() / 2,
    "activation_size": lambda r: _power(r.features).log10() / 2,
    "live_units": lambda r: (r.features.amax((2, 3)) > 0).float().mean(1),
    "gradient_coverage": lambda r: (r.gradient.abs().amax(3).amax(1) > 0).float().mean(1),
    "effective_rank": _effective_rank,
    "neighbour_correlation": lambda r: _with_neighbours(r.centred) / r.spread,
    "gradient_neighbour_correlation": lambda r: _with_neighbours(r.gradient) / r.gradient_power,
    "position_dependence": _position_dependence,
    "seed_fit": _seed_fit,
    "gradient_leak": lambda r: (_power(r.gradient_before - r.gradient) / r.gradient_power).sqrt().log1p(),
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
        """`[env, sensor]`."""
        self.entry = None  # its hook holds this tap, in a cycle that the garbage collector cannot see
        kept = self._tensors
        if "features" not in kept:  # the host skipped this site
            return torch.zeros(1, len(SENSORS))
        zeros = torch.zeros_like(kept["features"])  # no seed here, or no path from here to the loss
        after, before = (kept.get(name, zeros) * self._batch_size for name in ("gradient", "gradient_before"))
        reading = Reading(kept["features"], after, before, kept.get("change", zeros), penalty)
        return torch.stack([sensor(reading) for sensor in SENSORS.values()], 1).nan_to_num(0, 0, 0)
