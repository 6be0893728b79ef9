"""The checkpoint format: tensors and plain containers only, written atomically."""

import hashlib
import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import CheckpointIO

from esper.config import RunConfig
from esper.controllers.policy_files import FORMAT, read_checkpoint
from esper.controllers.tamiyo import PolicySpec
from esper.errors import EsperError
from esper.files import write_atomically

_NAMES_CODE = ("_target_", "loader", "function")


def inert(settings: Any) -> Any:
    """Settings with every import path replaced by a digest: enough to compare, and nothing to run."""
    if not isinstance(settings, dict):
        return [inert(item) for item in settings] if isinstance(settings, list) else settings
    return {
        key.strip("_"): hashlib.sha256(str(value).encode()).hexdigest()[:12] if key in _NAMES_CODE else inert(value)
        for key, value in settings.items()
    }


def describe_run(config: RunConfig, spec: PolicySpec) -> dict[str, Any]:
    return {"format": FORMAT, "policy": spec.model_dump(), "config": inert(config.model_dump(mode="json"))}


class AtomicCheckpointIO(CheckpointIO):
    """Lightning's own writes through the system's temp folder, which is not atomic across file systems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path | str, storage_options: Any = None) -> None:
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        write_atomically(Path(path), buffer.getvalue())

    def load_checkpoint(self, path: Path | str, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        return read_checkpoint(path)

    def remove_checkpoint(self, path: Path | str) -> None:
        Path(path).unlink(missing_ok=True)


class SaveEveryRollout(Checkpoint):
    """`ModelCheckpoint` skips a rollout that took no optimizer step."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)
