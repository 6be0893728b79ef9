"""Lowering a task's hosts for the compiled engine, or finding why that cannot be done."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from esper.common.randomness import seeded
from esper.compiled.checking import check_host, lower_every_seed
from esper.compiled.design import Design
from esper.compiled.ops import Unsupported
from esper.compiled.weights import check_optimizer
from esper.growth.catalog import Catalog
from esper.tasks.base import IndexedTask, Instance, Task
from esper.tasks.objectives import Classification, Regression


class Designs:
    """Each architecture is lowered when first met. Whatever cannot be raises `Unsupported` with the reason."""

    def __init__(self, task: Task, catalog_of: Callable[[Instance], Catalog]) -> None:
        if task.device.type != "cpu" or task.config.env.precision == "bfloat16":
            raise Unsupported("it works in float32 on a CPU")
        if any(
            getattr(type(task), each) is not getattr(IndexedTask, each) for each in ("train_batches", "eval_batches")
        ):
            raise Unsupported("the task makes its own batches")
        self._task, self._catalog_of = task, catalog_of
        self._lowered: dict[int, Design] = {}

    def of(self, instance: Instance) -> Design:
        if instance.architecture not in self._lowered:
            with seeded("lowering"):
                self._lowered[instance.architecture] = self._lower(instance)
        return self._lowered[instance.architecture]

    def _lower(self, instance: Instance) -> Design:
        task, objective = self._task, self._task.objective_of(instance)
        if type(objective) is not Classification and not isinstance(objective, Regression):
            raise Unsupported("the loss is neither a plain cross-entropy nor a squared error")
        host, example = _host(task, instance), _example(task, instance)
        check_optimizer(task.build_optimizer(list(host.parameters())))
        design = Design(host, objective, example, self._catalog_of(instance), task.config.growth)
        lower_every_seed(design)
        check_host(design, _host(task, replace(instance, seed=instance.seed + 1)), example)  # all instances share it
        return design


def _host(task: Task, instance: Instance) -> nn.Module:
    host = task.build_host(instance)
    if task.config.env.freeze_host:
        host.requires_grad_(False)
    return host.train(any(weight.requires_grad for weight in host.parameters()))


def _example(task: Task, instance: Instance) -> tuple[Tensor, Tensor]:
    return next(iter(task.train_batches(instance, 0)))
