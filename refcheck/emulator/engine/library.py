"""The runtime and the arithmetic handlers as machine code.

Optimising the runtime takes longer than a small kernel runs. So unless the cache has that build,
launches start on a baseline one, and move over once they have run for a while.
"""

import ctypes
import hashlib
import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from refcheck.compiling import cached_object, stored_object
from refcheck.emulator.engine.lanes import Lanewise
from refcheck.emulator.engine.runtime import (
    asynchronous,
    barriers,
    bulk_copies,
    clusters,
    collectives,
    control,
    language,
    loads,
    mbarriers,
    scheduler,
    stores,
    tensor_cores,
    warpgroups,
)
from refcheck.emulator.engine.sanitizer import clocks, heap, predecessor
from refcheck.emulator.native.emitter import Unit, symbol_of
from refcheck.emulator.native.jit import NativeCode, object_code, processor

_EXPORTED: tuple[Callable[..., Any], ...] = (
    asynchronous.commit_group,
    asynchronous.copy_to_shared,
    asynchronous.wait_for_groups,
    barriers.barrier,
    barriers.exit_,
    bulk_copies.acquire_map,
    bulk_copies.bulk_copy,
    bulk_copies.commit_group,
    bulk_copies.wait_for_groups,
    clocks.fence,
    clocks.new_epoch,
    clocks.proxy_fence,
    clusters.arrive,
    clusters.try_wait,
    collectives.collective,
    control.active_mask,
    control.branch,
    control.call,
    control.come_back,
    control.count,
    control.enter,
    control.latch,
    control.leave,
    control.read_clock,
    control.service,
    control.sleep,
    control.switch,
    control.trap,
    control.unassigned,
    language.mathematics,
    language.note_return,
    language.odd_index,
    language.outside_axis,
    language.raise_,
    language.undefined,
    mbarriers.after_test,
    mbarriers.arrive,
    predecessor.gather_releases,
    predecessor.mark_released,
    predecessor.note_unfinished,
    predecessor.trigger,
    predecessor.wait,
    stores.atomic,
    loads.load,
    loads.load_shared_words,
    stores.store,
    tensor_cores.dot_products,
    warpgroups.check_owner,
    warpgroups.commit_group,
    warpgroups.fence,
    warpgroups.multiply,
    warpgroups.try_resize,
    warpgroups.try_wait,
    heap.overlap,
    scheduler.dispose,
    scheduler.resume,
)

_BASELINE_SECONDS = 0.25
# Code is never unloaded. Two threads may both compile the same, and then both copies stay.
_loaded: list[NativeCode] = []
_runtimes: dict[bool, "Runtime"] = {}


class Runtime:
    """One build. All work on the same state, so a launch may pass from one to another."""

    def __init__(self, is_optimised: bool) -> None:
        def build() -> bytes:
            unit = Unit(exported=_EXPORTED)
            for function in _EXPORTED:
                unit.define(function)
            return object_code(str(unit), map(symbol_of, _EXPORTED), is_optimised)

        self._code = NativeCode(cached_object(_key(is_optimised), build))
        _loaded.append(self._code)
        self.addresses = {each: self._code.address(symbol_of(each)) for each in _EXPORTED}
        self.seconds = 0.0

    def call(self, function: Callable[..., Any], *words: int) -> int:
        """It releases the GIL."""
        kind, start = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(words))), time.thread_time()
        result = kind(self.addresses[function])(*words)
        self.seconds += time.thread_time() - start
        return int(result)


@cache
def _key(is_optimised: bool) -> tuple[object, ...]:
    emulator = Path(__file__).parents[1]
    patterns = "engine/**/*.py", "native/*.py", "tensor_maps.py"
    sources = sorted(path for pattern in patterns for path in emulator.glob(pattern))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return digest, processor(), is_optimised


def optimised_runtime() -> Runtime:
    """For where a launch is timed. From then on it is the only one."""
    return _runtimes.get(True) or _runtimes.setdefault(True, Runtime(is_optimised=True))


def runtime() -> Runtime:
    if not _runtimes and stored_object(_key(True)) is None:
        _runtimes.setdefault(False, Runtime(is_optimised=False))
    baseline = None if True in _runtimes else _runtimes.get(False)
    return baseline if baseline and baseline.seconds < _BASELINE_SECONDS else optimised_runtime()


def load_handlers(handlers: Iterable[Lanewise]) -> None:
    """Each is compiled once in a process, whichever kernels use it."""
    if missing := {handler.symbol: handler for handler in handlers if not handler.address}:
        text = "\n".join(handler.definition for handler in missing.values())
        code = NativeCode(cached_object((text, processor()), lambda: object_code(text, missing)))
        _loaded.append(code)
        for symbol, handler in missing.items():
            handler.address = code.address(symbol)
