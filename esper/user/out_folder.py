"""The folder of `grow(out=...)`: a checkpoint after each step, from which the same call resumes."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from esper.common.archives import read_archive, write_archive
from esper.common.errors import EsperError
from esper.common.files import write_atomically, write_json
from esper.common.trees import tensors_in
from esper.growth.core import State
from esper.growth.saving import packed
from esper.user.history import Row
from esper.user.recipe import Recipe
from esper.user.result import Result

FORMAT = 2
_CHECKPOINT, _INPUT = "checkpoint.pt", "input.safetensors"
_REPORTS = ("summary.json", "diagnostics.json", "report.html")
_FREE = {"out", "on_step", "progress", "device", "engine"}  # what may change when a run resumes


def _digest(tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(repr((tensor.dtype, tensor.shape)).encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    """A function or an object is known by its name; what it does is compared apart."""
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    if isinstance(value, str | int | float | Path | None):
        return str(value) if isinstance(value, Path) else value
    name = getattr(value, "__name__", type(value).__name__)
    if not isinstance(value, torch.nn.Module):  # a metric or a loss
        return name
    settings = {key: each for key, each in vars(value).items() if isinstance(each, str | int | float) and key[0] != "_"}
    return [name, settings | {"training": None}]


class OutFolder:
    def __init__(self, path: Path, recipe: Recipe) -> None:
        self.path, self._recipe = path.expanduser(), recipe
        self._call = {name: _plain(value) for name, value in recipe.options if name not in _FREE}
        self._call["model"] = _digest(tensors_in(dict(recipe.template.state_dict())))
        self._call |= {name: _digest(tensors_in(sample)) for name, sample in recipe.samples().items()}
        self._call["optimizer or scheduler"] = recipe.describe_training()

    @contextmanager
    def opened(self) -> Iterator[State | None]:
        """Yields the state to resume from, if there is one."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock", timeout=0).acquire()
        except Timeout:
            raise EsperError(f"Another run is at work in {self.path}.") from None
        except OSError as error:
            raise EsperError(f"Cannot use out={self.path}: {error.strerror}.") from None
        with lock:
            resumed = self._read() if (self.path / _CHECKPOINT).exists() else None
            if resumed is None:
                self._begin()
            yield resumed

    def _begin(self) -> None:
        if taken := [name for name in _REPORTS if (self.path / name).exists()]:
            raise EsperError(f"{self.path} already holds {taken[0]}, and no checkpoint. Choose another folder.")
        write_atomically(self.path / _INPUT, packed(self._recipe.template))

    def _read(self) -> State:
        stored = read_archive(self.path / _CHECKPOINT)
        if not isinstance(stored, dict) or "call" not in stored:
            raise EsperError(f"{self.path / _CHECKPOINT} is damaged, or not from `esper.grow`. Choose another folder.")
        if stored["format"] > FORMAT:
            raise EsperError(f"{self.path} has format {stored['format']}, from a newer Esper. Upgrade to read it.")
        # An option that the checkpoint lacks is newer than it.
        if differing := [name for name, value in stored["call"].items() if self._call.get(name) != value]:
            self._refuse(differing)
        state: State = stored["state"]
        return state

    def check_entry(self, now: Row, stored: Row) -> None:
        """By the input's figures, which tell apart functions of the same name."""
        for key, name in (("loss", "loss or validation data"), ("quality", "metric")):
            if not math.isclose(now[key], stored[key], rel_tol=1e-3, abs_tol=1e-6):
                self._refuse([name])

    def _refuse(self, differing: list[str]) -> None:
        message = (
            f"{self.path} holds a run with another {', '.join(differing)}. Choose another folder, or repeat that call."
        )
        if "model" in differing:
            message += (
                f" Its initial weights: model.load_state_dict(safetensors.torch.load_file({str(self.path / _INPUT)!r}))"
            )
        raise EsperError(message)

    def write(self, state: State) -> None:
        write_archive(self.path / _CHECKPOINT, {"format": FORMAT, "call": self._call, "state": state})

    def check_readable(self) -> None:
        """Now, not when the checkpoint is needed."""
        if read_archive(self.path / _CHECKPOINT) is None:
            (self.path / _CHECKPOINT).unlink()
            raise EsperError(
                "The state of the optimizer or the scheduler holds objects that only a pickle could load, so this run "
                "could not resume. Use plain numbers and tensors in them, or leave `out` out."
            )

    def write_reports(self, result: Result) -> None:
        write_json(self.path / "summary.json", result.summary())
        write_json(self.path / "diagnostics.json", result.diagnostics())
        result.report(self.path / "report.html")
