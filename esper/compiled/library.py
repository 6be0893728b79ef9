"""The kernels as machine code: compiled once for each machine, kept in the user's cache, and called without the GIL.

Numba's own cache is made of pickles, has no checksum, and does not notice a change in another file.
"""

import ctypes
import hashlib
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from filelock import FileLock
from platformdirs import user_cache_path

from esper.common.errors import EsperError
from esper.common.files import write_atomically

_HERE, _ENTRY, _DIGEST_SIZE = Path(__file__).parent, "esper_run", 32


@cache
def load_kernels() -> Callable[[int, int, int], None]:
    """`kernels.step.run`."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _this_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(_machine_code()))
    engine.finalize_object()
    run: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(engine.get_function_address(_ENTRY))
    run.engine = engine  # which owns the code
    return run


def cache_file() -> Path:
    sources = [path.read_bytes() for path in (Path(__file__), _HERE / "format.py", *sorted(_HERE.glob("kernels/*.py")))]
    key = [sources, version("numba"), version("llvmlite"), llvm.get_process_triple(), *_processor()]
    return user_cache_path("esper") / "kernels" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.o"


def _processor() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _this_machine() -> Any:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*_processor(), opt=3, jit=True)


def _machine_code() -> bytes:
    """A cache that is damaged or cannot be written only costs the time to compile."""
    path = cache_file()
    if code := _read(path):
        return code
    with ExitStack() as held:
        with suppress(OSError):  # parallel jobs wait for the first
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_suffix(".lock")))
        if code := _read(path):
            return code
        print(
            f"Esper is compiling its CPU kernels into {path.parent}. It takes about half a minute, once.",
            file=sys.stderr,
        )
        code = _compile()
        try:
            write_atomically(path, hashlib.sha256(code).digest() + code)
        except (EsperError, OSError):
            print("That folder cannot be written, so the next run will compile them again.", file=sys.stderr)
    return code


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_SIZE:]).digest() == stored[:_DIGEST_SIZE]:
            return stored[_DIGEST_SIZE:]
    return None


def _compile() -> bytes:
    import numba

    from esper.compiled.kernels.step import run

    compiled = numba.cfunc("void(int64, int64, int64)", error_model="numpy")(run)
    module, machine = llvm.parse_assembly(compiled.inspect_llvm()), _this_machine()
    for each in (*module.functions, *module.global_variables):
        if each.name == compiled.native_name:
            each.name = _ENTRY
        elif not each.is_declaration:
            each.linkage = "internal"
    # With all else private, LLVM sees that no kernel raises, and drops Numba's calls into Python.
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_strip_dead_prototype_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    needed = {each.name for each in module.functions if each.is_declaration and not each.name.startswith("llvm.")}
    if needed - {"pow", "sqrt", "sqrtf"}:  # loading such code would abort the process
        raise RuntimeError(f"The kernels must not call out to {sorted(needed)}.")
    code: bytes = machine.emit_object(module)
    return code
