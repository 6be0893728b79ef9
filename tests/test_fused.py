"""The fused engine against the loop engine, on given seeds, and on a stand-in for a GPU."""

from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
from helpers import Synthetic, small_config
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from esper.common.trees import tensors_in
from esper.engines.fusability import why_unfusable
from esper.engines.fused import FusedEngine
from esper.engines.loop import LoopEngine
from esper.growth.catalog import Catalog
from esper.growth.reports import Seeds
from esper.growth.sites import Mixing, Role
from esper.tasks.base import Arrays, Instance

aten = torch.ops.aten


class Residual(nn.Sequential):
    def forward(self, features):
        return features + super().forward(features)


def images():
    block = nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*block, nn.Conv2d(4, 6, 3), nn.GroupNorm(2, 6), nn.Tanh(), nn.Flatten(), nn.Linear(24, 4))


def signals():
    block = nn.Conv1d(2, 4, 3, stride=2, padding=1, bias=False), nn.BatchNorm1d(4), nn.GELU()
    return nn.Sequential(*block, nn.Conv1d(4, 6, 3), nn.SiLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(6, 4))


def vectors():
    block = Residual(nn.Linear(8, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 8))
    return nn.Sequential(nn.Linear(12, 8), nn.Tanh(), block, nn.Linear(8, 4))


# One example's shape, and two features slots: inside a pair, or on the layer where a branch starts or ends.
HOSTS = {images: ((2, 8, 8), "'1','3'"), signals: ((2, 16), "'2','3'"), vectors: ((12,), "'0','2'")}
INSTANCES = [Instance(0), Instance(0), Instance(1), Instance(1)]
# Each step's alpha for a seed. Envs and slots start this course at different times. None is an empty slot.
COURSE = [None, 0.0, 0.0, 0.5, 1.0, 0.0, 0.7, None, 0.0]


def task_and_catalog(host, *overrides, slots=None):
    shape, features = HOSTS[host]
    config = small_config(
        *("env.batch_size=8", "env.batches_per_step=2", "env.validation_examples=16"),
        *("task.optimizer.lr=0.002", "task.seed_lr=0.005", f"slots.names=[{slots or features},input,width]"),
        *overrides,
    )
    task = type("Case", (Synthetic,), {"shape": shape, "new_host": lambda self, instance: host()})(config)
    # As if the noise had an order, so that a vector is offered `input_conv` too.
    sites = [replace(site, mixing=Mixing.FREE) if site.role is Role.INPUT else site for site in task.find_sites()]
    names = ["norm", "mixer", "mlp", "curve", "input_conv", "widen_small", "widen", "widen_large"]
    return task, Catalog(sites, names, budget=10_000)


def seeds_at(step, catalog):
    envs, slots = torch.arange(len(INSTANCES))[:, None], torch.arange(len(catalog.sites))
    course = torch.tensor([-1.0 if alpha is None else alpha for alpha in COURSE])
    alpha = course[(step + (envs + slots + 1) % 3) % len(COURSE)]
    # The input's and the width's own blueprints are the last that fit.
    choices = [fits.nonzero().flatten()[-3:] for fits in catalog.fits]
    blueprint = torch.stack([each[(envs[:, 0] + 1) % len(each)] for each in choices], 1)
    lr_scale = (1 + envs / 4).expand_as(alpha)
    return Seeds(blueprint.where(alpha >= 0, -1), (envs - slots) % 3, alpha.clamp(min=0), lr_scale, probe=alpha > 0)


def reports(engine):
    """Of six steps, a rollback that takes one env's seeds away, and a step after it."""
    catalog = engine.catalog_of(INSTANCES[0])
    found = [engine.reset(INSTANCES, seeds_at(0, catalog))]
    found += [engine.step(seeds_at(step, catalog), step, "monitor") for step in range(6)]
    seeds, failed = seeds_at(5, catalog), torch.tensor([False, True, False, False])
    seeds.blueprint[failed], seeds.alpha[failed], seeds.probe[failed] = -1, 0, False
    found += [engine.roll_back(seeds, failed, 5, "monitor"), engine.step(seeds, 6, "monitor")]
    return found, [engine.deliver(seeds, env) for env in range(len(INSTANCES))]


@cache
def reference(host, *overrides):
    task, catalog = task_and_catalog(host, *overrides)
    return task, catalog, *reports(LoopEngine(task, lambda _: catalog, torch.float32))


