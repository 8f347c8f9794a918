"""CUDA C++ to PTX and machine code, with no driver.

NVRTC is quick and needs nothing of the system, but refuses host code. Source that it refuses goes
to nvcc, if there is a host compiler for that.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from refcheck.compiling import cached_object
from refcheck.cpp.source import Source
from refcheck.emulator.ptx.tokens import unescaped
from refcheck.errors import UnsupportedError, UsageError
from refcheck.findings import Finding, FindingError
from refcheck.gpu.programs import AssemblyError, assembled
from refcheck.version import __version__

INSTALL_HINT = "install refcheck with its extra 'cpp'"
# What the compiler calls source that is no file.
_UNNAMED = "/refcheck/source.cu"
_NAME_FILE, _NAME_VARIABLE = "__nv_name_map", "refcheck_wanted_kernel"
# Of C and C++ headers, NVRTC has none. These stand in for what device code uses of them.
_STAND_INS = Path(__file__).with_name("standard_headers.h")
_STANDARD_HEADERS = (
    *(
        f"{name}.h"
        for name in (
            "assert",
            "float",
            "limits",
            "math",
            "stddef",
            "stdint",
            "stdio",
            "stdlib",
            "string",
        )
    ),
    *(
        f"c{name}"
        for name in (
            "assert",
            "float",
            "limits",
            "math",
            "stddef",
            "stdint",
            "stdio",
            "stdlib",
            "string",
        )
    ),
    "cuda.h",
    "cuda_runtime.h",
    "cuda_runtime_api.h",
    "device_launch_parameters.h",
)
_ERROR = re.compile(
    r"^(.+?)(?:\((\d+)\)|:(\d+)(?::\d+)?): (?:catastrophic |fatal )?error(?: #[\w-]+)?: (.*)", re.M
)
# An index past an array's end, and a variable used before it is set. Even a debug build may hide those.
_TELLING_WARNING = re.compile(r"^(.+?)\((\d+)\): warning #(?:175|549)-D: (.*)", re.M)
_INSTANTIATED_AT = re.compile(r"at line (\d+) of (\S+)")
_ASSEMBLER_ERROR = re.compile(r"(?:line (\d+); )?(?:error|fatal) *: (.*)")
_REGISTERS = re.compile(r"[Ff]unction properties for '?([\w$]+)'?(?s:.*?)[Uu]sed (\d+) registers")
_NEEDS_HOST_COMPILER = re.compile(r"host function|open source file|JIT mode")
_ARCHITECTURE = re.compile(r"(?:-arch|--gpu-architecture)=(?:sm|compute)_(\w+)")
# nvcc takes these, and they mean nothing for device code that is always optimised.
_HOST_OPTIONS = re.compile(
    r"-O\d|-g|-Xcompiler.*|--?expt-.*|--extended-lambda|-lineinfo|-G|--device-debug"
)


class Build(NamedTuple):
    ptx: str
    # Of the kernel that was asked for, if one was.
    symbol: str | None
    log: str


class NameRefused(Exception):
    """The source may well compile, but the name is none of a kernel in it."""


class _Refused(Exception):
    """A compiler's log."""


def is_installed() -> bool:
    return importlib.util.find_spec("cuda") is not None and _version() is not None


@cache
def _version() -> tuple[int, ...] | None:
    try:
        from cuda.bindings import nvrtc

        return tuple(nvrtc.nvrtcVersion()[1:])
    except (ImportError, OSError, RuntimeError):
        return None


@cache
def _toolkit_folders() -> tuple[str, ...]:
    from cuda.pathfinder import find_nvidia_header_directory

    return tuple(dict.fromkeys(filter(None, map(find_nvidia_header_directory, ("cudart", "cccl")))))


@cache
def nvcc() -> str | None:
    """The one that came with the toolkit's headers, if the system has a compiler for it to call."""
    beside = (shutil.which("nvcc", path=str(Path(f).parent / "bin")) for f in _toolkit_folders())
    return next(filter(None, beside), None) if shutil.which("g++") else None


