"""Next-byte prediction on any UTF-8 file."""

import numpy as np
import torch
from torch import Tensor, nn

from esper.common.errors import EsperError
from esper.common.randomness import generator
from esper.config.schema import GrowthConfig
from esper.growth.sites import Mixing
from esper.tasks.base import IndexedTask, Instance, Splits
from esper.tasks.hosts import CausalTransformer
from esper.user.batches import Batch

CONTEXT = 64
MIN_WINDOWS, MAX_HELD_OUT = 20, 1000


class _Windows:
    def __init__(self, windows: Tensor) -> None:
        self.windows = windows

    def __len__(self) -> int:
        return len(self.windows)

    def take(self, indices: Tensor) -> Batch:
        tokens = self.windows[indices].long()
        return tokens[:, :-1], tokens[:, 1:]


class Text(IndexedTask):
    mixing = Mixing.CAUSAL

    def __init__(self, config: GrowthConfig) -> None:
        super().__init__(config)
        path = config.task.data.path
        if path is None:
            raise EsperError("task=text needs task.data.path, a UTF-8 text file.")
        try:
            text = path.read_text("utf-8-sig")  # drops a BOM, and reads CRLF as LF
        except OSError as error:
            raise EsperError(f"Cannot read {path}: {error.strerror}. Set task.data.path to a text file.") from None
        except UnicodeDecodeError as error:
            raise EsperError(f"{path} is not UTF-8 (see byte {error.start}). Save it again as UTF-8.") from None
        if "\0" in text:
            raise EsperError(f"{path} holds NUL bytes, so it is UTF-16 or not text. Save it again as UTF-8.")
        tokens = torch.from_numpy(np.frombuffer(bytearray(text.encode()), np.uint8))
        count = len(tokens) // (CONTEXT + 1)
        if count < MIN_WINDOWS:
            raise EsperError(f"{path} has {len(tokens)} bytes; at least {MIN_WINDOWS * (CONTEXT + 1)} are needed.")
        # The windows share no byte, so nothing that is tested on has been trained on.
        windows = tokens[: count * (CONTEXT + 1)].view(count, -1)[torch.randperm(count, generator=generator("split"))]
        held = min(count // 10, MAX_HELD_OUT)
        self._splits = Splits(*map(_Windows, windows.to(self.device).split([count - 2 * held, held, held])))

    def splits(self, instance: Instance) -> Splits:
        return self._splits

    def new_host(self, instance: Instance) -> nn.Module:
        return CausalTransformer(vocabulary=256, context=CONTEXT, width=32, depth=3)
