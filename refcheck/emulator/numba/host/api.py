"""What the functions of `numba.cuda` do while a session is hosting."""

import contextlib
import mmap
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from refcheck.emulator.current import hosting_session
from refcheck.emulator.numba.arrays import (
    GpuData,
    SimulatedArray,
    allocate,
    as_numpy,
    host_array_of,
    poison,
    tensor_memory,
    transfer,
)
from refcheck.emulator.numba.host.devices import CONTEXT, GPUS, Device, Event, Stream
from refcheck.emulator.page_watch import THIS_PROCESS, Pinned
from refcheck.errors import UnsupportedError


class MappedArray(np.ndarray):
    """Memory that the host and the device both use in place."""

    def copy_to_host(self, ary: np.ndarray | None = None, stream: Any = 0) -> np.ndarray:
        return SimulatedArray(np.asarray(self)).copy_to_host(ary, stream)

    def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
        SimulatedArray(np.asarray(self)).copy_to_device(ary, stream)


def warn_if_scattered(array: np.ndarray) -> None:
    core = array[tuple(0 if step == 0 and array.size else slice(None) for step in array.strides)]
    if not (core.flags.c_contiguous or core.flags.f_contiguous):
        hosting_session().warn(
            "scattered",
            "The host code sends a NumPy array that is not contiguous to the device. "
            "On a GPU, Numba refuses that: use np.ascontiguousarray first.",
        )


def _order_of(array: Any) -> str:
    return "F" if array.flags["F_CONTIGUOUS"] and not array.flags["C_CONTIGUOUS"] else "C"


def to_device(obj: Any, stream: Any = 0, copy: bool = True, to: Any = None) -> Any:
    if to is not None:
        if copy:
            to.copy_to_device(obj, stream)
        return to
    if host_array_of(obj) is not None or tensor_memory(obj) is not None:
        return as_cuda_array(obj)
    source = as_numpy(obj)
    warn_if_scattered(source)
    target = allocate(source.shape, source.dtype, order=_order_of(source), like=source)
    if copy:
        transfer(target, source, stream, source)
    return SimulatedArray(target, stream)


def device_array(
    shape: Any, dtype: Any = np.float64, strides: Any = None, order: str = "C", stream: Any = 0
) -> SimulatedArray:
    return SimulatedArray(allocate(shape, dtype, strides, order), stream)


def _strides_like(array: Any) -> tuple[int, ...]:
    """Contiguous, with the axes in the order of the array's own strides."""
    axes = range(array.ndim)[:: 1 if _order_of(array) == "F" else -1]
    is_dense = array.flags["C_CONTIGUOUS"] or array.flags["F_CONTIGUOUS"]
    strides, step = [0] * array.ndim, array.dtype.itemsize
    for axis in axes if is_dense else sorted(range(array.ndim), key=array.strides.__getitem__):
        strides[axis], step = step, step * array.shape[axis]
    return tuple(strides)


def device_array_like(ary: Any, stream: Any = 0) -> SimulatedArray:
    return device_array(ary.shape, ary.dtype, _strides_like(ary), stream=stream)


def new_device_array(
    kind: type, shape: Any, strides: Any, dtype: Any, stream: Any = 0, gpu_data: Any = None
) -> SimulatedArray:
    """Numba's own helpers make a `DeviceNDArray` directly, some over another one's memory."""
    if gpu_data is None:
        return device_array(shape, dtype, strides, stream=stream)
    if not isinstance(gpu_data, GpuData):
        raise UnsupportedError("The emulator cannot make a device array over a GPU's memory.")
    start = np.lib.stride_tricks.as_strided(gpu_data.array, (1,), (gpu_data.array.itemsize,))
    view = np.lib.stride_tricks.as_strided(
        start.view(dtype), np.atleast_1d(shape).tolist(), strides
    )
    return SimulatedArray(view, stream)


def broadcasting(numbas_own: Callable[..., Any]) -> Callable[..., SimulatedArray]:
    """For a ufunc's device array. Numba compares axes from the left, where NumPy adds them."""

    def broadcast(mechanism: Any, ary: SimulatedArray, shape: tuple[int, ...]) -> SimulatedArray:
        view = np.broadcast_to(ary.host_array, shape)
        if not np.array_equal(view, numbas_own(mechanism, ary, shape).host_array, equal_nan=True):
            hosting_session().warn(
                "broadcast",
                f"A ufunc broadcasts a device array from {ary.shape} to {shape}. On a GPU this "
                "version of Numba gets that wrong: give the array its leading axes first.",
            )
        return SimulatedArray(view, ary.stream)

    return broadcast


