"""A launch that overlaps earlier work, and waits for it from inside.

A programmatic dependent launch waits with an instruction, and any launch may poll a flag. A trial
run, which is undone, has that work's accesses in its cells, and finds those that follow no wait.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from refcheck.emulator.engine import state
from refcheck.emulator.engine.diagnostics import Diagnosis
from refcheck.emulator.engine.plan import FLAG_ROLE, Plan, Result
from refcheck.emulator.engine.sanitizer.clocks import MAX_PREDECESSORS
from refcheck.emulator.memory import CHANNELS, ArrayExtent, bytes_at, common_runs, other_runs
from refcheck.emulator.streams import Polled, Stream, Use, Work
from refcheck.findings import Finding

# For a span: its uses by work that may still be running.
Unfinished = Callable[[ArrayExtent], Sequence[Use]]
Diagnosed = Callable[[Plan], tuple[Result, Diagnosis]]
Uses = list[tuple[ArrayExtent, Use]]
# A launch that takes more pauses than this with its flags unset is taken to wait for them.
_MOST_PAUSES = 256


class _Actors:
    """Numbers the streams, and then the parts of other streams' work that flags release apart.

    As a stream's, each work has two times: one for what any flag releases, the next for the rest.
    """

    def __init__(self, uses: Uses, stream: Stream) -> None:
        self._uses, self._stream = uses, stream
        works = dict.fromkeys(use.work for _, use in uses)
        self._times = {work: 2 * number for number, work in enumerate(works, 1)}
        streams = dict.fromkeys([stream, *(work.stream for work in works)])
        parts = ((w, each) for w in works if w.stream != stream for each in w.channels if each)
        keys: list[Stream | tuple[Work, int]] = [*streams, *parts]
        self._numbers = {key: number for number, key in enumerate(keys[:MAX_PREDECESSORS])}

    def _released(self, work: Work, channels: int | None) -> list[int]:
        """By a write of that work's to a flag: one of these channels, or one with no release."""
        times = dict.fromkeys(self._numbers, 0)
        for other, time in self._times.items():
            if other is work:
                times[work.stream], seen = time + (channels is not None), channels or 0
            elif other.time <= work.after.get(other.stream, 0):
                times[other.stream], seen = max(time + 2, times.get(other.stream, 0)), -1
            else:
                seen = other.channels_in(work.after)
            times |= {(other, each): 1 for each in other.channels if each & seen}
        return [times[key] for key in self._numbers]

    def accesses(
        self, reverted: Collection[int] = ()
    ) -> Iterator[tuple[ArrayExtent, np.ndarray, list[int]]]:
        """`reverted` has the ids of the uses whose flags hold their previous values."""
        for span, use in self._uses:
            work, time = use.work, self._times[use.work]
            if (actor := self._numbers.get(work.stream)) is None:
                continue
            runs = _within(use.runs, span.start, span.end)
            is_flag = use.action == "atomic" or (use.may_be_flag and work.stream != self._stream)
            role = FLAG_ROLE if is_flag else state.WRITES * (use.action == "write")
            parts = use.released.by_channels if use.released else {-1: runs}
            rest = other_runs(runs, use.released.runs) if use.released else runs[:0]
            for channels, part in (*parts.items(), (None, rest)):
                if not len(part := common_runs(runs, part)):
                    continue
                if is_flag:
                    shift = CHANNELS * (id(use) in reverted)
                    released = self._released(work, channels and channels << shift)
                    yield span, part, [actor, time, role, len(released), *released]
                elif channels and (work, channels) in self._numbers:
                    yield span, part, [self._numbers[work, channels], 0, role, 0]
                else:
                    yield span, part, [actor, time + (channels is None), role, 0]


def _within(runs: np.ndarray, start: int, end: int) -> np.ndarray:
    return common_runs(runs, np.array([[start, end]]))


def _trial_with(
    plan: Plan, values: Iterable[tuple[int, np.ndarray]], diagnosed: Diagnosed
) -> tuple[Result, Diagnosis]:
    """With other bytes at these addresses, for which the launch may wait in vain."""
    changed = []
    try:
        for address, data in values:
            changed.append((memory := bytes_at(address, data.size), memory.copy()))
            memory[:] = data
        sample = [range(plan.shape.blocks)], _MOST_PAUSES
        return diagnosed(replace(plan, sample=sample, is_failure=bool))
    finally:
        for memory, data in reversed(changed):
            memory[:] = data


def _needs(plan: Plan, flags: list[Use], diagnosed: Diagnosed) -> bool:
    """Whether the launch would not end if it came before these writes."""
    if not all(use.found for use in flags):
        return True
    values = (
        (low, use.found[0][1][low - use.runs[0, 0] :][: high - low])
        for use in sorted(flags, key=lambda use: -use.found[0][0])
        for low, high in use.runs.tolist()
    )
    return len(_trial_with(plan, values, diagnosed)[0].finished) < plan.shape.blocks


def _revertible(flags: list[Use], polled: list[tuple[np.ndarray, bool]]) -> list[Use]:
    """Those that came last at their flags, which the launch only reads, as it does not a lock."""
    taken, found = [runs for runs, is_written in polled if is_written], []
    for use in reversed(flags):
        is_free = not any(len(common_runs(use.runs, runs)) for runs in taken)
        if is_free and use.released and len(use.released.previous):
            found.append(use)
        taken.append(use.runs)
    return found


def _channels(use: Use, polled: list[tuple[np.ndarray, bool]]) -> int:
    if not use.released:
        return -1
    parts = use.released.by_channels.items()
    return sum(bit for bit, own in parts if any(len(common_runs(own, runs)) for runs, _ in polled))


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
    actors, sample = _Actors(uses, stream), ([range(plan.shape.blocks)], None)
    trials = [
        diagnosed(replace(plan, sample=sample, unfinished=[*actors.accesses()], is_failure=bool))
    ]
    seen = trials[0][0].polled
    flags = [
        use
        for _, use in uses
        if use.work.stream != stream and use.may_be_flag
        if any(len(common_runs(use.runs, runs)) for runs, _ in seen)
    ]
    is_awaited = bool(flags) and _needs(plan, flags, diagnosed)
    # A wait for too early a value ends on the one before the last too, which releases less.
    unneeded = set[int]()
    if reverted := {id(use): use.released for use in _revertible(flags, seen)}:
        words = (row for each in reverted.values() if each for row in each.previous.tolist())
        values = ((address, np.array([word], np.uint32).view(np.uint8)) for address, word in words)
        earlier = replace(plan, unfinished=[*actors.accesses(reverted)])
        trials.append(_trial_with(earlier, values, diagnosed))
        unneeded = set(reverted) if len(trials[1][0].finished) == plan.shape.blocks else unneeded
    channels = defaultdict[Work, int](int)
    for use in flags:
        channels[use.work] |= _channels(use, seen) << CHANNELS * (id(use) in unneeded)
    polled = [Polled(work, is_awaited, each) for work, each in channels.items()]
    found: list[Finding] = []
    for result, diagnosis in trials:
        for fault in result.faults if not found else ():
            if fault.kind == state.RACE and fault.other_site is None:
                span = plan.space.span_at(fault.address_or_value)
                assert span is not None
                address = fault.address_or_value - plan.space.start_of(span) + span.start
                there = (u for _, u in uses[::-1] if len(_within(u.runs, address, address + 1)))
                use = min(there, key=lambda use: use.action == "read")
                if polled or use.work.stream == stream:
                    found.append(diagnosis.of_early_access(fault, use, use.work.stream == stream))
    return found, polled
