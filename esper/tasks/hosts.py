"""The hosts that Esper builds. They are plain modules and know nothing of seeds."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def strided_cnn(kernels: Sequence[int], width: int = 8, classes: int = 10) -> nn.Sequential:
    blocks = {
        f"block{index + 1}": _named(
            conv=nn.Conv1d(width if index else 1, width, kernel, stride=2, padding=kernel // 2), act=nn.LeakyReLU(inplace=True)
        )
        for index, kernel in enumerate(kernels)
    }
    return _named(**blocks, pool=nn.AdaptiveAvgPool1d(1), flatten=nn.Flatten(), head=nn.Linear(width, classes))


def pooled_cnn(channels: int, classes: int, widths: Sequence[int] = (8, 16, 32), rank: int = 2) -> nn.Sequential:
    def layer(name: str) -> type[nn.Module]:
        found: type[nn.Module] = getattr(nn, f"{name}{rank}d")
        return found

    blocks = {
        f"block{index + 1}": _named(
            conv=layer("Conv")(inputs, outputs, 3, padding=1, bias=False),
            norm=layer("BatchNorm")(outputs),
            act=nn.ReLU(inplace=True),
            pool=layer("MaxPool")(2, ceil_mode=True),
        )
        for index, (inputs, outputs) in enumerate(zip([channels, *widths], widths, strict=False))
    }
    return _named(**blocks, pool=layer("AdaptiveAvgPool")(1), flatten=nn.Flatten(), head=nn.Linear(widths[-1], classes))
