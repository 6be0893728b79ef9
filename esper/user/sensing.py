"""Reading the sensors in a pass of their own, so that the user's minibatches are never watched."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from esper.common.trees import tree_leaves, tree_map
from esper.growth.core import GrowerCore
from esper.growth.hosts import avoid_nested_tensors, requiring_grad
from esper.growth.sensors import examples_read
from esper.growth.sites import Site


def sensor_batch(batch: Any, sites: Sequence[Site], loss: Callable[[Any], Tensor]) -> Any:
    """No more of the batch than the sensors read, if it is plainly rows of examples and the loss takes fewer."""
    lengths = {len(leaf) if isinstance(leaf, Tensor) and leaf.ndim else 0 for leaf in tree_leaves(batch)}
    needed = max(examples_read(site.size) for site in sites)
    if len(lengths) != 1 or max(lengths) <= needed:
        return batch
    fewer = tree_map(lambda rows: rows[:needed].clone(), batch)
    try:
        return fewer if loss(fewer).isfinite() else batch
    except (RuntimeError, ValueError, IndexError, AssertionError):  # its rows belong together, as a graph's nodes do
        return batch


def sense(core: GrowerCore, loss: Callable[[], Tensor], reentrant: bool) -> Tensor:
    """`[slot, sensor]`. Call inside `inspecting`. No weight gets a gradient."""
    weights = [*core.host.parameters(), *(weight for slot in core.slots for weight in slot.parameters)]
    avoid_nested_tensors(core.host)
    scaler, core.current.scaler, core.current.scale = core.current.scaler, None, 1.0
    core.start_taps()
    try:
        with requiring_grad(weights, False), torch.enable_grad():
            value = loss()
            entries = [slot.tap.entry for slot in core.slots if slot.tap and slot.tap.entry is not None]
            if value.requires_grad and reentrant:  # such a checkpoint allows no other way
                value.backward()
            elif value.requires_grad and entries:
                torch.autograd.grad(value, entries, allow_unused=True)
    finally:
        core.current.scaler = scaler
        readings = core.read_taps()
    return readings
