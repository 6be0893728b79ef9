"""What a search has worked out so far, kept so that a stopped search repeats none of it."""

import json
import os
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from esper.common.errors import EsperError
from esper.common.files import write_atomically

FORMAT = 1


class Journal:
    """A line of JSON for each result, in the order they were asked for, after one with the search's settings."""

    def __init__(self, path: Path, settings: dict[str, Any], earlier: list[Any]) -> None:
        self.path, self.settings, self._earlier = path, settings, deque(earlier)

    @classmethod
    def begin(cls, path: Path, settings: dict[str, Any]) -> Self:
        write_atomically(path, _line({"format": FORMAT, "settings": settings}))
        return cls(path, settings, [])

    @classmethod
    def resume(cls, path: Path) -> Self:
        try:
            *lines, unfinished = path.read_bytes().split(b"\n")
            header, *earlier = map(json.loads, lines)
            version, settings = header["format"], header["settings"]
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise EsperError(f"{path} cannot be read as a search that esper.tune began: {error}") from None
        if version > FORMAT:
            raise EsperError(f"{path} has format {version}, from a newer Esper. Upgrade to read it.")
        if unfinished:
            os.truncate(path, path.stat().st_size - len(unfinished))
        return cls(path, settings, earlier)

    @property
    def has_caught_up(self) -> bool:
        return not self._earlier

    def recall(self, compute: Callable[[], Any]) -> Any:
        """The next result of the earlier run or, once those are used up, that of `compute`."""
        if self._earlier:
            return self._earlier.popleft()
        result = compute()
        try:
            with self.path.open("ab") as file:
                file.write(_line(result))
        except OSError as error:
            raise EsperError(f"Could not write {self.path}: {error.strerror}. What it holds can be resumed.") from error
        return result


def _line(content: Any) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode() + b"\n"
