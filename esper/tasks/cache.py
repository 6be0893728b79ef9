"""The user's data cache, which parallel jobs may fill at once."""

from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from filelock import FileLock
from platformdirs import user_cache_path

from esper.common.errors import EsperError
from esper.common.files import write_atomically


def cache_path(name: str) -> Path:
    return user_cache_path("esper") / name


def cached(name: str, make: Callable[[], bytes]) -> Path:
    path = cache_path(name)
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise EsperError(f"Cannot create the data cache {path.parent}: {error.strerror}.") from None
        with FileLock(path.with_name(path.name + ".lock")):
            if not path.exists():
                write_atomically(path, make())
    return path


def download(url: str, name: str, is_intact: Callable[[bytes], bool]) -> Path:
    mend = "Fetch the data yourself and set task.data.path."

    def fetch() -> bytes:
        try:
            with urlopen(url, timeout=30) as response:
                content: bytes = response.read()
        except (OSError, HTTPException) as error:
            raise EsperError(f"Could not download {url}: {error}. {mend}") from None
        if not is_intact(content):
            raise EsperError(f"The download of {url} does not match its checksum. {mend}")
        return content

    return cached(name, fetch)
