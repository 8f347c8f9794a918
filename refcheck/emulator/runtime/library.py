"""The runtime as machine code."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from refcheck.emulator.native.emitter import Unit, symbol_of
from refcheck.emulator.native.jit import NativeCode, object_code
from refcheck.emulator.runtime import accesses, fibers, order, regions, scheduler

# What kernels and Python call, and where fibers start.
ENTRIES: tuple[Callable[..., Any], ...] = (
    accesses.read,
    accesses.write,
    accesses.atomic,
    accesses.copy_bytes,
    regions.odd_index,
    regions.require_alignment,
    regions.declare_local,
    order.fence,
    scheduler.end_turn,
    scheduler.sleep,
    scheduler.meet_warp,
    scheduler.meet_block,
    scheduler.meet_grid,
    scheduler.show,
    scheduler.check_stack,
    scheduler.run_threads,
    scheduler.run_grid,
    scheduler.resume,
    fibers.deallocate_all,
)


class Runtime(NamedTuple):
    code: NativeCode
    resume: Callable[[], int]
    deallocate_all: Callable[[], int]


_compiled: list[Runtime] = []


def runtime() -> Runtime:
    # Two threads may both compile it. Both copies are kept, since kernels may link to either.
    if not _compiled:
        _compiled.append(_compile())
    return _compiled[0]


@contextlib.contextmanager
def compiled_meanwhile() -> Iterator[None]:
    """LLVM needs no GIL, so the runtime compiles while Numba's front end is loading."""
    if _compiled:
        yield
        return
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(runtime)
        yield
        compiling.result()


def _compile() -> Runtime:
    unit = Unit(exported=ENTRIES)
    unit.add(symbol_of(fibers.switch), fibers.switch_definition())
    for function in ENTRIES:
        unit.define(function)
    symbols = [symbol_of(function) for function in ENTRIES]
    code = NativeCode(object_code([str(unit)], [*symbols, symbol_of(fibers.switch)]))
    for symbol in symbols:
        llvm.add_symbol(symbol, code.address(symbol))
    return Runtime(
        code,
        code.function(symbol_of(scheduler.resume)),
        code.function(symbol_of(fibers.deallocate_all)),
    )
