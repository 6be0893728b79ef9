"""What an env asks of a task."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from typing import Any, Literal, Protocol

import torch
from hydra.utils import get_object
from torch import Tensor, nn

from esper.common.errors import EsperError
from esper.common.randomness import derive_seed, seeded
from esper.config.loading import build
from esper.config.schema import GrowthConfig
from esper.growth.calls import Signature
from esper.growth.discovery import Trace
from esper.growth.hosts import avoid_nested_tensors, usable_device
from esper.growth.sites import Mixing, Role, Site
from esper.tasks.objectives import Classification, Objective, Regression
from esper.user.batches import Batch
from esper.user.data import step_indices
from esper.user.validation import FALL_IN_LOSS

# Policies learn on "train" instances, settings are chosen on "validation" ones, "held_out" ones only report.
Pool = Literal["train", "validation", "held_out"]
# "monitor" is the part of the validation data that every step is measured on.
Split = Literal["monitor", "validation", "test"]


@dataclass(frozen=True)
class Instance:
    seed: int  # decides the weights and the minibatch order
    variant: int = 0  # the type, within a family
    draw: int = 0  # which generated data set, within a family
    architecture: int = 0  # instances that share it have hosts of one shape


class Task(ABC):
    objective: Objective = Classification()
    mixing = Mixing.FREE  # known for a host that Esper builds
    hosts_differ = False  # whether each architecture has sites of its own, and not those of the first
    data_sets: tuple[str, ...] = ()  # if it has several; scores then average over them, and intervals resample them

    def __init__(self, config: GrowthConfig) -> None:
        self.config = config
        self.device = torch.device(config.env.device)
        if config.env.device == "cuda" and "LOCAL_RANK" in os.environ:  # a GPU for each rank
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        self.make_optimizer = build("task.optimizer", config.task.optimizer, _partial_=True)

    @abstractmethod
    def new_host(self, instance: Instance) -> nn.Module:
        """A host, initialized from torch's global RNG."""

    @abstractmethod
    def train_batches(self, instance: Instance, step: int) -> Iterable[Batch]:
        """The minibatches of one step, on the task's device."""

    @abstractmethod
    def eval_batches(self, instance: Instance, split: Split) -> Iterable[Batch]:
        """The same examples on every call."""

    @abstractmethod
    def batches_per_step(self) -> int: ...

    def lr_factors(self, step: int) -> list[float]:
        """What the schedule multiplies every learning rate by, for each minibatch of a step."""
        task, batches = self.config.task, self.batches_per_step()
        total = batches * self.config.env.episode_length
        rising = round(task.warmup * total)

        def factor(done: int) -> float:
            if done < rising:
                return (done + 1) / rising
            return (
                (1 + math.cos(math.pi * (done - rising) / (total - rising))) / 2 if task.schedule == "cosine" else 1.0
            )

        return [factor(step * batches + number) for number in range(batches)]

    def rate_scale(self, instance: Instance) -> float:
        """What the host's and the seeds' learning rates are multiplied by. It is 1 unless `hosts_differ`."""
        return 1.0

    def objective_of(self, instance: Instance) -> Objective:
        """It is `objective` unless `hosts_differ`."""
        return self.objective

    def by_accuracy(self, instance: Instance) -> bool:
        """Whether that is its quality. If not, the fall in its loss is."""
        return self.objective_of(instance).has_accuracy and self.config.task.judged_by == "accuracy"

    def train_examples(self, instance: Instance) -> int | None:
        """How many there are, if that is known."""
        return None

    def reference_loss(self, instance: Instance, split: Split) -> float | None:
        """For a task without accuracy, the loss at which quality is 0. None takes that of the untrained host."""
        return None

    @torch.no_grad()
    def untrained_loss(self, instance: Instance, split: Split) -> float:
        host, objective = self.build_host(instance).eval(), self.objective_of(instance)
        avoid_nested_tensors(host)
        with seeded(instance.seed, "evaluate", device=self.device):
            totals = torch.stack([objective.totals(host, batch) for batch in self.eval_batches(instance, split)]).sum(0)
        return (totals[0] / totals[2]).item()

    def instance(self, seed: int, pool: Pool, index: int) -> Instance:
        return Instance(derive_seed(seed, pool, index))

    def architectures(self) -> list[Instance]:
        """One instance of each host shape, the others' weights fitting inside the first's.

        If `hosts_differ` they need not fit, and these are only the ones to check before work starts.
        """
        return [Instance(0)]

    def is_unseen(self, instance: Instance) -> bool:
        """Whether the instance is of a type that nothing is trained or tuned on."""
        return False

    def fold_of(self, instance: Instance) -> int | None:
        """The `task.data.fold` under which nothing is trained or tuned on its data."""
        return None

    def data_set_of(self, instance: Instance) -> str | None:
        """One of `data_sets`."""
        return None

    def unit_of(self, instance: Instance) -> Hashable:
        """Instances with the same one share data that the others do not, so an interval resamples them together."""
        return self.data_set_of(instance) or instance

    def kind_of(self, instance: Instance) -> str:
        """Controls are tuned apart for each kind of host."""
        return ""

    def resized(self, instance: Instance, parameters: float) -> Instance | None:
        """The same, with its host built at the width that has about so many parameters. None if it has only one."""
        return None

    @property
    def quality_name(self) -> str:
        if isinstance(self.objective, Regression):
            return "100 × R²"
        return "accuracy" if self.by_accuracy(self.architectures()[0]) else FALL_IN_LOSS

    def build_host(self, instance: Instance) -> nn.Module:
        with seeded(instance.seed, "host"):
            return self.new_host(instance).to(self.device)

    def build_optimizer(self, parameters: Sequence[nn.Parameter]) -> torch.optim.Optimizer:
        try:
            optimizer: torch.optim.Optimizer = self.make_optimizer(parameters)
        except (TypeError, ValueError) as error:
            raise EsperError(f"Bad config under task.optimizer: {error}") from None
        return optimizer

    def example_batch(self, instance: Instance | None = None) -> Batch:
        return next(iter(self.eval_batches(instance or self.architectures()[0], "monitor")))

    def site_names(self, instance: Instance) -> list[str] | None:
        """Where the slots go, best first. None has them found."""
        return self.config.task.sites

    def find_sites(self, instance: Instance | None = None) -> list[Site]:
        instance = instance or self.architectures()[0]
        host, batch = self.build_host(instance), self.example_batch(instance)
        slots, ranked = self.config.slots, self.site_names(instance)
        names = slots.names or (ranked and ranked[: slots.count])
        with seeded("trace", device=self.device):
            trace = Trace(host, lambda model: self.objective_of(instance)(model, batch))
            sites = trace.named(names) if names else trace.best(slots.count)
            if len(sites) < slots.count and not slots.names and not slots.at_most:
                raise EsperError(f"slots.count is {slots.count}, but the host has {len(sites)} sites; lower it.")
            return self.with_mixing(host, trace, sites)

    def with_mixing(self, host: nn.Module, trace: Trace, sites: list[Site]) -> list[Site]:
        # Whether the entries of an input vector have an order is a matter of the data.
        return [s if s.role is not Role.FEATURES and not s.positions else replace(s, mixing=self.mixing) for s in sites]

    def package(self, model: nn.Module) -> nn.Module:
        """A grown host, with whatever it needs to take the user's data as they store it."""
        return model

    def example_call(self) -> Signature:
        """Of a packaged model."""
        return Signature((self.example_batch()[0],))

    def metadata(self) -> dict[str, Any]:
        """What to record with an exported model."""
        return {}


