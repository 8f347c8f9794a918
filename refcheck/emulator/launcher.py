"""Sets up the simulated GPU for one launch, runs it, and reads back its faults."""

import ctypes
import math
import os
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from refcheck.emulator.compiler.layout import ACTIONS, size_of
from refcheck.emulator.compiler.program import Program
from refcheck.emulator.engine.limits import resident_blocks
from refcheck.emulator.memory import Span
from refcheck.emulator.native.dialect import WORD, Array
from refcheck.emulator.runtime import state
from refcheck.emulator.runtime.clocks import LEVEL_BITS
from refcheck.emulator.runtime.library import runtime
from refcheck.emulator.runtime.order import KEY_BITS
from refcheck.emulator.runtime.state import Fiber, Machine, Region, machine
from refcheck.errors import UnsupportedError
from refcheck.gpu.numba_target import Launch

# A fault can make a loop endless, so a launch that has failed is not waited for much longer.
PATIENCE_SECONDS = 5.0
# There is one simulated GPU in a process.
_in_use = threading.RLock()
_CONVERSION = re.compile(r"%(%|s|f|lld|llu)")


def _unlock_after_fork() -> None:
    global _in_use
    _in_use = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)


@dataclass(frozen=True)
class FaultRecord:
    """A copy of the runtime's record, which has the same fields."""

    kind: int
    site: int
    other_site: int
    key: int
    count: int
    who: int
    other_who: int
    offset: int
    root: int
    other_root: int
    other_passed: int
    indexes: tuple[int, ...]
    lengths: tuple[int, ...]


@dataclass(frozen=True)
class LaunchResult:
    faults: list[FaultRecord]
    abandoned: bool


def three(shape: tuple[int, ...]) -> tuple[int, int, int]:
    x, y, z = (*map(int, shape), 1, 1)[:3]
    return x, y, z


def run(
    program: Program,
    launch: Launch,
    arguments: bytes,
    spans: list[Span],
    has_failed: Callable[[list[FaultRecord]], bool],
) -> LaunchResult:
    """A fault in `spans[n]` has the key `n + 1`; constant arrays follow."""
    native = runtime()
    with _in_use:
        held = _set_up(program, launch, arguments, spans)
        try:
            reason = _run_to_end(native.resume, has_failed)
            faults = _faults()
        finally:
            native.deallocate_all()
            del held
    if reason == state.OUT_OF_MEMORY:
        raise UnsupportedError("The emulator ran out of memory. Check a smaller problem.")
    if reason == state.OUT_OF_TIME:
        raise UnsupportedError(
            "The launch has more blocks and barriers than the emulator can tell apart. "
            "Check a smaller problem."
        )
    return LaunchResult(faults, abandoned=reason == state.ABANDONED)


def _run_to_end(resume: Callable[[], int], has_failed: Callable[[list[FaultRecord]], bool]) -> int:
    """The native code comes back every few milliseconds, so Ctrl-C is raised from here."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (reason := resume()) in (state.BREATHING, state.PRINTING):
        if reason == state.PRINTING:
            print(_formatted(machine.print_format, machine.print_values), end="")
        if time.monotonic() > deadline:
            if has_failed(_faults()):
                return state.ABANDONED
            deadline = time.monotonic() + PATIENCE_SECONDS
    return reason


def _words(values: list[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


def _set_up(program: Program, launch: Launch, arguments: bytes, spans: list[Span]) -> list[Any]:
    """Returns the objects whose memory the native code will use."""
    layout = program.layout
    ctypes.memset(machine.address, 0, Machine.BYTES)
    words = ctypes.create_string_buffer(arguments)
    machine.kernel, machine.arguments = program.entry, ctypes.addressof(words)
    machine.grid_x, machine.grid_y, machine.grid_z = three(launch.grid)
    machine.block_x, machine.block_y, machine.block_z = three(launch.block)
    machine.blocks = blocks = math.prod(three(launch.grid))
    machine.block_size = threads = math.prod(three(launch.block))
    machine.dynamic_bytes = dynamic = int(launch.shared_bytes)
    machine.resident_limit = resident_blocks(threads, layout.static_shared_bytes + dynamic)
    sizes = _words([size_of(first) if first.shape else dynamic for first, *_ in layout.shared])
    machine.shared_count, machine.shared_sizes = len(sizes), Array.at(ctypes.addressof(sizes))
    machine.local_bytes = layout.local_bytes
    machine.sites = len(layout.places) * ACTIONS
    identity_bits = state.THREAD_BITS + (blocks - 1).bit_length()
    if identity_bits + 2 > state.SITE_SHIFT:
        raise UnsupportedError(f"The emulator cannot run {blocks} blocks. Use a smaller grid.")
    machine.tick = 1 << identity_bits
    machine.clock_levels = (identity_bits + KEY_BITS - 1) // LEVEL_BITS
    regions = _regions(program, spans)
    machine.regions = Array.at(ctypes.addressof(regions))
    machine.region_count = len(regions) * WORD // Region.BYTES
    machine.host, machine.paused = fibers = Fiber.new(), Fiber.new()
    return [words, sizes, regions, fibers]


def _regions(program: Program, spans: list[Span]) -> Any:
    constants = [(array.ctypes.data, array.nbytes) for _, array in program.layout.constants]
    bounds = [(span.start, span.end - span.start) for span in spans] + constants + program.literals
    memory = _words([0] * (len(bounds) * Region.BYTES // WORD))
    for number, (start, size) in enumerate(bounds):
        region = Region.at(ctypes.addressof(memory) + number * Region.BYTES)
        region.start, region.size, region.key = start, size, number + 1
        region.constant = number >= len(spans)
        if number < len(spans):
            marks, original = spans[number].marks, spans[number].original
            region.marks = 0 if marks is None else marks.ctypes.data
            region.original = 0 if original is None else original.ctypes.data
    return memory


def _faults() -> list[FaultRecord]:
    """In the order in which they first happened."""
    found = []
    record = machine.faults
    while record:
        indexes = lengths = ()
        if stray := record.stray:
            words: Any = (ctypes.c_int64 * (2 * state.MAX_RANK)).from_address(
                stray.address + stray.BYTES
            )
            indexes = tuple(words[: stray.rank])
            lengths = tuple(words[state.MAX_RANK :][: stray.rank])
        fields = {name: getattr(record, name) for name in list(FaultRecord.__annotations__)[:-2]}
        found.append(FaultRecord(**fields, indexes=indexes, lengths=lengths))
        record = record.next
    return found[::-1]


def _formatted(template: int, values: int) -> str:
    """What the GPU's `printf` would show. Numba passes every value in a word."""

    def convert(match: re.Match[str]) -> str:
        nonlocal values
        if match[1] == "%":
            return "%"
        values += WORD
        if match[1] == "f":
            return f"{ctypes.c_double.from_address(values - WORD).value:f}"
        word = ctypes.c_int64.from_address(values - WORD).value
        if match[1] == "s":
            return ctypes.string_at(word).decode()
        return str(word if match[1] == "lld" else word % 2**64)

    return _CONVERSION.sub(convert, ctypes.string_at(template).decode())
