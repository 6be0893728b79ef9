"""Models that Esper did not write, with data for them."""

import sys
from importlib.util import find_spec
from unittest.mock import MagicMock

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy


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


def nonlinear(rows=768, width=4):
    """A linear host, and classes that no line divides, so that growth pays."""
    torch.manual_seed(0)
    x = torch.randn(rows, 6)
    y = (x[:, 0].abs() > 0.7).long()
    model = nn.Sequential(nn.Linear(6, width), nn.Linear(width, width), nn.Linear(width, 2))
    return model, (x[256:], y[256:]), (x[:256], y[:256])


class Lit(lightning.LightningModule):
    """With the habits of real modules: metrics with state, kept outputs, dropout, BatchNorm and a schedule."""

    def __init__(self, plateau=False):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 8), nn.Linear(8, 2))
        self.val_accuracy, self.outputs = MulticlassAccuracy(2, average="micro"), []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1], label_smoothing=0.1)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.val_accuracy(logits, batch[1])
        self.outputs.append(logits)
        self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "val_accuracy": self.val_accuracy})

    def on_validation_epoch_end(self):
        self.log("val_batches", float(len(self.outputs)))
        self.outputs.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        if self.hparams.plateau:
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=0.9)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    mask = (torch.arange(12) < 6 + torch.arange(48)[:, None] % 7).long()
    data = {"input_ids": counting() * mask, "attention_mask": mask, "labels": counting()[:, 0] % 2}
    return BertForSequenceClassification(BertConfig(vocab_size=32, **sizes)), data, data


# For 10 tokens of width 8, each with its products for one token.
FUSED_LAYERS = [
    (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 4 * 8 * 8 + 2 * 10 * 8 + 2 * 8 * 16),
    (lambda: nn.LSTM(8, 5, batch_first=True, bias=False), 4 * 5 * (8 + 5)),
    (lambda: nn.LSTM(8, 5, 2, batch_first=True, bidirectional=True), 2 * 4 * 5 * (8 + 5 + 10 + 5)),
    (lambda: nn.GRU(8, 5, batch_first=True), 3 * 5 * (8 + 5)),
]
