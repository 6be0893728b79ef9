"""The hosts that Esper builds. They are plain modules and know nothing of seeds."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from esper.growth.layers import SelfAttention


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def strided_cnn(kernels: Sequence[int], width: int = 8, classes: int = 10) -> nn.Sequential:
    blocks = {
        f"block{index + 1}": _named(
            conv=nn.Conv1d(width if index else 1, width, kernel, stride=2, padding=kernel // 2),
            act=nn.LeakyReLU(inplace=True),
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


def mlp(inputs: int, classes: int, width: int = 16, depth: int = 3) -> nn.Sequential:
    blocks = {
        f"block{index + 1}": _named(linear=nn.Linear(width if index else inputs, width), act=nn.ReLU())
        for index in range(depth)
    }
    return _named(**blocks, head=nn.Linear(width, classes))


class _TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(width), SelfAttention(width, width, heads=2, causal=True))
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attention(tokens)
        return tokens + self.mlp(tokens)


class CausalTransformer(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.position = nn.Parameter(torch.randn(context, width))
        self.blocks = nn.Sequential(*(_TransformerBlock(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.norm(self.blocks(self.embedding(tokens) + self.position[: tokens.shape[1]])))
        return logits
