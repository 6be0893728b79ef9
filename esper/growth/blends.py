"""Seeds, and the blends that turn a seed's residual r into a change to the host's features h.

The grown features are always h + alpha × change.
"""

from typing import Self

import torch
from torch import Tensor, nn

from esper.common.settings import BlendName
from esper.growth.blueprints import Blueprint
from esper.growth.layers import ChannelAffine
from esper.growth.sites import Role, Site


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """An exported `to` asserts the device that it was traced on, even where it changes nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def blended(features: Tensor, change: Tensor, alpha: float) -> Tensor:
    return features.add(_cast(change, features.dtype), alpha=alpha)


class Blend(nn.Module):
    def __init__(self, site: Site) -> None:
        super().__init__()


class Add(Blend):
    def forward(self, features: Tensor, residual: Tensor) -> Tensor:
        return residual


class Multiply(Blend):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.squash = nn.Tanh()

    def forward(self, features: Tensor, residual: Tensor) -> Tensor:
        return features * self.squash(residual)


class Gate(Blend):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.gate = ChannelAffine(site)

    def forward(self, features: Tensor, residual: Tensor) -> Tensor:
        return torch.sigmoid(self.gate(features)) * residual


BLENDS: dict[str, type[Blend]] = {"add": Add, "multiply": Multiply, "gate": Gate}


class Seed(nn.Module):
    """Maps the host's features to their change at alpha 1."""

    def __init__(self, site: Site, blueprint: Blueprint, blend: BlendName) -> None:
        super().__init__()
        blend = "add" if site.role is Role.WIDTH else blend
        self.blueprint, self.blend_name = blueprint.name, blend
        self.body = blueprint.build(site)
        self.blend = BLENDS[blend](site)

    def forward(self, features: Tensor, branch: int | None = None) -> Tensor:
        """A seed with several branches gets the source of one, and only ever adds."""
        own = _cast(features, next(self.body.parameters()).dtype)
        change: Tensor = self.blend(own, self.body(own)) if branch is None else self.body[branch](own)  # type: ignore[index]
        return _cast(change, features.dtype)

    def match(self, host: nn.Module) -> Self:
        """Move to the host's device and type, but stay in float32 on a half-precision host: Adam needs it."""
        like = next(weight for weight in host.parameters() if weight.is_floating_point())
        return self.to(like.device, torch.promote_types(like.dtype, torch.float32))
