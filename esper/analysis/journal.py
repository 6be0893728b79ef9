"""What a search or an evaluation has worked out so far, kept so that a stopped one repeats none of it."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, Self

from esper.analysis.setting import differing
from esper.common.errors import EsperError
from esper.common.files import write_atomically
from esper.config.job import Job

FORMAT = 2
JOURNALS = {"tune": Path("checkpoints", "search.jsonl"), "evaluate": Path("checkpoints", "evaluation.jsonl")}


class Journal:
    """A line of JSON for each result, in the order they were asked for, after one with the run's settings."""

    def __init__(self, path: Path, settings: dict[str, Any], earlier: list[Any]) -> None:
        self.path, self.settings, self.earlier = path, settings, deque(earlier)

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
            raise EsperError(f"{path} cannot be read as the journal of a search or an evaluation: {error}") from None
        if version > FORMAT:
            raise EsperError(f"{path} has format {version}, from a newer Esper. Upgrade to read it.")
        if unfinished or version < FORMAT:
            write_atomically(path, b"".join(map(_line, [header | {"format": FORMAT}, *earlier])))
        return cls(path, settings, earlier)

    @property
    def has_caught_up(self) -> bool:
        return not self.earlier

    def recall(self, compute: Callable[[], Any]) -> Any:
        """The next result of the earlier run or, once those are used up, that of `compute`."""
        return self.earlier.popleft() if self.earlier else self.add(compute())

    def recall_lists(self, most: int) -> list[Any]:
        """The next results of the earlier run, for as long as they are lists."""
        found = list(takewhile(lambda result: isinstance(result, list), islice(self.earlier, most)))
        return [self.earlier.popleft() for _ in found]

    def add(self, result: Any) -> Any:
        try:
            with self.path.open("ab") as file:
                file.write(_line(result))
        except OSError as error:
            raise EsperError(f"Could not write {self.path}: {error.strerror}. What it holds can be resumed.") from error
        return result


@contextmanager
def journal_of(command: str, job: Job, resume: Path | None, settings: dict[str, Any]) -> Iterator[Journal]:
    """A new one in the job's folder, or the one to resume, which is added to wherever it is."""
    if resume and not resume.is_file():
        raise EsperError(f"resume={resume} is not a file. Give a run's {JOURNALS[command]}.")
    path = resume or job.folder / JOURNALS[command]
    with job.resumable(command, path, lock=Path(f"{path}.lock")):
        journal = Journal.resume(path) if resume else Journal.begin(path, settings)
        if changed := differing(journal.settings, settings):
            raise EsperError(f"{path} was begun with another {', '.join(changed)}. Give the same settings to resume.")
        yield journal


def _line(content: Any) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode() + b"\n"
