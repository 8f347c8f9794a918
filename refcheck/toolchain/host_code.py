"""Compiles and links sources that have host code, with nvcc and the system's g++."""

import contextlib
import hashlib
import json
import os
import re
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from refcheck.compiling import cached_object
from refcheck.cores import available_cores
from refcheck.errors import UnsupportedError
from refcheck.findings import FindingError
from refcheck.toolchain import logs, toolkit
from refcheck.toolchain.compiler import failure_of
from refcheck.toolchain.source import ModuleSource, source_of
from refcheck.version import __version__

_Result = TypeVar("_Result")
# Each frame must stay, with its line, so that a finding can name the call.
_HOST_FLAGS = ("-fPIC", "-g1", "-fno-optimize-sibling-calls")
_NVCC_FLAGS = ("--expt-relaxed-constexpr", "--extended-lambda", "-forward-unknown-opts")
# These choose the target, the debug information or the link, which are chosen here.
_REPLACED = re.compile(
    r"-[gG]|-lineinfo|--generate-line-info|-gencode.*|--generate-code.*|-(arch|code|rdc)=.*"
    r"|--(gpu-architecture|gpu-code|relocatable-device-code)=.*|-dc|-[lL].+|"
)
_FOR_GCC = re.compile(r"-[DUO].*|-std=.*|-[fmW].*|-pthread")
_NEEDS_DEVICE_LINK = re.compile("Unresolved extern function|is treated as a static definition")
CUDA_LIBRARY = re.compile(
    r"-l(c10_cuda|torch_cuda|cuda|cudart|cu(blas|fft|rand|sparse|solver|dnn)|nv|nccl|npp).*"
)


class TranslationUnit(NamedTuple):
    """One source, compiled."""

    source: ModuleSource
    key: str
    code: bytes
    ptx: str = ""
    log: str = ""
    # Empty if there is no such build.
    debug_ptx: str = ""


class Refused(Exception):
    """A tool's log."""


class Tools:
    """Runs compilers side by side. Whatever ends its block ends them, and removes their files."""

    def __init__(self) -> None:
        if reason := toolkit.why_no_host_code():
            raise UnsupportedError(f"host code in C++ {reason}")
        self.nvcc = str(toolkit.nvcc())
        self._running: set[subprocess.Popen[str]] = set()
        self._lock, self._is_over = threading.Lock(), False

    def __enter__(self) -> "Tools":
        self._folder = tempfile.TemporaryDirectory(prefix="refcheck-")
        self._pool = ThreadPoolExecutor(available_cores())
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._is_over = True
            for process in self._running:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        with self._folder:
            self._pool.shutdown(cancel_futures=True)

    def all_of(self, jobs: Sequence[Callable[[], _Result]]) -> list[_Result]:
        return [future.result() for future in list(map(self._pool.submit, jobs))]

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder.name))

    def run(self, folder: Path, *command: str | Path) -> str:
        """Only in a job of `all_of`."""
        with self._lock:
            if self._is_over:
                raise InterruptedError
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                env={**os.environ, "TMPDIR": str(folder), "LC_ALL": "C"},
                process_group=0,
            )
            self._running.add(process)
        log = process.communicate()[0]
        with self._lock:
            self._running.remove(process)
        if process.returncode:
            raise Refused(log or f"{command[0]} ended with code {process.returncode}")
        return log


@cache
def _versions() -> tuple[object, ...]:
    gcc = subprocess.run(["g++", "--version"], capture_output=True, check=False).stdout
    return __version__, gcc, toolkit.nvrtc_version(), os.stat(toolkit.nvcc() or "").st_size


def is_cuda(source: ModuleSource) -> bool:
    return not (source.path or "").endswith((".c", ".cc", ".cpp", ".cxx"))


def _flags(source: ModuleSource, common: Sequence[str]) -> list[str]:
    own = [option for option in source.options if not _REPLACED.fullmatch(option)]
    if not is_cuda(source):
        own = [re.sub("^--pre-include=", "-include", option) for option in own]
        own = [o for o in own if _FOR_GCC.fullmatch(o) or o.startswith("-include")]
    # nvcc refuses some options twice, and a C compiler any standard of C++.
    chosen = {re.match(r"-O|-std|", re.sub("^--std", "-std", o))[0] for o in own}  # type: ignore[index]
    defaults = [o for o in common if not o.startswith(tuple(chosen - {""}))]
    flags = [*defaults, *own, *(f"-I{f}" for f in (*source.folders, *toolkit.include_folders()))]
    is_c = (source.path or "").endswith(".c")
    return [flag for flag in flags if not (is_c and flag.startswith("-std=c++"))]


def _written(tools: Tools, source: ModuleSource, name: str) -> Path:
    path = tools.new_folder() / (
        name + (".cu" if is_cuda(source) else Path(str(source.path)).suffix)
    )
    shown = json.dumps(source.path or toolkit.UNNAMED, ensure_ascii=False)
    path.write_text(f"#line 1 {shown}\n{source.text}\n", "utf-8", errors="replace")
    return path


def _key_of(source: ModuleSource, architecture: str, common: Sequence[str]) -> str:
    key = source, architecture, _flags(source, common), _versions()
    return "unit" + hashlib.sha256(repr(key).encode()).hexdigest()[:24]


def _nvcc(
    tools: Tools, source: ModuleSource, key: str, common: Sequence[str], *more: str
) -> tuple[Path, str]:
    """The name of a static kernel or variable must be the same in each build of a source."""
    path = _written(tools, source, key)
    flags = *_NVCC_FLAGS, *_flags(source, common), f"--frandom-seed={key}", *more
    return path, tools.run(path.parent, tools.nvcc, *flags, path, "-o", path.with_suffix(".out"))


