"""`torch.cuda` for one H100. Launches run at once, so streams and events have nothing to do."""

import contextlib
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from refcheck.emulator.engine import limits
from refcheck.emulator.pytorch.tensors import CUDA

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
    gcnArchName="NVIDIA H100 (emulated)",
)


def _giving(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = 0.0

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        """The emulator's own milliseconds."""
        return 1000 * (end_event._time - self._time)

    wait = synchronize = _giving(None)
    query = _giving(True)


class Stream(contextlib.nullcontext[Any]):
    cuda_stream, device, device_index, priority = 0, CUDA, 0, 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record()
        return event

    wait_event = wait_stream = synchronize = _giving(None)
    query = _giving(True)


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


_DEFAULT_STREAM = Stream()
_NO_WORK = (
    *("init", "synchronize", "set_device", "set_stream", "empty_cache"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated"),
)
_COUNTERS = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
# By their names in `torch.cuda`.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_NO_WORK, _giving(None)),
    **dict.fromkeys(_COUNTERS, _giving(0)),
    **dict.fromkeys(("is_available", "is_bf16_supported", "is_tf32_supported"), _giving(True)),
    **dict.fromkeys(("current_stream", "default_stream"), _giving(_DEFAULT_STREAM)),
    **dict.fromkeys(("manual_seed", "manual_seed_all"), _seed),
    "device_count": _giving(1),
    "current_device": _giving(0),
    "get_device_name": _giving(_PROPERTIES.name),
    "get_device_capability": _giving((9, 0)),
    "get_device_properties": _giving(_PROPERTIES),
    "get_arch_list": lambda: ["sm_90"],
    "mem_get_info": _giving((_MEMORY_BYTES, _MEMORY_BYTES)),
    "is_current_stream_capturing": _giving(False),
    "stream": _giving(contextlib.nullcontext()),
    "initial_seed": torch.initial_seed,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
}
CLASSES: dict[str, Callable[..., Any]] = {
    "Event": Event,
    "Stream": Stream,
    **dict.fromkeys(("device", "device_of", "_DeviceGuard"), _giving(contextlib.nullcontext())),
}
