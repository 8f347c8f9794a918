"""Decide where a kernel runs, and where each of its arrays goes."""

import sys
from typing import Any, NamedTuple

from refcheck import emulator
from refcheck.arrays.reading import NUMBA
from refcheck.cuda_target import is_unconfigured, launch_of
from refcheck.dtypes import is_from_ml_dtypes, name_of
from refcheck.errors import UsageError
from refcheck.gpu import driver
from refcheck.plan.arguments import Argument, Arguments, place_of
from refcheck.plan.launcher import Launcher
from refcheck.triton_kernels import is_triton_kernel


class Target(NamedTuple):
    on_emulator: bool
    # For each array, a GPU's ordinal or None for the host.
    devices: list[int | None]


def require_kernel(kernel: Any) -> None:
    if is_unconfigured(kernel):
        name = kernel.py_func.__name__
        raise UsageError(f"kernel {name} has no launch shape; give {name}[grid, block]")
    if is_triton_kernel(kernel):
        raise UsageError("the Triton kernel has no grid; give kernel[grid]")
    if type(kernel).__name__ == "RawKernel":
        raise UsageError(
            "a RawKernel needs its launch shape; give lambda *args: kernel(grid, block, args)"
        )
    if not callable(kernel):
        raise UsageError(
            f"kernel is {type(kernel).__name__}, which cannot be called; to compare two arrays, "
            "use refcheck.compare"
        )


def require_launchable(arguments: Arguments) -> None:
    """What any Numba kernel needs of its arguments."""
    if arguments.kwargs:
        raise UsageError("kwargs cannot go to a Numba kernel; put them in inputs, in its order")
    if not arguments.outputs:
        raise UsageError(
            "inputs mark no output, and a Numba kernel returns none; mark what it writes with "
            "refcheck.out(shape, dtype) or refcheck.inout(array)"
        )
    for array in arguments.arrays:
        dtype = array.view.dtype
        if is_from_ml_dtypes(dtype) and dtype.name != "bfloat16" and not array.as_bits:
            raise UsageError(
                f"{place_of(array.path)} is {name_of(dtype)}, which Numba has no arrays of; "
                "wrap it in refcheck.bits() to hand the kernel its raw bits"
            )


def takes_device_arrays(kernel: Any) -> bool:
    return isinstance(kernel, Launcher) or launch_of(kernel) is not None


def has_gpu() -> bool:
    """Whether `device="auto"` runs a Numba kernel on a GPU."""
    return not emulator.is_hosting() and driver.why_no_gpu() is None


def _pinned_to_gpu(arguments: Arguments) -> list[Argument]:
    return [a for a in arguments.arrays if a.view.device is not None and a.library is not NUMBA]


def can_move_to_host(kernel: Any, arguments: Arguments) -> bool:
    return takes_device_arrays(kernel) or not _pinned_to_gpu(arguments)


def choose_target(kernel: Any, arguments: Arguments, device: str) -> Target:
    given = [array.view.device for array in arguments.arrays]
    on_host: list[int | None] = [None] * len(given)
    if takes_device_arrays(kernel):
        if device == "cuda" or (device == "auto" and has_gpu()):
            return Target(False, [driver.current_device()] * len(given))
        return Target(True, on_host)

    pinned = _pinned_to_gpu(arguments)
    if device == "cpu" and pinned:
        raise UsageError(
            f"device='cpu', but {place_of(pinned[0].path)} is on a GPU, and only Numba kernels "
            "run on the emulator; leave device out, or give arrays on the CPU"
        )
    # A callable in a process that never loaded the CUDA target launches no Numba kernel.
    may_launch = "numba.cuda" in sys.modules and not pinned
    if may_launch and (device == "cpu" or (device == "auto" and not has_gpu())):
        return Target(True, on_host)
    return Target(False, given)
