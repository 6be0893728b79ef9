"""An instance of the suite draws a data set, a host that suits it, and a number of training rows."""

import csv
import itertools
import math
import random
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import nn

from esper.common.randomness import derive_seed, generator
from esper.config.schema import GrowthConfig
from esper.growth.discovery import Trace
from esper.growth.sites import Mixing, Site
from esper.tasks.base import Arrays, Instance, Pool, Splits, VariedTask
from esper.tasks.hosts import CausalTransformer
from esper.tasks.objectives import Objective, Regression
from esper.tasks.suite.data import DATA_SETS, DataSet
from esper.tasks.suite.hosts import KINDS, MAX_WIDTH, Shape
from esper.user.batches import Batch

TRAIN_ROWS = (300, 2000, 20_000)  # or as many as there are; `Instance.variant` indexes them
RATES = Path(__file__).with_name("rates.csv")
USUAL_RATE = 0.01  # `task.optimizer.lr` at which each host gets its tuned rate
_DIGITS = (len(DATA_SETS), len(KINDS), 4, MAX_WIDTH)


class Host(NamedTuple):
    """What `Instance.architecture` stands for."""

    data_set: DataSet
    kind: str
    depth: int
    width: int

    @classmethod
    def of(cls, instance: Instance) -> Self:
        return cls._decoded(instance.architecture)

    @classmethod
    @cache
    def _decoded(cls, architecture: int) -> Self:
        data_set, kind, depth, width = map(int, np.unravel_index(architecture, _DIGITS))
        return cls(DATA_SETS[data_set], list(KINDS)[kind], depth, width)

    @property
    def architecture(self) -> int:
        digits = DATA_SETS.index(self.data_set), list(KINDS).index(self.kind), self.depth, self.width
        return int(np.ravel_multi_index(digits, _DIGITS))


@cache
def _rates() -> dict[tuple[str, str, int, int], dict[int, float]]:
    """By data set, kind, depth and training rows, and then by width."""
    table: dict[tuple[str, str, int, int], dict[int, float]] = {}
    for row in csv.DictReader(RATES.read_text().splitlines()):
        widths, rates = map(int, row["widths"].split()), map(float, row["rates"].split())
        table[row["data_set"], row["kind"], int(row["depth"]), int(row["rows"])] = dict(zip(widths, rates, strict=True))
    return table


@dataclass
class _Subset:
    whole: Arrays
    rows: torch.Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: torch.Tensor) -> Batch:
        return self.whole.take(self.rows[indices])


