"""Stand-ins for the device, its context, streams and events."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

from refcheck.emulator import streams
from refcheck.emulator.current import hosting_session
from refcheck.emulator.engine import limits
from refcheck.emulator.numba.arrays import Handle
from refcheck.emulator.numba.internals import COMPUTE_CAPABILITY
from refcheck.errors import UnsupportedError

_MEMORY_BYTES = 80 * 2**30


def _wait_for(what: streams.Stream | streams.StreamEvent | None = None) -> None:
    if session := hosting_session():
        session.order.synchronize(what)


class Stream:
    def __init__(self, handle: streams.Stream) -> None:
        self.handle = Handle(handle)

    def __int__(self) -> int:
        return int(self.handle)

    def __repr__(self) -> str:
        return "<simulated CUDA stream>"

    def synchronize(self) -> None:
        _wait_for(int(self))

    @contextlib.contextmanager
    def auto_synchronize(self) -> Iterator["Stream"]:
        yield self
        self.synchronize()

    def add_callback(self, callback: Callable[..., Any], arg: Any = None) -> None:
        hosting_session().order.call_back(int(self), lambda: callback(self, 0, arg), True)

    async def async_done(self) -> "Stream":
        self.synchronize()
        return self


class Event(streams.StreamEvent):
    def __init__(self, timing: bool = True) -> None:
        super().__init__()

    def record(self, stream: Any = 0) -> None:
        hosting_session().order.record(self, int(stream or 0))

    def query(self) -> bool:
        return not (session := hosting_session()) or session.order.query(self)

    def synchronize(self) -> None:
        _wait_for(self)

    def wait(self, stream: Any = 0) -> None:
        hosting_session().order.wait(int(stream or 0), self)

    def elapsed_time(self, evtend: "Event") -> float:
        """Milliseconds on the CPU, which say nothing about a GPU."""
        if self.seconds is None or evtend.seconds is None:
            raise RuntimeError("Both events must be recorded before they are timed.")
        return 1000 * (evtend.seconds - self.seconds)


class Device:
    id = 0
    name = "refcheck emulator"
    uuid = "GPU-00000000-0000-0000-0000-000000000000"
    compute_capability = COMPUTE_CAPABILITY
    COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = COMPUTE_CAPABILITY
    supports_float16 = supports_bfloat16 = supports_fp8 = True
    WARP_SIZE = 32
    COOPERATIVE_LAUNCH = 1
    MULTIPROCESSOR_COUNT = limits.MULTIPROCESSORS
    MAX_THREADS_PER_BLOCK = limits.MAX_THREADS
    MAX_THREADS_PER_MULTIPROCESSOR = limits.THREADS_PER_MULTIPROCESSOR
    MAX_THREADS_PER_MULTI_PROCESSOR = limits.THREADS_PER_MULTIPROCESSOR
    MAX_BLOCK_DIM_X, MAX_BLOCK_DIM_Y, MAX_BLOCK_DIM_Z = limits.MAX_BLOCK
    MAX_GRID_DIM_X, MAX_GRID_DIM_Y, MAX_GRID_DIM_Z = limits.MAX_GRID
    MAX_SHARED_MEMORY_PER_BLOCK = limits.PORTABLE_SHARED_BYTES
    MAX_REGISTERS_PER_BLOCK = 65536
    TOTAL_CONSTANT_MEMORY = limits.MAX_CONSTANT_BYTES

    def __enter__(self) -> None:
        """`with cuda.gpus[0]:` selects the only device there is."""

    def __exit__(self, *error: object) -> None:
        """And it stays selected."""

    def reset(self) -> None:
        """Memory is freed when its arrays are."""


class MemoryInfo(NamedTuple):
    free: int
    total: int


class Context:
    device = Device()
    deallocations: ClassVar[list[Any]] = []  # None is ever pending.

    def synchronize(self) -> None:
        _wait_for()

    def reset(self) -> None:
        """Memory is freed when its arrays are."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnsupportedError(f"The emulator's context has no {name}, which needs a GPU's driver.")

    def get_memory_info(self) -> MemoryInfo:
        return MemoryInfo(_MEMORY_BYTES, _MEMORY_BYTES)

    def create_stream(self) -> Stream:
        return Stream(streams.new_stream())

    def defer_cleanup(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class DeviceList(tuple[Device, ...]):
    current = Context.device


CONTEXT = Context()
GPUS = DeviceList([CONTEXT.device])
