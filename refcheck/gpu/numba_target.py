"""Every use of the private parts of Numba's two CUDA targets, the built-in one and numba-cuda.

Importing this module loads neither.
"""

import contextlib
import functools
import importlib.util
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np


@functools.cache
def has_numba_cuda() -> bool:
    return importlib.util.find_spec("numba_cuda") is not None


def is_loaded() -> bool:
    return "numba.cuda" in sys.modules


# numba-cuda 0.30 imports this at its first compile. It names `np.row_stack`, which NumPy 2.5 lacks.
_NEEDS_ROW_STACK = "numba.cuda.np.arrayobj"


@contextlib.contextmanager
def lending_row_stack() -> Iterator[None]:
    """For a block in which numba-cuda may compile for the first time."""
    if "row_stack" in vars(np) or _NEEDS_ROW_STACK in sys.modules or not has_numba_cuda():
        yield
        return
    vars(np)["row_stack"] = np.vstack
    try:
        yield
        if is_loaded() and not sys.modules["numba"].config.ENABLE_CUDASIM:
            importlib.import_module(_NEEDS_ROW_STACK)
    finally:
        vars(np).pop("row_stack", None)


def finish_loading() -> None:
    """If the target is loaded, leave it able to compile, with NumPy as it was."""
    if is_loaded():
        with lending_row_stack():
            pass


_in_case = ContextVar("in_case", default=False)


class _MatchesInCase(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _in_case.get()


class _WarningInCase(Warning, metaclass=_MatchesInCase):
    """As a filter's category: any warning, but only of a thread that is running a case."""


@contextlib.contextmanager
def allowing_small_grids() -> Iterator[None]:
    """Numba advises against small grids, which is what test cases are made of.

    `catch_warnings` would silence other threads too, and then undo their changes to the filters.
    """
    filters: Any = warnings.filters
    entry = "ignore", re.compile(".*Grid size.*under-utilization"), _WarningInCase, None, 0
    filters.insert(0, entry)
    token = _in_case.set(True)
    try:
        yield
    finally:
        _in_case.reset(token)
        with contextlib.suppress(ValueError):
            filters.remove(entry)


@dataclass(frozen=True)
class NumbaLaunch:
    """A configured kernel, `k[grid, block]` or `k.forall(n)`, taken apart."""

    dispatcher: Any
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    # `forall(0)` launches nothing, whereas a grid of 0 is an error.
    is_skipped: bool = False
    # One of the emulator's.
    stream: int = 0

    @property
    def function(self) -> Any:
        return self.dispatcher.py_func

    @property
    def full_name(self) -> str:
        return f"{self.function.__module__}.{self.function.__name__}"


def most_threads(dispatcher: Any) -> int:
    """In a block. For a `forall` of a small kernel, the driver picks this many."""
    bounds = dispatcher.targetoptions.get("launch_bounds") or 1024
    return int(bounds[0] if isinstance(bounds, tuple | list) else bounds)


def _is_dispatcher_type(value: object, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("numba.cuda.dispatcher"), name, ()))


def is_unconfigured(kernel: object) -> bool:
    """Whether this is a `@cuda.jit` function with no grid and block yet."""
    return _is_dispatcher_type(kernel, "CUDADispatcher")


