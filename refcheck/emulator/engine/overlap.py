"""A launch that overlaps earlier work, and waits for it from inside.

A programmatic dependent launch waits with an instruction, and any launch may poll a flag. A trial
run, which is undone, has that work's accesses in its cells, and finds those that follow no wait.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from refcheck.emulator.engine import state
from refcheck.emulator.engine.diagnostics import Diagnosis
from refcheck.emulator.engine.plan import Plan, Result
from refcheck.emulator.engine.sanitizer.clocks import MAX_PREDECESSORS
from refcheck.emulator.memory import ArrayExtent, bytes_at, common_runs, other_runs
from refcheck.emulator.streams import Polled, Stream, Use
from refcheck.findings import Finding

# For a span: its uses by work that may still be running.
Unfinished = Callable[[ArrayExtent], Sequence[Use]]
Diagnosed = Callable[[Plan], tuple[Result, Diagnosis]]
_FLAG = state.WRITES | state.GPU_SCOPE << state.SCOPE_SHIFT | state.VOLATILE
# A launch that takes more pauses than this with its flags unset is taken to wait for them.
_MOST_PAUSES = 256


def _accesses(
    uses: list[tuple[ArrayExtent, Use]], stream: Stream
) -> Iterator[tuple[ArrayExtent, np.ndarray, list[int]]]:
    """Each work has two times: one for what its flags release, and the next for the rest."""
    works = list(dict.fromkeys(use.work for _, use in uses))
    streams = list(dict.fromkeys([stream, *(work.stream for work in works)]))[:MAX_PREDECESSORS]
    times = {work: 2 * number for number, work in enumerate(works, 1)}
    for span, use in uses:
        work, time, released = use.work, times[use.work], [0] * len(streams)
        if work.stream not in streams:
            continue
        actor, runs = streams.index(work.stream), _within(use.runs, span.start, span.end)
        part = runs if use.released is None else common_runs(runs, use.released)
        if use.action == "atomic" or (use.may_be_flag and work.stream != stream):
            for other in works:
                if other.stream in streams and other.time <= work.after.get(other.stream, 0):
                    released[streams.index(other.stream)] = times[other] + 2
            for each, releases in (other_runs(runs, part), 0), (part, 1):
                released[actor] = time + releases
                yield span, each, [actor, time, _FLAG, len(streams), *released]
        else:
            role = state.WRITES * (use.action == "write")
            yield span, part, [actor, time, role, 0]
            yield span, other_runs(runs, part), [actor, time + 1, role, 0]


def _within(runs: np.ndarray, start: int, end: int) -> np.ndarray:
    return common_runs(runs, np.array([[start, end]]))


def _needs(plan: Plan, flags: list[Use], diagnosed: Diagnosed) -> bool:
    """Whether the launch would not end if it came before these writes."""
    if not all(use.found for use in flags):
        return True
    changed = []
    try:
        for use in sorted(flags, key=lambda use: -use.found[0][0]):
            for low, high in use.runs.tolist():
                changed.append((memory := bytes_at(low, high - low), memory.copy()))
                memory[:] = use.found[0][1][low - use.runs[0, 0] :][: high - low]
        sample = [range(plan.shape.blocks)], _MOST_PAUSES
        result, _ = diagnosed(replace(plan, sample=sample, is_failure=bool))
    finally:
        for memory, values in reversed(changed):
            memory[:] = values
    return len(result.finished) < plan.shape.blocks


def early_accesses(
    plan: Plan, stream: Stream, unfinished: Unfinished, diagnosed: Diagnosed
) -> tuple[list[Finding], list[Polled]]:
    """And the work of other streams that it polls. If there is none, those are left unchecked."""
    spans = (*plan.spans, *(owned.span for owned in plan.space.variables.values()))
    uses = [(span, use) for span in spans for use in unfinished(span) if len(use.runs)]
    if not (plan.executable.polls and any(use.may_be_flag for _, use in uses)):
        uses = [(span, use) for span, use in uses if use.work.stream == stream]
    if not uses:
        return [], []
    uses.sort(key=lambda pair: (pair[1].work.time, pair[1].action != "write"))
    sample, accesses = ([range(plan.shape.blocks)], None), list(_accesses(uses, stream))
    result, diagnosis = diagnosed(
        replace(plan, sample=sample, unfinished=accesses, is_failure=bool)
    )

    def uses_at(address: int) -> list[Use]:
        """The newest first."""
        return [use for _, use in uses[::-1] if len(_within(use.runs, address, address + 1))]

    flags = [use for address in result.polled for use in uses_at(address) if use.may_be_flag]
    flags = [use for use in flags if use.work.stream != stream]
    is_awaited = bool(flags) and _needs(plan, flags, diagnosed)
    polled = [Polled(use.work, is_awaited) for use in flags]
    found = []
    for fault in result.faults:
        if fault.kind == state.RACE and fault.other_site is None:
            span = plan.space.span_at(fault.address_or_value)
            assert span is not None
            there = uses_at(fault.address_or_value - plan.space.start_of(span) + span.start)
            use = min(there, key=lambda use: use.action == "read")
            if polled or use.work.stream == stream:
                found.append(diagnosis.of_early_access(fault, use, use.work.stream == stream))
    return found, polled
