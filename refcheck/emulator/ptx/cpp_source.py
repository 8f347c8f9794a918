"""What a kernel's C++ says, and its PTX does not."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from refcheck.emulator.engine.form import Program
from refcheck.emulator.ptx.module import PtxModule
from refcheck.emulator.ptx.variables import described
from refcheck.errors import UsageError
from refcheck.findings import FindingError
from refcheck.toolchain.compiler import NameRefused
from refcheck.toolchain.source import NO_HEADERS, Source

_SHARED = r"(?:static\s+)?__shared__(?:\s+static)?(?=[^;]*\b(?:{})\b)"
_RETURN = re.compile(r"\b(return\s*;|return\s+\w+\s*[(<][^;]*\)\s*;|goto|exit)")
_MACRO_RETURN = re.compile(r"#\s*define(?:.*\\\n)*.*\b(return|goto)\b")
_LENGTH = re.compile(r"L?(\d{1,4})")


def qualified_name(symbol: str) -> str:
    """Of a mangled function, with `<...>` for a template's arguments."""
    parts, at = [], 3 if symbol.startswith("_ZN") else 2
    while symbol.startswith("_Z") and (length := _LENGTH.match(symbol, at)):
        at = length.end() + int(length[1])
        parts.append(symbol[length.end() : at])
        if not symbol.startswith("_ZN"):
            break
    name = "::".join(part for part in parts if not part.startswith("_GLOBAL__N"))
    return name + "<...>" * symbol.startswith("I", at) if parts else symbol


def has_no_return(source: Source, program: Program) -> bool:
    """If so, a thread that misses a barrier has skipped it, and not left on purpose."""
    numbers = [line for file, line in program.lines if file == source.path]
    if source.is_ptx or not numbers or len(numbers) < len(program.lines):
        return False
    # A macro from one of the user's headers may hide one.
    if source.headers_digest != NO_HEADERS or _MACRO_RETURN.search(source.text):
        return False
    lines = source.text.split("\n")
    first = max(
        (n for n, line in enumerate(lines[: max(numbers)]) if "__global__" in line), default=0
    )
    return not _RETURN.search("\n".join(lines[min(first, min(numbers) - 1) : max(numbers)]))


def describe_shared_arrays(
    source: Source, programs: Sequence[Program], debug_ptx: Callable[[Source], str]
) -> None:
    """DWARF leaves out a function's shared arrays, so they are compiled once as local ones."""
    arrays = [array for p in programs for array in p.shared[1:] if array.shape is None]
    pattern = _SHARED.format("|".join(re.escape(array.name or "") for array in arrays))
    local = replace(source, text=re.sub(pattern, "", source.text))
    with contextlib.suppress(FindingError, NameRefused, UsageError):
        if arrays and local != source:
            debug = PtxModule(debug_ptx(local)).debug
            for array in arrays:
                kinds = [k for k in debug.variables_named(array.name or "") if k.size == array.size]
                if len({kind.shape for kind in kinds}) == 1:
                    described(array, "", kinds[0])
