"""Which slots and blueprints are on offer where the user names none."""

from collections.abc import Sequence

from torch import nn

from esper.controllers.loading import roles_known_to
from esper.growth.blueprints import BLUEPRINTS, OF_ROLE
from esper.growth.sites import Role, Site
from esper.user.options import DEFAULTS, Options


def offered_blueprints(options: Options, sites: Sequence[Site]) -> list[str]:
    if options.blueprints is not None:
        return options.blueprints
    # Without a width slot they may be the only way to add capacity, and a schedule of the user's may ask for any.
    picky = options.controller in (None, "heuristic", "plateau", "random") and any(s.role is Role.WIDTH for s in sites)
    return [name for name in BLUEPRINTS if not (picky and name in DEFAULTS["not_offered"])]


def extra_roles(model: nn.Module, options: Options) -> list[Role]:
    """The input and the width, if a blueprint made for them is on offer to a controller that knows of them."""
    if options.slots is not None:
        return []
    offered, known = set(options.blueprints or BLUEPRINTS), roles_known_to(options.controller)
    roles = [role for role, names in OF_ROLE.items() if role in known and offered & set(names)]
    sizes = [(weight.numel(), weight.requires_grad) for weight in model.parameters()]
    # A host that is mostly frozen is being adapted, and its user does not expect to train as many weights again.
    is_trained = 2 * sum(size for size, trains in sizes if trains) > sum(size for size, _ in sizes)
    return roles if is_trained else []
