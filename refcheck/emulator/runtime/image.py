"""A program or a library, linked against the stand-in runtime, and the lines of its host code."""

import hashlib
import os
import platform
import re
import subprocess
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from refcheck.emulator.engine import limits
from refcheck.emulator.places import Place
from refcheck.emulator.ptx.variables import Linkage
from refcheck.emulator.runtime.kernels import DeviceCode
from refcheck.findings import Finding
from refcheck.toolchain import host_code, toolkit
from refcheck.toolchain.compiler import architecture_for
from refcheck.toolchain.host_code import Tools
from refcheck.toolchain.source import ModuleSource, source_of

_FOLDER = Path(__file__).parent
FLAGS = "-O1", "-std=c++17"
_LIMITS = (
    *("MAX_THREADS", "PORTABLE_SHARED_BYTES", "MAX_SHARED_BYTES", "MAX_CONSTANT_BYTES"),
    *("MULTIPROCESSORS", "THREADS_PER_MULTIPROCESSOR"),
)
_WRAPPED = "exit", "__assert_fail", "dlopen", "dlsym", "pthread_mutex_lock", "pthread_mutex_unlock"
_OF_CUDA = re.compile(
    r"_*(cu[A-Z]|cuda|cu(blas|fft|rand|sparse|solver|dnn|tensor)|nccl|npp|nv[a-z])"
    # The CUDA parts of PyTorch's libraries.
    r"|_ZNK?(3c104cuda|2at4cuda|2at17CUDAGeneratorImpl)"
)
_PER_THREAD = re.compile(r"(.*)_pt(sz|ds)")
_FRAME = re.compile(r"^(.*)\n(.*):(\d+|\?).*$", re.M)


@cache
def _headers_digest() -> str:
    headers = sorted(_FOLDER.glob("include/**/*.h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in headers)).hexdigest()


def with_own_headers(source: ModuleSource) -> ModuleSource:
    options = *source.options, f"-DREFCHECK_HEADERS={_headers_digest()}"
    return replace(source, options=options, folders=(*source.folders, str(_FOLDER / "include")))


def in_memory(content: bytes) -> int:
    """The descriptor of a file that has no name, so that nothing can leave it behind."""
    with open(descriptor := os.memfd_create("refcheck"), "wb", closefd=False) as file:
        file.write(content)
    return descriptor


def _own_source(name: str) -> ModuleSource:
    path, macros = _FOLDER / name, [f"-D{n}={getattr(limits, n)}" for n in _LIMITS]
    return with_own_headers(source_of(path.read_text(), str(path), macros))


def _glue(undefined: set[str]) -> str:
    """Each source registers under its key, and what the stand-in lacks says its name."""
    lines, per_thread = ["long refcheck_unsupported(const char*);"], False
    for name in sorted(undefined):
        if name.startswith("refcheck_unit"):
            lines.append(f'const char* {name}() {{ return "{name.removeprefix("refcheck_")}"; }}')
        elif plain := _PER_THREAD.fullmatch(name):
            per_thread = True
            jump = "jmp" if platform.machine() == "x86_64" else "b"
            lines.append(f'asm(".text; .globl {name}; {name}: {jump} {plain[1]}");')
        elif _OF_CUDA.match(name):
            lines.append(f'long {name}() {{ return refcheck_unsupported("{name}"); }}')
    return "\n".join([*lines, f"const _Bool refcheck_has_thread_streams = {per_thread:d};"])


class Image:
    """Raises FindingError for broken source.

    `flags` are for both compilers. The sources share their variables with `linkage`, if given.
    """

    def __init__(
        self,
        sources: Sequence[ModuleSource],
        flags: Sequence[str] = FLAGS,
        link_flags: Sequence[str] = (),
        linkage: Linkage | None = None,
    ) -> None:
        architecture = architecture_for(sources[0], None)
        sources = list(map(with_own_headers, sources))
        with Tools() as tools:
            names = "runtime.cpp", *["heap.cpp"] * ("-shared" not in link_flags)
            runtime = host_code.compile_units(tools, [*map(_own_source, names)], "", FLAGS)
            self.units = host_code.compile_units(tools, sources, architecture, flags)
            linked = host_code.link(
                tools,
                [unit.code for unit in (*self.units, *runtime)],
                [
                    *(f"-Wl,--wrap={name}" for name in _WRAPPED),
                    *host_code.library_options(sources, keeps_cuda=False),
                    *link_flags,
                ],
                _glue,
            )
        self.descriptor = in_memory(linked)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.path = f"/proc/self/fd/{self.descriptor}"
        rebuild = partial(_debug_ptx, architecture=architecture, flags=flags)
        self.device_code = {
            unit.key: DeviceCode(unit, linkage or Linkage(), rebuild) for unit in self.units
        }
        self._places: dict[tuple[int, ...], Place] = {}

    def place_of(self, stack: tuple[int, ...]) -> Place:
        """The innermost line of the user's, of offsets into the image."""
        if stack and stack not in self._places:
            command = ["addr2line", "-if", "-e", self.path, *map(hex, stack)]
            listing = subprocess.run(
                command, capture_output=True, errors="replace", pass_fds=[self.descriptor]
            )
            frames = _FRAME.findall(listing.stdout)
            # nvcc's stub of a kernel, and the function that has the kernel's own name and line.
            stubs = [n for n, (function, _, _) in enumerate(frames) if "__device_stub_" in function]
            places = (
                self._own(path, line) for _, path, line in frames[stubs[-1] + 2 if stubs else 0 :]
            )
            self._places[stack] = next(filter(None, places), (None, None))
        return self._places.get(stack, (None, None))

    def _own(self, path: str, line: str) -> Place | None:
        files = (toolkit.file_of(path, unit.source) for unit in self.units)
        own = [file for file, is_library in files if not is_library]
        is_known = own and line.strip("0?") and not path.startswith(str(_FOLDER))
        return (own[0], int(line)) if is_known else None

    def with_source(self, finding: Finding) -> Finding:
        texts = [unit.source.text for unit in self.units if unit.source.path is None]
        return replace(finding, _source=texts[0]) if texts else finding


def _debug_ptx(source: ModuleSource, architecture: str, flags: Sequence[str]) -> str:
    with Tools() as tools:
        return tools.all_of([partial(host_code.debug_ptx, tools, source, architecture, flags)])[0]
