"""Runs one launch to its end, on as many cores as it can use.

Two bets make it fast: that memory which was only read so far will not be written, and that
blocks are independent. When one is lost, memory is put back and the launch starts again without it.
"""

import math
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from refcheck.cores import available_cores
from refcheck.emulator.engine import state
from refcheck.emulator.engine.address_space import Owned, allocate
from refcheck.emulator.engine.form import Allocation, Op, Register
from refcheck.emulator.engine.hangs import HangWatch
from refcheck.emulator.engine.library import runtime
from refcheck.emulator.engine.plan import FLAG_ROLE, Plan, Result, Stuck
from refcheck.emulator.engine.runtime.collectives import CollectiveOp
from refcheck.emulator.engine.runtime.collectives import collective as _collective
from refcheck.emulator.engine.sanitizer import heap
from refcheck.emulator.engine.services import ThreadMemory, formatted
from refcheck.emulator.engine.special_registers import special_value
from refcheck.emulator.engine.vectors import thread_of
from refcheck.emulator.engine.worker import FaultRecord, Shadow, Worker, lazy_zeros
from refcheck.emulator.memory import (
    UNWRITTEN,
    ArrayExtent,
    Footprint,
    Releases,
    common_runs,
    other_runs,
    runs_by_value,
    runs_of,
)
from refcheck.emulator.native.dialect import set_bits
from refcheck.errors import UnsupportedError

# A fault can make a loop endless, so a launch that has failed is not waited for much longer.
PATIENCE_SECONDS = 5.0
# The native code comes back after this many rounds of loops, so Ctrl-C is raised from here.
_BUDGET = 2**16
_SERIAL_SECONDS = 0.02
_CHUNKS_PER_CORE = 8
_PRINTED_CHARACTERS = 2**20
_HARMLESS = (
    state.SAME_VALUE,
    state.EARLY_EXIT,
    state.ABSENT_LANE,
    state.NEGATIVE_INDEX,
    state.MISSED_COLLECTIVE,
    state.RAISED,
    state.UNFENCED_HOST_MAP,
)
# A bit for each role.
_STRONG = sum(1 << role for role in range(16) if role >> state.SCOPE_SHIFT & 3)
_STRONG_WRITES = sum(1 << role for role in range(16) if _STRONG >> role & role & state.WRITES)


class OutOfMemory(UnsupportedError):
    pass


class _StartAgain(Exception):
    pass


class _Saved:
    """A span as it was before the launch wrote to it."""

    def __init__(self, span: ArrayExtent) -> None:
        self._span, marks, data = span, span.marks, span.bytes()
        self._marks = marks.copy() if marks is not None and marks.any() else None
        same = span.original
        self.data = same if same is not None and np.array_equal(same, data) else data.copy()

    def restore(self, runs: Iterable[tuple[int, int]]) -> None:
        start, data = self._span.start, self._span.bytes()
        for low, high in runs:
            data[low - start : high - start] = self.data[low - start : high - start]
        if self._span.marks is not None:
            self._span.marks[:] = UNWRITTEN if self._marks is None else self._marks


def _unit_shift(span: ArrayExtent) -> int:
    return math.gcd(4, *(array.itemsize for array in span.arrays)).bit_length() - 1


def run(plan: Plan) -> Result:
    tracked = {span for span, *_ in plan.unfinished}
    cores = 1 if plan.sample else plan.cores or available_cores()
    while True:
        attempt = _Attempt(plan, tracked, cores)
        try:
            result = attempt.run()
            return result if plan.sample else replace(result, undo=attempt.undo)
        except _StartAgain:
            cores = cores if attempt.may_stay_parallel else 1
            attempt.undo()
        finally:
            if plan.sample:
                attempt.undo()
            for worker in attempt.workers:
                worker.close()


def _releases(shadow: Shadow) -> tuple[Releases, Releases]:
    """Of the weak writes, and of the flags."""
    (channels, flags), place = shadow.released.T, (shadow.start, shadow.step)
    own = {1 << n - 1: runs for n, runs in runs_by_value(flags & 0xFF, *place).items()}
    cells = np.flatnonzero(flags >> 8)
    previous = np.stack([shadow.start + shadow.step * cells, (flags[cells] >> 8) - 1], 1)
    return (
        Releases(runs_of(channels != 0, *place), runs_by_value(channels, *place)),
        Releases(runs_of(flags != 0, *place), own, previous),
    )


