"""CUDA C++ to PTX and machine code, with no driver.

NVRTC is quick and needs nothing of the system, but refuses host code. Source that it refuses goes
to nvcc, if there is a host compiler for that.
"""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from refcheck.compiling import cached_object
from refcheck.errors import UnsupportedError, UsageError
from refcheck.findings import FindingError
from refcheck.gpu.programs import AssemblyError, assembled
from refcheck.toolchain import logs, toolkit
from refcheck.toolchain.source import ModuleSource
from refcheck.toolchain.toolkit import INSTALL_HINT, UNNAMED
from refcheck.version import __version__

OPTIMISED, DEBUG = ("-lineinfo",), ("-G",)
# Only for its names and types, where inline PTX needs a constant that the optimiser folds.
OPTIMISED_DEBUG = ("-G", "--dopt=on")
LINKED = ("-lineinfo", "-rdc=true")
_EMULATED_ARCHITECTURE = "90a"
NAME_FILE, _NAME_VARIABLE = "__nv_name_map", "refcheck_wanted_kernel"
# Of C and C++ headers, NVRTC has none. This stands in for what device code uses of these.
_STAND_IN = Path(__file__).with_name("standard_headers.h")
_C_HEADERS = ("assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib", "string")
_HEADERS = [header for name in _C_HEADERS for header in (f"{name}.h", f"c{name}")]
_HEADERS += ["cuda_runtime.h", "cuda_runtime_api.h", "device_launch_parameters.h"]
_HOST_ERROR = re.compile(r'host function|JIT mode|open source file "[\w/]+"|"cuda[A-Z]\w+"')
_LIBRARY_HEADER = re.compile(r"\b(curand|cublas|cufft|cusparse)\w*\.h\b")
_CLOSED_HEADER = re.compile(r"\b(cudnn|cusolver|cutensor|nccl|npp|nvjpeg|nvToolsExt)\w*\.h\b")
# For an extension these libraries have stand-in headers, with only the types that PyTorch names.
_CLOSED_NAME = re.compile(r"\b(cublas|cusparse|cusolver)\w+(?=. (is undefined|was not decl))", re.I)
_ARCHITECTURE = re.compile(r"(?:-arch|--gpu-architecture)=(?:sm|compute)_(\w+)")
# nvcc takes these, and they say nothing of the device code that is checked.
_IGNORED = re.compile(r"-O\d|-g|-gencode.*|-Xcompiler.*|--?expt-.*|--extended-lambda|-lineinfo|-G")


class Build(NamedTuple):
    ptx: str
    # Of the kernel that was asked for, if one was.
    symbol: str | None
    log: str
    # Only an optimised build has this.
    machine_code: bytes = b""


class NameRefused(Exception):
    """The source may well compile, but the name is none of a kernel in it."""


class _Refused(Exception):
    """A log."""


def architecture_for(source: ModuleSource, capability: tuple[int, int] | None) -> str:
    """A GPU gets code for itself. For the emulator an option may choose."""
    if capability is not None:
        return "{}{}".format(*capability) + "a" * (capability >= (9, 0))
    chosen = [match[1] for option in source.options if (match := _ARCHITECTURE.fullmatch(option))]
    return chosen[-1] if chosen else _EMULATED_ARCHITECTURE


def _options(source: ModuleSource, mode: Sequence[str]) -> list[str]:
    own = [o for o in source.options if not (_ARCHITECTURE.fullmatch(o) or _IGNORED.fullmatch(o))]
    standard = [] if any(re.match("--?std=", option) for option in own) else ["-std=c++17"]
    folders = (f"-I{folder}" for folder in (*source.folders, *toolkit.include_folders()))
    return [*mode, *standard, *own, *folders]


