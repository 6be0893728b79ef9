"""The weights of many hosts and seeds in one flat buffer, so that one optimizer step serves them all."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from esper.engines.stacking import Part, Stacked

ADAM_DEFAULTS = (0.9, 0.999, 1e-8)


@dataclass
class Member:
    """Some envs' copies of one module."""

    stacked: Stacked
    envs: Tensor
    column: int  # where the module's vector starts in an env's row of the table
    owner: int  # 0 for the host, 1 + k for the seed in slot k
    learns: bool = True


@dataclass
class Table:
    """Everything that the fused engine remembers. A row holds one env's host, then each slot's seed."""

    values: Tensor  # [3, env, column]: weights, and Adam's two moments
    steps: Tensor  # [env, owner]: optimizer steps taken
    frozen: Tensor  # [env, column]: weights that do not learn, although their tensor does in other envs


class Pack:
    """The members' weights, copied out of the table for one step and bound to their stacked modules.

    Each host and each seed is an owner, clipped and stepped as if it had an Adam to itself.
    """

    def __init__(self, table: Table, cohort: slice, members: Sequence[Member], dtype: torch.dtype) -> None:
        self.table, self._steps = table, table.steps[cohort]
        device, (envs, owners) = table.values.device, self._steps.shape
        pairs = [(member, part) for member in members for part in member.stacked.parts]
        # Learned parts come first, so that they are one slice.
        order = sorted(range(len(pairs)), key=lambda n: not _learns(*pairs[n]))
        counts = torch.tensor([len(pairs[n][0].envs) for n in order])
        rows = torch.cat([pairs[n][0].envs for n in order])
        size, column, owner = (
            torch.tensor(
                [(part.size, member.column + part.offset, member.owner) for member, part in (pairs[n] for n in order)]
            )
            .repeat_interleave(counts, 0)
            .T
        )
        starts = rows * table.values.shape[2] + column - (size.cumsum(0) - size)
        total = int(size.sum())
        segment = torch.repeat_interleave(size.to(device), output_size=total)
        self.index = starts.to(device).index_select(0, segment).add_(torch.arange(total, device=device))
        self.before = torch.stack([whole.index_select(0, self.index) for whole in table.values.flatten(1)])
        self.values = self.before.clone()

        lengths = [len(pairs[n][0].envs) * pairs[n][1].size for n in order]
        self.learned = sum(length for n, length in zip(order, lengths, strict=True) if _learns(*pairs[n]))
        owner = (rows - cohort.start) * owners + owner
        self.owner = owner.to(device).index_select(0, segment[: self.learned])
        self._owners = envs * owners
        learns = torch.tensor([_learns(*pairs[n]) for n in order]).repeat_interleave(counts)
        present = torch.zeros(self._owners).index_add_(0, owner, (size * learns).float())
        self._present = present.to(device).view_as(self._steps)
        self._start = self.before[0, : self.learned]
        self._frozen = table.frozen.view(-1).index_select(0, self.index[: self.learned])
        self.values[1, : self.learned].masked_fill_(self._frozen, 0)  # or momentum would still move them

        self._cast = self.values[0].to(dtype)
        bound: dict[int, Tensor] = {}
        for n, exact, cast in zip(order, self.values[0].split(lengths), self._cast.split(lengths), strict=True):
            member, part = pairs[n]
            # `.data` shares the memory but not the version counter, which BatchNorm's statistics would move.
            tensor = (exact if part.keeps_float32 else cast).view(part.stacked_shape).data
            bound[n] = tensor.requires_grad_(_learns(member, part))
        self.leaves = [bound[n] for n in order if bound[n].requires_grad]
        tensors = (bound[n] for n in range(len(pairs)))
        for member in members:
            member.stacked.bind([next(tensors) for _ in member.stacked.parts])

    def sum_by_owner(self, values: Tensor) -> Tensor:
        return values.new_zeros(self._owners).index_add_(0, self.owner, values).view_as(self._steps)

    def gradient(self, loss: Tensor, also: Sequence[Tensor]) -> Tensor:
        """The flat gradient. The backward pass reaches the tensors in `also` too, for their hooks."""
        if not loss.requires_grad:  # frozen hosts with no seed
            return self._start[:0].clone()
        gradients = torch.autograd.grad(loss, [*self.leaves, *also], materialize_grads=True)[: len(self.leaves)]
        flat = torch.cat([self._start[:0], *(gradient.flatten() for gradient in gradients)])
        return flat.masked_fill_(self._frozen, 0)

    def update(self, gradient: Tensor, norms: Tensor, clip: Tensor, lr: Tensor) -> None:
        """One step of Adam. `norms`, `clip` and `lr` broadcast to `[env, owner]`."""
        beta1, beta2, eps = ADAM_DEFAULTS
        weights, mean, square = self.values[:, : self.learned]
        steps = self._steps.add_(self._present > 0)
        correction = (1 - beta2**steps).sqrt_()

        def spread(by_owner: Tensor) -> Tensor:
            return by_owner.view(-1).index_select(0, self.owner)

        gradient.mul_(spread((clip / (norms + 1e-6)).clamp_(max=1)))
        mean.lerp_(gradient, 1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        denominator = square.sqrt().div_(spread(correction)).add_(eps)
        weights.addcdiv_(spread(lr / (1 - beta1**steps)).mul_(mean), denominator, value=-1)
        if self._cast.dtype != weights.dtype:
            self._cast.copy_(self.values[0])

    def movement(self) -> Tensor:
        """`[env, owner]`: the root mean square change of the weights since they were packed."""
        change = self.values[0, : self.learned] - self._start
        return (self.sum_by_owner(change.square()) / self._present.clamp(min=1)).sqrt()

    def store(self) -> None:
        for whole, packed in zip(self.table.values.flatten(1), self.values, strict=True):
            whole.index_copy_(0, self.index, packed)


def _learns(member: Member, part: Part) -> bool:
    return member.learns and part.learned
