"""The CUDA driver calls that refcheck makes, on the primary context that all frameworks share."""

import contextlib
import ctypes
import sys
import threading
import weakref
from collections.abc import Iterator
from functools import cache
from typing import Any

from refcheck.errors import UnsupportedError
from refcheck.gpu.numba_target import has_numba_cuda

INSTALL_HINT = "install refcheck with its extra 'cuda'"


class DriverError(RuntimeError):
    """A driver call failed. `name` is the driver's, such as CUDA_ERROR_ILLEGAL_ADDRESS."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.name = name


@cache
def api() -> Any:
    from cuda.bindings import driver

    return driver


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which comes after its status."""
    if result[0]:
        raise DriverError(result[0].name)
    return result[1] if len(result) > 1 else None


@cache
def why_no_gpu() -> str | None:
    """What keeps refcheck from a GPU on this machine; None when nothing does."""
    if not has_numba_cuda():
        return f"numba-cuda is not installed ({INSTALL_HINT})"
    try:
        checked(api().cuInit(0))
        found = checked(api().cuDeviceGetCount())
    except DriverError as error:
        return f"the CUDA driver has no usable device ({error})"
    except (ImportError, OSError, RuntimeError):
        return "no CUDA driver was found"
    return None if found else "the CUDA driver has no device"


def require_gpu(wanted_by: str) -> None:
    if reason := why_no_gpu():
        raise UnsupportedError(f"{wanted_by} needs a GPU, but {reason}")


@cache
def name_of_device(ordinal: int) -> str:
    return str(checked(api().cuDeviceGetName(256, ordinal)).partition(b"\0")[0].decode().strip())


def current_device() -> int:
    status, device = api().cuCtxGetDevice()
    return 0 if status else int(device)


def device_in_use() -> int | None:
    """The device of this thread's context, if it has one. This never starts the driver."""
    if "cuda.bindings.driver" not in sys.modules:
        return None
    try:
        status, device = api().cuCtxGetDevice()
    except (OSError, RuntimeError):
        return None
    return None if status else int(device)


@contextlib.contextmanager
def explaining_errors() -> Iterator[None]:
    """A driver error in refcheck's own work is no fault of the kernel in hand."""
    try:
        yield
    except DriverError as error:
        if error.name == "CUDA_ERROR_OUT_OF_MEMORY":
            raise MemoryError("the GPU has no room for refcheck's own work") from error
        raise UnsupportedError(
            f"the GPU refused refcheck's own work with {error}. An earlier fault has probably "
            "ruined this process's CUDA context, and only a new process gets a new one: restart "
            "Python, and check kernels that may fault with isolate=True"
        ) from error


def device_of(address: int) -> int:
    """The ordinal of the device that holds an address."""
    if not address:
        return current_device()
    ordinal = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(checked(api().cuPointerGetAttribute(ordinal, address)))


def wait() -> None:
    """Wait for every stream of the current context."""
    checked(api().cuCtxSynchronize())


def wait_for_stream(stream: int) -> None:
    """Wait for a stream as the CUDA Array Interface names it. It may be of any context."""
    # Up to 2 they are the default streams of the current context, and a thread may have none.
    if stream > 2 or device_in_use() is not None:
        checked(api().cuStreamSynchronize(api().CUstream(stream)))


class PrimaryContext:
    """A device's primary context. `with` makes it current and holds its lock."""

    def __init__(self, ordinal: int, handle: Any, identity: int) -> None:
        self.ordinal = ordinal
        self.identity = identity
        self._handle = handle
        self._lock = threading.RLock()
        # Loaded kernels and workspaces, which die with the context.
        self.resources: dict[Any, Any] = {}
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self.cache_bytes = self._attribute("L2_CACHE_SIZE")
        self.capability = (
            self._attribute("COMPUTE_CAPABILITY_MAJOR"),
            self._attribute("COMPUTE_CAPABILITY_MINOR"),
        )

    def _attribute(self, name: str) -> int:
        attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(api().cuDeviceGetAttribute(attribute, self.ordinal)))

    def __enter__(self) -> "PrimaryContext":
        checked(api().cuCtxPushCurrent(self._handle))
        self._lock.acquire()
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
        api().cuCtxPopCurrent()

    def synchronize(self) -> None:
        with self:
            wait()

    def is_alive(self) -> bool:
        status, identity = api().cuCtxGetId(self._handle)
        return not status and int(identity) == self.identity

    def release(self, function: Any, *arguments: Any) -> None:
        """Free something, unless `cuda.close()` already did and the address has a new owner."""
        if self.is_alive() and not api().cuCtxPushCurrent(self._handle)[0]:
            function(*arguments)
            api().cuCtxPopCurrent()


_contexts: dict[int, PrimaryContext] = {}


def context(ordinal: int) -> PrimaryContext:
    known = _contexts.get(ordinal)
    if known is not None and known.is_alive():
        return known
    require_gpu("an array in GPU memory")
    handle = checked(api().cuDevicePrimaryCtxRetain(ordinal))
    _contexts[ordinal] = PrimaryContext(ordinal, handle, int(checked(api().cuCtxGetId(handle))))
    return _contexts[ordinal]


@contextlib.contextmanager
def running_out_of_memory(size: int) -> Iterator[None]:
    try:
        yield
    except DriverError as error:
        if error.name != "CUDA_ERROR_OUT_OF_MEMORY":
            raise
        raise MemoryError(f"the GPU has no room for another {size:,} bytes") from None


class DeviceMemory:
    """Device memory, freed with its last reference."""

    def __init__(self, ordinal: int, size: int) -> None:
        with context(ordinal) as owner, running_out_of_memory(size):
            self.address = int(checked(api().cuMemAlloc(max(size, 1))))
        weakref.finalize(self, owner.release, api().cuMemFree, self.address).atexit = False


def pinned_bytes(size: int) -> Any:
    """Host memory that kernels of the current context can write. It lasts as long as that does."""
    address = int(checked(api().cuMemHostAlloc(size, api().CU_MEMHOSTALLOC_DEVICEMAP)))
    return (ctypes.c_char * size).from_address(address)


def copy_bytes(ordinal: int, target: int, source: int, size: int) -> None:
    """Copy between any two addresses, after all pending work on any stream, and wait."""
    if size:
        with context(ordinal):
            wait()
            checked(api().cuMemcpy(target, source, size))
            wait()
