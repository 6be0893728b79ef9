"""Before the kernels stand in for a module, they must give its loss and its gradients on a real batch."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from esper.compiled.design import Design, Held
from esper.compiled.format import LANES
from esper.compiled.host import CompiledHost, Examples, Readings, run_jobs
from esper.compiled.ops import Unsupported
from esper.compiled.weights import Weights
from esper.growth.hosts import copy_of
from esper.lifecycle.actions import CHOICES

# A minibatch's forward FLOPs at which torch on one core draws level. Its convolutions have the higher fixed cost.
_LEVEL_FLOPS = {"dense": 50e6, "convolutional": 400e6}


def check_size(host: nn.Module, flops: float, batch_size: int, cores_each: float) -> None:
    """`flops` are a minibatch's. The kernels give a host one core, where torch can use the `cores_each` that it has."""
    convolves = any(isinstance(each, nn.Conv1d | nn.Conv2d | nn.Conv3d) for each in host.modules())
    # An embedding has no FLOPs, but its weights are copied and updated like any others.
    flops = max(flops, 2 * batch_size * max((weight.numel() for weight in host.parameters()), default=0))
    padding = math.ceil(batch_size / LANES) * LANES / batch_size  # the kernels work on whole tiles
    # Torch is half as fast again on large products, and more cores shorten only those.
    if flops * (3 * padding - 2 / max(cores_each, 1)) > _LEVEL_FLOPS["convolutional" if convolves else "dense"]:
        raise Unsupported("torch's own kernels are faster on a host this large")


def lower_every_seed(design: Design) -> None:
    """So that no seed turns out to be unsupported once training is under way."""
    for slot, blueprint in design.catalog.fits.nonzero().tolist():
        held = [None] * slot + [Held(blueprint, CHOICES["blend"].index("add"), True)]
        for trains in (True, False):
            design.plan((*held, *[None] * (len(design.catalog.sites) - len(held))), trains, 2 * trains)


def check_host(design: Design, host: nn.Module, batch: tuple[Tensor, Tensor]) -> None:
    """This catches what a trace cannot see, such as Python's own arithmetic."""
    host, examples = copy_of(host), Examples.of(batch)
    compiled, readings = (
        CompiledHost(design, Weights(design.layout, host), None),
        Readings(1, len(design.catalog.sites), 1),
    )
    no_probes = [False] * len(design.catalog.sites)
    run_jobs(
        [compiled.training_job(examples, None, readings, 0), compiled.validation_job(examples, no_probes, readings, 0)]
    )
    modes = [(module, module.training) for module in host.modules()]
    with torch.no_grad():
        in_eval = design.objective(host.eval(), (batch[0].clone(), batch[1])).item()
    for module, mode in modes:
        module.training = mode
    with torch.enable_grad():
        in_training = design.objective(host, (batch[0].clone(), batch[1]))
        if in_training.requires_grad:
            host.zero_grad()
            in_training.backward()
    norm = math.hypot(*(weight.grad.norm().item() for weight in host.parameters() if weight.grad is not None))
    ours = [*readings.minibatches[0, 0, :2], readings.totals[0, 0, 0] / readings.totals[0, 0, 2]]
    if not np.allclose(ours, [in_training.item(), norm, in_eval], rtol=2e-3, atol=1e-5):
        raise Unsupported("the host's compiled form gives another loss or gradient than the host itself")
