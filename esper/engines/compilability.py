"""Lowering a task's hosts for the compiled engine, or finding why that cannot be done."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from esper.common.randomness import seeded
from esper.compiled.checking import check_host, lower_every_seed
from esper.compiled.design import Design
from esper.compiled.ops import Unsupported
from esper.compiled.weights import check_optimizer
from esper.growth.catalog import Catalog
from esper.tasks.base import IndexedTask, Instance, Task
from esper.tasks.objectives import Classification, Regression


def lower_task(task: Task, catalogs: Sequence[Catalog]) -> list[Design]:
    """A design for each architecture. Raises `Unsupported` with the reason."""
    config = task.config.env
    if task.device.type != "cpu" or config.precision == "bfloat16":
        raise Unsupported("it works in float32 on a CPU")
    if any(getattr(type(task), name) is not getattr(IndexedTask, name) for name in ("train_batches", "eval_batches")):
        raise Unsupported("the task makes its own batches")
    if type(task.objective) is not Classification and not isinstance(task.objective, Regression):
        raise Unsupported("the loss is neither a plain cross-entropy nor a squared error")
    check_optimizer(task.build_optimizer([nn.Parameter(torch.zeros(1))]))
    with seeded("lowering"):
        pairs = list(zip(task.architectures(), catalogs, strict=True))
        designs = [
            Design(_host(task, instance), task.objective, _example(task, instance), catalog, task.config.growth)
            for instance, catalog in pairs
        ]
        for design in designs:
            lower_every_seed(design)
        for design, (instance, _) in zip(designs, pairs, strict=True):
            other = _host(task, replace(instance, seed=instance.seed + 1))  # all instances share the one design
            check_host(design, other, _example(task, instance))
    return designs


def _host(task: Task, instance: Instance) -> nn.Module:
    host = task.build_host(instance)
    if task.config.env.freeze_host:
        host.requires_grad_(False)
    return host.train(any(weight.requires_grad for weight in host.parameters()))


def _example(task: Task, instance: Instance) -> tuple[Tensor, Tensor]:
    return next(iter(task.train_batches(instance, 0)))
