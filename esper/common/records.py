"""Dataclasses of tensors that share their leading axes."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor


class Record:
    """Base of a dataclass whose fields are tensors, or other records, with the env axis first."""

    @classmethod
    def combine(cls, function: Callable[..., Tensor], *records: Self) -> Self:
        """A record whose every tensor is `function` of the matching tensors of `records`."""
        fields = {}
        for name, first in vars(records[0]).items():
            values = [getattr(record, name) for record in records]
            fields[name] = first.combine(function, *values) if isinstance(first, Record) else function(*values)
        return cls(**fields)

    @classmethod
    def cat(cls, records: Sequence[Self]) -> Self:
        return cls.combine(lambda *tensors: torch.cat(tensors), *records)

    @classmethod
    def stack(cls, records: Sequence[Self], dim: int) -> Self:
        return cls.combine(lambda *tensors: torch.stack(tensors, dim), *records)

    def __getitem__(self, index: Any) -> Self:
        return self.combine(lambda tensor: tensor[index], self)

    def clone(self) -> Self:
        return self.combine(torch.clone, self)

    def to(self, device: torch.device | str) -> Self:
        return self.combine(lambda tensor: tensor.to(device), self)

    def replaced_where(self, mask: Tensor, other: Self) -> Self:
        """This record, with `other`'s values where `mask`, which spans the leading axes, is true."""

        def choose(mine: Tensor, theirs: Tensor) -> Tensor:
            return torch.where(mask.view(*mask.shape, *[1] * (mine.ndim - mask.ndim)), theirs, mine)

        return self.combine(choose, self, other)
