"""Reading what a command left in its folder, whether or not it finished."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from esper.common.errors import EsperError
from esper.reporting.metrics import Row

FORMAT = 2  # of the JSON and YAML files that the commands write
_MARKERS = ("metrics.csv", "summary.json", "evaluation.json")


def read_rows(path: Path) -> list[Row]:
    if not path.exists():
        return []
    try:
        text = path.read_text("utf-8-sig")
        whole_lines = text[: text.rfind("\n") + 1]  # a killed run may have left half of one
        return [
            {name: float(value) for name, value in row.items() if value}
            for row in csv.DictReader(io.StringIO(whole_lines))
        ]
    except (ValueError, TypeError) as error:
        raise EsperError(f"{path} is not as Esper wrote it ({error}).") from None


def format_rows(rows: Sequence[Row], columns: Sequence[str], header: bool) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    if header:
        writer.writeheader()
    # A whole number is written as one, so that a row reads the same after a resume has rewritten it.
    writer.writerows({name: int(v) if float(v).is_integer() else v for name, v in row.items()} for row in rows)
    return text.getvalue()


def _read_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = content["format"]
    except (ValueError, KeyError, TypeError):
        raise EsperError(f"{path} is damaged, or not Esper's.") from None
    if version > FORMAT:
        raise EsperError(f"{path} has format {version}, from a newer Esper. Upgrade to read it.")
    if version == 1 and "test" in content:  # a run's summary was then of test data
        content |= {"split": "test", "means": content.pop("test")}
    return content


@dataclass
class RunFolder:
    path: Path
    overrides: dict[str, str]
    rows: list[Row]
    diagnostics: dict[str, Any]
    summary: dict[str, Any]
    evaluation: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "RunFolder":
        typed = path / ".hydra" / "overrides.yaml"
        overrides = dict(
            override.partition("=")[::2] for override in (yaml.safe_load(typed.read_bytes()) if typed.exists() else [])
        )
        files = (_read_json(path / f"{name}.json") for name in ("diagnostics", "summary", "evaluation"))
        return cls(path, overrides, read_rows(path / "metrics.csv"), *files)


def find_runs(folders: Sequence[Path]) -> list[RunFolder]:
    """The runs in or below these folders."""
    found: dict[Path, None] = {}
    for folder in folders:
        inside = {
            path.parent.resolve()
            for marker in _MARKERS
            for depth in ("", "*/", "*/*/")
            for path in folder.glob(depth + marker)
        }
        if not inside:
            raise EsperError(f"There is no run in {folder}: it has no {', '.join(_MARKERS)}.")
        found |= dict.fromkeys(sorted(inside, key=lambda path: (path.parent, len(path.name), path.name)))
    return [RunFolder.read(path) for path in found]
