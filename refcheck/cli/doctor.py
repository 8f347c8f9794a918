"""`refcheck doctor`."""

import argparse
import importlib.util
import platform
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np

from refcheck.api import check
from refcheck.cli.common import Subparsers
from refcheck.cpp.module import cuda_module
from refcheck.errors import UnsupportedError
from refcheck.gpu import driver
from refcheck.plan.arguments import out
from refcheck.plugins import load_registry
from refcheck.problem import DeviceChoice
from refcheck.strategies.rules import Exact
from refcheck.timing.clocks import device_clock
from refcheck.toolchain import toolkit
from refcheck.version import __version__


def add_command(commands: Subparsers) -> None:
    parser = commands.add_parser("doctor", help="say what will run on this machine")
    parser.set_defaults(command=_doctor)


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _numba_kernel() -> Callable[[int], Any]:
    from numba import cuda

    @cuda.jit
    def double(x: Any, y: Any) -> None:
        i = cuda.grid(1)
        if i < x.size:
            y[i] = 2 * x[i]

    return lambda blocks: double[blocks, 64]


_TWICE = """__global__ void twice(const float* x, float* y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < 10000) y[i] = 2 * x[i];
}"""
_LAUNCHER = "void solve(const float* x, float* y, int blocks) { twice<<<blocks, 64>>>(x, y); }"


def _cpp_kernel() -> Callable[[int], Any]:
    return lambda blocks: cuda_module(_TWICE)["twice"][blocks, 64]


def _host_function() -> Callable[[int], Any]:
    solve = cuda_module(_TWICE + _LAUNCHER)["solve"]
    return lambda blocks: lambda x, y: solve(x, y, blocks)


def _try_device(device: DeviceChoice, make: Callable[[], Any] = _numba_kernel) -> tuple[bool, str]:
    """Whether a right kernel passes there and a wrong one fails, and a line that says so."""
    try:
        double = make()
        inputs = np.arange(1, 10_001, dtype=np.float32), out(10_000, "float32")
        right, wrong = (
            check(double(blocks), lambda x: 2 * x, inputs, strategy=Exact(), device=device)
            for blocks in (157, 156)
        )
    except Exception as error:
        return False, f"BROKEN: {type(error).__name__}: {' '.join(str(error).split())}"
    if not right:
        return False, f"BROKEN: a right kernel failed: {right.findings[0].message}"
    if wrong:
        return False, "BROKEN: a wrong kernel passed"
    return True, f"works: a right kernel passed {right.ran_on}, and a wrong one failed"


def _clock() -> str:
    try:
        with driver.explaining_errors(), device_clock(driver.current_device()) as clock:
            return f"by {clock.method}"
    except UnsupportedError as error:
        return f"none: {error}"


def _doctor(options: argparse.Namespace) -> int:
    def show(topic: str, text: str) -> None:
        print(f"{topic:13}{text}", flush=True)

    show("refcheck", __version__)
    show("python", platform.python_version())
    for package in ("numpy", "numba", "ml_dtypes", "numba-cuda", "torch", "triton"):
        show(package, _version(package))

    healthy, text = _try_device("cpu")
    show("emulator", text)
    if toolkit.nvrtc_version() is None:
        show("CUDA C++", f"none: {toolkit.INSTALL_HINT}")
    else:
        works, text = _try_device("auto", _cpp_kernel)
        healthy &= works
        show("CUDA C++", text)
    if reason := toolkit.why_no_host_code():
        show("host code", f"none: a .cu program, a host function or an extension {reason}")
    else:
        works, text = _try_device("cpu", _host_function)
        healthy &= works
        show("host code", text)
    if not importlib.util.find_spec("torch"):
        show("extensions", "none: they need PyTorch; pip install torch")
    elif reason := toolkit.why_no_extensions():
        show("extensions", f"none: a PyTorch extension {reason}")
    else:
        show("extensions", "their compilers and headers are here")
    missing = [name for name in ("torch", "triton") if not importlib.util.find_spec(name)]
    if missing:
        show("Triton", f"none: pip install {' '.join(missing)}")
    if reason := driver.why_no_gpu():
        show("GPU", f"none: {reason}; kernels run on the emulator")
    else:
        works, text = _try_device("cuda")
        healthy &= works
        show("GPU", text)
        if works:
            show("GPU timing", _clock())

    registry = load_registry()
    show("plugins", ", ".join(registry.plugins) or "none")
    for name, reason in registry.broken:
        show("", f"BROKEN: {name}: {reason}")
    return 0 if healthy and not registry.broken else 1
