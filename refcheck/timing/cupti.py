"""The start and end of each kernel, copy and fill on a GPU, from NVIDIA's tracing library."""

import contextlib
import ctypes
import struct
import sys
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

_COPY, _FILL, _KERNEL, _PEER_COPY = 1, 2, 10, 22
_KINDS = (_COPY, _FILL, _KERNEL, _PEER_COPY)
# Every version of these four records starts with the kind, a copy's direction, and the two times.
_RECORD = struct.Struct("<IB11xQQ")
_TO_OR_FROM_HOST = (1, 2, 3, 4, 9)
_FORCED = 1
_BUFFER_BYTES = 2**18

_Address, _Size = ctypes.c_void_p, ctypes.c_size_t
_Request = ctypes.CFUNCTYPE(None, *map(ctypes.POINTER, (_Address, _Size, _Size)))
_Delivery = ctypes.CFUNCTYPE(None, _Address, ctypes.c_uint32, _Address, _Size, _Size)


class TracingError(RuntimeError):
    """CUPTI is missing, busy or broken here."""


class Activity(NamedTuple):
    # In CUPTI's ticks, which are nanoseconds unless another profiler has changed its clock.
    start: int
    end: int
    is_host_copy: bool


class Tracer:
    """There is one in a process, and it stays, since CUPTI keeps its callbacks."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._lock = threading.RLock()
        self._lent: dict[int, Any] = {}
        self._activities: list[Activity] = []
        self._callbacks = _Request(self._lend), _Delivery(self._receive)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise TracingError(f"{name} gave error {status}")

    def _lend(self, address: Any, size: Any, most_records: Any) -> None:
        buffer = (ctypes.c_uint64 * (_BUFFER_BYTES // 8))()
        self._lent[ctypes.addressof(buffer)] = buffer
        address[0], size[0], most_records[0] = ctypes.addressof(buffer), _BUFFER_BYTES, 0

    def _receive(self, context: int, stream: int, address: int, size: int, used: int) -> None:
        record, advance = _Address(), self._library.cuptiActivityGetNextRecord
        while used and not advance(_Address(address), _Size(used), ctypes.byref(record)):
            kind, direction, start, end = _RECORD.unpack(ctypes.string_at(record, _RECORD.size))
            if kind in _KINDS:
                is_host_copy = kind == _COPY and direction in _TO_OR_FROM_HOST
                self._activities.append(Activity(start, end, is_host_copy))
        self._lent.pop(address, None)

    def take(self) -> list[Activity]:
        """All since the last time. The device must be idle."""
        self._call("cuptiActivityFlushAll", _FORCED)
        taken, self._activities = self._activities, []
        dropped = _Size()
        self._call("cuptiActivityGetNumDroppedRecords", None, 0, ctypes.byref(dropped))
        if dropped.value or not all(0 < activity.start <= activity.end for activity in taken):
            raise TracingError("CUPTI lost the times of some work")
        return taken

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        torch = sys.modules.get("torch")
        if torch is not None and torch.autograd._profiler_enabled():
            raise TracingError("PyTorch's profiler is using CUPTI")
        with self._lock, contextlib.ExitStack() as enabled:
            self._call("cuptiActivityRegisterCallbacks", *self._callbacks)
            enabled.callback(self._library.cuptiActivityFlushAll, _FORCED)
            for kind in _KINDS:
                self._call("cuptiActivityEnable", kind)
                enabled.callback(self._library.cuptiActivityDisable, kind)
            yield


@cache
def tracer() -> Tracer:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return Tracer(ctypes.CDLL(load_nvidia_dynamic_lib("cupti").abs_path))
    except (ImportError, OSError, RuntimeError, ValueError):
        raise TracingError("CUPTI is not installed") from None
