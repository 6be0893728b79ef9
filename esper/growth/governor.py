"""The governor notices an env whose training has gone wrong."""

from torch import Tensor

from esper.growth.ledger import Measurement

RECENT_STEPS = 5


def diverged(now: Measurement, losses: Tensor, factor: float) -> Tensor:
    """`[env]`. `losses` holds the validation losses so far, `[env, step]`, starting with the entry loss."""
    reference = losses[:, -RECENT_STEPS:].amax(1).maximum(losses[:, 0])
    ceiling = reference + (factor - 1) * reference.abs()  # factor × reference, and still above a negative one
    return ~now.loss.isfinite() | ~now.train_loss.isfinite() | (now.loss > ceiling)
