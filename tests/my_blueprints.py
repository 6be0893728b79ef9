"""A user's module, for `imports=[my_blueprints]`."""

from torch import nn

import esper


@esper.register_blueprint("pointwise", fits=lambda site: len(site.positions) == 1)
def pointwise(site):
    return nn.Sequential(nn.Tanh(), esper.zeroed(nn.Conv1d(site.width, site.width, 1)))
