"""What an env needs to know of each shape of host. A task may have thousands, so each is worked out when first met."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from esper.common.errors import EsperError
from esper.common.randomness import seeded
from esper.growth.catalog import Catalog, budget_of, count_parameters
from esper.growth.flops import count_flops
from esper.growth.sites import Role, Site
from esper.tasks.base import Instance, Task
from esper.user.averaging import watch


@dataclass(frozen=True)
class Architecture:
    catalog: Catalog
    parameters: int
    flops: float  # of one example's forward pass
    budget: int
    classes: int  # 0 unless the quality is an accuracy


class Architectures:
    def __init__(self, task: Task) -> None:
        self.task = task
        self._known: dict[int, Architecture] = {}
        self.first = self._work_out(task.architectures()[0])

    def of(self, instance: Instance) -> Architecture:
        return self._known.get(instance.architecture) or self._work_out(instance)

    def catalog_of(self, instance: Instance) -> Catalog:
        return self.of(instance).catalog

    def fits_any(self, instances: Iterable[Instance]) -> torch.Tensor:
        """`[slot, blueprint]`: whether it fits any of their hosts."""
        return torch.stack([self.catalog_of(instance).fits for instance in instances]).any(0)

    def _work_out(self, instance: Instance) -> Architecture:
        task, config = self.task, self.task.config
        shares_sites = self._known and not task.hosts_differ
        sites = self.first.catalog.sites if shares_sites else task.find_sites(instance)
        if self._known and _widens(sites) != _widens(self.first.catalog.sites):
            raise EsperError("The task's hosts must have as many slots as each other, with the width in the same one.")
        host, batch = task.build_host(instance).eval(), task.example_batch(instance)
        objective, parameters = task.objective_of(instance), count_parameters(host)
        with seeded("flops", device=task.device):
            flops = max(count_flops(lambda: objective(host, batch)) / objective.batch_size(batch), 1)
            classes = watch(lambda: objective(host, batch), 1)[1].classes if task.by_accuracy(instance) else 0
        budget = int(budget_of(torch.tensor(parameters), config.env.param_budget, sites))
        catalog = self.first.catalog if shares_sites else Catalog(sites, config.actions.blueprints, budget)
        self._known[instance.architecture] = found = Architecture(catalog, parameters, flops, budget, classes)
        return found


def _widens(sites: list[Site]) -> list[bool]:
    return [site.role is Role.WIDTH for site in sites]
