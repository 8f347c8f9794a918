"""One launch of a PTX kernel from end to end: limits, arguments, running, diagnosing."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from refcheck.emulator.backlog import Blocked
from refcheck.emulator.engine import launch, limits, state
from refcheck.emulator.engine.address_space import AddressSpace
from refcheck.emulator.engine.assembler import Executable
from refcheck.emulator.engine.diagnostics import Caution, Diagnosis, Diagnostic
from refcheck.emulator.engine.discarded_reads import discarded, may_be_discarded
from refcheck.emulator.engine.form import Program
from refcheck.emulator.engine.limits import LaunchError
from refcheck.emulator.engine.naming import Names
from refcheck.emulator.engine.overlap import Unfinished, early_accesses
from refcheck.emulator.engine.plan import Plan, Result
from refcheck.emulator.engine.worker import FaultRecord, LaunchShape, Three
from refcheck.emulator.memory import ArrayExtent, Footprint, Memory, Tracked
from refcheck.emulator.places import Place
from refcheck.emulator.streams import DEFAULT_STREAM, Polled, Stream, resolved
from refcheck.findings import Cause, Finding

# A debug build is slow, so it runs only the first threads and the last block, and only so long.
_SAMPLED_THREADS, _SAMPLED_PAUSES = 1024, 2
_SOUGHT_IN_DEBUG = (
    state.OUT_OF_BOUNDS,
    state.UNWRITTEN_READ,
    state.RACE,
    state.DIVERGENT_BARRIER,
)

# A pointer among the parameters: its place there, its name, and the array that it points at.
Pointer = tuple[int, str | None, np.ndarray]
LinesRun = dict[tuple[str | None, int], int]


@dataclass(frozen=True)
class PtxLaunch:
    executable: Executable
    shape: LaunchShape
    parameters: bytes
    pointers: Sequence[Pointer]
    registers: int = 1
    is_cooperative: bool = False
    # An unoptimised build, which still has the faults that the optimiser erased.
    unoptimised: Executable | None = None
    # Gives the shared arrays their shapes. It is slow, so it waits until there is a fault.
    describe_arrays: Callable[[], object] = lambda: None
    diagnosis: Callable[[Executable, Names, Result], Diagnosis] = Diagnosis
    stream: Stream = DEFAULT_STREAM
    # The host's line, if that is not the Python that calls.
    place: Callable[[], Place] | None = None
    # Names for the pointers that are in `parameters` already.
    arrays: Sequence[Tracked] = ()
    # Host code in C++ must ask for this.
    has_grid_barrier: bool = True
    on_progress: Callable[[float], None] = lambda share: None
    # Whether it is a programmatic dependent launch.
    is_dependent: bool = False
    # Whether it may raise `Blocked`; and its time, if it has a place on its stream already.
    may_block: bool = False
    time: int = 0
    # Whether it is tried ahead of its stream's callbacks.
    overtakes: bool = False


@dataclass
class LaunchOutcome:
    diagnostics: list[Diagnostic]
    printed: str = ""
    depends_on_order: bool = False
    lines_run: LinesRun = field(default_factory=dict)
    causes: list[Cause] = field(default_factory=list)
    footprints: list[Footprint] = field(default_factory=list)
    was_abandoned: bool = False
    waits_first: bool = False
    polled: list[Polled] = field(default_factory=list)


def _required_cluster(program: Program) -> Three | None:
    x, y, z = (*(program.required_cluster or ()), 1, 1, 1)[:3]
    return (x, y, z) if program.required_cluster else None


def _resident_blocks(given: PtxLaunch) -> int:
    program, shape = given.executable.program, given.shape
    limits.check_shape(shape.grid, shape.block, given.registers)
    if shape.threads > (program.max_threads or shape.threads):
        raise LaunchError(
            f"a block has {shape.threads} threads, but __launch_bounds__ allows "
            f"{program.max_threads}"
        )
    if program.required_block and (*program.required_block, 1, 1)[:3] != shape.block:
        raise LaunchError(f"the block is {shape.block}, but it must be {program.required_block}")
    if shape.cluster:
        limits.check_cluster(shape.grid, shape.cluster)
        if _required_cluster(program) not in (None, shape.cluster):
            raise LaunchError(
                f"the cluster is {shape.cluster}, but it must be {_required_cluster(program)}"
            )
    shared = program.static_shared_bytes + shape.dynamic_bytes
    if shape.dynamic_bytes < 0 or shared > limits.MAX_SHARED_BYTES:
        raise LaunchError(
            f"a block asks for {shape.dynamic_bytes} bytes of dynamic shared memory beside "
            f"{program.static_shared_bytes} static ones; "
            f"the most for both is {limits.MAX_SHARED_BYTES}"
        )
    fitting = limits.resident_blocks(shape.threads, shared, given.registers)
    if given.is_cooperative:
        limits.check_cooperative(shape.blocks, fitting)
    return fitting - fitting % shape.cluster_size


def _with_cluster(given: PtxLaunch) -> PtxLaunch:
    cluster = given.shape.cluster or _required_cluster(given.executable.program)
    return replace(given, shape=replace(given.shape, cluster=cluster))


def checked_shape(given: PtxLaunch) -> LaunchShape:
    """Raises LaunchError for one that a GPU would refuse."""
    _resident_blocks(given := _with_cluster(given))
    return given.shape


def _static_warning(program: Program) -> list[Diagnostic]:
    if program.is_for_hopper or program.static_shared_bytes <= limits.PORTABLE_SHARED_BYTES:
        return []
    message = (
        f"The shared arrays of {program.name} take {program.static_shared_bytes} bytes. A build "
        f"for Hopper alone allows that; others refuse more than {limits.PORTABLE_SHARED_BYTES}."
    )
    return [Caution(("shared", program.name), message)]


def execute(
    given: PtxLaunch,
    memory: Memory,
    space: AddressSpace,
    *,
    is_reordered: bool = False,
    needs_footprints: bool = False,
    unfinished: Unfinished = lambda span: (),
    may_overtake: Callable[[list[Footprint]], bool] = lambda footprints: True,
) -> LaunchOutcome:
    given = _with_cluster(given)
    program, shape = given.executable.program, given.shape
    try:
        resident = _resident_blocks(given)
    except LaunchError as error:
        return LaunchOutcome(
            [Finding("launch", f"A GPU would refuse to launch {program.name}: {error}.")]
        )
    visible = memory.view_for((name, array) for _, name, array in given.pointers)
    parameters, spans, arguments = bytearray(given.parameters), visible.spans, [*given.arrays]
    for place, name, array in given.pointers:
        arguments.append(tracked := Tracked.of(name, array))
        if (span := visible.span_of(array)) is None:
            named = [each for each in memory.empty if each.address == tracked.address]
            spans.append(
                span := ArrayExtent(tracked.address, tracked.address, arrays=[*named, tracked])
            )
        address = space.start_of(span) + tracked.address - span.start
        parameters[place : place + 8] = address.to_bytes(8, "little")
    plan = Plan(given.executable, shape, bytes(parameters), space, spans, resident, is_reordered)
    plan.needs_footprints, plan.has_grid_barrier = needs_footprints, given.has_grid_barrier

    def is_failure(faults: list[FaultRecord]) -> bool:
        names = Names(program, shape, space, spans, arguments)
        diagnosis = given.diagnosis(given.executable, names, Result(faults))
        sure = (f for f in faults if not may_be_discarded(f, plan))
        return any(isinstance(diagnosis.of(fault), Finding) for fault in sure)

    plan.is_failure, plan.registers = is_failure, given.registers

    def diagnosed(plan: Plan) -> tuple[Result, Diagnosis]:
        result = launch.run(plan)
        if result.stuck or any(
            fault.address_or_value >> state.TAG_SHIFT == state.SHARED_TAG for fault in result.faults
        ):
            given.describe_arrays()
        names = Names(plan.executable.program, shape, space, spans, arguments)
        return result, given.diagnosis(plan.executable, names, result)

    early, polled = list[Finding](), list[Polled]()
    if given.is_dependent or given.executable.polls:
        early, polled = early_accesses(plan, resolved(given.stream), unfinished, diagnosed)
    samples: list[tuple[Result, Diagnosis]] = []

    def sample(blocks: list[range], pauses: int | None) -> None:
        with contextlib.suppress(launch.OutOfMemory):
            if given.unoptimised is not None:
                sampled = _whole_clusters(blocks, shape.cluster_size), pauses
                debug = replace(plan, executable=given.unoptimised, sample=sampled, is_failure=bool)
                samples.append(diagnosed(debug))

    first = min(shape.blocks, math.ceil(_SAMPLED_THREADS / shape.threads))
    sample([range(first), range(max(first, shape.blocks - 1), shape.blocks)], _SAMPLED_PAUSES)
    for run, _ in samples[:1]:
        # What becomes of an unwritten local value may show only at the block's end.
        if cut_short := {f.thread >> 10 for f in run.faults if _is_local_read(f)} - run.finished:
            sample([range(min(cut_short), min(cut_short) + 1)], None)
    result, diagnosis = diagnosed(replace(plan, on_progress=given.on_progress))
    is_polling = result.is_hang and given.executable.polls
    is_early = given.overtakes and (result.is_hang or not may_overtake(result.footprints))
    if is_early or (is_polling and given.may_block and not result.has_signalled):
        result.undo()
        raise Blocked
    doubtful = [
        f
        for f in result.faults
        if samples and (_may_be_skip(f, program) or not _is_real(f, diagnosis, samples))
    ]
    if doubtful and (unseen := {f.thread >> 10 for f in doubtful} - samples[0][0].finished):
        result.undo()
        sample([range(block, block + 1) for block in sorted(unseen)], None)
        result, diagnosis = diagnosed(plan)
    skipped = {f.site.location[:2] for run, _ in samples for f in run.faults if _is_skip(f)}
    dropped = discarded(plan, result)
    found = [
        diagnosis.of_discarded(f) if f in dropped else diagnosis.of(f)
        for f in result.faults
        if not samples or _is_real(f, diagnosis, samples)
        if not (_may_be_skip(f, program) and f.site.location[:2] in skipped)
    ]
    sampled = [(f, each.of(f)) for run, each in samples for f in _telling(run.faults, each.names)]
    last = [replace(each, _is_polling=is_polling) for each in diagnosis.of_the_end()]
    diagnostics = [*early, *filter(None, found), *last, *_static_warning(program)]
    known = {(each.kind, each.argument) for each in diagnostics if isinstance(each, Finding)}
    for fault, finding in sampled:
        # A block that the sample left out may be the one to write global memory.
        is_doubtful = known and fault.address_or_value >> state.TAG_SHIFT >= state.FIRST_GLOBAL_TAG
        if (
            isinstance(finding, Finding)
            and not is_doubtful
            and (finding.kind, finding.argument) not in known
        ):
            diagnostics.append(finding)
    if result.was_abandoned:
        message = (
            f"The launch of {program.name} was stopped after its fault, "
            "so its outputs are incomplete."
        )
        diagnostics.append(Caution(("abandoned", program.name), message))
    lines = _lines_run(result, samples[0][0], shape) if samples else result.lines_run
    explained = diagnosis.causes()
    return LaunchOutcome(
        diagnostics,
        result.printed,
        result.depends_on_order,
        lines,
        explained,
        result.footprints,
        result.was_abandoned,
        result.waits_first,
        polled,
    )


def _whole_clusters(ranges: list[range], size: int) -> list[range]:
    whole = [range(0)]
    for blocks in ranges:
        start = max(blocks.start - blocks.start % size, whole[-1].stop)
        whole.append(range(start, max(start, blocks.stop + -blocks.stop % size)))
    return whole[1:]


def _lines_run(optimised: Result, debug: Result, shape: LaunchShape) -> LinesRun:
    """A debug build counts exactly. An optimiser merges lines, and runs short branches for all."""
    if len(debug.finished) == shape.blocks:
        return debug.lines_run
    seen = {line: count for line, count in debug.lines_run.items() if count}
    return seen | {line: max(n, seen.get(line, 0)) for line, n in optimised.lines_run.items()}


def _is_local_read(fault: FaultRecord) -> bool:
    is_local = fault.address_or_value >> state.TAG_SHIFT == state.LOCAL_TAG
    return fault.kind == state.UNWRITTEN_READ and is_local


def _is_skip(fault: FaultRecord) -> bool:
    """Whether a thread that missed a block's barrier was not seen to return."""
    is_exit = fault.kind == state.EARLY_EXIT and fault.site.action != "barrier"
    return is_exit and not fault.variant


