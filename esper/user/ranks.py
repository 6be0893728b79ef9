"""Keeping the ranks of a DDP run in step. Alone, each of these does nothing."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from esper.growth.hosts import device_of


class Ranks:
    def __init__(self, model: nn.Module, alone: bool = False) -> None:
        self._model = model
        self.group = model.process_group if isinstance(model, nn.parallel.DistributedDataParallel) else None
        self.count = (
            dist.get_world_size(self.group) if not alone and dist.is_available() and dist.is_initialized() else 1
        )

    def total(self, tensor: Tensor) -> Tensor:
        if self.count == 1:
            return tensor
        summed = tensor.to(device_of(self._model), copy=True)
        dist.all_reduce(summed, group=self.group)
        return summed.to(tensor.device)

    def mean(self, tensor: Tensor) -> Tensor:
        return self.total(tensor) / self.count

    def gathered(self, value: Any) -> list[Any]:
        """Each rank's value, in order."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def average_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        if self.count > 1 and parameters:
            flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
            for parameter, share in zip(
                parameters, self.mean(flat).split([p.numel() for p in parameters]), strict=True
            ):
                parameter.grad = share.view(parameter.shape)

    def share_buffers(self, modules: Iterable[nn.Module]) -> None:
        """Rank 0's, as DDP does before a forward pass."""
        if self.count > 1:
            for buffer in (buffer for module in modules for buffer in module.buffers()):
                dist.broadcast(buffer, group=self.group, group_src=0)
