"""An engine made of several kinds, each of which takes the hosts that it is best for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from esper.common.records import Record
from esper.engines.base import Engine
from esper.growth.reports import Report, Seeds, Validation
from esper.tasks.base import Instance, Split

R = TypeVar("R", bound=Record)


class RoutedEngine:
    """The engines take turns, as each can use every core. One is built when a host first needs it."""

    def __init__(self, route: Callable[[Instance], str], builders: Mapping[str, Callable[[], Engine]]) -> None:
        self._route, self._builders = route, builders
        self._engines: dict[str, Engine] = {}

    def reset(self, instances: Sequence[Instance], seeds: Seeds) -> Report:
        self._names = names = [self._route(instance) for instance in instances]
        self._envs = {name: torch.tensor([each == name for each in names]).nonzero()[:, 0] for name in sorted({*names})}
        self._places = torch.cat(list(self._envs.values())).argsort()
        for name in self._envs.keys() - self._engines.keys():
            self._engines[name] = self._builders[name]()
        return self._merged(lambda engine, own: engine.reset([instances[env] for env in own.tolist()], seeds[own]))

    def step(self, seeds: Seeds, step: int, split: Split) -> Report:
        return self._merged(lambda engine, own: engine.step(seeds[own], step, split))

    def roll_back(self, seeds: Seeds, envs: Tensor, step: int, split: Split) -> Report:
        return self._merged(lambda engine, own: engine.roll_back(seeds[own], envs[own], step, split))

    def evaluate(self, seeds: Seeds, split: Split) -> Validation:
        return self._merged(lambda engine, own: engine.evaluate(seeds[own], split))

    def deliver(self, seeds: Seeds, env: int) -> nn.Module:
        name = self._names[env]
        return self._engines[name].deliver(seeds[self._envs[name]], self._names[:env].count(name))

    def close(self) -> None:
        for engine in self._engines.values():
            engine.close()

    def _merged(self, call: Callable[[Engine, Any], R]) -> R:
        parts = [call(self._engines[name], own) for name, own in self._envs.items()]
        return parts[0] if len(parts) == 1 else type(parts[0]).cat(parts)[self._places]