def _may_be_skip(fault: FaultRecord, optimised: Program) -> bool:
    """Only the debug build can tell."""
    return _is_skip(fault) and not optimised.marks_returns


def _is_use(fault: FaultRecord) -> bool:
    """Of an unassigned value. A library may test one, or move it through shared memory."""
    is_output = fault.address_or_value >> state.TAG_SHIFT >= state.FIRST_GLOBAL_TAG
    return fault.kind == state.UNASSIGNED and (is_output or not fault.site.location.is_in_library)


def _telling(faults: list[FaultRecord], names: Names) -> list[FaultRecord]:
    """An unwritten local element is a fault if it is used. The read then says more than the use."""
    told = [
        fault for fault in faults if fault.kind != state.UNASSIGNED and _is_telling(fault, names)
    ]
    if not (uses := list(filter(_is_use, faults))):
        return [fault for fault in told if not _is_local_read(fault) or fault.site.size == 1]
    # Later reads may be of what was computed from the first.
    first = list(filter(_is_local_read, told))[:1]
    return [fault for fault in told if not _is_local_read(fault)] + (first or uses)


def _is_telling(fault: FaultRecord, names: Names) -> bool:
    """Unoptimised, a library or a struct's copy reads much that it then drops."""
    sites = [site for site in (fault.site, fault.other_site) if site]
    if fault.kind not in _SOUGHT_IN_DEBUG or any(site.location.is_in_library for site in sites):
        return fault.kind == state.DIVERGENT_BARRIER or _is_skip(fault)
    if fault.kind == state.UNWRITTEN_READ:
        target = names.target(fault.address_or_value)
        return target.name is not None and not (target.has_padding or fault.site.is_of_tile)
    return fault.kind != state.RACE or not any(site.scope for site in sites)


def _is_real(
    fault: FaultRecord, diagnosis: Diagnosis, samples: list[tuple[Result, Diagnosis]]
) -> bool:
    """A load from a fixed place may have left its branch, and a local one may be unused."""
    if _is_local_read(fault) and fault.site.size > 1:
        return any(_is_use(other) for run, _ in samples for other in run.faults)
    hoisted = [site for site in (fault.site, fault.other_site) if site and site.may_be_hoisted]
    if fault.kind not in (state.RACE, state.UNWRITTEN_READ) or not hoisted:
        return True
    name = diagnosis.names.target(fault.address_or_value).name
    return any(
        other.kind in (fault.kind, state.RACE)
        and each.names.target(other.address_or_value).name == name
        for run, each in samples
        for other in run.faults
    )
