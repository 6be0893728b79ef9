"""Signs that a module does more than compute. Whatever else it does would stop once the kernels run in its place."""

import dis
import inspect
import io
import pickle
import random
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn

from esper.compiled.ops import Unsupported
from esper.growth.wiring import splice

_STORES = {"STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL"}
_RECORDS = {"append", "extend", "update", "print", "write", "debug", "info", "warning", "next", "pop"}
_DRAWS = {"random", "uniform", "integers", "randint", "choice", "normal", "binomial"}  # from any generator
_OF_EVERY_MODULE = set(vars(nn.Module()))
_INERT = (Tensor, nn.Module, bool, int, float, str, type(None))


def refuse_side_effects(outermost: CodeType) -> None:
    """In the user's functions that are now running, inside `outermost`."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not outermost:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "esper") and _records(frame.f_code):
            raise Unsupported(f"`{frame.f_code.co_qualname}` may store or print something, or draw random numbers")
        frame = frame.f_back


@lru_cache(1024)
def _records(code: CodeType) -> bool:
    return not (_RECORDS | _DRAWS).isdisjoint(code.co_names) or any(
        each.opname in _STORES or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        for each in dis.get_instructions(code)
    )


def python_state(module: nn.Module) -> list[Any]:
    """To compare before and after a pass: the module's attributes, and the global RNGs."""
    marks = [(id(pair[1]), _content(*pair)) for each in module.modules() for pair in vars(each).items()]
    numpy_state = np.random.get_state(legacy=False)["state"]  # noqa: NPY002
    return [marks, random.getstate(), numpy_state["pos"], numpy_state["key"].tobytes()]


def _content(name: str, value: Any) -> Any:
    """Enough to show a change inside a counter, a generator or any other helper object. It is never loaded."""
    if name in _OF_EVERY_MODULE or isinstance(value, _INERT):
        return len(value) if isinstance(value, dict) else None
    content = io.BytesIO()
    with suppress(Exception):  # an object may refuse in any way, and is then known by its identity alone
        _Describer(content).dump(value)
    return content.getvalue()


class _Describer(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        return id(value) if isinstance(value, Tensor | nn.Module | FunctionType) else None


def refuse_hooks(module: nn.Module) -> None:
    """But for those of seeds that were grafted on earlier."""
    for path, each in module.named_modules():
        tables = [table for name, table in vars(each).items() if name.endswith(("ward_hooks", "ward_pre_hooks"))]
        if any(type(hook).__module__ != splice.__module__ for table in tables for hook in table.values()):
            raise Unsupported(f"it has a hook on {path or 'itself'}")
