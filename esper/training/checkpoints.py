"""The checkpoint format: tensors and plain containers only, written atomically."""

from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.io import CheckpointIO

from esper.common.archives import write_archive
from esper.config.schema import RunConfig
from esper.config.stored import inert
from esper.controllers.policy_files import FORMAT, read_checkpoint
from esper.controllers.tamiyo import PolicySpec


def describe_run(config: RunConfig, spec: PolicySpec) -> dict[str, Any]:
    # A policy is shared, and these paths are private.
    settings = config.model_dump(mode="json") | {"resume": None, "start_from": None}
    return {"format": FORMAT, "policy": spec.model_dump(), "config": inert(settings)}


class AtomicCheckpointIO(CheckpointIO):
    """Lightning's own writes through the system's temp folder, which is not atomic across file systems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Path | str, storage_options: Any = None) -> None:
        write_archive(Path(path), checkpoint)

    def load_checkpoint(self, path: Path | str, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        return read_checkpoint(path)

    def remove_checkpoint(self, path: Path | str) -> None:
        Path(path).unlink(missing_ok=True)
