"""Importing the heavy part of a command."""

import gc
from functools import cache
from pkgutil import resolve_name
from typing import Any


@cache  # so that the garbage of a sweep's earlier jobs is never frozen
def load(name: str) -> Any:
    """`module:attribute`. Torch and Lightning make many lasting objects, which the collector need not visit."""
    gc.disable()
    try:
        return resolve_name(name)
    finally:
        gc.freeze()
        gc.enable()
