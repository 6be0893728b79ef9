"""A module's weights and Adam's state for them, in the flat form that the kernels update."""

import copy
import math
from collections.abc import Iterator
from functools import cache
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from esper.compiled.format import ADAM, LANES, SEGMENT
from esper.compiled.ops import Unsupported
from esper.growth.hosts import has_gradient_hook

_MOMENTS = ("exp_avg", "exp_avg_sq")


def float_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters come first."""
    buffers = ((name, buffer) for name, buffer in module.named_buffers() if buffer.is_floating_point())
    return chain(module.named_parameters(), buffers)


class Layout:
    """Where each tensor lies. Every one starts a row."""

    def __init__(self, module: nn.Module) -> None:
        self.places: dict[str, slice] = {}
        self.size = self.parameters_end = 0
        segments = []
        for name, tensor in float_tensors(module):
            if tensor.dtype != torch.float32 or not tensor.is_cpu or type(tensor) not in (Tensor, nn.Parameter):
                raise Unsupported(f"{name} is not a plain float32 tensor on the CPU")
            start, self.size = self.size, self.size + -(-tensor.numel() // LANES) * LANES
            self.places[name] = slice(start, start + tensor.numel())
            if isinstance(tensor, nn.Parameter):
                segments.append((start, self.size - start, 0, tensor.requires_grad, 0))
                self.parameters_end = self.size
        self.segments = np.array(segments, SEGMENT)
        self.parameter_names = list(self.places)[: len(segments)]
        self.trainable_count = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)


class Weights:
    """Of a host or a seed."""

    counts: dict[str, int]  # BatchNorm's

    def __init__(self, layout: Layout, module: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
        self.layout = layout
        self._hold(torch.zeros(4, layout.size), layout.segments)
        self._read(module, optimizer)

    def _hold(self, state: Tensor, segments: np.ndarray) -> None:
        """Torch aligns the state, as the kernels need. The addresses are for an OWNER."""
        self.state, self.segments = state.numpy(), segments.copy()
        self.addresses = self.state.ctypes.data, self.layout.size, self.segments.ctypes.data, len(segments)

    def copy(self) -> Self:
        """It shares only the snapshot, which is never written to."""
        other = copy.copy(self)
        other._hold(torch.from_numpy(self.state).clone(), self.segments)
        other.counts = self.counts.copy()
        return other

    def snapshot(self) -> None:
        self._saved = self.state[:3].copy(), self.segments["steps"].copy(), self.counts.copy()

    def restore(self) -> None:
        self.state[:3], self.segments["steps"], counts = self._saved
        self.counts = counts.copy()

    def movement(self) -> float:
        """The root mean square change of the trainable parameters since the snapshot."""
        end = self.layout.parameters_end
        with np.errstate(all="ignore"):  # a seed may have exploded
            change = self.state[0, :end] - self._saved[0][0, :end]
            return math.sqrt((change * change).sum() / self.layout.trainable_count)

    def forget_moments(self) -> None:
        self.state[1:3], self.segments["steps"] = 0, 0

    def _read(self, module: nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        for name, tensor in float_tensors(module):
            self.state[0, self.layout.places[name]] = tensor.detach().numpy().reshape(-1)
        self.counts = {name: int(buffer) for name, buffer in module.named_buffers() if is_counter(name)}
        if optimizer is None:
            return
        groups = {
            id(weight): number for number, group in enumerate(optimizer.param_groups) for weight in group["params"]
        }
        for segment, (name, weight) in zip(self.segments, module.named_parameters(), strict=True):
            segment["group"] = groups.get(id(weight), 0)
            if kept := optimizer.state.get(weight):
                segment["steps"] = int(kept["step"])
                for row, moment in enumerate(_MOMENTS, 1):
                    self.state[row, self.layout.places[name]] = kept[moment].numpy().reshape(-1)

    def write(self, module: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> None:
        def stored(row: int, name: str, like: Tensor) -> Tensor:
            return torch.from_numpy(self.state[row, self.layout.places[name]].reshape(like.shape))

        with torch.no_grad():
            for name, tensor in float_tensors(module):
                tensor.copy_(stored(0, name, tensor))
            for name, count in self.counts.items():
                module.get_buffer(name).fill_(count)
            for steps, (name, weight) in zip(self.segments["steps"].tolist(), module.named_parameters(), strict=True):
                if optimizer is not None and steps:
                    optimizer.state[weight] = {"step": torch.tensor(float(steps))} | {
                        moment: torch.empty_like(weight).copy_(stored(row, name, weight))
                        for row, moment in enumerate(_MOMENTS, 1)
                    }


def is_counter(name: str) -> bool:
    return name.endswith("num_batches_tracked")


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        raise Unsupported(f"the optimizer is {type(optimizer).__name__}, not Adam or AdamW")
    if any(hooks for name, hooks in vars(optimizer).items() if "step" in name and name.endswith("hooks")):
        raise Unsupported("the optimizer has a hook")
    if (step := vars(optimizer).get("step")) and not _is_a_schedulers(step, type(optimizer).step):
        raise Unsupported("the optimizer's `step` has been replaced")
    if any(has_gradient_hook(weight) for group in optimizer.param_groups for weight in group["params"]):
        raise Unsupported("a weight has a hook on its gradient")
    for option in ("amsgrad", "maximize"):
        if any(group[option] for group in optimizer.param_groups):
            raise Unsupported(f"the optimizer has {option} set")


def _is_a_schedulers(step: Any, original: Any) -> bool:
    """Torch's schedulers wrap `step`, only to see that it is called."""
    return getattr(step, "__globals__", None) is vars(torch.optim.lr_scheduler) and step.__wrapped__ is original


def seed_group(lr: float) -> dict[str, Any]:
    """The parameter group that `growth.slot.Slot` gives a seed."""
    return _plain_adam() | {"lr": lr}


@cache
def _plain_adam() -> dict[str, Any]:
    return torch.optim.Adam([torch.zeros(1)]).defaults


def adam_settings(group: dict[str, Any]) -> tuple[float, ...]:
    """One parameter group's, as an ADAM record."""
    decay = (0, group["weight_decay"]) if group["decoupled_weight_decay"] else (group["weight_decay"], 0)
    return float(group["lr"]), *map(float, group["betas"]), group["eps"], *decay


def scheduled(groups: list[dict[str, Any]], factors: list[float]) -> np.ndarray:
    """ADAM `[minibatch, group]`."""
    settings = np.array([[adam_settings(group) for group in groups]], ADAM).repeat(len(factors), 0)
    settings["lr"] *= np.array(factors)[:, None]
    return settings
