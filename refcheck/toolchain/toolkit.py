"""Finds the CUDA toolkit's parts, and tells its files from the user's."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

from refcheck.toolchain.source import ModuleSource

INSTALL_HINT = "install refcheck with its extra 'cpp'"
# What the compiler calls source that is no file.
UNNAMED = "/refcheck/source.cu"
# Users keep their own copy. Its kernels and pipelines have lines worth naming, and these do not.
_CUTLASS_PRIMITIVES = re.compile(r"/include/(cute|cutlass/arch)/")


@cache
def nvrtc_version() -> tuple[int, ...] | None:
    try:
        from cuda.bindings import nvrtc

        return tuple(nvrtc.nvrtcVersion()[1:])
    except (ImportError, OSError, RuntimeError):
        return None


def _release_of(headers: Path) -> tuple[int, int] | None:
    api = headers / "cuda_runtime_api.h"
    number = api.is_file() and re.search(rb"CUDART_VERSION\s+(\d+)", api.read_bytes())
    return (int(number[1]) // 1000, int(number[1]) % 1000 // 10) if number else None


def _is_whole(headers: Path) -> bool:
    """Whether these are of a toolkit with nvcc, and of NVRTC's major version."""
    release, own = _release_of(headers), nvrtc_version()
    has_nvcc = (headers.parent / "bin" / "nvcc").is_file()
    return bool(has_nvcc and release and own and release[0] == own[0])


@cache
def include_folders() -> tuple[str, ...]:
    """The wheels'. If those are only what PyTorch or numba-cuda brought, the system's toolkit's."""
    from cuda.pathfinder import find_nvidia_header_directory

    found = tuple(
        dict.fromkeys(filter(None, map(find_nvidia_header_directory, ("cudart", "cccl"))))
    )
    system = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "include")
    if any(_is_whole(Path(folder)) for folder in found) or not _is_whole(system):
        return found
    return tuple(str(folder) for folder in (system, system / "cccl") if folder.is_dir())


def nvcc() -> Path | None:
    """The one beside the headers, if the system has a compiler for it to call."""
    beside = (
        shutil.which("nvcc", path=Path(folder).parent / "bin") for folder in include_folders()
    )
    found = next(filter(None, beside), None)
    return Path(found) if found and shutil.which("g++") else None


def why_no_host_code() -> str | None:
    """What host code in C++ needs that this machine lacks, and how to get it."""
    if sys.platform != "linux":
        return "needs Linux"
    missing = [tool for tool in ("g++", "nm", "addr2line") if not shutil.which(tool)]
    if missing:
        return f"needs the system's {missing[0]}; on Debian or Ubuntu, apt install g++"
    if nvrtc_version() is None or nvcc() is None:
        return f"needs nvcc; {INSTALL_HINT}"
    return _why_mismatched(Path(str(nvcc())))


@cache
def _why_mismatched(compiler: Path) -> str | None:
    """PyTorch pins the toolkit's other wheels, and nvcc works only with those of its release."""
    said = subprocess.run([compiler, "--version"], capture_output=True, check=False).stdout
    own = re.search(rb"release (\d+\.\d+)", said)
    if not (own and (release := _release_of(compiler.parent.parent / "include"))):
        return None
    wanted = "{}.{}".format(*release)
    if own[1].decode() == wanted:
        return None
    return (
        f"needs nvcc {wanted}, to match CUDA's headers, not {own[1].decode()}; "
        f'pip install "nvidia-cuda-nvcc=={wanted}.*"'
    )


def why_no_extensions() -> str | None:
    if Path(sysconfig.get_path("include"), "Python.h").exists():
        return why_no_host_code()
    return "needs Python's headers; on Debian or Ubuntu, apt install python3-dev"


def file_of(path: str, source: ModuleSource) -> tuple[str | None, bool]:
    """What findings call a file that the compiler names, and whether it is a library's."""
    if path == (source.path or UNNAMED):
        return source.path, False
    path = os.path.normpath(path)
    is_installed = path.startswith((*include_folders(), "/usr/include/", "/usr/lib/"))
    is_installed |= bool(_CUTLASS_PRIMITIVES.search(path))
    return path, is_installed or "-packages" + os.sep in path or not os.path.isfile(path)


def unescaped(text: str) -> str:
    """A path has its bytes outside ASCII in octal."""

    def byte(match: re.Match[bytes]) -> bytes:
        return bytes([int(match[1], 8)]) if match[1] else match[2]

    return os.fsdecode(re.sub(rb"\\(?:([0-3][0-7]{2})|(.))", byte, text.encode(errors="replace")))
