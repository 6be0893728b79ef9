"""Measurements of the host at a site, taken on the last minibatch of a step."""

from collections.abc import Callable
from dataclasses import dataclass, field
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
    centred: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.centred = self.features - self.features.mean(3, keepdim=True)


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


def _neighbour_correlation(values: Tensor) -> Tensor:
    return _dot(values[:, :, 1:], values[:, :, :-1]) / _power(values)


def _position_dependence(reading: Reading) -> Tensor:
    means = reading.features.mean(3, keepdim=True)
    between = _power(means - means.mean(2, keepdim=True))
    return between / (between + _power(reading.centred))


def _seed_fit(reading: Reading) -> Tensor:
    # An isolated seed minimizes gradient · change + penalty × change². This is the share of the best
    # possible fall in that loss which it has reached.
    loss = _dot(reading.gradient, reading.change) + reading.penalty * _dot(reading.change, reading.change)
    return (-4 * reading.penalty * loss / _power(reading.gradient)).nan_to_num(-10).clamp(min=-10)


SENSORS: dict[str, Callable[[Reading], Tensor]] = {
    "gradient_size": lambda r: _power(r.gradient).log10() / 2,
    "activation_size": lambda r: _power(r.features).log10() / 2,
    "live_units": lambda r: (r.features.amax((2, 3)) > 0).float().mean(1),
    "gradient_coverage": lambda r: (r.gradient.abs().amax(3).amax(1) > 0).float().mean(1),
    "effective_rank": _effective_rank,
    "neighbour_correlation": lambda r: _neighbour_correlation(r.centred),
    "gradient_neighbour_correlation": lambda r: _neighbour_correlation(r.gradient),
    "position_dependence": _position_dependence,
    "seed_fit": _seed_fit,
    "gradient_leak": lambda r: (_power(r.gradient_before - r.gradient) / _power(r.gradient)).sqrt().log1p(),
}


class Tap:
    """Collects one site's tensors during a forward and backward pass."""

    def __init__(self, arrange: Callable[[Tensor], Tensor]) -> None:
        """`arrange` views the site's features as `[env, width, position, example]`."""
        self._arrange = arrange
        self._tensors: dict[str, Tensor] = {}
        self._batch_size = 0

    def keep(self, name: str, tensor: Tensor) -> None:
        arranged = self._arrange(tensor.detach())
        self._batch_size = arranged.shape[-1]
        examples = max(_MAX_ELEMENTS // arranged[0, ..., 0].numel(), 4)
        self._tensors[name] = arranged[..., :examples].to(torch.float32, copy=True)

    def keep_gradient(self, name: str, tensor: Tensor) -> None:
        tensor.register_hook(partial(self.keep, name))

    def read(self, penalty: float) -> Tensor:
        """`[env, sensor]`."""
        kept = self._tensors
        zeros = torch.zeros_like(kept["features"])  # no seed here, or no path from here to the loss
        after, before = (kept.get(name, zeros) * self._batch_size for name in ("gradient", "gradient_before"))
        reading = Reading(kept["features"], after, before, kept.get("change", zeros), penalty)
        return torch.stack([sensor(reading) for sensor in SENSORS.values()], 1).nan_to_num(0, 0, 0)
