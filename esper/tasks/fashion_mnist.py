"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), read from its IDX files."""

import gzip
import hashlib
import math
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from esper.common.errors import EsperError
from esper.config.schema import GrowthConfig
from esper.tasks.arrays import ArrayTask, benchmark_task
from esper.tasks.base import Arrays
from esper.tasks.cache import download

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
# Of the unpacked content, which is the same however a mirror compressed it.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_UNPACKING_ERRORS = (OSError, EOFError, zlib.error)


def load(config: GrowthConfig) -> ArrayTask:
    train, test = read(config.task.data.path)
    return benchmark_task(config, train, test, channel_axis=None)


def read(folder: Path | None) -> list[Arrays]:
    """The training images, and the test ones."""
    folder = folder or (DEBIAN_FOLDER if DEBIAN_FOLDER.is_dir() else None)
    paths = [_locate(folder, name) if folder else _download(name) for name in SHA256]
    parts = []
    for image_path, label_path in (paths[:2], paths[2:]):
        images, labels = read_idx(image_path, rank=3), read_idx(label_path, rank=1)
        if len(images) != len(labels):
            raise EsperError(f"{image_path} has {len(images)} images, but {label_path} has {len(labels)} labels.")
        parts.append(Arrays(images, labels.long()))
    return parts


def _locate(folder: Path, name: str) -> Path:
    # Unpacking tools drop the ".gz", and some turn the last hyphen but one into a dot.
    for candidate in (f"{name}.gz", name, name.replace("-idx", ".idx")):
        if (folder / candidate).is_file():
            return folder / candidate
    raise EsperError(f"{folder / name}.gz is missing. Set task.data.path to the folder with the four IDX files.")


def _download(name: str) -> Path:
    return download(f"{URL}/{name}.gz", f"fashion_mnist/{name}.gz", partial(_is_intact, name))


def _is_intact(name: str, packed: bytes) -> bool:
    try:
        return hashlib.sha256(gzip.decompress(packed)).hexdigest() == SHA256[name]
    except _UNPACKING_ERRORS:
        return False


def read_idx(path: Path, rank: int) -> Tensor:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except _UNPACKING_ERRORS as error:
        raise EsperError(f"{path} is truncated or unreadable ({error}). Fetch it again.") from None
    start = 4 + 4 * rank
    if content[:4] != bytes([0, 0, 8, rank]) or len(content) < start:
        raise EsperError(f"{path} is not an IDX file of bytes with {rank} axes. Fetch it again.")
    shape = np.frombuffer(content, ">u4", rank, 4).tolist()
    if len(content) - start != math.prod(shape) or not shape[0]:
        raise EsperError(
            f"{path} is truncated or empty: it does not hold the {shape} bytes it declares. Fetch it again."
        )
    return torch.tensor(np.frombuffer(content, np.uint8, offset=start).reshape(shape))
