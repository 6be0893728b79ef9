"""What is known of a host and its data before any training."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from esper.common.records import Record


@dataclass
class Facts(Record):
    """Every field is `[env]`."""

    parameters: Tensor  # of the host
    budget: Tensor
    examples: Tensor  # for training; NaN if unknown
    classes: Tensor  # 0 unless the quality is an accuracy

    @classmethod
    def of_one(cls, parameters: int, budget: int, examples: int | None, classes: int) -> Self:
        return cls(*(torch.tensor([each]) for each in (parameters, budget, float(examples or math.nan), classes)))
