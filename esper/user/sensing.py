"""Reading the sensors in a pass of their own, so that the user's minibatches are never watched."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from esper.growth.core import GrowerCore
from esper.growth.hosts import avoid_nested_tensors, requiring_grad


def sense(core: GrowerCore, loss: Callable[[], Tensor], reentrant: bool) -> Tensor:
    """`[slot, sensor]`. Call inside `inspecting`. No weight gets a gradient."""
    weights = [*core.host.parameters(), *(weight for slot in core.slots for weight in slot.parameters)]
    recurrent = any(isinstance(module, nn.RNNBase) for module in core.host.modules())
    avoid_nested_tensors(core.host)
    scaler, core.current.scaler, core.current.scale = core.current.scaler, None, 1.0
    core.start_taps()
    try:
        # cuDNN has no backward pass for an RNN in eval mode.
        without_cudnn = torch.backends.cudnn.flags(enabled=False) if recurrent else nullcontext()
        with requiring_grad(weights, False), torch.enable_grad(), without_cudnn:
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
