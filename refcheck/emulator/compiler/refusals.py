"""Boils a compiler error down to its cause and the user's line."""

import os
import re
import traceback
from collections.abc import Iterator
from types import CodeType
from typing import Any

from refcheck.emulator.compiler.layout import CompileError
from refcheck.emulator.compiler.origins import Origin
from refcheck.emulator.numba_internals import is_library_file

_NOISE = re.compile(r"\x1b\[[0-9;]*m|Failed in \w+ mode pipeline.*\n|- Resolution failure for .*\n")
_LOCATION = re.compile(r'(?:File "|Raised from )(.+)(?:", line | \()(\d+)')
_NO_IMPLEMENTATION = re.compile(r"No implementation of function .* for signature:\s+>>> (.*)")
_REJECTION = re.compile(r"raised a specific error:\s+\w+:\s+(.*)")
_END_OF_CAUSE = re.compile(r"\n\s*(\n|During: |File \")")
_ALLOCATES = re.compile(
    r"NRT required|'build_list'|ol_np_empty|_array_allocate|'numpy\.(zeros|ones|empty|full|array)"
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
    if _ALLOCATES.search(text):
        reasons = ["A kernel cannot make an array or a list; cuda.local.array gives it workspace"]
    return " ".join(f"{p[:1].upper()}{p[1:]}".rstrip(".: ") + "." for p in parts + reasons[:1])
