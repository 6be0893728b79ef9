"""The suite's data sets and folds, and their splits in the user's cache. docs/suite.md credits each set."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from esper.common.errors import EsperError
from esper.common.files import write_atomically
from esper.common.randomness import generator
from esper.tasks.base import Arrays
from esper.tasks.cache import cache_path
from esper.tasks.suite import sources

_MOST_ROWS = {"validation": 1000, "test": 2000, "train": 20_000}
_TABLE, _IMAGE = ("mlp",), ("mlp", "pooled_2d", "flat_2d")
_ALIGNED_SIGNAL = ("mlp", "flat_1d")  # each position has a meaning of its own, which a global pool would lose


@dataclass(frozen=True)
class DataSet:
    name: str
    fold: int
    read: Callable[[], Arrays]
    hosts: tuple[str, ...] = _TABLE  # the kinds that suit it
    is_regression: bool = False
    weight: int = 5  # how often it comes up in training

    @property
    def path(self) -> Path:
        return cache_path(f"suite/v1-{self.name}.safetensors")

    def fetch(self) -> None:
        """The splits are the same for every user and every random seed. No input is in two of them."""
        data = self.read()
        distinct = np.sort(np.unique(data.inputs.flatten(1).numpy(), axis=0, return_index=True)[1])
        rows, parts = torch.from_numpy(distinct)[torch.randperm(len(distinct), generator=generator("suite"))], {}
        for split, most in _MOST_ROWS.items():
            size = most if split == "train" else min(most, len(distinct) // 5)
            parts[split], rows = data[rows[:size]], rows[size:]
        scaled = ["inputs"] * data.inputs.is_floating_point() + ["targets"] * self.is_regression
        stored = {}
        for field in ("inputs", "targets"):
            train = getattr(parts["train"], field)
            for split, part in parts.items():
                values = getattr(part, field)
                stored[f"{split}.{field}"] = (_standardized(values, train) if field in scaled else values).contiguous()
        write_atomically(self.path, safetensors.torch.save(stored))

    def load(self, device: torch.device) -> list[Arrays]:
        """Training, validation and test."""
        try:
            stored = safetensors.torch.load_file(self.path, str(device))
        except (OSError, safetensors.SafetensorError):
            raise EsperError(
                f"The suite's data set {self.name} is missing or damaged at {self.path}. Fetch it with "
                "`make suite` or `python -m esper.suite`."
            ) from None
        return [Arrays(stored[f"{each}.inputs"], stored[f"{each}.targets"]) for each in ("train", "validation", "test")]

    def load_or_fetch(self) -> list[Arrays]:
        try:
            return self.load(torch.device("cpu"))
        except EsperError:
            self.fetch()
            return self.load(torch.device("cpu"))


def _standardized(values: torch.Tensor, train: torch.Tensor) -> torch.Tensor:
    """Each column or channel, by the training rows."""
    std, mean = torch.std_mean(train.double(), [0, *range(2, train.ndim)], keepdim=True)
    return ((values - mean) / std.where(std > 0, 1)).float()


def _keel(name: str, fold: int) -> DataSet:
    return DataSet(name, fold, partial(sources.keel, name))


# Related sets share a fold: the three of handwritten digits, and the three from the ELENA project.
DATA_SETS = (
    DataSet("mnist", 0, sources.mnist, _IMAGE),
    DataSet("optdigits", 0, partial(sources.keel, "optdigits", 1, 8, 8), _IMAGE),
    _keel("penbased", 0),
    _keel("magic", 0),
    DataSet("italy_power", 0, sources.italy_power, _ALIGNED_SIGNAL),
    DataSet("diamonds", 0, sources.diamonds, is_regression=True),
    DataSet("fashion_mnist", 1, sources.fashion, _IMAGE),
    _keel("letter", 1),
    _keel("ring", 1),
    _keel("spambase", 1),
    DataSet("splice", 1, sources.splice, _ALIGNED_SIGNAL),
    DataSet("randhie", 1, sources.randhie, is_regression=True),
    DataSet("mnist1d", 2, sources.mnist1d, ("mlp", "pooled_1d", "flat_1d")),
    _keel("satimage", 2),
    _keel("texture", 2),
    _keel("phoneme", 2),
    DataSet("fortunes", 2, sources.fortunes, ("transformer",), weight=1),  # its episodes are the slowest
)


def fetch_all() -> None:
    for data_set in DATA_SETS:
        train = data_set.load_or_fetch()[0]
        print(f"{data_set.name}: {len(train):,} training rows of {list(train.inputs.shape[1:])}", flush=True)
    print(f"The suite is in {DATA_SETS[0].path.parent}")
