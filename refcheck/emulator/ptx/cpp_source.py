"""What a kernel's C++ says, and its PTX does not."""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from refcheck.emulator.engine.assembler import Executable
from refcheck.emulator.engine.form import Program
from refcheck.emulator.ptx.dwarf import CType, DebugInfo
from refcheck.emulator.ptx.module import PtxModule
from refcheck.emulator.ptx.subscripts import bounds_in
from refcheck.emulator.ptx.syntax import Function, SourceLine, Variable
from refcheck.emulator.ptx.variables import Reach, described, source_name
from refcheck.errors import UsageError
from refcheck.findings import FindingError
from refcheck.toolchain import toolkit
from refcheck.toolchain.compiler import NameRefused
from refcheck.toolchain.source import NO_HEADERS, ModuleSource

_SHARED = r"(?:static\s+)?__shared__(?:\s+static)?(?=[^;]*\b(?:{})\b)"
# For those of a header. A source with an `extern` one does not compile so.
_WITHOUT_SHARED = "#undef __shared__\n#define __shared__\n"
_RETURN = re.compile(r"\b(return\s*;|return\s+\w+\s*[(<][^;]*\)\s*;|goto|exit)")
_MACRO_RETURN = re.compile(r"#\s*define(?:.*\\\n)*.*\b(return|goto)\b")
_LENGTH = re.compile(r"L?(\d{1,4})")
# Compiles another text as a source's debug build was.
DebugPtx = Callable[[ModuleSource], str]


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


def has_no_return(source: ModuleSource, program: Program) -> bool:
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


def _with_shared_types(
    source: ModuleSource, names: Iterable[str], debug_ptx: DebugPtx
) -> DebugInfo | None:
    """DWARF leaves out a function's shared variables, so they are compiled once as local ones."""
    pattern = _SHARED.format("|".join(map(re.escape, names)))
    text = re.sub(pattern, "", source.text)
    if text == source.text and source.headers_digest != NO_HEADERS:
        text = _WITHOUT_SHARED + text
    with contextlib.suppress(FindingError, NameRefused, UsageError):
        if text != source.text:
            return PtxModule(debug_ptx(replace(source, text=text))).debug
    return None


def describe_shared_arrays(
    source: ModuleSource, programs: Sequence[Program], debug_ptx: DebugPtx
) -> None:
    arrays = [array for p in programs for array in p.shared[1:] if array.shape is None]
    if arrays and (debug := _with_shared_types(source, (a.name or "" for a in arrays), debug_ptx)):
        for array in arrays:
            kinds = [k for k in debug.variables_named(array.name or "") if k.size == array.size]
            if len({kind.shape for kind in kinds}) == 1:
                described(array, "", kinds[0])


def debug_executable(
    source: ModuleSource, module: PtxModule, symbol: str, name: str, debug_ptx: DebugPtx
) -> Executable:
    """Of a debug build, with the bounds that the source gives to parts of its variables."""

    @cache
    def lines_of(number: int) -> list[str]:
        """Of the source, or of one of the user's headers."""
        path, is_library = toolkit.file_of(module.syntax.files.get(number, ""), source)
        if path == source.path:
            return source.text.split("\n")
        with contextlib.suppress(OSError):
            if path and not is_library:
                return Path(path).read_text("latin-1").split("\n")
        return []

    def statement_at(place: SourceLine) -> str:
        """With all others of its line, which share its place."""
        found = []
        for line in lines_of(place.file)[place.line - 1 :]:
            found.append(line.partition("//")[0])
            if found[-1].rstrip().endswith((";", "{", "}")):
                break
        return " ".join(found)

    @cache
    def type_of(variable: Variable) -> CType | None:
        for _, _, kind in module.debug.variables_in(variable.name):
            return kind
        debug = _with_shared_types(source, [own_name := source_name(variable.name)], debug_ptx)
        kinds = debug.variables_named(own_name) if debug else []
        fitting = [kind for kind in kinds if kind.size == variable.size]
        return fitting[0] if len(set(fitting)) == 1 else None

    bounds = {
        position: each
        for function in Reach(module.syntax, module.entries[symbol]).named
        if isinstance(function, Function)
        for position, each in bounds_in(
            function, module.debug.locals_of(function.name), statement_at, type_of
        )
    }
    return Executable(module.program(symbol, name, bounds))
