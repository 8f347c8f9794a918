"""Compile refcheck's own code for the CPU, and keep it on disk."""

import contextlib
import gc
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

CACHE_BYTES = 2**28
_COMPILED_SOURCES = ("strategies/kernels/*.py", "arrays/addressing.py")


@cache
def source_digest() -> str:
    """Changes with any file that goes into compiled code. Numba's cache watches only one."""
    package = Path(__file__).parent
    paths = sorted(path for pattern in _COMPILED_SOURCES for path in package.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def cache_folder() -> Path:
    home = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(home or os.path.expanduser("~/.cache"), "refcheck")


def sealed(content: bytes) -> bytes:
    """With a digest in front: damaged machine code would crash the process that loads it."""
    return hashlib.sha256(content).digest() + content


def unsealed(stored: bytes) -> bytes | None:
    content = stored[hashlib.sha256().digest_size :]
    return content if sealed(content) == stored else None


def _path_of(key: object) -> Path:
    return cache_folder() / "objects" / hashlib.sha256(repr(key).encode()).hexdigest()


def stored_object(key: object) -> bytes | None:
    try:
        return unsealed(_path_of(key).read_bytes())
    except OSError:
        return None


def cached_object(key: object, build: Callable[[], bytes]) -> bytes:
    """For the emulator and for C++, which must not wait a second for `cuda.core` to load.

    With nowhere to write, the next process just builds again.
    """
    if (code := stored_object(key)) is not None:
        return code
    code, path = build(), _path_of(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Whole or not at all, for another run that reads it, and for one that is interrupted.
        with tempfile.TemporaryDirectory(dir=path.parent.parent) as folder:
            (written := Path(folder, path.name)).write_bytes(sealed(code))
            os.replace(written, path)
        # The digest's first letter picks one write in 16 to drop the oldest files.
        if path.name.startswith("0"):
            _trim(path.parent)
    return code


def _trim(folder: Path) -> None:
    room = CACHE_BYTES
    for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime):
        if (room := room - entry.stat().st_size) < 0:
            os.unlink(entry.path)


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