class Examples(Protocol):
    def __len__(self) -> int: ...

    def take(self, indices: Tensor) -> Batch: ...


@dataclass
class Arrays:
    """Examples held in memory, on the device that will use them."""

    inputs: Tensor
    targets: Tensor

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, indices: Tensor) -> Batch:
        return self.inputs.index_select(0, indices), self.targets.index_select(0, indices)

    def __getitem__(self, rows: slice | Tensor) -> "Arrays":
        return replace(self, inputs=self.inputs[rows], targets=self.targets[rows])


@dataclass
class Splits:
    train: Examples
    validation: Examples  # in random order, so that any prefix is a fair sample
    test: Examples


class IndexedTask(Task):
    """A task whose examples can be read in any order, so that a step's batches follow from its number."""

    eval_batch_size: int | None = None  # None: as in training

    @abstractmethod
    def splits(self, instance: Instance) -> Splits: ...

    @cached_property
    def _full_pass(self) -> int:
        return len(self.splits(self.architectures()[0]).train)

    def batches_per_step(self) -> int:
        return self.config.env.batches_per_step or math.ceil(self._full_pass / self.config.env.batch_size)

    def train_examples(self, instance: Instance) -> int:
        return len(self.splits(instance).train)

    def reference_loss(self, instance: Instance, split: Split) -> float | None:
        if not isinstance(self.objective_of(instance), Regression):
            return None
        # That of predicting the mean, which makes quality 100 × R².
        targets = torch.cat([batch[1] for batch in self.eval_batches(instance, split)])
        return targets.double().var(0, correction=0).mean().item()

    def train_rows(self, instance: Instance, step: int) -> tuple[Examples, Tensor]:
        """The training examples, and a step's `[batch, example]` indices into them."""
        train, size = self.splits(instance).train, min(self.config.env.batch_size, self._full_pass)
        return train, step_indices(instance.seed, step, len(train), self.batches_per_step(), size).to(self.device)

    def eval_rows(self, instance: Instance, split: Split) -> tuple[Examples, Tensor]:
        splits = self.splits(instance)
        examples = splits.test if split == "test" else splits.validation
        limit = self.config.env.validation_examples if split == "monitor" else None
        return examples, torch.arange(len(examples), device=self.device)[:limit]

    def train_batches(self, instance: Instance, step: int) -> Iterator[Batch]:
        train, indices = self.train_rows(instance, step)
        return map(train.take, indices)

    def eval_batches(self, instance: Instance, split: Split) -> Iterator[Batch]:
        examples, indices = self.eval_rows(instance, split)
        return map(examples.take, indices.split(self.eval_batch_size or self.config.env.batch_size))


class VariedTask(IndexedTask):
    """It brings its own data. Instances differ in host, number of rows and objective."""

    hosts_differ = True
    eval_batch_size = 256

    def __init__(self, config: GrowthConfig) -> None:
        super().__init__(config)
        name = f"task={config.task.name}"
        if config.task.data.path is not None:
            raise EsperError(f"{name} reads no task.data.path; use task=custom for your own data.")
        if config.env.batches_per_step is None:
            raise EsperError(f"The data sets of {name} differ in size, so it needs a number in env.batches_per_step.")

    @property
    def quality_name(self) -> str:
        return "quality"


def load_task(config: GrowthConfig) -> Task:
    usable_device(config.env.device, "env.device")
    for module in config.imports:
        try:
            import_module(module)
        except ImportError as error:
            raise EsperError(f"imports names {module}, which cannot be imported: {error}") from None
    try:
        loader = get_object(config.task.loader)
    except (ImportError, ValueError):
        raise EsperError(f"task.loader={config.task.loader} cannot be imported; check its spelling.") from None
    task: Task = loader(config)
    return task