@pytest.mark.parametrize(
    ("host", "cohort_size", "overrides"),
    [
        (images, 4, ()),
        (images, 1, ()),
        (signals, 2, ("env.isolation=partial", "env.seed_grad_clip=0.05")),
        (vectors, 4, ("env.freeze_host=true",)),
    ],
)
def test_seeds_of_the_input_and_the_width_equal_the_loop(host, cohort_size, overrides):
    task, catalog, expected, expected_models = reference(host, *overrides)
    assert why_unfusable(task, catalog) is None
    actual, models = reports(FusedEngine(task, catalog, torch.float32, cohort_size))
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(vars(ours.training), vars(theirs.training), atol=1e-4, rtol=1e-3)
        torch.testing.assert_close(ours.validation.loss, theirs.validation.loss, atol=1e-4, rtol=0)
    losses = torch.cat([report.validation.loss for report in expected])
    assert ((losses[:, 1:] - losses[:, :1]).abs().amax(0) > 1e-3).all()  # every slot's counterfactual shows
    inputs = task.example_batch()[0]
    for ours, theirs in zip(models, expected_models, strict=True):
        torch.testing.assert_close(ours(inputs), theirs(inputs), atol=1e-3, rtol=0)


def test_a_slot_that_a_connection_skips_is_named_as_the_reason():
    assert "a connection skips one of its slots" in why_unfusable(*task_and_catalog(vectors, slots="'2.0'"))


def test_a_branch_that_cannot_be_fused_is_named_as_the_reason(monkeypatch):
    class SwitchedOff(nn.Module):  # in the host, but not in the branch that mirrors it
        def forward(self, features):
            return nn.functional.dropout(features, 0.5, training=False)

    def host():
        return nn.Sequential(nn.Linear(12, 8), SwitchedOff(), nn.Linear(8, 4))

    monkeypatch.setitem(HOSTS, host, ((12,), "'0'"))
    reason = why_unfusable(*task_and_catalog(host))
    assert reason.startswith("blueprint widen_small at 0 → dropout → 2 cannot be fused, as it draws random numbers")


class MetaAsGpu(TorchDispatchMode):
    """Counts the copies to and from the meta device, and refuses to mix it with the CPU, as a GPU does.

    Meta tensors hold no values, so `item`, `nonzero`, a boolean index and the like raise an error by themselves.
    """

    def __init__(self):
        super().__init__()
        self.copies = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs))
        if func is aten._to_copy.default and kwargs.get("device") not in (None, args[0].device):
            self.copies[f"to {kwargs['device']}"] += 1
            return torch.zeros_like(args[0], device=kwargs["device"], dtype=kwargs.get("dtype"))
        if any(tensor.is_meta for tensor in tensors) and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            assert func in (aten.copy_.default, aten.index.Tensor, aten.index_put_.default), f"{func} mixes devices"
            assert args[0].is_meta, f"{func} writes to the CPU, or indexes it"
            self.copies[str(func)] += 1
        return func(*args, **kwargs)


@pytest.mark.parametrize("cohort_size", [4, 1])
def test_no_minibatch_waits_for_the_device(cohort_size, monkeypatch):
    task, catalog = task_and_catalog(images, "env.isolation=partial")
    task.device, task.data = torch.device("meta"), Arrays(task.data.inputs.to("meta"), task.data.targets.to("meta"))
    # It goes round the dispatcher when it is given a device.
    tensor = torch.tensor
    monkeypatch.setattr(torch, "tensor", lambda data, device=None, **options: tensor(data, **options).to(device))
    envs = 4 if cohort_size > 1 else 1
    engine, seeds = FusedEngine(task, catalog, torch.float32, cohort_size), seeds_at(2, catalog)[:envs]
    with MetaAsGpu():
        engine.reset(INSTANCES[:envs], seeds)

    def copies(batches):
        monkeypatch.setattr(task, "batches_per_step", lambda: batches)
        monkeypatch.setattr(task, "eval_batch_size", 16 // batches)
        with MetaAsGpu() as mode:
            assert engine.step(seeds, 0, "monitor").training.losses.shape == (envs, batches)
        return mode.copies

    few, more = copies(1), copies(2)
    assert few == more and few["to meta"] and few["to cpu"]