def file_of(path: str, source: Source) -> tuple[str | None, bool]:
    """What findings call a file that the compiler names, and whether it is a library's."""
    if path == (source.path or _UNNAMED):
        return source.path, False
    path = os.path.normpath(path)
    is_library = path.startswith((*_toolkit_folders(), "/usr/")) or "-packages" + os.sep in path
    return path, is_library or not os.path.isfile(path)


def architecture_for(source: Source, capability: tuple[int, int]) -> str:
    chosen = [match[1] for option in source.options if (match := _ARCHITECTURE.fullmatch(option))]
    return chosen[-1] if chosen else own_architecture(capability)


def own_architecture(capability: tuple[int, int]) -> str:
    return "{}{}".format(*capability) + "a" * (capability >= (9, 0))


def _options(source: Source, architecture: str, mode: Sequence[str]) -> list[str]:
    own = [
        o for o in source.options if not (_ARCHITECTURE.fullmatch(o) or _HOST_OPTIONS.fullmatch(o))
    ]
    standard = [] if any(re.match("--?std=", option) for option in own) else ["-std=c++17"]
    folders = (f"-I{folder}" for folder in (*source.folders, *_toolkit_folders()))
    return [f"-arch=compute_{architecture}", *mode, *standard, *own, *folders]


def _with_nvrtc(source: Source, name: str | None, options: list[str]) -> Build:
    from cuda.bindings import nvrtc

    def text_of(what: str) -> str:
        content = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, content)
        return content.partition(b"\0")[0].decode(errors="replace")

    headers = [
        _STAND_INS.read_bytes(),
        *[b'#include "refcheck_standard_headers.h"'] * len(_STANDARD_HEADERS),
    ]
    names = [header.encode() for header in ("refcheck_standard_headers.h", *_STANDARD_HEADERS)]
    text, path = source.text.encode(errors="replace"), os.fsencode(source.path or _UNNAMED)
    program = nvrtc.nvrtcCreateProgram(text, path, len(names), headers, names)[1]
    try:
        if name is not None:
            nvrtc.nvrtcAddNameExpression(program, name.encode())
        if nvrtc.nvrtcCompileProgram(program, len(options), list(map(os.fsencode, options)))[0]:
            raise _Refused(text_of("ProgramLog"))
        lowered = name and nvrtc.nvrtcGetLoweredName(program, name.encode())[1]
        return Build(text_of("PTX"), lowered.decode() if lowered else None, text_of("ProgramLog"))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _with_nvcc(program: str, source: Source, name: str | None, options: list[str]) -> Build:
    text = f"#line 1 {json.dumps(source.path or _UNNAMED, ensure_ascii=False)}\n{source.text}\n"
    if name is not None:
        text += f'#line 1 "{_NAME_FILE}"\n__device__ auto* {_NAME_VARIABLE} = &{name};\n'
    with tempfile.TemporaryDirectory() as folder:
        given, made = Path(folder, "source.cu"), Path(folder, "source.ptx")
        given.write_text(text, "utf-8", errors="replace")
        always = ["--expt-relaxed-constexpr", "--extended-lambda", "-ptx", "-o", str(made)]
        run = subprocess.run(
            [program, *options, *always, str(given)],
            capture_output=True,
            text=True,
            errors="replace",
            env={**os.environ, "TMPDIR": folder},
        )
        if run.returncode:
            raise _Refused(run.stderr + run.stdout)
        ptx = made.read_text(errors="replace")
    wanted = re.search(rf".*\b{_NAME_VARIABLE} = (?:generic\()?([\w$]+)\)?;", ptx)
    return Build(ptx, wanted and wanted[1], run.stderr)


def _compile(source: Source, name: str | None, options: list[str]) -> Build:
    try:
        return _with_nvrtc(source, name, options)
    except _Refused as refusal:
        first = _ERROR.search(str(refusal))
        if first and _NAME_FILE in first[1]:
            raise
        if (program := nvcc()) is not None:
            return _with_nvcc(program, source, name, options)
        if first and _NEEDS_HOST_COMPILER.search(first[4]) and ".cuh" not in first[4]:
            raise UnsupportedError(
                f"the source seems to have host code ({first[4]}), which takes nvcc and g++; "
                f"{INSTALL_HINT} and the system's g++, or give only the device code"
            ) from None
        raise


