"""All that the episodes of one env share: the task, its sites, the blueprints on offer and the engine."""

import logging

import torch

from esper.common.errors import EsperError
from esper.common.randomness import seeded
from esper.config.schema import GrowthConfig
from esper.engines.choice import choose_engine, usable_cores
from esper.env.memory import check_memory
from esper.env.rewards import load_reward
from esper.growth.catalog import Catalog, budget_of, count_flops, count_parameters
from esper.tasks.base import Instance, Task

log = logging.getLogger(__name__)


class Setup:
    def __init__(self, config: GrowthConfig, task: Task) -> None:
        self.config, self.task = config, task
        self.reward = load_reward(config.reward)
        check_memory(config)
        instances = task.architectures()
        sites = [task.find_sites(instance) for instance in (instances if task.hosts_differ else instances[:1])]
        self.sites = sites[0]
        if any([site.role for site in each] != [site.role for site in self.sites] for each in sites):
            raise EsperError("The task's hosts must have as many slots as each other, with the same roles.")

        # These four are indexed by Instance.architecture.
        sizes, flops = zip(*(_size_and_flops(task, instance) for instance in instances), strict=True)
        self.host_parameters, self.host_flops = torch.tensor(sizes), torch.tensor(flops, dtype=torch.float64)
        self.budget = budget_of(self.host_parameters, config.env.param_budget, self.sites)
        budgets = self.budget.tolist() if task.hosts_differ else [int(self.budget.max())]
        self.catalogs = [
            Catalog(own, config.actions.blueprints, most) for own, most in zip(sites, budgets, strict=True)
        ]
        self.catalogs *= len(instances) // len(sites)

        self.catalog = self.catalogs[0]
        check_memory(config, self.catalog, min(sizes) if task.hosts_differ else max(sizes))
        self.choice = choose_engine(task, self.catalogs, flops)
        log.info("Slots at %s; %s. %s", ", ".join(site.name for site in self.sites), self.choice, self.choice.why)
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
        self.engine = self.choice.build()


def _size_and_flops(task: Task, instance: Instance) -> tuple[int, float]:
    """The second is of one example's forward pass."""
    host, batch = task.build_host(instance).eval(), task.example_batch(instance)
    with seeded("flops", device=task.device), torch.enable_grad():  # inference fast paths go uncounted
        flops = count_flops(lambda: task.objective(host, batch))
    return count_parameters(host), max(flops / task.objective.batch_size(batch), 1)
