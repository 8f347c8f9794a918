"""Tells whether a launch drops what it reads from unwritten memory.

A language of tiles loads a whole one, and then selects from it or masks its store. So the launch
is tried again with other values there. A read that changes nothing that it writes is harmless.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from refcheck.emulator.engine import launch, state
from refcheck.emulator.engine.worker import FaultRecord
from refcheck.emulator.memory import UNWRITTEN, Span

# In every type these bytes make zero and both signs of a large number; the last a NaN or -1.
_FILLS = 0x00, 0x7B, 0xF0, 0xFF


def may_be_discarded(fault: FaultRecord, plan: launch.Plan) -> bool:
    """Only for plain data: a few fills do not take a flag or a count through all its values."""
    return (
        fault.kind == state.UNWRITTEN_READ
        and fault.address_or_value >> state.TAG_SHIFT >= state.FIRST_GLOBAL_TAG
        and fault.site.action == "read"
        and not fault.site.scope
        and not plan.executable.steers(fault.site)
    )


def _changes_nothing(plan: launch.Plan, span: Span, results: dict[Span, np.ndarray]) -> bool:
    data = span.bytes()
    blank = span.marks == UNWRITTEN
    if span.original is not None:
        blank &= data == span.original
    poison = data[blank]
    for fill in _FILLS:
        data[blank] = fill
        trial = launch.run(replace(plan, on_progress=lambda share: None))
        # What is still unwritten holds the fill.
        still = blank & (span.marks == UNWRITTEN)
        is_same = {*trial.written} == {*results} and not trial.was_abandoned
        for each, result in results.items():
            differs = each.bytes() != result
            is_same = is_same and not (differs & ~still if each is span else differs).any()
        trial.undo()
        data[blank] = poison
        if not is_same:
            return False
    return True


def discarded(plan: launch.Plan, result: launch.Result) -> Iterable[FaultRecord]:
    """Those faults of a finished launch that are such reads. Memory is left as it was."""
    reads: dict[Span | None, list[FaultRecord]] = {}
    for fault in result.faults:
        if may_be_discarded(fault, plan):
            reads.setdefault(plan.space.span_at(fault.address_or_value), []).append(fault)
    if not reads or result.was_abandoned or result.stuck:
        return []
    results = {span: span.bytes().copy() for span in result.written}
    marks = {span: span.marks.copy() for span in result.written if span.marks is not None}
    result.undo()
    harmless = [span for span in reads if span and _changes_nothing(plan, span, results)]
    for span, data in results.items():
        span.bytes()[:] = data
        if span.marks is not None:
            span.marks[:] = marks[span]
    return [fault for span in harmless for fault in reads[span]]
