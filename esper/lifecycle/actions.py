"""The action space: an action is one index for each head, shaped `[..., head]`."""

from enum import IntEnum
from typing import Any, get_args

import torch

from esper.common.settings import AlphaTarget, BlendName, Dwell, SeedLr, Tempo


class Op(IntEnum):
    WAIT = 0
    GERMINATE = 1
    ADVANCE = 2
    SET_ALPHA_TARGET = 3
    FOSSILIZE = 4
    PRUNE = 5


# The values behind each head's indices. Blueprints come from the env's catalog.
CHOICES: dict[str, tuple[Any, ...]] = {
    "blend": get_args(BlendName),
    "dwell": get_args(Dwell),
    "seed_lr": get_args(SeedLr),
    "alpha_target": get_args(AlphaTarget),
    "tempo": get_args(Tempo),
}
OPTION_HEADS = ("blueprint", *CHOICES)
HEADS = ("op", "slot", *OPTION_HEADS)

_READ_BY_OP = {
    Op.WAIT: (),
    Op.GERMINATE: ("slot", "blueprint", "blend", "dwell", "seed_lr"),
    Op.ADVANCE: ("slot", "alpha_target", "tempo"),
    Op.SET_ALPHA_TARGET: ("slot", "alpha_target", "tempo"),
    Op.FOSSILIZE: ("slot",),
    Op.PRUNE: ("slot",),
}
# [op, head]: which heads matter for each op.
RELEVANT = torch.tensor([[head == "op" or head in _READ_BY_OP[op] for head in HEADS] for op in Op])
