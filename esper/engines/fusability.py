"""Whether the fused engine gives the right answers for a task."""

import math
from dataclasses import replace
from itertools import zip_longest

import torch
from torch import Tensor, nn

from esper.common.randomness import seeded
from esper.engines.fused import FusedEngine
from esper.engines.fused_slot import branches_of
from esper.engines.layouts import stack_inputs
from esper.engines.packing import ADAM_DEFAULTS
from esper.engines.stacked_layers import Unfusable
from esper.engines.stacking import Stacked
from esper.growth.catalog import Catalog
from esper.growth.hosts import has_gradient_hook
from esper.growth.reports import Seeds
from esper.growth.sites import Kind
from esper.tasks.base import Task
from esper.tasks.objectives import Classification


def why_unfusable(task: Task, catalog: Catalog) -> str | None:
    """Tries the fused form of the host and of every blueprint against the plain one."""
    inputs, targets = task.example_batch()
    if not isinstance(task.objective, Classification) or not isinstance(inputs, Tensor) or targets.ndim != 1:
        return "the task is not plain classification"
    if inputs.dtype != torch.float32 or any(s.kind is Kind.TOKENS or len(s.positions) > 2 for s in catalog.sites):
        return "the host does not work on float vectors, signals or images"
    hosts = [task.build_host(instance) for instance in task.architectures()]
    optimizer = task.build_optimizer(list(hosts[0].parameters()))
    settings = optimizer.defaults
    if type(optimizer) is not torch.optim.Adam or (*settings["betas"], settings["eps"]) != ADAM_DEFAULTS:
        return "the host's optimizer is not plain Adam"
    if settings["weight_decay"] or settings["amsgrad"] or settings["maximize"]:
        return "the host's optimizer is not plain Adam"
    if any(map(has_gradient_hook, hosts[0].parameters())):
        return "a weight has a hook on its gradient"
    subject = "the host"
    try:
        with seeded("fusion check", device=task.device), torch.no_grad():
            _compare([*hosts, hosts[0]], inputs[:8])
            for slot, index in catalog.fits.nonzero().tolist():
                site, blueprint = catalog.sites[slot], catalog.blueprints[index]
                branches = branches_of(blueprint.build(site).to(task.device), site)
                for body, pair in zip_longest(branches, site.pairs):
                    subject = f"blueprint {blueprint.name}" + (f" at {pair}" if pair else "")
                    _compare([body, body], torch.randn(4, *(pair or site).shape, device=task.device))
            subject = "the host"
            _try_forks(task, catalog)
    except Unfusable as error:
        return f"{subject} cannot be fused, as {error}"
    except (RuntimeError, ValueError, IndexError, AttributeError, AssertionError) as error:
        return f"{subject} cannot be fused, as it fails on stacked features ({str(error).splitlines()[0]})"
    return None


def _compare(modules: list[nn.Module], inputs: Tensor) -> None:
    stacked = Stacked(modules[0])
    rows, each_inputs, expected = [], [], []
    for number, module in enumerate(modules):
        for parameter in module.parameters():  # so that a layer that starts at zero is tested too
            parameter.add_(torch.randn_like(parameter) / math.sqrt(parameter[0].numel()) / 2)
        rows.append(stacked.flatten(module)[0])
        each_inputs.append(inputs.roll(number, 0))
        state = torch.get_rng_state()
        expected.append(module.train()(each_inputs[-1]))
        if not state.equal(torch.get_rng_state()) or not expected[-1].equal(module(each_inputs[-1])):
            raise Unfusable("it draws random numbers (dropout, say), which envs on one instance must share")
    stacked.bind(stacked.from_rows(torch.stack(rows), torch.float32))
    actual = stacked.module.train()(stack_inputs(each_inputs, torch.arange(len(rows), device=inputs.device)))
    wanted = torch.cat(expected, 1)
    if actual.shape != wanted.shape or (actual - wanted).abs().max() > 5e-3 * wanted.abs().max():
        raise Unfusable("its forward pass works across channels outside its layers")


def _try_forks(task: Task, catalog: Catalog) -> None:
    """Probes add rows in the middle of a forward pass, which a connection that skips the site cannot follow."""
    engine = FusedEngine(task, catalog, torch.float32, cohort_size=2)
    zeros = torch.zeros(2, len(catalog.sites))
    seeds = Seeds(blueprint=zeros.long() - 1, blend=zeros.long(), alpha=zeros, lr_scale=zeros, probe=zeros.bool())
    engine.reset(task.architectures()[:1] * 2, seeds)
    try:
        engine.evaluate(replace(seeds, probe=~seeds.probe), "monitor")
    except RuntimeError:
        raise Unfusable("a connection skips one of its slots") from None
