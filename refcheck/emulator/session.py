"""One check's launches on the emulator, and all that they found."""

import contextlib
import copy
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from refcheck.compiling import without_collections
from refcheck.coverage import Coverage, SourceText, add_coverage
from refcheck.emulator.backlog import Blocked
from refcheck.emulator.hosting import hosted
from refcheck.emulator.memory import ArrayExtent, Footprint, Memory, Tracked
from refcheck.emulator.places import python_line
from refcheck.emulator.stream_order import Order
from refcheck.emulator.streams import Stream, StreamEvent, Work, resolved
from refcheck.emulator.triton.run import TritonRun
from refcheck.findings import Cause, Finding
from refcheck.gpu.numba_target import NumbaLaunch
from refcheck.wording import first_true, subscript

if TYPE_CHECKING:
    from refcheck.emulator.engine.address_space import AddressSpace
    from refcheck.emulator.engine.diagnostics import Diagnostic
    from refcheck.emulator.ptx.execution import PtxLaunch


def _identity(finding: Finding) -> tuple[object, ...]:
    """Findings that agree in this are repeats of one fault."""
    lines = frozenset((access.file, access.line) for access in finding.accesses)
    return finding.kind, finding.argument, lines or finding.message


class Session:
    """`on_fault` is called after each launch that found something."""

    def __init__(self, on_fault: Callable[["Session"], None] | None = None) -> None:
        self.findings: list[Finding] = []
        self.warnings: list[str] = []
        self.launches = 0
        self.kernels: set[str] = set()
        self.memory = Memory()
        self.coverage: Coverage = {}
        # What may explain a failure, in the order in which it was seen.
        self.causes: dict[Cause, None] = {}
        # A repeat is there to be compared with the first run, so it prints and samples nothing.
        self.is_repeat = False
        # Whether atomics, blocks and warps go in the second order; and whether that can matter.
        self.is_reordered = False
        self.depends_on_order = False
        # For the tensors that host code allocates.
        self.has_second_poison = False
        # Whether a long launch was stopped after its fault, which leaves no values to judge.
        self.was_abandoned = False
        # If not, the host code may be plain PyTorch, and a tensor's `device` stays the CPU.
        self.is_gpu_code = True
        self.triton = TritonRun()
        # Entered while a front end compiles, which a `timeout` does not count.
        self.compiling: Callable[[], contextlib.AbstractContextManager[object]]
        self.compiling = contextlib.nullcontext
        # Hears of each launch that has run, and of what it found.
        self.after_launch: Callable[[PtxLaunch, list[Diagnostic]], None] | None = None
        self.order = Order(self.note, self.warn)
        # What host code keeps here, as a process, which ends with the block of `running_host_code`.
        self.hosts: dict[object, Any] = {}
        self.closing = contextlib.ExitStack()
        self._has_host_code = False
        self._on_fault = on_fault
        # Of the last launch, if it is of host code's.
        self._work: Work | None = None
        self._written: weakref.WeakSet[ArrayExtent] = weakref.WeakSet()
        self._tracked: list[np.ndarray] = []
        self._inputs: dict[str, np.ndarray] = {}
        self._topics: set[object] = set()

    @cached_property
    def address_space(self) -> "AddressSpace":
        from refcheck.emulator.engine.address_space import AddressSpace

        return AddressSpace()

    def track(self, name: str, array: np.ndarray, *, written: bool) -> None:
        """Names an argument's memory. Unless it is `written`, reading it first is a fault."""
        self._tracked.append(array)
        self.memory.add(name, array, written, watch=True)

    def watch_reads(self, name: str, array: np.ndarray) -> None:
        """For a tracked input, once all arguments are tracked."""
        if (span := self.memory.span_of(array)) is not None and not self.is_repeat:
            span.watch_reads(array.itemsize)
            self._inputs[name] = array

    def unread(self, may_be_all: bool) -> Iterator[tuple[str, str]]:
        """Each watched input that has elements which no kernel read, and a sentence on them."""
        for name, array in self._inputs.items():
            span = self.memory.span_of(array)
            unread = None if span is None else span.unread(array)
            count = 0 if unread is None else int(np.count_nonzero(unread))
            if count == array.size and may_be_all:
                yield name, f"no thread read {name} at all"
            elif 0 < count < array.size:
                first = subscript(name, first_true(unread))
                yield (
                    name,
                    (
                        f"no thread read {count:,} of the {array.size:,} elements of {name}, "
                        f"first {first}"
                    ),
                )

    def launch(self, launch: NumbaLaunch, args: tuple[Any, ...]) -> None:
        """Runs a kernel in place. Its faults become findings; they are never raised."""
        with self.order.inside_cuda() if self.order.backlog else contextlib.nullcontext():
            ready = self._prepared(launch, args)
            self.order.backlog.postpone()
        self.kernels.add(launch.full_name)
        if isinstance(ready, Finding):
            self.note_launch([ready])
        else:
            ready = replace(ready, place=python_line()) if self._has_host_code else ready
            self.run_or_defer(ready, lambda each: self.note_launch(self.run_ptx(each)), True)

    def run_or_defer(
        self, launch: "PtxLaunch", run: Callable[["PtxLaunch"], None], is_of_python: bool
    ) -> None:
        """A launch that polls in vain goes to the backlog, as does one that a callback holds up."""
        launch = replace(launch, stream=resolved(launch.stream))

        def attempt(place: Work | None, is_last: bool) -> bool:
            try:
                if place is None:
                    self.order.make_ready(launch.stream, may_block=not is_last)
                run(replace(launch, time=place.time if place else 0, may_block=not is_last))
            except Blocked:
                return False
            return True

        with self.order.inside_cuda():
            if self._has_host_code and self.order.may_overtake(launch.stream):
                with contextlib.suppress(Blocked):
                    return run(replace(launch, overtakes=True))
            if not attempt(None, is_last=not self._has_host_code):
                self.order.defer(launch.stream, attempt, is_of_python)

    def _prepared(self, launch: NumbaLaunch, args: tuple[Any, ...]) -> "PtxLaunch | Finding":
        is_first = "refcheck.emulator.numba.execution" not in sys.modules
        with without_collections() if is_first else contextlib.nullcontext():
            from refcheck.emulator.numba.execution import prepared

            return prepared(launch, args)

    def run_ptx(self, launch: "PtxLaunch", text: str = "") -> "list[Diagnostic]":
        """Runs a kernel in place. The caller passes what it found on to `note_launch`.

        `text` is its source, if that has no file.
        """
        from refcheck.emulator.ptx.execution import execute

        launch = replace(launch, unoptimised=None) if self.is_repeat else launch
        with self.order.inside_cuda():
            if not (launch.time or launch.overtakes):
                self.order.make_ready(launch.stream)
            outcome = execute(
                launch,
                self.memory,
                self.address_space,
                is_reordered=self.is_reordered,
                needs_footprints=self._has_host_code,
                unfinished=partial(self.order.unfinished, launch.stream, launch.is_dependent),
                may_overtake=partial(self.order.may_overtake, launch.stream),
            )
            if self._has_host_code:
                name = f"the launch of {launch.executable.program.name}"
                work = Work(name, launch.stream, launch.place or python_line(), is_kernel=True)
                work.time = launch.time
                work.is_transparent = launch.is_dependent and not outcome.waits_first
                work.channels = {
                    each for f in outcome.footprints if f.action == "write" for each in f.channels
                }
                self._work = work
                work.arrays = [*launch.arrays, *(Tracked.of(*p[1:]) for p in launch.pointers)]
                outcome.diagnostics += self.order.submit(work, outcome.footprints, outcome.polled)
                self._written |= {f.span for f in outcome.footprints if f.action != "read"}
        self.depends_on_order |= outcome.depends_on_order
        self.was_abandoned |= outcome.was_abandoned
        self.causes |= dict.fromkeys(outcome.causes)
        covered: Coverage = {}
        for (file, line), count in outcome.lines_run.items():
            covered.setdefault(file or SourceText.of(text), {})[line] = count
        add_coverage(self.coverage, covered)
        if not self.is_repeat:
            print(outcome.printed, end="")
        if self.after_launch:
            self.after_launch(launch, outcome.diagnostics)
        return outcome.diagnostics

    @contextlib.contextmanager
    def enqueued(
        self, work: Work, footprints: Sequence[Footprint], may_block: bool = False
    ) -> Iterator[None]:
        """For other work than a launch, such as a copy, which the block does."""
        with self.order.inside_cuda():
            if not (work.time or self.order.may_overtake(work.stream, footprints)):
                self.order.make_ready(work.stream, may_block)
            races = self.order.submit(work, footprints, is_done=False)
            yield
        self.note(races)

    def note_launch(self, diagnostics: "Sequence[Diagnostic]") -> None:
        self.launches += 1
        work, self._work = self._work, None
        hang = next((f for f in diagnostics if isinstance(f, Finding) and f._is_polling), None)
        if work and hang:
            self.order.spin(work, hang)
            diagnostics = [each for each in diagnostics if each is not hang]
        self.note(diagnostics)

    def note_return(
        self, waits: Iterable[Stream | StreamEvent], results: dict[str, np.ndarray]
    ) -> None:
        """Host code has returned to a caller, who goes on once it has waited for `waits`."""
        spans = filter(None, map(self.memory.span_of, (*self._tracked, *results.values())))
        named = [Tracked.of(*each) for each in results.items()]
        self.note(list(filter(None, [self.order.unjoined(waits, spans, named)])))

    @property
    def keeps_state(self) -> bool:
        """Whether a host function's kernels wrote a variable, or memory that it has not freed."""
        if not self.hosts:
            return False
        variables = [each.span for each in self.address_space.variables.values()]
        kept = (*variables, *(span for span in self.memory.spans if span.origin))
        return any(span in self._written for span in kept)

    @contextlib.contextmanager
    def restoring_arguments(self) -> Iterator[None]:
        """After the block the device is idle, and the tracked arrays are as they were."""
        spans = filter(None, map(self.memory.span_of, self._tracked))
        saved = [(span, span.bytes().copy(), copy.copy(span.marks)) for span in spans]
        yield
        self.order.synchronize()
        for span, values, marks in saved:
            span.bytes()[:], span.marks = values, marks

    def note(self, diagnostics: "Sequence[Diagnostic]") -> None:
        for diagnostic in diagnostics:
            if isinstance(diagnostic, Finding):
                self._add(diagnostic)
            else:
                self.warn(*diagnostic)
        if self._on_fault and any(isinstance(each, Finding) for each in diagnostics):
            self._on_fault(self)

    def warn(self, topic: object, message: str) -> None:
        """Adds a warning, unless there is one on this topic."""
        if topic not in self._topics:
            self._topics.add(topic)
            self.warnings.append(message)

    def _add(self, finding: Finding) -> None:
        for position, known in enumerate(self.findings):
            if _identity(known) == _identity(finding):
                self.findings[position] = replace(known, count=known.count + finding.count)
                return
        self.findings.append(finding)

    @contextlib.contextmanager
    def running_host_code(self) -> Iterator[None]:
        """Inside the block, streams give order. At its end the host waits for the device."""
        self._has_host_code = True
        with self.closing:
            self.closing.callback(self.order.backlog.clear)
            try:
                yield
            finally:
                self.order.synchronize()

    @contextlib.contextmanager
    def hosting(self) -> Iterator[None]:
        """Inside the block, host code that launches kernels runs them on this session."""
        with hosted(self), self.running_host_code():
            yield