class Suite(VariedTask):
    data_sets = tuple(each.name for each in DATA_SETS)

    def __init__(self, config: GrowthConfig) -> None:
        super().__init__(config)
        self._data = {each.name: each.load(self.device) for each in DATA_SETS}
        self._outputs = {
            each.name: 1 if each.is_regression else 1 + max(int(part.targets.max()) for part in self._data[each.name])
            for each in DATA_SETS
        }
        self._subsets: dict[tuple[int, int], torch.Tensor] = {}

    def instance(self, seed: int, pool: Pool, index: int) -> Instance:
        """Each run of consecutive indices covers every data set of the pool, in its own order."""
        allowed = [each for each in DATA_SETS if pool == "held_out" or each.fold != self.config.task.data.fold]
        turns = [each for each in allowed for _ in range(each.weight if pool == "train" else 1)]
        lap, place = divmod(index, len(turns))
        random.Random(derive_seed(seed, pool, "data sets", lap)).shuffle(turns)
        own_seed, data_set = derive_seed(seed, pool, index), turns[place]
        draw = random.Random(own_seed)
        kind = draw.choice(data_set.hosts)
        host = Host(data_set, kind, draw.choice(KINDS[kind].depths), draw.choice(KINDS[kind].widths))
        return Instance(own_seed, draw.randrange(len(TRAIN_ROWS)), draw.randrange(16), host.architecture)

    def architectures(self) -> list[Instance]:
        """The smallest host of each kind, on each shape of data that offers other seeds."""
        hosts = [
            Host(each, kind, KINDS[kind].depths[0], KINDS[kind].widths[0])
            for each in DATA_SETS
            if each.name in ("mnist", "mnist1d", "fortunes")
            for kind in each.hosts
        ]
        return [Instance(0, len(TRAIN_ROWS) - 1, 0, host.architecture) for host in hosts]

    def data_set_of(self, instance: Instance) -> str:
        return Host.of(instance).data_set.name

    def kind_of(self, instance: Instance) -> str:
        return Host.of(instance).kind

    def fold_of(self, instance: Instance) -> int:
        return Host.of(instance).data_set.fold

    def objective_of(self, instance: Instance) -> Objective:
        return Regression() if Host.of(instance).data_set.is_regression else self.objective

    def rate_scale(self, instance: Instance) -> float:
        """A width between two that were tuned gets a rate between theirs.

        Rates far apart are two separate optima with nothing good between them, so then it gets the nearer width's.
        """
        host = Host.of(instance)
        tuned = _rates()[host.data_set.name, host.kind, host.depth, TRAIN_ROWS[instance.variant]]
        place, rates = np.interp(math.log(host.width), np.log([*tuned]), range(len(tuned))), [*tuned.values()]
        below, above = rates[math.floor(place)], rates[math.ceil(place)]
        rate: float = below * (above / below) ** (place % 1) if 0.1 < above / below < 10 else rates[round(place)]
        return rate / USUAL_RATE

    def _shape(self, instance: Instance) -> Shape:
        data_set, kind, depth, width = Host.of(instance)
        inputs = tuple(self._data[data_set.name][0].inputs.shape[1:])
        return Shape(kind, depth, width, inputs, self._outputs[data_set.name])

    def new_host(self, instance: Instance) -> nn.Module:
        return self._shape(instance).build()

    def resized(self, instance: Instance, parameters: float) -> Instance:
        host = Host.of(instance)._replace(width=self._shape(instance).resized(parameters).width)
        return replace(instance, architecture=host.architecture)

    def splits(self, instance: Instance) -> Splits:
        host = Host.of(instance)
        train, validation, test = (
            Arrays(part.inputs.flatten(1), part.targets) if host.kind == "mlp" else part
            for part in self._data[host.data_set.name]
        )
        if (key := (len(train), instance.draw)) not in self._subsets:
            self._subsets[key] = torch.randperm(len(train), generator=generator("rows", instance.draw))
        rows = self._subsets[key][: TRAIN_ROWS[instance.variant]]
        return Splits(_Subset(train, rows.to(self.device)), validation, test)

    def site_names(self, instance: Instance) -> list[str]:
        return super().site_names(instance) or self._shape(instance).sites

    def with_mixing(self, host: nn.Module, trace: Trace, sites: list[Site]) -> list[Site]:
        if isinstance(host, CausalTransformer):
            return [replace(site, mixing=Mixing.CAUSAL) for site in sites]
        return super().with_mixing(host, trace, sites)


class OnFeatures(Suite):
    """With no slot for the input or the width, as `grow` has it for a user who sets `slots`."""

    def site_names(self, instance: Instance) -> list[str]:
        return [name for name in super().site_names(instance) if name not in ("input", "width")]


class Untuned(Suite):
    """Every host learns at `task.optimizer.lr` itself. `grow`'s 0.001 is far below what suits a small CNN."""

    def rate_scale(self, instance: Instance) -> float:
        return 1.0


class UntunedCnns(Untuned):
    def instance(self, seed: int, pool: Pool, index: int) -> Instance:
        among_all = super().instance
        drawn = (among_all(derive_seed(seed, "try", number), pool, index) for number in itertools.count())
        return next(each for each in drawn if self.kind_of(each) not in ("mlp", "transformer"))


class UntunedOnFeatures(Untuned, OnFeatures):
    pass