def _compiled(
    tools: Tools, source: ModuleSource, architecture: str, common: Sequence[str], is_emulated: bool
) -> TranslationUnit:
    key = _key_of(source, architecture, common)

    def build() -> bytes:
        if not is_cuda(source):
            path = _written(tools, source, key)
            flags = *_HOST_FLAGS, *_flags(source, common), *["-xc"] * (path.suffix == ".c")
            tools.run(path.parent, "g++", "-c", *flags, path, "-o", path.with_suffix(".out"))
            return b'["", ""]\0' + path.with_suffix(".out").read_bytes()
        kept = tools.new_folder()
        path, log = _nvcc(
            *(tools, source, key, common),
            *("-c", "-lineinfo", "--ptxas-options=-v", "--keep", f"--keep-dir={kept}"),
            f"-gencode=arch=compute_{architecture},code=sm_{architecture}",
            f"-Xcompiler={','.join(_HOST_FLAGS)}",
            # So the stand-in learns which source each kernel is from.
            *[f"-Xcompiler=-D__cudaRegisterFatBinary=refcheck_{key}"] * is_emulated,
        )
        ptx = next(kept.glob("*.ptx")).read_text(errors="replace")
        return json.dumps([ptx, log]).encode() + b"\0" + path.with_suffix(".out").read_bytes()

    try:
        texts, _, code = cached_object((key, is_emulated, _HOST_FLAGS), build).partition(b"\0")
    except Refused as refusal:
        if _NEEDS_DEVICE_LINK.search(log := str(refusal)):
            return TranslationUnit(source, key, b"", log=log)
        if "requires separate compilation mode" in log:
            raise UnsupportedError("a kernel that launches kernels is not supported") from None
        raise failure_of(log, source) from None
    return TranslationUnit(source, key, code, *json.loads(texts))


def debug_ptx(tools: Tools, source: ModuleSource, architecture: str, common: Sequence[str]) -> str:
    """Empty where there is none. Inline PTX may need a constant that only the optimiser folds."""
    key = _key_of(source, architecture, common)

    def build() -> bytes:
        flags = "-ptx", "-G", f"-arch=compute_{architecture}"
        return _nvcc(tools, source, key, common, *flags)[0].with_suffix(".out").read_bytes()

    try:
        return cached_object((key, "debug"), build).decode(errors="replace")
    except Refused:
        return ""


def _as_one(sources: Sequence[ModuleSource]) -> ModuleSource:
    text = "".join(f'#include "{source.path}"\n' for source in sources)
    options = [*sources[0].options, *(f"-I{f}" for source in sources for f in source.folders)]
    return source_of(text, None, options)


def compile_units(
    tools: Tools,
    sources: Sequence[ModuleSource],
    architecture: str,
    common: Sequence[str],
    *,
    is_emulated: bool = True,
) -> list[TranslationUnit]:
    """`common` are flags that both compilers take. Raises FindingError for broken source."""
    in_cuda = list(filter(is_cuda, sources))
    jobs: list[Callable[[], TranslationUnit | str]] = [
        *(partial(_compiled, tools, each, architecture, common, is_emulated) for each in sources),
        *(partial(debug_ptx, tools, each, architecture, common) for each in in_cuda),
    ]
    results = tools.all_of(jobs)
    debug = dict(zip(in_cuda, map(str, results[len(sources) :]), strict=True))
    units = [
        u._replace(debug_ptx=debug.get(u.source, ""))
        for u in results
        if isinstance(u, TranslationUnit)
    ]
    unlinked = [unit for unit in units if _NEEDS_DEVICE_LINK.search(unit.log)]
    if unlinked and len(in_cuda) > 1:
        # Device code that crosses files is compiled as one file, in place of a device link.
        merged = [_as_one(in_cuda), *(each for each in sources if not is_cuda(each))]
        return compile_units(tools, merged, architecture, common, is_emulated=is_emulated)
    if broken := [unit for unit in unlinked if not unit.code]:
        raise failure_of(broken[0].log, broken[0].source)
    return units


def library_options(sources: Sequence[ModuleSource], *, keeps_cuda: bool) -> Iterator[str]:
    for option in dict.fromkeys(option for source in sources for option in source.options):
        if option.startswith(("-l", "-L")) and option != "-lineinfo":
            yield from [option] * (keeps_cuda or not CUDA_LIBRARY.fullmatch(option))
        elif "-fopenmp" in option:
            yield "-fopenmp"


def link(
    tools: Tools,
    codes: Sequence[bytes],
    flags: Sequence[str],
    glue: Callable[[set[str]], str] = lambda undefined: "",
) -> bytes:
    """`glue` gives C for the symbols that no object defines. The flags say all that it may give."""

    def build() -> bytes:
        folder = tools.new_folder()
        objects = [folder / f"{number}.o" for number in range(len(codes))]
        for path, code in zip(objects, codes, strict=True):
            path.write_bytes(code)
        undefined, defined = (
            set(tools.run(folder, "nm", "--format=just-symbols", which, *objects).split())
            for which in ("--undefined-only", "--defined-only")
        )
        (folder / "glue.c").write_text(glue(undefined - defined))
        own = "-fPIC", "-xc", folder / "glue.c", "-xnone", "-o", folder / "linked"
        tools.run(folder, "g++", *objects, *own, *flags, "-pthread", "-ldl")
        return (folder / "linked").read_bytes()

    key = [hashlib.sha256(code).digest() for code in codes], flags, _versions()
    try:
        return tools.all_of([partial(cached_object, key, build)])[0]
    except Refused as refusal:
        raise FindingError(logs.linker_finding(str(refusal))) from None
