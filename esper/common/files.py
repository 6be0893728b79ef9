"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import os
import secrets
from pathlib import Path
from typing import Any

from esper.common.errors import EsperError


def write_atomically(path: Path, content: bytes) -> None:
    # Beside the target, because a rename is atomic only within one file system.
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise EsperError(f"Could not write {path}: {error.strerror}. Earlier files are unharmed.") from error
    finally:
        if partial.exists():
            partial.unlink()


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, (json.dumps(content, indent=2) + "\n").encode())
