"""All that the episodes of one env share: the task, its sites, the blueprints on offer and the engine."""

import logging

import torch

from esper.common.randomness import seeded
from esper.config.schema import GrowthConfig
from esper.engines.choice import choose_engine, usable_cores
from esper.env.memory import check_memory
from esper.env.rewards import load_reward
from esper.growth.catalog import Catalog, budget_of, count_flops, count_parameters
from esper.tasks.base import Task

log = logging.getLogger(__name__)


class Setup:
    def __init__(self, config: GrowthConfig, task: Task) -> None:
        self.config, self.task = config, task
        self.reward = load_reward(config.reward)
        check_memory(config)
        self.sites = task.find_sites()

        # These three are indexed by Instance.architecture.
        hosts, batch = ([task.build_host(instance).eval() for instance in task.architectures()], task.example_batch())
        self.host_parameters = torch.tensor([count_parameters(host) for host in hosts])
        with seeded("flops", device=task.device), torch.enable_grad():  # inference fast paths go uncounted
            flops = [count_flops(lambda host=host: task.objective(host, batch)) for host in hosts]  # type: ignore[misc]
        self.host_flops = (torch.tensor(flops, dtype=torch.float64) / task.objective.batch_size(batch)).clamp(min=1)
        self.budget = budget_of(self.host_parameters, config.env.param_budget, self.sites)

        self.catalog = Catalog(self.sites, config.actions.blueprints, int(self.budget.max()))
        check_memory(config, self.catalog, int(self.host_parameters.max()))
        self.choice = choose_engine(task, [self.catalog] * len(hosts), float(self.host_flops.max()))
        log.info("Slots at %s; %s. %s", ", ".join(site.name for site in self.sites), self.choice, self.choice.why)
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
        self.engine = self.choice.build()
