"""What a front end gives a launch, and what it gets back."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from refcheck.emulator.engine import state
from refcheck.emulator.engine.address_space import AddressSpace
from refcheck.emulator.engine.assembler import Executable
from refcheck.emulator.engine.form import Site
from refcheck.emulator.engine.worker import FaultRecord, LaunchShape
from refcheck.emulator.memory import (
    ArrayExtent,
    Footprint,
)

# In a trial, that of unfinished work's write to a flag.
FLAG_ROLE = state.WRITES | state.GPU_SCOPE << state.SCOPE_SHIFT | state.VOLATILE


@dataclass(frozen=True)
class Stuck:
    """Threads of one warp that will never go on."""

    thread: int
    lanes: int
    site: Site | None
    # The lanes that a collective's mask names.
    members: int | None = None
    # The address and the state of the one that they wait for.
    mbarrier: tuple[int, int] | None = None


@dataclass
class Result:
    faults: list[FaultRecord] = field(default_factory=list)
    # In a deadlock, all of one block; in a hang, all of the first cluster that spins, those first.
    stuck: list[Stuck] = field(default_factory=list)
    is_hang: bool = False
    # Whether other work may have seen something of it: a strong write to global memory.
    has_signalled: bool = False
    unstarted_blocks: int = 0
    # A failed assertion or a bad `free`: the thread, the site, and what to say.
    failure: tuple[int, Site, str] | None = None
    printed: str = ""
    was_abandoned: bool = False
    depends_on_order: bool = False
    lines_run: dict[tuple[str | None, int], int] = field(default_factory=dict)
    # For each name of dynamic shared memory, a bit for each name that wrote there before it.
    overlaps: list[int] = field(default_factory=list)
    # Of a sample: the blocks that came to their end.
    finished: set[int] = field(default_factory=set)
    footprints: list[Footprint] = field(default_factory=list)
    # Of a trial with unfinished work: flags that it polled, and whether it changed their span.
    polled: list[tuple[np.ndarray, bool]] = field(default_factory=list)
    # Whether the launch before must end before one that depends on this can start.
    waits_first: bool = False
    written: list[ArrayExtent] = field(default_factory=list)
    # Puts memory back as it was before the launch.
    undo: Callable[[], None] = lambda: None


@dataclass(eq=False)
class Plan:
    executable: Executable
    shape: LaunchShape
    parameters: bytes
    space: AddressSpace
    spans: list[ArrayExtent]
    resident_limit: int
    is_reordered: bool = False
    # For a sample: the ranges of blocks to run, and the most pauses. It leaves memory as it was.
    sample: tuple[list[range], int | None] | None = None
    # Of a sample: the runs that earlier work may still be using, and an `Earlier` for each.
    unfinished: list[tuple[ArrayExtent, np.ndarray, list[int]]] = field(default_factory=list)
    registers: int = 1
    shared_fill: int = state.POISON_BYTE
    cores: int | None = None
    # Whether other work may run beside it, so that the bytes which it uses matter.
    needs_footprints: bool = False
    # Only a cooperative launch has the grid's barrier.
    has_grid_barrier: bool = True
    # Whether any of these will be a finding. A front end may excuse its compiler's.
    is_failure: Callable[[list[FaultRecord]], bool] = bool
    # At each pause it gets the share of the blocks that have begun. It may raise.
    on_progress: Callable[[float], None] = lambda share: None
