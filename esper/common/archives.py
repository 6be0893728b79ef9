"""torch's checkpoint files, holding only tensors and plain containers."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from esper.common.files import write_atomically
from esper.common.trees import tree_map_only


def write_archive(path: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(tree_map_only(np.generic, lambda number: number.item(), content), buffer)
    write_atomically(path, buffer.getvalue())


def read_archive(path: Path | str) -> Any:
    """None if the file is damaged, or holds anything that could run code."""
    try:
        with zipfile.ZipFile(path) as archive:
            intact = archive.testzip() is None  # torch does not check the archive's checksums
        return torch.load(path, map_location="cpu", weights_only=True) if intact else None
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, OSError):
        return None
