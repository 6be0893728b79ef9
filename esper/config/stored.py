"""The config inside a checkpoint: storing it so that it names no code, and taking it up again."""

import hashlib
import json
from collections.abc import Collection, Iterator
from typing import Any

import yaml

from esper.common.errors import EsperError
from esper.common.settings import CONF_DIR

_NAMES_CODE = ("_target_", "loader", "function", "imports", "mix")
_DIGEST = "digest of "
Key = tuple[str, ...]


def _digest(code: Any) -> str:
    return hashlib.sha256(json.dumps(code).encode()).hexdigest()[:12]


def inert(settings: Any) -> Any:
    """Settings with every import path replaced by a digest: enough to recognize it by, and nothing to run."""
    if not isinstance(settings, dict):
        return [inert(item) for item in settings] if isinstance(settings, list) else settings
    return dict(
        (_DIGEST + key.strip("_"), _digest(value)) if key in _NAMES_CODE else (key, inert(value))
        for key, value in settings.items()
    )


def leaves(settings: dict[str, Any], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, (*prefix, key))
        else:
            yield (*prefix, key), value


def inherit(
    stored: dict[str, Any],
    present: dict[str, Any],
    defaults: dict[str, Any],
    typed: Collection[str],
    keep: Collection[str],
) -> tuple[dict[str, Any], list[str]]:
    """The `present` config with the `stored` values wherever the user has not asked for others.

    `typed` holds the keys and groups on the command line; those under `keep` never come from the checkpoint.
    Also returns the keys at which the user's values differ from the stored ones.
    """
    now, usual = dict(leaves(present)), dict(leaves(defaults))
    # A digest is only ever matched against import paths that Esper ships or the user has just given.
    files = [dict(leaves(yaml.safe_load(path.read_text()) or {})) for path in CONF_DIR.glob("**/*.yaml")]
    paths = {
        _digest(value): value for source in (now, *files) for key, value in source.items() if key[-1] in _NAMES_CODE
    }
    names = {_DIGEST + name.strip("_"): name for name in _NAMES_CODE}

    merged, conflicts = dict(now), []
    for key, value in leaves(stored):
        is_digest = key[-1] in names
        key = (*key[:-1], names[key[-1]]) if is_digest else key
        if _under(key, keep):
            continue
        if not is_digest and (key[-1] in _NAMES_CODE or inert(value) != value):
            raise EsperError(f"The checkpoint names code at {'.'.join(key)}, so Esper did not write it.")
        value = paths.get(value) if is_digest else value
        if key in now and (_under(key, typed) or key not in usual or now[key] != usual[key]):
            conflicts += [".".join(key)] * (now[key] != value)
        elif is_digest and value is None:
            raise EsperError(f"The checkpoint was made with a {'.'.join(key)} of your own. Pass it again.")
        else:
            merged = {
                other: v for other, v in merged.items() if other[: len(key)] != key and key[: len(other)] != other
            }
            merged[key] = value
    added = [key for key in now if key not in usual and not _under(key, keep) and not _is_stored(stored, key)]
    return _nested(merged), conflicts + [".".join(key) for key in added]


def _is_stored(stored: dict[str, Any], key: Key) -> bool:
    last = _DIGEST + key[-1].strip("_") if key[-1] in _NAMES_CODE else key[-1]
    return (*key[:-1], last) in dict(leaves(stored))


def _under(key: Key, prefixes: Collection[str]) -> bool:
    return any(".".join(key[:length]) in prefixes for length in range(1, len(key) + 1))


def _nested(flat: dict[Key, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        node = tree
        for part in key[:-1]:
            node = node.setdefault(part, {})
        node[key[-1]] = value
    return tree