def launch_of(kernel: Any) -> NumbaLaunch | None:
    """The parts of a configured Numba kernel; None for any other callable."""
    if _is_dispatcher_type(kernel, "_LaunchConfiguration"):
        grid, block = tuple(kernel.griddim), tuple(kernel.blockdim)
        return NumbaLaunch(kernel.dispatcher, grid, block, kernel.sharedmem)
    if _is_dispatcher_type(kernel, "ForAll"):
        threads = kernel.thread_per_block or most_threads(kernel.dispatcher)
        blocks = -(-kernel.ntasks // threads)
        return NumbaLaunch(
            kernel.dispatcher, (blocks, 1, 1), (threads, 1, 1), kernel.sharedmem, not blocks
        )
    return None


def _configure(grid: Any, block: Any, shared_bytes: int, dispatcher: Any) -> Any:
    return dispatcher[grid, block, 0, shared_bytes]


def _for_all(tasks: int, threads: int, shared_bytes: int, dispatcher: Any) -> Any:
    return dispatcher.forall(tasks, threads, 0, shared_bytes)


def relauncher(kernel: Any) -> Any:
    """Configures a dispatcher as `kernel` is, less the stream, which belongs to this process."""
    if _is_dispatcher_type(kernel, "ForAll"):
        return functools.partial(_for_all, kernel.ntasks, kernel.thread_per_block, kernel.sharedmem)
    return functools.partial(_configure, kernel.griddim, kernel.blockdim, kernel.sharedmem)


def compile_for(dispatcher: Any, arguments: tuple[Any, ...]) -> None:
    """For the GPU, as a launch with these arguments would."""
    dispatcher.compile(tuple(map(dispatcher.typeof_pyval, arguments)))


def reduce_for_worker(value: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """How to pickle those of Numba's objects that would not arrive whole; None for others."""
    if launch_of(value):
        return relauncher(value), (value.dispatcher,)
    cuda: Any = sys.modules.get("numba.cuda")
    # An intrinsic imported by name would arrive as a copy, which the compilers do not know.
    if type(value).__name__ == "_Intrinsic" and getattr(cuda, vars(value)["_name"], None) is value:
        return getattr, (cuda, vars(value)["_name"])
    return None


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def compile_ptx(function: Any, argument_types: tuple[Any, ...], capability: tuple[int, int]) -> str:
    """A kernel's PTX, with or without a GPU."""
    from numba import cuda
    from numba.cuda import dispatcher

    finish_loading()
    # Device functions ask for the current device, whatever capability was given.
    device = SimpleNamespace(compute_capability=capability)
    with _replaced(dispatcher, "get_current_device", lambda: device):
        return str(cuda.compile_ptx(function, argument_types, cc=capability)[0])


def device_array_at(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, owner: object
) -> Any:
    """A Numba device array over memory that `owner` keeps alive.

    The public way, the CUDA Array Interface, cannot name bfloat16 or a record type.
    """
    from numba import cuda
    from numba.cuda.cudadrv import devicearray, driver

    size = driver.memory_size_from_info(shape, tuple(map(abs, strides)), dtype.itemsize)
    pointer = driver.binding.CUdeviceptr(address)
    memory = driver.MemoryPointer(cuda.current_context(), pointer, size, owner=owner)
    return devicearray.DeviceNDArray(shape, strides, dtype, gpu_data=memory)


def is_device_array(value: object) -> bool:
    module = sys.modules.get("numba.cuda.cudadrv.devicearray")
    return isinstance(value, getattr(module, "DeviceNDArrayBase", ()))


_watchers: list[list[NumbaLaunch | None]] = []
_watching = contextlib.ExitStack()
_watching_lock = threading.Lock()


def _watched(launch: Any) -> Any:
    def call(self: Any, *arguments: Any) -> Any:
        for seen in list(_watchers):
            seen.append(launch_of(self))
        return launch(self, *arguments)

    return call


@contextlib.contextmanager
def watching_launches() -> Iterator[list[NumbaLaunch | None]]:
    """Collects the Numba kernels that are launched on the GPU during the block.

    None stands for those that cannot be seen, of code that loads the target in the block.
    """
    seen: list[NumbaLaunch | None] = []
    owner = getattr(sys.modules.get("numba.cuda.dispatcher"), "_LaunchConfiguration", None)
    # Blocks in several threads share one patch, since they may end in any order.
    with _watching_lock:
        if owner is not None and not _watchers:
            _watching.enter_context(_replaced(owner, "__call__", _watched(owner.__call__)))
        _watchers.append(seen)
    try:
        yield seen
    finally:
        with _watching_lock:
            _watchers[:] = [other for other in _watchers if other is not seen]
            if not _watchers:
                _watching.close()
        if owner is None and is_loaded():
            seen.append(None)


def _is_named(error: BaseException, *names: str) -> bool:
    # Each target has its own copies of these classes.
    return any(base.__name__ in names for base in type(error).__mro__)


def is_compile_error(error: BaseException) -> bool:
    compilers: tuple[str, ...] = ("NvvmError", "NvrtcError", "LinkerError", "nvJitLinkError")
    # Triton's and CuPy's.
    compilers += ("CompilationError", "PTXASError", "CompileException")
    return _is_named(error, "NumbaError", "UnsupportedBytecodeError", *compilers)


def is_driver_error(error: BaseException) -> bool:
    return _is_named(error, "CudaDriverError", "CUDAError", "CUDADriverError", "OutOfResources")


def is_missing_driver_error(error: BaseException) -> bool:
    return _is_named(error, "CudaSupportError", "DynamicLibNotFoundError")