class _Attempt:
    def __init__(self, plan: Plan, tracked: set[ArrayExtent], cores: int) -> None:
        self._plan, self._space, self._tracked, self._cores = plan, plan.space, tracked, cores
        self.workers: list[Worker] = []
        self.may_stay_parallel = False
        self._result = Result()
        self._lock, self._is_over = threading.Lock(), False
        self._begun = 0
        self._saved = {span: _Saved(span) for span in tracked}
        self._heap = dict(plan.space.heap), plan.space.heap_bytes
        self._printed: list[tuple[int, str]] = []
        self._room_to_print = _PRINTED_CHARACTERS
        self._horizons = lazy_zeros(4 * plan.shape.blocks)
        self._owned: list[Owned] = []
        self._template = self._preset()
        lasting = [*plan.space.variables.values(), *plan.space.heap.values()]
        self._owned += lasting
        # For each span, which units this launch read, and log2 of a unit's bytes.
        self._reads: dict[ArrayExtent, tuple[np.ndarray, int]] = {}
        if plan.needs_footprints and not plan.sample:
            for span in (*plan.spans, *(owned.span for owned in lasting)):
                shift = span.read_shift if span.reads is not None else _unit_shift(span)
                self._reads[span] = np.zeros((span.end - span.start >> shift) + 1, np.uint8), shift

    def _preset(self) -> np.ndarray:
        plan, executable = self._plan, self._plan.executable
        program, template = executable.program, executable.template.copy()
        parameters = allocate(program.parameter_memory)
        parameters.span.bytes()[:] = np.frombuffer(plan.parameters, np.uint8)
        # Cooperative groups keep the grid's barrier here.
        workspace = allocate(Allocation("the grid's barrier", "global", 64))
        self._owned += [parameters, workspace]
        for key, register in program.presets.items():
            if isinstance(key, str):
                barrier = self._space.start_of(workspace.span) * plan.has_grid_barrier
                value = special_value(key, plan.shape, program, barrier)
            else:
                owned = parameters if key is program.parameter_memory else self._space.variable(key)
                value = self._space.start_of(owned.span)
            executable.put(template, register, value)
        return template

    def _map(self, worker: Worker, span: ArrayExtent, is_constant: bool = False) -> None:
        status = state.TRACKED if span in self._saved else state.UNTOUCHED
        number, start = self._space.number_of(span), self._space.start_of(span)
        worker.map(number, start, span, state.CONSTANT if is_constant else status)
        if span in self._reads:
            region, (reads, shift) = worker.region(number), self._reads[span]
            region.reads, region.read_shift = reads.ctypes.data, shift

    def _add_worker(self) -> Worker:
        worker = Worker(self._plan.executable, self._plan.shape, self._template, self._horizons)
        self.workers.append(worker)
        worker.launch.resident_limit = self._plan.resident_limit
        worker.launch.registers = self._plan.registers
        worker.launch.shared_fill = self._plan.shared_fill
        worker.launch.is_reordered = self._plan.is_reordered
        worker.launch.may_overlap = bool(self._reads)
        for span in self._plan.spans:
            self._map(worker, span)
        for owned in self._owned:
            self._map(worker, owned.span, owned.space != "global")
        for span, runs, earlier in self._plan.unfinished:
            worker.note_unfinished(self._space.number_of(span), runs, earlier)
        return worker

    def undo(self) -> None:
        for span, saved in self._saved.items():
            saved.restore(self._changes_to(span))
        self._space.heap, self._space.heap_bytes = self._heap

    def _changes_to(self, span: ArrayExtent) -> list[tuple[int, int]]:
        """While a launch polls, the host may set a flag or write data beside what that writes."""
        number, (first, *others) = self._space.number_of(span), self.workers
        if not any(worker.region(number).is_changed for worker in self.workers):
            return []
        is_known = self._plan.executable.polls and first.launch.depends_on_order and not others
        if not (is_known and (shadow := first.shadowed(number))):
            return [(span.start, span.end)]
        is_strong = shadow.roles & _STRONG_WRITES * bool(first.launch.has_signalled) != 0
        runs = runs_of(shadow.is_written | is_strong, shadow.start, shadow.step)
        return [(low, high) for low, high in runs.clip(span.start, span.end).tolist()]

    def run(self) -> Result:
        plan, result, first = self._plan, self._result, self._add_worker()
        ranges, pauses = plan.sample or ([range(plan.shape.blocks)], None)
        started = time.monotonic()
        for count, _ in enumerate(self._work(first, iter(ranges)), 1):
            launch = first.launch
            if count == pauses:
                break
            is_long = time.monotonic() - started > _SERIAL_SECONDS and launch.started < launch.last
            if self._cores > 1 and is_long and not launch.has_communicated:
                self._run_in_parallel(range(launch.started, launch.last))
                break
        merged: dict[tuple[object, ...], FaultRecord] = {}
        for worker in self.workers:
            result.depends_on_order |= bool(worker.launch.depends_on_order)
            result.waits_first |= bool(worker.launch.waits_first)
            for fault in worker.faults():
                key = *fault[:3], fault.variant
                known = merged.get(key, fault._replace(count=0))
                earliest = min(known, fault, key=lambda each: each.thread)
                merged[key] = earliest._replace(count=known.count + fault.count)
        result.faults, result.written = list(merged.values()), list(self._saved)
        if plan.sample:
            horizons = self._horizons.view(np.uint32)
            result.finished = {block for blocks in ranges for block in blocks if horizons[block]}
            result.polled = list(self._polled(first))
        result.lines_run = plan.executable.lines_run(np.sum([w.counts for w in self.workers], 0))
        result.overlaps = first.dynamic_extents[:, 3].tolist()
        if len(self.workers) > 1:
            self._printed.sort(key=lambda line: line[0])
        result.printed = "".join(text for _, text in self._printed)
        result.footprints = [
            each for span in self._reads for each in self._footprints(span) if len(each.runs)
        ]
        return result

    def _polled(self, worker: Worker) -> Iterator[tuple[np.ndarray, bool]]:
        for number in {self._space.number_of(span) for span, *_ in self._plan.unfinished}:
            if (region := worker.region(number)).is_polled and (shadow := worker.shadowed(number)):
                is_polled = shadow.roles & (_STRONG & ~(1 << FLAG_ROLE)) != 0
                yield runs_of(is_polled, shadow.start, shadow.step), bool(region.is_changed)

    def _footprints(self, span: ArrayExtent) -> Iterator[Footprint]:
        number, (reads, shift) = self._space.number_of(span), self._reads[span]
        if all(worker.region(number).status == state.UNTOUCHED for worker in self.workers):
            return
        if span.reads is not None:
            span.reads |= reads != 0
        read = runs_of(reads != 0, span.start, 1 << shift)
        for shadow in filter(None, (worker.shadowed(number) for worker in self.workers)):
            runs = partial(runs_of, start=shadow.start, step=shadow.step)
            before = (span.start, self._saved[span].data) if span in self._saved else None
            data, flags = _releases(shadow)
            yield Footprint(span, "write", runs(shadow.is_written), before, data)
            if shadow.roles.any():
                atomic = runs(shadow.roles & _STRONG_WRITES != 0)
                yield Footprint(span, "atomic", atomic, before, flags)
                read = other_runs(read, runs(shadow.roles & _STRONG != 0))
        late = common_runs(read, runs_of(reads > 1, span.start, 1 << shift))
        yield Footprint(span, "read", read, after_trigger=late)

    def _run_in_parallel(self, blocks: range) -> None:
        step = -(-len(blocks) // (self._cores * _CHUNKS_PER_CORE))
        step += -step % self._plan.shape.cluster_size
        chunks = iter([blocks[at : at + step] for at in range(0, len(blocks), step)])
        self.workers[0].launch.last = blocks.start
        for _ in range(min(self._cores - 1, len(blocks))):
            self._add_worker()

        def work(worker: Worker) -> None:
            worker.launch.is_parallel = True
            try:
                for _ in self._work(worker, chunks):
                    if self._is_over:
                        break
            except BaseException:
                self._is_over = True
                raise

        with ThreadPoolExecutor(len(self.workers) - 1) as pool:
            try:
                others = [pool.submit(work, worker) for worker in self.workers[1:]]
                work(self.workers[0])
                for other in others:
                    other.result()
            finally:
                self._is_over = True
        for span in self._saved:
            number = self._space.number_of(span)
            if any(worker.region(number).status == state.ONLY_READ for worker in self.workers):
                self._track_from_the_start(span)
        addresses = [worker.launch.address for worker in self.workers]
        if any(runtime().call(heap.overlap, *pair) for pair in combinations(addresses, 2)):
            raise _StartAgain

    def _track_from_the_start(self, span: ArrayExtent) -> None:
        self._tracked.add(span)
        self.may_stay_parallel = True
        raise _StartAgain

    def _work(self, worker: Worker, ranges: Iterator[range]) -> Iterator[None]:
        """Yields at each pause."""
        launch, result, watch = worker.launch, self._result, HangWatch(worker)
        deadline, budget = time.monotonic() + PATIENCE_SECONDS, _BUDGET
        while True:
            before, reason = launch.started, worker.resume(budget)
            self._begun += launch.started - before
            budget = _BUDGET if reason == state.PAUSED else launch.budget
            if reason == state.FINISHED:
                if (blocks := next(ranges, None)) is None:
                    return
                launch.started, launch.last = blocks.start, blocks.stop
            elif reason == state.FIRST_WRITE:
                self._before_first_write(worker)
            elif reason == state.OUT_OF_MEMORY:
                raise OutOfMemory("the emulator ran out of memory; check a smaller problem")
            elif reason == state.SERVICE and self._serve(worker):
                pass
            elif reason == state.PAUSED and not watch.look(self._written()):
                self._plan.on_progress(self._begun / self._plan.shape.blocks)
                if time.monotonic() > deadline:
                    faults = [fault for fault in worker.faults() if fault.kind not in _HARMLESS]
                    if faults and self._plan.is_failure(faults):
                        result.was_abandoned = self._is_over = True
                        return
                    deadline = time.monotonic() + PATIENCE_SECONDS
                yield
            elif launch.is_parallel:
                raise _StartAgain
            else:
                result.is_hang = reason == state.PAUSED
                result.has_signalled = bool(launch.has_signalled)
                result.unstarted_blocks = launch.last - launch.started
                if reason in (state.PAUSED, state.DEADLOCKED):
                    result.stuck = self._stuck(worker, watch.latches if result.is_hang else ())
                return

    def _written(self) -> Iterator[ArrayExtent]:
        yield from list(self._saved)
        yield from (owned.span for owned in self._space.heap.values())

    def _before_first_write(self, worker: Worker) -> None:
        region = worker.launch.region
        span = self._space.span_at(region.start)
        assert span is not None
        if region.status == state.ONLY_READ:
            self._track_from_the_start(span)
        with self._lock:
            if span not in self._saved:
                self._saved[span] = _Saved(span)
        region.status = state.TRACKED

    def _stuck(self, worker: Worker, latches: Iterable[Op]) -> list[Stuck]:
        executable, spinning, waiting = self._plan.executable, list[Stuck](), list[Stuck]()
        loops = sorted((executable.loops[latch] for latch in latches), key=len)
        for block in worker.blocks() if loops else [worker.launch.current]:
            if block.cluster.address == block.address:
                if spinning:
                    break
                waiting.clear()
            for first, lanes, address, warp in worker.positions(block):
                op, members = executable.ops[address], None
                body = next((body for body in loops if any(op in b.ops for b in body)), None)
                if body and not lanes & warp.waiting:
                    site = executable.telling_site(body)
                    spinning.append(Stuck(first, lanes, site, None, worker.awaited(warp)))
                    continue
                if op.handler is _collective:
                    masks = worker.lanes_of(warp, CollectiveOp.at(address).members, 32)
                    members = int(masks[set_bits(lanes)[0]]) & warp.live
                waiting.append(Stuck(first, lanes, op.site, members))
        return spinning + waiting

    def _serve(self, worker: Worker) -> bool:
        """Returns whether the launch goes on."""
        launch, executable = worker.launch, self._plan.executable
        warp, op = launch.stopped_warp, executable.ops[launch.stopped_op.address]
        assert op.site is not None
        results, *arguments = (
            worker.lanes_of(warp, executable.slots[word], 64)
            for word in op.operands
            if isinstance(word, Register)
        )
        for lane in set_bits(launch.stopped_for):
            memory, values = (
                ThreadMemory(self._space, warp, lane),
                [int(a[lane]) for a in arguments],
            )
            if op.site.action == "vprintf":
                text, results[lane] = formatted(memory, *values)
                if self._room_to_print > 0:
                    self._room_to_print -= len(text)
                    self._printed.append((warp.block.number, text))
            elif launch.is_parallel:
                return False
            elif op.site.action == "malloc":
                results[lane] = self._malloc(worker, values[0])
            elif problem := self._refusal(worker, op.site.action, memory, values[0]):
                self._result.failure = thread_of(warp, lane), op.site, problem
                return False
        return True

    def _malloc(self, worker: Worker, size: int) -> int:
        worker.launch.has_communicated = True
        if self._space.heap_bytes + size > self._space.heap_limit:
            return 0
        owned = allocate(Allocation("memory from malloc", "global", size), is_written=False)
        self._map(worker, owned.span)
        worker.region(self._space.number_of(owned.span)).status = state.TRACKED
        return self._space.add_to_heap(owned)

    def _refusal(self, worker: Worker, name: str, memory: ThreadMemory, address: int) -> str | None:
        if name != "free":
            return f"fails the assertion `{memory.text(address)}`"
        worker.launch.has_communicated = True
        if (owned := self._space.take_from_heap(address)) is not None:
            worker.region(self._space.number_of(owned.span)).size = 0
        return (
            "frees memory that malloc did not give, or frees it twice"
            if address and not owned
            else None
        )
