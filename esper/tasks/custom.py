"""The user's own data, from an `.npz` or a Dataset, on their own host or on one built to fit."""

import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from esper.common.errors import EsperError
from esper.common.randomness import generator
from esper.config.loading import build
from esper.config.schema import GrowthConfig
from esper.tasks.arrays import MAX_HELD_OUT, ArrayRegression, ArrayTask
from esper.tasks.base import Arrays, Task
from esper.tasks.user import UserTask
from esper.user.data import Columns, Rows, open_source

MIN_EXAMPLES = 12
MAX_CHANNELS = 4  # an axis this short is taken for the channels
_FEW_CLASSES = 20
_CHANNEL_AXIS = {"first": 1, "last": -1, "none": None}


def load(config: GrowthConfig) -> Task:
    data = config.task.data
    if (data.path is None) == (not data.dataset):
        raise EsperError(
            "task=custom needs either task.data.path=FILE.npz or +task.data.dataset._target_=..., not both."
        )
    examples = read_npz(data.path) if data.path else build("task.data.dataset", data.dataset)
    if not config.task.host:
        return _fit_a_host(config, *(examples if data.path else _materialize(examples)))
    source = open_source(examples, str(data.path or "task.data.dataset"), config.env.batch_size)
    if not isinstance(source, Columns | Rows):
        raise EsperError("task.data.dataset must have a length and be indexable. `esper.grow` takes streams.")
    return UserTask(config, partial(build, "task.host", config.task.host), source, _split(len(source)))


