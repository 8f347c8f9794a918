"""Why the CUDA toolchain would refuse a kernel, and at which of the user's lines."""

import os
import re
import traceback
from collections.abc import Iterator
from types import CodeType
from typing import Any

from refcheck.emulator.engine.limits import (
    MAX_CONSTANT_BYTES,
    MAX_LOCAL_BYTES,
    MAX_SHARED_BYTES,
    LaunchError,
)
from refcheck.emulator.numba.compiler.layout import CompileError, Layout
from refcheck.emulator.numba.compiler.origins import Origin
from refcheck.emulator.numba.internals import is_library_file

_NOISE = re.compile(r"\x1b\[[0-9;]*m|Failed in \w+ mode pipeline.*\n|- Resolution failure for .*\n")
_LOCATION = re.compile(r'(?:File "|Raised from )(.+)(?:", line | \()(\d+)')
_NO_IMPLEMENTATION = re.compile(r"No implementation of function .* for signature:\s+>>> (.*)")
_REJECTION = re.compile(r"raised a specific error:\s+\w+:\s+(.*)")
_END_OF_CAUSE = re.compile(r"\n\s*(\n|During: |File \")")
_ALLOCATES = (
    r"NRT required|'build_list'|ol_np_empty|_array_allocate|'numpy\.(zeros|ones|empty|full|array)"
)
_VARIABLE_SHAPE = (
    r"<function (shared|local)\.array.*\s+>>> array\((?:shape=)?(?:Tuple\((?:Literal[^,]*, )*)?"
    r"(?:UniTuple\()?u?int\d"
)
_CURES = {
    _ALLOCATES: "A kernel cannot make an array or a list; cuda.local.array gives it workspace",
    _VARIABLE_SHAPE: "Such an array's shape must be a constant, such as a global TILE = 32",
    r"No conversion from .* to none for '\$?\w*return": (
        "A kernel cannot return a value; write it to an output array"
    ),
}


def check_memory(layout: Layout) -> None:
    static = sum(array.size for array in layout.shared)
    if static > MAX_SHARED_BYTES:
        message = f"Its shared arrays take {static} bytes; the most is {MAX_SHARED_BYTES}."
        raise CompileError(message, max(layout.shared, key=lambda array: array.size).origin)
    constant = sum(map(len, {each.array.tobytes() for each in layout.constants}))
    if constant > MAX_CONSTANT_BYTES:
        raise CompileError(
            f"Its constant arrays take {constant} bytes; the most is {MAX_CONSTANT_BYTES}. "
            "Pass them as arguments.",
            Origin(),
        )
    if (local := sum(array.size for array in layout.local)) > MAX_LOCAL_BYTES:
        raise LaunchError(
            f"a thread's local arrays take {local} bytes; the most is {MAX_LOCAL_BYTES}"
        )


def compile_error(error: Exception, kernel: CodeType) -> CompileError:
    kernel_file = kernel.co_filename
    text = _NOISE.sub("", str(error)).strip()
    places = (*_quoted_places(text, kernel_file), *_compilers_places(error))
    users = (p for p in places if p[0] == kernel_file or not is_library_file(p[0]))
    file, line = next(users, (kernel_file, kernel.co_firstlineno))
    return CompileError(
        f"{type(error).__name__} at line {line}: {_cause(text)}", Origin(file, line)
    )


def _quoted_places(text: str, kernel_file: str) -> Iterator[tuple[str, int]]:
    """Innermost first. Numba quotes each path relative to the working directory."""
    for path, line in _LOCATION.findall(text):
        if os.path.abspath(path) == os.path.abspath(kernel_file):
            yield kernel_file, int(line)
        elif os.path.isfile(path):
            yield os.path.abspath(path), int(line)


def _compilers_places(error: Exception) -> Iterator[tuple[str, int]]:
    """Where the compiler was, since not every error says it."""
    holders: list[Any] = [
        frame.f_locals.get(name)
        for frame, _ in traceback.walk_tb(error.__traceback__)
        for name in ("self", "constraint", "inst")
    ]
    for holder in (error, *reversed(holders)):
        location: Any = getattr(holder, "__dict__", {}).get("loc")
        if getattr(location, "line", 0):
            yield location.filename, location.line


def _cause(text: str) -> str:
    if call := _NO_IMPLEMENTATION.match(text):
        parts = [f"No implementation of {call[1]}"]
        reasons = [r for r in _REJECTION.findall(text) if not r.startswith("No implementation")]
    else:
        parts, reasons = [" ".join(_END_OF_CAUSE.split(text)[0].split())], []
    reasons = [cure for pattern, cure in _CURES.items() if re.search(pattern, text)] or reasons
    return " ".join(f"{p[:1].upper()}{p[1:]}".rstrip(".: ") + "." for p in parts + reasons[:1])
