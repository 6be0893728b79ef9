"""The layers that blueprints and blends need and torch lacks."""

import math
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.growth.sites import Kind, Mixing, Site

M = TypeVar("M", bound=nn.Module)


def zeroed(layer: M) -> M:
    """For a blueprint's last linear map only: an activation after zeros would never get a gradient."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def activation() -> nn.Module:
    # Leaky, because a seed can be two units wide and a plain ReLU could lose both.
    return nn.LeakyReLU(0.1)


class ChannelAffine(nn.Module):
    """A scale and a shift for each channel, both starting at zero."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        trailing = (1,) * len(site.positions) if site.kind is Kind.FEATURE_MAP else ()
        self.weight = nn.Parameter(torch.zeros(site.width, *trailing))
        self.bias = nn.Parameter(torch.zeros(site.width, *trailing))

    def forward(self, features: Tensor) -> Tensor:
        return torch.addcmul(self.bias, features, self.weight)


class ChannelAttention(nn.Module):
    """Squeeze and excitation (Hu et al., 2018), as a residual."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        hidden = max(site.width // 4, 2)
        self.excite = nn.Sequential(
            getattr(nn, f"AdaptiveAvgPool{len(site.positions)}d")(1),
            nn.Flatten(),
            nn.Linear(site.width, hidden),
            activation(),
            zeroed(nn.Linear(hidden, site.width)),
            nn.Tanh(),
        )

    def forward(self, features: Tensor) -> Tensor:
        return features * self.excite(features)[(..., *[None] * (features.ndim - 2))]


class PositionMixer(nn.Module):
    """An MLP across positions, shared by all channels (Tolstikhin et al., 2021)."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.positions = site.positions
        count = math.prod(site.positions)
        hidden = min(2 * count, 16)
        self.mix = nn.Sequential(nn.Linear(count, hidden), activation(), zeroed(nn.Linear(hidden, count)))

    def forward(self, features: Tensor) -> Tensor:
        # A host that takes any input size must go on doing so, and an export cannot branch on the size.
        if torch.compiler.is_exporting() or features.shape[2:] != self.positions:
            return F.interpolate(self._mix(F.interpolate(features, self.positions)), features.shape[2:])
        return self._mix(features)

    def _mix(self, features: Tensor) -> Tensor:
        return self.mix(features.flatten(2)).view_as(features)


class SelfAttention(nn.Module):
    def __init__(self, width: int, inner: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.project = nn.Linear(width, 3 * inner)
        self.out = nn.Linear(inner, width)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.project(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        output: Tensor = self.out(torch.cat(attended.unbind(1), -1))
        return output


class Curve(nn.Module):
    """A small learned function of each feature on its own: a sum of four sines."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        shape = (site.width, *[1] * (len(site.positions) if site.kind is Kind.FEATURE_MAP else 0), 4)
        self.frequency = nn.Parameter(torch.randn(shape))
        self.phase = nn.Parameter(2 * math.pi * torch.rand(shape))
        self.amplitude = nn.Parameter(torch.zeros(shape))

    def forward(self, features: Tensor) -> Tensor:
        return (self.amplitude * torch.addcmul(self.phase, features[..., None], self.frequency).sin()).sum(-1)


class ShortConv(nn.Module):
    """A depthwise convolution over neighbouring tokens: the last four on a causal host, else five around each."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.padding = (3, 0) if site.mixing is Mixing.CAUSAL else (2, 2)
        self.conv = zeroed(nn.Conv1d(site.width, site.width, 1 + sum(self.padding), groups=site.width, bias=False))

    def forward(self, tokens: Tensor) -> Tensor:
        mixed: Tensor = self.conv(F.pad(tokens.transpose(1, 2), self.padding))
        return mixed.transpose(1, 2)