def read_npz(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if not {"x", "y"} <= set(archive.files):
                raise EsperError(f"{path} must hold arrays named x and y, but has {archive.files}.")
            return archive["x"], archive["y"]
    except EsperError:
        raise
    except OSError as error:
        raise EsperError(f"Cannot read {path}: {error.strerror}. Set task.data.path to an .npz file.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError):
        raise EsperError(
            f"{path} is truncated, or not an .npz file. Write it with numpy.savez(x=..., y=...)."
        ) from None
    except ValueError:
        raise EsperError(
            f"{path} holds pickled objects, which are never loaded. Save labels with y.astype(str)."
        ) from None


def _materialize(dataset: Any) -> tuple[np.ndarray, np.ndarray]:
    """A host can only be fitted to data whose labels and ranges have all been seen."""
    try:
        pairs = [(np.asarray(x), np.asarray(y)) for x, y in (dataset[index] for index in range(len(dataset)))]
        return np.array([x for x, _ in pairs]), np.array([y for _, y in pairs])
    except (TypeError, ValueError) as error:
        raise EsperError(
            f"task.data.dataset must give (x, y) pairs of one shape, or come with a task.host: {error}"
        ) from None


def _split(count: int) -> tuple[Tensor, ...]:
    """Random rows for training, validation and test."""
    if count < MIN_EXAMPLES:
        raise EsperError(
            f"The data {f'has {count} examples' if count else 'is empty'}; at least {MIN_EXAMPLES} are needed."
        )
    held = min(count // 6, MAX_HELD_OUT)
    return torch.randperm(count, generator=generator("split")).split([count - 2 * held, held, held])


def _fit_a_host(config: GrowthConfig, x: np.ndarray, y: np.ndarray) -> ArrayTask:
    if not x.ndim or not y.ndim or len(x) != len(y):
        raise EsperError(f"x and y have different lengths: their shapes are {x.shape} and {y.shape}.")
    parts = _split(len(x))
    source = open_source(x, "x", config.env.batch_size)
    assert isinstance(source, Columns)
    inputs = source.tree
    if not isinstance(inputs, Tensor):
        raise EsperError("x holds text, which a model cannot take. Encode it as numbers.")
    if inputs.is_floating_point() and not (finite := inputs.reshape(len(x), -1).isfinite().all(1)).all():
        raise EsperError(
            f"x holds NaN or infinity, first in row {int(finite.logical_not().nonzero()[0])}. Drop or fill it."
        )
    channel_axis = _find_channels(x.shape, config.task.data.channels)

    # Rows are put in an order, and classes numbered, by the inputs' content. So neither the order of the
    # file, nor its pixel range, nor how it spells its labels changes the result.
    arranged = inputs[:, None] if channel_axis is None else inputs.movedim(channel_axis, 1)
    direction = torch.randn(arranged[0].numel(), dtype=torch.float64, generator=generator("order"))
    order = torch.cat([rows.flatten(1).double() @ direction for rows in arranged.split(1024)]).argsort(stable=True)
    if _is_a_quantity(y, config.task.data.labels):
        data = Arrays(inputs, torch.from_numpy(y.astype(np.float64)))
        return ArrayRegression(config, [data[order[rows]] for rows in parts], channel_axis)
    labels, codes = _encode_labels(y, config.task.data.labels)
    first_seen = np.unique(codes[order], return_index=True)[1]
    columns = torch.from_numpy(first_seen.argsort().argsort())
    data = Arrays(inputs, columns[codes])
    return ArrayTask(config, [data[order[rows]] for rows in parts], channel_axis, labels, columns)


def _is_a_quantity(y: np.ndarray, kind: str | None) -> bool:
    if y.dtype.kind == "f" and not (finite := np.isfinite(y).reshape(len(y), -1).all(1)).all():
        raise EsperError(f"y holds NaN or infinity, first in row {np.argmin(finite)}. Drop that row.")
    if kind == "quantity" and y.dtype.kind not in "biuf":
        raise EsperError(f"task.data.labels=quantity needs numbers, and y holds {y.dtype} values.")
    return kind == "quantity" or (kind is None and y.dtype.kind == "f" and bool((y != y.round()).any()))


def _encode_labels(y: np.ndarray, kind: str | None) -> tuple[list[Any], Tensor]:
    """The sorted labels, and each row's index among them."""
    if y.size != len(y):
        raise EsperError(f"y has shape {y.shape}, but must hold one label a row. If it is one-hot, save y.argmax(1).")
    y = y.reshape(-1)
    if y.dtype.kind == "f":
        if (y != y.round()).any():
            raise EsperError("y holds fractions, so it is not classes. Set task.data.labels=quantity.")
        y = y.astype(np.int64)
    labels, codes = np.unique(y if y.dtype.kind in "biu" else y.astype(str), return_inverse=True)
    if not 2 <= len(labels) <= len(y) // 2:
        raise EsperError(f"y has {len(labels)} distinct labels in {len(y)} rows, which is not a set of classes.")
    if kind is None and y.dtype.kind in "iu" and len(labels) > _FEW_CLASSES:
        # Many classes are numbered one after another, and each has some rows; a quantity has gaps or a thin tail.
        numbered = labels[0] in (0, 1) and labels[-1] - labels[0] == len(labels) - 1
        if not numbered or np.bincount(codes).min() < 5:
            raise EsperError(
                f"y has {len(labels)} distinct whole numbers, from {labels[0]} to {labels[-1]}, in {len(y)} rows. If "
                "they are classes, set task.data.labels=classes; if they are a quantity, task.data.labels=quantity."
            )
    return labels.tolist(), torch.from_numpy(codes)


def _find_channels(shape: tuple[int, ...], given: str | None) -> int | None:
    rank = len(shape)
    if given is None and rank <= 2:
        given = "first" if rank == 2 else "none"  # a vector's entries are its channels
    elif given is None and rank <= 4:
        first, last = shape[1] <= MAX_CHANNELS, shape[-1] <= MAX_CHANNELS
        given = ("first" if first else "last") if first != last else "none" if rank == 3 and not first else None
    if given is None and rank <= 4:
        raise EsperError(f"The layout of x, {shape}, is ambiguous. Set task.data.channels to first or last.")
    if given is None or not 2 <= rank + (given == "none") <= 4 or 0 in shape:
        raise EsperError(f"x has shape {shape}. Esper builds hosts for vectors, signals and images; bring a task.host.")
    return _CHANNEL_AXIS[given]
