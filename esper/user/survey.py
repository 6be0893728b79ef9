"""What one batch shows of the user's model: its sites, and how it is called."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from esper.common.trees import cloned
from esper.growth.calls import Signature, only_call, watching_calls, wholes, without_labels
from esper.growth.discovery import Trace
from esper.growth.hosts import COMPILED_CHILD
from esper.growth.mixing import with_mixing
from esper.growth.sites import Role, Site


@dataclass
class Survey:
    sites: list[Site]
    call: Signature | None  # None if the loss does not call the whole model exactly once
    reentrant: bool  # whether it has a reentrant checkpoint


def survey(
    model: nn.Module, loss: Callable[[nn.Module], Tensor], slots: int | list[str], roles: Sequence[Role]
) -> Survey:
    """The sites in `roles` are added to the slots, if the model has them."""
    with watching_calls(model, wholes(model)) as calls:
        trace = Trace(model, loss)
    seen = only_call(calls)
    call = without_labels(model, seen[0]).mapped(cloned) if seen else None
    sites = trace.best(slots) if isinstance(slots, int) else trace.named([_inside(model, name) for name in slots])
    sites += [site for role in roles if isinstance(site := trace.layers.site(role), Site)]
    return Survey(with_mixing(model, call, trace, sites), call, trace.graph.has("CheckpointFunction"))


def _inside(model: nn.Module, name: str) -> str:
    """The name may be that of a module in the model's DataParallel, DDP or compiled wrapper."""
    first, _, rest = name.partition(".")
    return _inside(model, rest) if first in ("module", COMPILED_CHILD) and not hasattr(model, first) else name