def _finding(source: Source, log: str) -> Finding:
    errors = list(_ERROR.finditer(log))
    if not errors:
        if re.search(
            "(unknown|unrecognized|invalid|unsupported).* (option|architecture)", log, re.I
        ):
            raise UsageError(f"the compiler refuses options={list(source.options)}: {log.strip()}")
        return Finding(
            "compile", f"the compiler refused the source: {log.strip()}", file=source.path
        )
    first = errors[0]
    # An error in a library's template is the fault of the line that asked for it.
    context = log[first.end() : errors[1].start() if errors[1:] else None]
    places = [
        (first[1], first[2] or first[3]),
        *((f, n) for n, f in _INSTANTIATED_AT.findall(context)),
    ]
    own = [place for place in places if not file_of(place[0], source)[1]]
    path, line = (own or places)[0]
    message = f"the compiler refused the source: {first[4].strip()}"
    if others := [f"line {error[2] or error[3]}: {error[4].strip()}" for error in errors[1:]]:
        message += "".join(f"\nalso {other}" for other in others)
    return Finding("compile", message, line=int(line), file=file_of(path, source)[0])


def warnings_of(build: Build, source: Source) -> list[str]:
    found = (
        (*file_of(path, source), line, text)
        for path, line, text in _TELLING_WARNING.findall(build.log)
    )
    return [
        f"The compiler warns at line {line}{f' of {file}' if file else ''}: {text.strip()}."
        for file, is_library, line, text in found
        if not is_library
    ]


def compile_to_ptx(
    source: Source, name: str | None, architecture: str, mode: Sequence[str]
) -> Build:
    """Raises FindingError for broken source, and NameRefused."""
    if not is_installed():
        raise UnsupportedError(f"CUDA C++ needs NVRTC, which is not installed; {INSTALL_HINT}")
    options = _options(source, architecture, mode)
    key = Build._fields, source, name, options, _version(), __version__, _STAND_INS.read_text()
    try:
        stored = cached_object(key, lambda: json.dumps(_compile(source, name, options)).encode())
    except _Refused as refusal:
        first = _ERROR.search(str(refusal))
        if first and _NAME_FILE in first[1]:
            raise NameRefused(first[4].strip()) from None
        raise FindingError(_finding(source, str(refusal))) from None
    return Build(*json.loads(stored))


def machine_code(source: Source, ptx: str, architecture: str) -> tuple[bytes, dict[str, int]]:
    """With the registers of each kernel. Only the assembler checks inline PTX."""
    from cuda.bindings import nvjitlink

    limits = (re.fullmatch(r"--?maxrregcount=(\d+)", option) for option in source.options)
    options = ["-verbose", "-no-cache", *(f"-maxrregcount={match[1]}" for match in limits if match)]

    def build() -> bytes:
        code, log = assembled(ptx, f"sm_{architecture}", options)
        return (
            json.dumps({name: int(n) for name, n in _REGISTERS.findall(log)}).encode()
            + b"\0"
            + code
        )

    try:
        registers, _, code = cached_object(
            (ptx, architecture, options, nvjitlink.version()), build
        ).partition(b"\0")
    except AssemblyError as error:
        raise FindingError(_assembler_finding(source, ptx, str(error))) from None
    return code, json.loads(registers)


def _assembler_finding(source: Source, ptx: str, log: str) -> Finding:
    error: Any = _ASSEMBLER_ERROR.search(log) or (None, None, log.strip())
    message, file, line = f"the assembler refused the PTX: {error[2]}", source.path, error[1]
    if line and not source.is_ptx:
        files = dict(re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx))
        before = "\n".join(ptx.split("\n")[: int(line)])
        places = re.findall(r"(?:\.loc|inlined_at)\s+(\d+)\s+([1-9]\d*)", before)
        named = (
            (*file_of(unescaped(files.get(number, "")), source), line)
            for number, line in reversed(places)
        )
        file, line = next(((f, n) for f, is_library, n in named if not is_library), (file, None))
    return Finding("compile", message, line=line and int(line), file=file)
