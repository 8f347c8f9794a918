"""Reads what the compiler and the assembler say."""

import re

from refcheck.findings import Finding
from refcheck.toolchain.source import ModuleSource
from refcheck.toolchain.toolkit import UNNAMED, file_of, unescaped

_ERROR = re.compile(
    r"^(.+?)(?:\((\d+)\)|:(\d+)(?::\d+)?): (?:catastrophic |fatal )?error(?: #[\w-]+)?: (.*)", re.M
)
_USED_BEFORE_SET = re.compile(r"^(.+?)\((\d+)\): warning #549-D: (.*)", re.M)
_INSTANTIATED_AT = re.compile(r"at line (\d+) of (.+)")
_ASSEMBLER_ERROR = re.compile(r"ptxas .*?(?:line (\d+); )?(?:error|fatal) *: (.*)")
_LINKER_ERROR = re.compile(r"(?:(/[^:\n]+):(\d+): )?((?:undefined ref|multiple def).*?')")
_REGISTERS = re.compile(r"Compiling entry function '([\w$]+)'(?s:.*?)Used (\d+) registers")
_BAD_OPTION = re.compile(
    r"(unknown|unrecognized|invalid|unsupported).* (option|architecture)", re.I
)


def first_error(log: str) -> tuple[str, str]:
    """Its file and its text; empty if the log has no error in the source."""
    first = _ERROR.search(log)
    return (first[1], first[4].strip()) if first else ("", "")


def refuses_options(log: str) -> bool:
    return not _ERROR.search(log) and bool(_BAD_OPTION.search(log))


def is_from_assembler(log: str) -> bool:
    return bool(_ASSEMBLER_ERROR.search(log))


def registers_of(symbol: str, log: str) -> int:
    return int(dict(_REGISTERS.findall(log)).get(symbol, 1))


def warnings_in(log: str, source: ModuleSource) -> list[str]:
    """Only of a variable that is used before it is set, which even a debug build may fold away."""
    found = ((*file_of(path, source), n, text) for path, n, text in _USED_BEFORE_SET.findall(log))
    return [
        f"The compiler warns at line {line}{f' of {file}' if file else ''}: {text.strip()}."
        for file, is_library, line, text in found
        if not is_library
    ]


def compiler_finding(log: str, source: ModuleSource) -> Finding:
    if not (errors := list(_ERROR.finditer(log))):
        return Finding(
            "compile", f"the compiler refused the source: {log.strip()}", file=source.path
        )
    first, *others = errors
    # An error in a library's template is the fault of the line that asked for it.
    context = log[first.end() : others[0].start() if others else None]
    callers = ((path, line) for line, path in _INSTANTIATED_AT.findall(context))
    places = [(first[1], first[2] or first[3]), *callers]
    path, line = next((place for place in places if not file_of(place[0], source)[1]), places[0])
    lines = [f"the compiler refused the source: {first[4].strip()}"]
    lines += [f"also line {error[2] or error[3]}: {error[4].strip()}" for error in others]
    return Finding("compile", "\n".join(lines), line=int(line), file=file_of(path, source)[0])


def linker_finding(log: str) -> Finding:
    if error := _LINKER_ERROR.search(log):
        file, line, text = error.groups()
        file = None if file == UNNAMED else file
        return Finding(
            "compile", f"the linker refused it: {text}", line=int(line) if line else None, file=file
        )
    return Finding("compile", f"the linker refused it: {log.strip()}")


def assembler_finding(log: str, source: ModuleSource, ptx: str) -> Finding:
    error = _ASSEMBLER_ERROR.search(log)
    file, line = source.path, int(error[1]) if error and error[1] else None
    if line and not source.is_ptx:
        paths = {n: unescaped(path) for n, path in re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx)}
        before = "\n".join(ptx.split("\n")[:line])
        places = re.findall(r"(?:\.loc|inlined_at)\s+(\d+)\s+([1-9]\d*)", before)
        named = ((*file_of(paths.get(number, ""), source), n) for number, n in reversed(places))
        file, line = next(
            ((f, int(n)) for f, is_library, n in named if not is_library), (file, None)
        )
    message = f"the assembler refused the PTX: {error[2] if error else log.strip()}"
    return Finding("compile", message, line=line, file=file)
