"""`torch.cuda` for one H100. Work runs at once, so streams and events only give it an order."""

import contextlib
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from refcheck.emulator import streams
from refcheck.emulator.current import hosting_session
from refcheck.emulator.engine import limits
from refcheck.emulator.patching import Patch
from refcheck.emulator.pytorch import storages
from refcheck.emulator.pytorch.tensors import CUDA, type_of
from refcheck.emulator.stream_order import Order
from refcheck.errors import UnsupportedError

_MEMORY_BYTES = 80 * 2**30
_PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 (emulated)",
    major=9,
    minor=0,
    total_memory=_MEMORY_BYTES,
    multi_processor_count=limits.MULTIPROCESSORS,
    max_threads_per_multi_processor=limits.THREADS_PER_MULTIPROCESSOR,
    max_threads_per_block=limits.MAX_THREADS,
    regs_per_multiprocessor=2**16,
    shared_memory_per_block=limits.PORTABLE_SHARED_BYTES,
    shared_memory_per_block_optin=limits.MAX_SHARED_BYTES,
    shared_memory_per_multiprocessor=limits.MAX_SHARED_BYTES + 1024,
    L2_cache_size=50 * 2**20,
    warp_size=32,
    is_integrated=0,
    is_multi_gpu_board=0,
    uuid="00000000-0000-0000-0000-000000000000",
    gcnArchName="NVIDIA H100 (emulated)",
)


def _giving(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


_IDLE = Order(_giving(None), _giving(None))


def _order() -> Order:
    """Outside a session nothing is left to order."""
    session = hosting_session()
    return session.order if session else _IDLE


class Event(streams.StreamEvent):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def record(self, stream: "Stream | None" = None) -> None:
        _order().record(self, (stream or _current_stream()).cuda_stream)

    def wait(self, stream: "Stream | None" = None) -> None:
        _order().wait((stream or _current_stream()).cuda_stream, self)

    def synchronize(self) -> None:
        _order().synchronize(self)

    def query(self) -> bool:
        return _order().query(self)

    def elapsed_time(self, end_event: "Event") -> float:
        """The emulator's own milliseconds."""
        if self.seconds is None or end_event.seconds is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end_event.seconds - self.seconds)


class Stream(torch.Stream):
    """As on a GPU, a new one does not take turns with the default stream."""

    device, device_index, priority = CUDA, 0, 0

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """PyTorch's own type, which `record_stream` insists on."""
        return super().__new__(cls, stream_id=0, device_index=0, device_type=1)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.cuda_stream = streams.new_stream(is_blocking=False)
        self._outer: list[streams.Stream] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.cuda_stream == self.cuda_stream

    def __hash__(self) -> int:
        return self.cuda_stream

    def __enter__(self) -> "Stream":
        self._outer.append(streams.current_stream())
        streams.set_current_stream(self.cuda_stream)
        return self

    def __exit__(self, *error: object) -> None:
        streams.set_current_stream(self._outer.pop())

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        _order().synchronize(self.cuda_stream)

    def query(self) -> bool:
        return _order().query(self.cuda_stream)


def _stream_of(stream_ptr: streams.Stream, device: object = None) -> Stream:
    (stream := Stream()).cuda_stream = stream_ptr
    return stream


def _current_stream(device: object = None) -> Stream:
    return _stream_of(streams.current_stream())


def _set_stream(stream: Stream | None) -> None:
    if stream:
        streams.set_current_stream(stream.cuda_stream)


def _using(stream: Stream | None) -> contextlib.AbstractContextManager[object]:
    return stream or contextlib.nullcontext()


class _TensorType(type):
    """Of `torch.cuda.FloatTensor` and its like."""

    is_cuda = True

    def __call__(cls, *args: Any, device: object = None) -> Any:
        tensor = getattr(torch, cls.__name__)(*args).cuda()
        if all(isinstance(each, int | torch.Size) for each in args):
            storages.start_unwritten(tensor)
        return tensor

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and type_of(value) == f"torch.cuda.{cls.__name__}"


def _no_graphs(*args: Any, **kwargs: Any) -> None:
    raise UnsupportedError("the emulator does not capture PyTorch's CUDA graphs")


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


_TENSOR_TYPES = [name for name in vars(torch.cuda) if re.fullmatch(r"[A-Z]\w+Tensor", name)]
_NO_WORK = (
    *("init", "set_device", "empty_cache"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_accumulated_memory_stats"),
    *("ipc_collect", "set_per_process_memory_fraction", "set_sync_debug_mode", "_sleep"),
)
_COUNTERS = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
# By their names in `torch.cuda`.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_NO_WORK, _giving(None)),
    **dict.fromkeys(_COUNTERS, _giving(0)),
    **dict.fromkeys(("is_available", "is_bf16_supported", "is_tf32_supported"), _giving(True)),
    **dict.fromkeys(("manual_seed", "manual_seed_all"), _seed),
    **dict.fromkeys(("seed", "seed_all"), torch.default_generator.seed),
    "memory_summary": _giving(""),
    "is_initialized": _giving(True),
    "make_graphed_callables": _no_graphs,
    "device_count": _giving(1),
    "current_device": _giving(0),
    "get_device_name": _giving(_PROPERTIES.name),
    "get_device_capability": _giving((9, 0)),
    "get_device_properties": _giving(_PROPERTIES),
    "get_arch_list": lambda: ["sm_90"],
    "mem_get_info": _giving((_MEMORY_BYTES, _MEMORY_BYTES)),
    "is_current_stream_capturing": _giving(False),
    "stream": _using,
    "current_stream": _current_stream,
    "default_stream": lambda device=None: _stream_of(streams.DEFAULT_STREAM),
    "set_stream": _set_stream,
    "synchronize": lambda device=None: _order().synchronize(),
    "initial_seed": torch.initial_seed,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "get_rng_state_all": lambda: [torch.get_rng_state()],
    "set_rng_state_all": lambda new_states: torch.set_rng_state(*new_states),
    "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
}
CLASSES: dict[str, Callable[..., Any]] = {
    "Event": Event,
    "Stream": Stream,
    "ExternalStream": _stream_of,
    "StreamContext": _using,
    **dict.fromkeys(("CUDAGraph", "graph"), _no_graphs),
    **dict.fromkeys(("device", "device_of", "_DeviceGuard"), _giving(contextlib.nullcontext())),
}
# By their names in `torch.accelerator`.
ACCELERATOR: dict[str, Callable[..., Any]] = {
    **{name: FUNCTIONS[name] for name in ("is_available", "device_count", "synchronize")},
    **{name: FUNCTIONS[name] for name in ("current_stream", "set_stream")},
    "current_accelerator": _giving(torch.device("cuda")),
    "current_device_index": _giving(0),
}


def other_patches() -> Iterator[Patch]:
    """Those that PyTorch's own Python may see too."""
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        yield torch.cuda.nvtx, name, _giving(0)
    for name in ("start", "stop"):
        yield torch.cuda.profiler, name, _giving(None)
    for name in _TENSOR_TYPES:
        dtype = getattr(torch, name).dtype
        yield torch.cuda, name, _TensorType(name, (), {"dtype": dtype, "__module__": "torch.cuda"})
    # Every tensor's numbers come from the CPU's generator.
    yield torch.cuda, "default_generators", (torch.default_generator,)
    fork = torch.random.fork_rng
    yield torch.random, "fork_rng", lambda devices=None, *args, **kwargs: fork([], *args, **kwargs)
