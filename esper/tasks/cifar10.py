"""CIFAR-10 (Krizhevsky, 2009), from its binary archive. The "python" archive holds pickles, and is never read."""

import hashlib
import tarfile
import zlib
from pathlib import Path, PurePosixPath

import numpy as np
import torch

from esper.common.errors import EsperError
from esper.config.schema import GrowthConfig
from esper.tasks.arrays import ArrayTask, benchmark_task
from esper.tasks.base import Arrays
from esper.tasks.cache import download

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
MD5 = "c32a1d4ab5d03f1284b67883e8d87530"  # as published with the archive
FILES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
_RECORD = 1 + 3 * 32 * 32


def load(config: GrowthConfig) -> ArrayTask:
    path = config.task.data.path or download(
        URL, "cifar-10-binary.tar.gz", lambda data: hashlib.md5(data).hexdigest() == MD5
    )
    contents = _read(path)
    for name in FILES:
        if name not in contents:
            raise EsperError(f"{path} has no {name}. Set task.data.path to cifar-10-binary.tar.gz or its folder.")
        if not contents[name] or len(contents[name]) % _RECORD:
            raise EsperError(f"{name} in {path} is truncated. Fetch it again.")
    parts = []
    for names in (FILES[:-1], FILES[-1:]):
        records = torch.from_numpy(np.concatenate([np.frombuffer(contents[n], np.uint8) for n in names])).view(
            -1, _RECORD
        )
        parts.append(Arrays(records[:, 1:].view(-1, 3, 32, 32), records[:, 0].long()))
    return benchmark_task(config, parts[0], parts[1], channel_axis=1)


def _read(path: Path) -> dict[str, bytes]:
    if path.is_dir():
        return {
            file.name: file.read_bytes()
            for pattern in ("*.bin", "*/*.bin")
            for file in path.glob(pattern)
            if file.name in FILES
        }
    try:
        with tarfile.open(path) as archive:  # read in place; nothing is ever extracted
            files = (
                (PurePosixPath(member.name).name, archive.extractfile(member)) for member in archive if member.isfile()
            )
            return {name: file.read() for name, file in files if file and name in FILES}
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        reason = "is missing" if isinstance(error, FileNotFoundError) else "is truncated, or not a tar archive"
        raise EsperError(f"{path} {reason}. Set task.data.path to cifar-10-binary.tar.gz or its folder.") from None
