"""The factored, masked distribution over actions: an op, then a slot for it, then that slot's options."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from esper.common.records import Record
from esper.lifecycle.actions import RELEVANT
from esper.lifecycle.masks import Masks


@dataclass
class Logits(Record):
    """Shaped like `Masks`."""

    op: Tensor
    slot: Tensor
    option: Tensor


@dataclass
class Decision(Record):
    """Every field is `[..., head]`."""

    action: Tensor
    free: Tensor  # the head mattered for the op, and had more than one legal choice
    log_prob: Tensor  # zero unless free
    entropy: Tensor  # as a share of its masked maximum; zero unless free


# Given log-probabilities [..., n, choice] for the n heads in the slice, returns their choices [..., n].
Picker = Callable[[Tensor, slice], Tensor]


def sampled(noise: Tensor) -> Picker:
    """By inverse CDF, from uniform `noise` `[..., head]`. A choice of probability zero is never picked."""

    def pick(log_probs: Tensor, heads: slice) -> Tensor:
        cumulative = log_probs.exp().cumsum(-1)
        return (cumulative <= noise[..., heads, None].clamp(max=1 - 1e-6) * cumulative[..., -1:]).sum(-1)

    return pick


def most_likely(log_probs: Tensor, heads: slice) -> Tensor:
    return log_probs.argmax(-1)


def replayed(action: Tensor) -> Picker:
    return lambda log_probs, heads: action[..., heads]


def decide(logits: Logits, masks: Masks, pick: Picker) -> Decision:
    def head(scores: Tensor, legal: Tensor, heads: slice) -> Decision:
        # The smallest float, not -inf, so that a head with no legal choice stays finite.
        log_probs = scores.masked_fill(~legal, torch.finfo(scores.dtype).min).log_softmax(-1)
        action, choices = pick(log_probs, heads), legal.sum(-1)
        safe = log_probs.masked_fill(~legal, 0)
        entropy = -(safe.exp() * safe).sum(-1) / choices.clamp(min=2).log()
        return Decision(action, choices > 1, safe.gather(-1, action[..., None])[..., 0], entropy)

    op = head(logits.op[..., None, :], masks.op[..., None, :], slice(0, 1))
    of_op = op.action[..., None]
    slot = head(logits.slot.take_along_dim(of_op, -2), masks.slot.take_along_dim(of_op, -2), slice(1, 2))
    of_slot = slot.action[..., None, None]
    scores, legal = (table.take_along_dim(of_slot, -3)[..., 0, :, :] for table in (logits.option, masks.option))
    every = Decision.combine(lambda *parts: torch.cat(parts, -1), op, slot, head(scores, legal, slice(2, None)))
    free = every.free & RELEVANT.to(every.free.device)[op.action[..., 0]]
    return Decision(every.action, free, every.log_prob * free, every.entropy * free)