def _pin(array: np.ndarray, owns_pages: bool = False) -> Callable[[], None]:
    """Of an array that the session knows. Returns what undoes it."""
    session, (start, end) = hosting_session(), byte_bounds(array)
    pinned = Pinned(session.memory.span_of(array), start, end, THIS_PROCESS, start, owns_pages)
    session.order.pin(pinned)
    order = weakref.ref(session.order)
    return lambda: alive.unpin(pinned) if (alive := order()) else None


@contextlib.contextmanager
def pinned(*arrays: np.ndarray) -> Iterator[None]:
    session = hosting_session()
    with contextlib.ExitStack() as undo:
        for array in (array for array in arrays if array.size):
            if session.memory.span_of(array) is None:
                undo.callback(session.memory.forget, session.memory.add(None, array, True).start)
            undo.callback(_pin(array))
        # So does the driver, before it lets the pages go.
        undo.callback(session.order.synchronize)
        yield


def pinned_array(
    shape: Any, dtype: Any = np.float64, strides: Any = None, order: Any = "C"
) -> np.ndarray:
    model = np.empty(shape, dtype, order)
    pages = mmap.mmap(-1, max(model.nbytes, 1), access=mmap.ACCESS_COPY)
    array = np.ndarray(model.shape, model.dtype, pages, order=order)  # type: ignore[arg-type]
    poison(array)
    # The host writes it unseen, so an element counts as unwritten for as long as it holds poison.
    hosting_session().memory.add_while_alive(None, array, written=False, watch=True)
    if array.size:
        weakref.finalize(array, _pin(array, owns_pages=True)).atexit = False
    return array if strides is None else np.lib.stride_tricks.as_strided(array, strides=strides)


def pinned_array_like(ary: Any) -> np.ndarray:
    return pinned_array(ary.shape, ary.dtype, _strides_like(ary))


def mapped_array(
    shape: Any, dtype: Any = np.float64, strides: Any = None, order: str = "C", *_: Any, **__: Any
) -> MappedArray:
    return pinned_array(shape, dtype, strides, order).view(MappedArray)


def mapped_array_like(ary: Any, *_: Any, **__: Any) -> MappedArray:
    return pinned_array_like(ary).view(MappedArray)


@contextlib.contextmanager
def mapped(*arrays: np.ndarray, stream: Any = 0) -> Iterator[Any]:
    views = [SimulatedArray(array, stream) for array in arrays]
    with pinned(*arrays):
        yield views[0] if len(views) == 1 else views


def is_cuda_array(obj: Any) -> bool:
    return host_array_of(obj) is not None or hasattr(obj, "__cuda_array_interface__")


def as_cuda_array(obj: Any, sync: bool = True) -> SimulatedArray:
    if isinstance(obj, SimulatedArray):
        return obj
    if (memory := tensor_memory(obj)) is not None:
        return SimulatedArray(memory)
    as_numpy(obj)  # Real GPU memory has its own message.
    raise TypeError("*obj* doesn't implement the cuda array interface.")


def select_device(device_id: int = 0) -> Device:
    return GPUS[device_id]


def detect() -> bool:
    print(f"Found 1 simulated CUDA device: {CONTEXT.device.name}")
    return True


def _nothing(*arguments: Any, **options: Any) -> None:
    """There is nothing to free or to profile."""


def _no_context(*arguments: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


_OWN = (
    *(to_device, device_array, device_array_like, pinned_array, pinned_array_like, mapped),
    pinned,
    *(mapped_array, mapped_array_like, is_cuda_array, as_cuda_array, select_device, detect),
)
_TRUE = ("is_available", "is_supported_version", "is_bfloat16_supported")

REPLACEMENTS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _OWN},
    "stream": CONTEXT.create_stream,
    "default_stream": lambda: Stream(0),
    "legacy_default_stream": lambda: Stream(1),
    "per_thread_default_stream": lambda: Stream(2),
    "external_stream": Stream,
    **dict.fromkeys(("synchronize", "close"), CONTEXT.synchronize),
    **dict.fromkeys(_TRUE, lambda: True),
    **dict.fromkeys(("cuda_error", "profile_start", "profile_stop"), _nothing),
    **dict.fromkeys(("defer_cleanup", "profiling"), _no_context),
    "managed_array": mapped_array,
    "event": Event,
    "event_elapsed_time": lambda evtstart, evtend: evtstart.elapsed_time(evtend),
    "get_current_device": lambda: CONTEXT.device,
    "current_context": lambda devnum=None: CONTEXT,
    "list_devices": lambda: GPUS,
    "is_fp8_supported": lambda: CONTEXT.device.supports_fp8,
}
