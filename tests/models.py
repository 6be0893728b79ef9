"""Models that Esper did not write, with data for them."""

import sys
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def blobs(count=256, shape=(12,), classes=3):
    draw = torch.Generator().manual_seed(0)
    labels = torch.randint(classes, (count,), generator=draw)
    return torch.randn(classes, *shape, generator=draw)[labels] + torch.randn(count, *shape, generator=draw), labels


def mlp():
    model = nn.Sequential(
        nn.Linear(12, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3)
    )
    x, y = blobs()
    return model, (x[:192], y[:192]), (x[192:], y[192:])


def resnet18():
    if not find_spec("timm"):
        pytest.skip("needs timm")
    if not find_spec("torchvision") and "timm" not in sys.modules:
        # torchvision does not import beside the CPU build of torch, and timm's models do not use it.
        parts = (
            "",
            ".ops",
            ".ops.misc",
            ".models",
            ".models.feature_extraction",
            ".datasets",
            ".transforms",
            ".transforms.functional",
        )
        stand_ins = {f"torchvision{part}": MagicMock(FrozenBatchNorm2d=type("Unused", (), {})) for part in parts}
        sys.modules.update(stand_ins)
        __import__("timm")
        for name in stand_ins:
            del sys.modules[name]
    data = TensorDataset(*blobs(17, (3, 64, 64)))  # 17 leaves a last batch of one
    return (
        __import__("timm").create_model("resnet18", num_classes=3),
        DataLoader(data, 8, shuffle=True),
        DataLoader(data, 8),
    )


def counting(count=48, length=12):
    return (torch.arange(count)[:, None] + torch.arange(length)) % 29 + 2


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=32, n_positions=16, n_embd=24, n_layer=3, n_head=2, bos_token_id=0, eos_token_id=0)
    rows = [{"input_ids": tokens, "labels": tokens, "source": "counting"} for tokens in counting()]
    return GPT2LMHeadModel(config), rows, rows[:16]


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
    x, y = blobs(48, (3, 16, 16))
    data = {"pixel_values": x, "labels": y}
    return (ViTForImageClassification(ViTConfig(image_size=16, patch_size=4, num_labels=3, **sizes)), data, data)


class Encoder(nn.Module):
    """Classifies token sequences, and with `pad` ignores that token."""

    def __init__(self, pad=None, causal=False):
        super().__init__()
        self.pad, self.causal = pad, causal
        self.embedding = nn.Embedding(32, 16)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 3)
        self.head = nn.Linear(16, 3)

    def forward(self, tokens):
        padding = None if self.pad is None else tokens == self.pad
        mask = torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool).triu(1) if self.causal else None
        hidden = self.encoder(self.embedding(tokens), mask, padding, is_causal=self.causal)
        return self.head(hidden.mean(1) if padding is None else hidden.masked_fill(padding[..., None], 0).sum(1) / 12)


def encoder(**options):
    data = (counting(), counting()[:, 0] % 3)
    return Encoder(**options), data, data


def padded_encoder():
    return encoder(pad=0)


def small_mlp():
    return mlp()[0]


def blob_dataset():
    return TensorDataset(*blobs())
