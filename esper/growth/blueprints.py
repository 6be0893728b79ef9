"""The registry of blueprints. Each builds a module that maps features to a residual, zero at first."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from esper.common.errors import EsperError, unknown
from esper.growth.layers import (
    ChannelAffine,
    ChannelAttention,
    Curve,
    PositionMixer,
    SelfAttention,
    ShortConv,
    activation,
    zeroed,
)
from esper.growth.sites import Kind, Mixing, Role, Site
from esper.growth.widening import widening

Builder = Callable[[Site], nn.Module]


@dataclass(frozen=True)
class Blueprint:
    name: str
    build: Builder
    fits: Callable[[Site], bool]


BLUEPRINTS: dict[str, Blueprint] = {}
BUILT_IN: set[str] = set()


def register_blueprint(name: str, fits: Callable[[Site], bool]) -> Callable[[Builder], Builder]:
    """Decorate a function from a `Site` to a module whose output has its input's shape and starts at zero."""

    def register(build: Builder) -> Builder:
        if name in BUILT_IN:
            raise EsperError(f"{name!r} is a built-in blueprint; choose another name.")
        BLUEPRINTS[name] = Blueprint(name, build, lambda site: site.role is not Role.WIDTH and fits(site))
        return build

    return register


def find_blueprint(name: str) -> Blueprint:
    if name not in BLUEPRINTS:
        raise unknown("blueprint", name, BLUEPRINTS)
    return BLUEPRINTS[name]


def _is_map(site: Site) -> bool:
    return site.kind is Kind.FEATURE_MAP


def _is_mixable_map(site: Site) -> bool:
    return _is_map(site) and site.mixing is Mixing.FREE and math.prod(site.positions) > 1


def _conv(site: Site, inputs: int, outputs: int, kernel: int, groups: int = 1) -> nn.Module:
    """A convolution of the site's rank. It is pointwise where positions must not mix."""
    kernel = kernel if site.mixing is Mixing.FREE else 1
    layer: nn.Module = getattr(nn, f"Conv{len(site.positions)}d")(
        inputs, outputs, kernel, padding=kernel // 2, groups=groups
    )
    return layer


def _two_convs(site: Site, hidden: int, first: int, second: int, groups: int = 1) -> nn.Module:
    return nn.Sequential(
        _conv(site, site.width, hidden, first, groups), activation(), zeroed(_conv(site, hidden, site.width, second))
    )


@register_blueprint("norm", fits=lambda site: not _is_map(site) or _is_mixable_map(site))
def norm(site: Site) -> nn.Module:
    if _is_map(site):
        return nn.Sequential(nn.GroupNorm(1, site.width, affine=False), ChannelAffine(site))
    return nn.Sequential(nn.LayerNorm(site.width, elementwise_affine=False), ChannelAffine(site))


register_blueprint("channel_attention", fits=_is_mixable_map)(ChannelAttention)
register_blueprint("mixer", fits=_is_mixable_map)(PositionMixer)


@register_blueprint("depthwise", fits=_is_mixable_map)
def depthwise(site: Site) -> nn.Module:
    return _two_convs(site, site.width, 5 if len(site.positions) == 1 else 3, 1, groups=site.width)


@register_blueprint("bottleneck", fits=_is_map)
def bottleneck(site: Site) -> nn.Module:
    return _two_convs(site, max(site.width // 4, 2), 1, 3)


@register_blueprint("conv_small", fits=_is_map)
def conv_small(site: Site) -> nn.Module:
    return _two_convs(site, max(site.width // 2, 2), 3, 1)


@register_blueprint("conv_light", fits=_is_map)
def conv_light(site: Site) -> nn.Module:
    return _two_convs(site, site.width, 3, 1)


@register_blueprint("conv_heavy", fits=_is_map)
def conv_heavy(site: Site) -> nn.Module:
    return _two_convs(site, 2 * site.width, 3, 3)


def _is_flat(site: Site) -> bool:
    """Tokens or a vector: the features lie along the last axis."""
    return not _is_map(site)


def _low_rank(site: Site, rank: int) -> nn.Module:
    """Hu et al., 2022."""
    return nn.Sequential(nn.Linear(site.width, rank, bias=False), zeroed(nn.Linear(rank, site.width, bias=False)))


def _mlp(site: Site, hidden: int) -> nn.Module:
    # A transformer's residual stream can be hundreds of times unit size.
    first = [nn.LayerNorm(site.width, elementwise_affine=False)] if site.kind is Kind.TOKENS else []
    return nn.Sequential(*first, nn.Linear(site.width, hidden), activation(), zeroed(nn.Linear(hidden, site.width)))


@register_blueprint("lora", fits=_is_flat)
def lora(site: Site) -> nn.Module:
    return _low_rank(site, min(max(site.width // 8, 2), 8))


@register_blueprint("lora_large", fits=_is_flat)
def lora_large(site: Site) -> nn.Module:
    return _low_rank(site, min(max(site.width // 2, 4), 32))


@register_blueprint("mlp_small", fits=_is_flat)
def mlp_small(site: Site) -> nn.Module:
    return _mlp(site, min(max(site.width // 2, 4), 64))


@register_blueprint("mlp", fits=_is_flat)
def mlp(site: Site) -> nn.Module:
    return _mlp(site, 2 * site.width)


@register_blueprint(
    "self_attention", fits=lambda s: s.kind is Kind.TOKENS and len(s.positions) == 1 and s.mixing is not Mixing.NONE
)
def self_attention(site: Site) -> nn.Module:
    inner = 2 * min(max(site.width // 4, 2), 32)
    attention = SelfAttention(site.width, inner, heads=2, causal=site.mixing is Mixing.CAUSAL)
    zeroed(attention.out)
    return nn.Sequential(nn.LayerNorm(site.width, elementwise_affine=False), attention)


register_blueprint(
    "short_conv", fits=lambda s: s.kind is Kind.TOKENS and len(s.positions) == 1 and s.mixing is not Mixing.NONE
)(ShortConv)
register_blueprint("curve", fits=lambda site: site.role is Role.INPUT)(Curve)


@register_blueprint(
    "input_conv", fits=lambda s: s.role is Role.INPUT and s.mixing is Mixing.FREE and s.kind is not Kind.TOKENS
)
def input_conv(site: Site) -> nn.Module:
    if site.kind is Kind.FEATURE_MAP:
        kernel = 5 if len(site.positions) == 1 else 3
        return _two_convs(site, 8, kernel, kernel)
    signal = Site(site.name, Kind.FEATURE_MAP, 1, (site.width,), Mixing.FREE)
    return nn.Sequential(nn.Unflatten(1, signal.shape), input_conv(signal), nn.Flatten())


# Each adds about this share of the host's parameters.
WIDENINGS = {"widen_small": 0.5, "widen": 1.0, "widen_large": 2.5}
for _name, _share in WIDENINGS.items():
    BLUEPRINTS[_name] = Blueprint(_name, partial(widening, share=_share), lambda site: site.role is Role.WIDTH)
OF_ROLE = {Role.INPUT: ["curve", "input_conv"], Role.WIDTH: list(WIDENINGS)}
BUILT_IN.update(BLUEPRINTS)
