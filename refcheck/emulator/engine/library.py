"""The runtime and the arithmetic handlers as machine code."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from refcheck.compiling import cached_object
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
    predecessor.note_unfinished,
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


class Runtime(NamedTuple):
    addresses: dict[Callable[..., Any], int]
    resume: Callable[[int], int]
    dispose: Callable[[int], int]
    overlap: Callable[[int, int], int]
    note_unfinished: Callable[[int, int, int, int], int]


# Code is never unloaded. Two threads may both compile the same, and then both copies stay.
_loaded: list[NativeCode] = []
_runtimes: list[Runtime] = []


def _compile_runtime() -> bytes:
    unit = Unit(exported=_EXPORTED)
    for function in _EXPORTED:
        unit.define(function)
    return object_code([str(unit)], map(symbol_of, _EXPORTED))


def runtime() -> Runtime:
    if not _runtimes:
        emulator = Path(__file__).parents[1]
        patterns = "engine/**/*.py", "native/*.py", "tensor_maps.py"
        sources = sorted(path for pattern in patterns for path in emulator.glob(pattern))
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
        code = NativeCode(cached_object((digest, processor()), _compile_runtime))
        _loaded.append(code)
        _runtimes.append(
            Runtime(
                {function: code.address(symbol_of(function)) for function in _EXPORTED},
                code.function(symbol_of(scheduler.resume), 1),
                code.function(symbol_of(scheduler.dispose), 1),
                code.function(symbol_of(heap.overlap), 2),
                code.function(symbol_of(predecessor.note_unfinished), 4),
            )
        )
    return _runtimes[0]


def load_handlers(handlers: Iterable[Lanewise]) -> None:
    """Each is compiled once in a process, whichever kernels use it."""
    if missing := {handler.symbol: handler for handler in handlers if not handler.address}:
        text = "\n".join(handler.definition for handler in missing.values())
        code = NativeCode(cached_object((text, processor()), lambda: object_code([text], missing)))
        _loaded.append(code)
        for symbol, handler in missing.items():
            handler.address = code.address(symbol)
