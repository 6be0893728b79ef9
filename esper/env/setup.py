"""All that the episodes of one env share: the task, its sites, the blueprints on offer and the engine."""

import logging

import torch

from esper.config.schema import GrowthConfig
from esper.engines.architectures import Architectures
from esper.engines.choice import choose_engine, usable_cores
from esper.env.memory import check_memory
from esper.env.rewards import load_reward
from esper.tasks.base import Task

log = logging.getLogger(__name__)


class Setup:
    def __init__(self, config: GrowthConfig, task: Task) -> None:
        self.config, self.task = config, task
        self.reward = load_reward(config.reward)
        check_memory(config)
        self.architectures = Architectures(task)
        self.catalog = self.architectures.first.catalog
        self.sites = self.catalog.sites
        sizes = [self.architectures.of(instance).parameters for instance in task.architectures()]
        check_memory(config, self.catalog, min(sizes) if task.hosts_differ else max(sizes))
        self.choice = choose_engine(self.architectures)
        log.info("Slots at %s; %s. %s", ", ".join(site.name for site in self.sites), self.choice, self.choice.why)
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
        self.engine = self.choice.build()