def _with_nvrtc(source: ModuleSource, name: str | None, target: str, options: list[str]) -> Build:
    from cuda.bindings import nvrtc

    def got(what: str) -> bytes:
        content = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, content)
        return bytes(content)

    def text_of(what: str) -> str:
        return got(what).partition(b"\0")[0].decode(errors="replace")

    headers = [_STAND_IN.read_bytes(), *[b'#include "refcheck_standard.h"'] * len(_HEADERS)]
    names = [header.encode() for header in ("refcheck_standard.h", *_HEADERS)]
    text, path = source.text.encode(errors="replace"), os.fsencode(source.path or UNNAMED)
    program = nvrtc.nvrtcCreateProgram(text, path, len(names), headers, names)[1]
    is_real = target.startswith("sm")
    # From the driver's own cache, machine code would come without the assembler's log.
    has_cache = (toolkit.nvrtc_version() or ()) >= (12, 9)
    logged = ["--ptxas-options=-v", *["--no-cache"] * has_cache]
    options = [f"-arch={target}", *options, *logged * is_real]
    try:
        if name is not None:
            nvrtc.nvrtcAddNameExpression(program, name.encode())
        if nvrtc.nvrtcCompileProgram(program, len(options), list(map(os.fsencode, options)))[0]:
            raise _Refused(text_of("ProgramLog"))
        lowered = name and nvrtc.nvrtcGetLoweredName(program, name.encode())[1]
        symbol, code = lowered.decode() if lowered else None, got("CUBIN") if is_real else b""
        return Build(text_of("PTX"), symbol, text_of("ProgramLog"), code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _with_nvcc(
    nvcc: Path, source: ModuleSource, name: str | None, target: str, options: list[str]
) -> Build:
    text = f"#line 1 {json.dumps(source.path or UNNAMED, ensure_ascii=False)}\n{source.text}\n"
    if name is not None:
        text += f'#line 1 "{NAME_FILE}"\n__device__ auto* {_NAME_VARIABLE} = &{name};\n'
    with tempfile.TemporaryDirectory() as folder:
        given, ptx, cubin = (Path(folder, "source" + end) for end in (".cu", ".ptx", ".cubin"))

        def run(*words: str | Path) -> str:
            command, environment = (
                [nvcc, f"-arch={target}", *words],
                {**os.environ, "TMPDIR": folder},
            )
            done = subprocess.run(command, capture_output=True, errors="replace", env=environment)
            if done.returncode:
                raise _Refused(done.stderr + done.stdout)
            return done.stderr + done.stdout

        given.write_text(text, "utf-8", errors="replace")
        log = run(
            *options, "--expt-relaxed-constexpr", "--extended-lambda", "-ptx", "-o", ptx, given
        )
        if is_real := target.startswith("sm"):
            log += run(*options, "--ptxas-options=-v", "-cubin", "-o", cubin, ptx)
        text = ptx.read_text(errors="replace")
        wanted = re.search(rf"\b{_NAME_VARIABLE} = (?:generic\()?([\w$]+)", text)
        return Build(text, wanted and wanted[1], log, cubin.read_bytes() if is_real else b"")


def _compile(source: ModuleSource, name: str | None, target: str, options: list[str]) -> Build:
    try:
        return _with_nvrtc(source, name, target, options)
    except _Refused as refusal:
        file, error = logs.first_error(str(refusal))
        if NAME_FILE in file or logs.is_from_assembler(str(refusal)):
            raise
        if (nvcc := toolkit.nvcc()) is not None:
            return _with_nvcc(nvcc, source, name, target, options)
        if '"crt/' in error:
            raise UnsupportedError(
                f"CUDA's headers are incomplete ({error}); {INSTALL_HINT}"
            ) from None
        if _HOST_ERROR.search(error) or "<<<" in source.text:
            raise UnsupportedError(
                f"the source seems to have host code ({error}), which takes nvcc and g++; "
                f"{INSTALL_HINT} and the system's g++, or give only the device code"
            ) from None
        raise


def build(source: ModuleSource, name: str | None, architecture: str, mode: Sequence[str]) -> Build:
    """Raises FindingError for broken source, and NameRefused."""
    if (version := toolkit.nvrtc_version()) is None:
        raise UnsupportedError(f"CUDA C++ needs NVRTC, which is not installed; {INSTALL_HINT}")
    target, options = (
        ("sm_" if mode == OPTIMISED else "compute_") + architecture,
        _options(source, mode),
    )

    def stored() -> bytes:
        *texts, code = _compile(source, name, target, options)
        return json.dumps(texts).encode() + b"\0" + code

    key = source, name, target, options, version, __version__, _STAND_IN.read_text()
    try:
        texts, _, code = cached_object(key, stored).partition(b"\0")
    except _Refused as refusal:
        log = str(refusal)
    else:
        return Build._make([*json.loads(texts), code])
    is_from_assembler = logs.is_from_assembler(log)
    ptx = (
        _compile(source, name, "compute_" + architecture, options).ptx if is_from_assembler else ""
    )
    raise failure_of(log, source, ptx)


def failure_of(log: str, source: ModuleSource, ptx: str = "") -> Exception:
    file, error = logs.first_error(log)
    if NAME_FILE in file:
        return NameRefused(error)
    if logs.refuses_options(log):
        return UsageError(f"the compiler refuses options={list(source.options)}: {log.strip()}")
    if logs.is_from_assembler(log):
        return FindingError(logs.assembler_finding(log, source, ptx))
    if library := _LIBRARY_HEADER.search(error):
        return UnsupportedError(f"{error}; pip install nvidia-{library[1]} for its headers")
    if closed := _CLOSED_HEADER.search(error):
        return UnsupportedError(f"{closed[0]} is of a library that the extra 'cpp' lacks: {error}")
    if closed := _CLOSED_NAME.search(error):
        return UnsupportedError(f"{closed[0]} is of a closed library, which the emulator lacks")
    return FindingError(logs.compiler_finding(log, source))


def assemble(source: ModuleSource, architecture: str) -> bytes:
    """For source that is PTX already."""
    try:
        return assembled(source.text, f"sm_{architecture}")
    except AssemblyError as error:
        raise FindingError(logs.assembler_finding(str(error), source, source.text)) from None
