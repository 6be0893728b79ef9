"""All that the episodes of one env share: the task, its sites, the blueprints on offer and the engine."""

import logging

import torch
from hydra.utils import get_object

from esper.config import GrowthConfig
from esper.engine.choice import build_engine, choose_engine
from esper.env.memory import check_memory
from esper.errors import EsperError
from esper.growth.catalog import Catalog, count_flops, count_parameters
from esper.randomness import seeded
from esper.tasks.base import Task

log = logging.getLogger(__name__)

MIN_BUDGET = 10_000


class Setup:
    def __init__(self, config: GrowthConfig, task: Task) -> None:
        self.config, self.task = config, task
        try:
            self.reward = get_object(config.reward.function)
        except (ImportError, ValueError):
            raise EsperError(f"reward.function={config.reward.function} cannot be imported.") from None
        check_memory(config)
        self.sites = task.find_sites()

        # These three are indexed by Instance.architecture.
        hosts, batch = ([task.build_host(instance).eval() for instance in task.architectures()], task.example_batch())
        self.host_parameters = torch.tensor([count_parameters(host) for host in hosts])
        with seeded("flops", device=task.device), torch.enable_grad():  # inference fast paths go uncounted
            flops = [count_flops(lambda host=host: task.objective.forward(host, batch)) for host in hosts]  # type: ignore[misc]
        self.host_flops = (torch.tensor(flops, dtype=torch.float64) / task.objective.batch_size(batch)).clamp(min=1)
        self.budget = self.host_parameters.clamp(min=MIN_BUDGET)
        if config.env.param_budget is not None:
            self.budget.fill_(config.env.param_budget)

        self.catalog = Catalog(self.sites, config.actions.blueprints, int(self.budget.max()))
        if not any(blueprint.fits(site) for blueprint in self.catalog.blueprints for site in self.sites):
            kinds = ", ".join(sorted({site.kind for site in self.sites}))
            raise EsperError(f"None of the blueprints {self.catalog.names} fits this host's sites ({kinds}).")
        check_memory(config, self.catalog, int(self.host_parameters.max()))
        self.choice = choose_engine(task, self.catalog)
        log.info("Slots at %s; %s.", ", ".join(site.name for site in self.sites), self.choice)
        self.engine = build_engine(task, self.catalog, self.choice)
