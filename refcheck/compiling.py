"""Compile refcheck's own loops for the CPU, and keep them on disk."""

import contextlib
import gc
import hashlib
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

_COMPILED_SOURCES = ("strategies/kernels/*.py", "arrays/addressing.py")


@cache
def source_digest() -> str:
    """Changes with any file that goes into compiled code. Numba's cache watches only one."""
    package = Path(__file__).parent
    paths = sorted(path for pattern in _COMPILED_SOURCES for path in package.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


@contextlib.contextmanager
def jit_enabled() -> Iterator[None]:
    """Suspend NUMBA_DISABLE_JIT, which coverage runs set: these loops exist only compiled."""
    from numba.core import config
    from numba.core.compiler_lock import global_compiler_lock

    with global_compiler_lock:
        disabled, config.DISABLE_JIT = config.DISABLE_JIT, False
        try:
            yield
        finally:
            config.DISABLE_JIT = disabled


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """For loading a compiler, which makes 100,000 objects that stay, and no garbage to speak of."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():
                # Straight to the oldest generation, which spares them two collections on the way.
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def compile_cached(
    decorator: Callable[..., Any], function: Any, signature: Any, *variant: int, **options: Any
) -> Any:
    """`numba.njit` or `numba.cfunc`, with a disk cache wherever one can be had."""
    # A file for each variant: processes that add to one shared index can swap its entries.
    function.__qualname__ = "_".join([function.__name__, *map(str, variant), source_digest()])
    options.update(error_model="numpy", boundscheck=False)
    try:
        return decorator(signature, cache=True, **options)(function)
    except Exception:
        # No writable folder, or a damaged file. A fault of the code itself comes again here.
        return decorator(signature, **options)(function)
