"""The protocol that the env drives, and the bookkeeping that the engines share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn

from esper.growth.blends import Seed
from esper.growth.catalog import Catalog
from esper.growth.grafts import graft
from esper.growth.reports import Report, Seeds, Training, Validation
from esper.tasks.base import Instance, Split, Task

T = TypeVar("T")


def minibatches(batches: Iterable[T], learn: bool) -> Iterator[tuple[T, bool]]:
    """Each batch, and whether it is the last, on which the sensors read. Only the first unless `learn`."""
    for batch, following in pairwise(chain(islice(batches, None if learn else 1), [None])):
        assert batch is not None
        yield batch, following is None


def validation_of(seeds: Seeds, totals: Tensor, examples: Tensor) -> Validation:
    totals = totals.cpu()
    means = totals[..., :2] / totals[..., 2:]
    means[:, 1:] = torch.where(seeds.probe[..., None], means[:, 1:], means[:, :1])
    return Validation(loss=means[..., 0], accuracy=100 * means[..., 1], examples=examples)


class Engine(Protocol):
    def reset(self, instances: Sequence[Instance], seeds: Seeds) -> Report:
        """Build one host for each instance, and measure it untrained."""

    def step(self, seeds: Seeds, step: int, split: Split) -> Report:
        """Plant and remove seeds to match `seeds`, take a snapshot, train for one step and validate."""

    def roll_back(self, seeds: Seeds, envs: Tensor, step: int, split: Split) -> Report:
        """Return the envs in the mask to their snapshots, and measure without training."""

    def evaluate(self, seeds: Seeds, split: Split) -> Validation:
        """Changes no state."""

    def deliver(self, seeds: Seeds, env: int) -> nn.Module:
        """A copy of one env's host, with its blended seeds grafted on."""

    def close(self) -> None: ...


class LocalEngine(ABC):
    """An engine that works in the calling process."""

    def __init__(self, task: Task, catalog_of: Callable[[Instance], Catalog]) -> None:
        self.task, self.catalog_of = task, catalog_of
        self.config, self.device = task.config.env, task.device
        self.instances: list[Instance] = []

    def reset(self, instances: Sequence[Instance], seeds: Seeds) -> Report:
        self.instances = list(instances)
        self._build_hosts()
        self._match(seeds)
        return self._report(seeds, 0, "monitor", learn=False)

    def step(self, seeds: Seeds, step: int, split: Split) -> Report:
        self._match(seeds)
        self._snapshot()
        return self._report(seeds, step, split, learn=True)

    def roll_back(self, seeds: Seeds, envs: Tensor, step: int, split: Split) -> Report:
        self._restore(envs)
        self._match(seeds)
        return self._report(seeds, step, split, learn=False)

    def evaluate(self, seeds: Seeds, split: Split) -> Validation:
        with torch.no_grad():
            return validation_of(seeds, *self._evaluate(seeds, split))

    def deliver(self, seeds: Seeds, env: int) -> nn.Module:
        host = self._copy_host(env).eval()
        for slot, site in enumerate(self.catalog_of(self.instances[env]).sites):
            if (alpha := seeds.alpha[env, slot].item()) > 0:
                graft(host, site, self._copy_seed(seeds, env, slot), alpha)
        return host

    def close(self) -> None:
        self.instances = []

    @abstractmethod
    def _report(self, seeds: Seeds, step: int, split: Split, learn: bool) -> Report:
        """Train and validate. Unless `learn`, run one minibatch for its measurements and change nothing."""

    @abstractmethod
    def _build_hosts(self) -> None: ...

    @abstractmethod
    def _match(self, seeds: Seeds) -> None:
        """Plant new seeds, each with a fresh optimizer, and remove those that are gone."""

    @abstractmethod
    def _evaluate(self, seeds: Seeds, split: Split) -> tuple[Tensor, Tensor]:
        """`Objective.totals` as `[env, 1 + slot, 3]`, and the examples that each env saw."""

    @abstractmethod
    def _snapshot(self) -> None: ...

    @abstractmethod
    def _restore(self, envs: Tensor) -> None: ...

    @abstractmethod
    def _copy_host(self, env: int) -> nn.Module: ...

    @abstractmethod
    def _copy_seed(self, seeds: Seeds, env: int, slot: int) -> Seed: ...


class TorchEngine(LocalEngine):
    """One that works through torch."""

    def __init__(self, task: Task, catalog_of: Callable[[Instance], Catalog], dtype: torch.dtype) -> None:
        super().__init__(task, catalog_of)
        self.dtype = dtype

    def _report(self, seeds: Seeds, step: int, split: Split, learn: bool) -> Report:
        with torch.enable_grad():  # callers that only act, such as a policy, run without
            training = self._train(seeds, step, learn).to("cpu")
        return Report(training, self.evaluate(seeds, split))

    @abstractmethod
    def _train(self, seeds: Seeds, step: int, learn: bool) -> Training: ...
