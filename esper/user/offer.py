"""Which controller, slots and blueprints are on offer where the user names none."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from esper.controllers.loading import default_controller, roles_known_to
from esper.growth.blueprints import BLUEPRINTS, OF_ROLE
from esper.growth.sites import Role, Site
from esper.user.options import DEFAULTS, Options


def _is_frozen(model: nn.Module) -> bool:
    sizes = [(weight.numel(), weight.requires_grad) for weight in model.parameters()]
    return 2 * sum(size for size, trains in sizes if trains) <= sum(size for size, _ in sizes)


def wanted_controller(model: nn.Module, options: Options, blueprints: Iterable[str]) -> Any:
    if options.controller is not None:
        return options.controller
    return default_controller(blueprints, _is_frozen(model))


def offered_blueprints(model: nn.Module, options: Options, sites: Sequence[Site]) -> list[str]:
    if options.blueprints is not None:
        return options.blueprints
    # These rotate through whatever is on offer. Without a width slot, even a weak seed may be the only way to grow.
    is_blind = wanted_controller(model, options, BLUEPRINTS) in ("heuristic", "plateau", "random")
    picky = is_blind and any(site.role is Role.WIDTH for site in sites)
    return [name for name in BLUEPRINTS if not (picky and name in DEFAULTS["not_offered"])]


def extra_roles(model: nn.Module, options: Options) -> list[Role]:
    """The input and the width, if a blueprint made for them is on offer to a controller that knows of them."""
    # A host that is mostly frozen is being adapted, and its user does not expect to train as many weights again.
    if options.slots is not None or _is_frozen(model):
        return []
    offered, known = set(options.blueprints or BLUEPRINTS), roles_known_to(options.controller)
    return [role for role, names in OF_ROLE.items() if role in known and offered & set(names)]
