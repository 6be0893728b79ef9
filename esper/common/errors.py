"""The error that users see without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class EsperError(ValueError):
    """Bad input. The message names the cause and the fix."""


def missing_extra(extra: str) -> EsperError:
    return EsperError(f'This needs the {extra} extra. In a clone of Esper, run: pip install ".[{extra}]"')


def unknown(what: str, name: str, known: Iterable[str]) -> EsperError:
    """The error for a name that does not exist, listing the nearest ones that do."""
    nearest = get_close_matches(name, list(known), n=5, cutoff=0)
    return EsperError(f"There is no {what} named {name!r}. The nearest are: {', '.join(nearest)}.")
