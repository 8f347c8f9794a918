"""Tells whether a launch drops what it reads from unwritten memory.

Triton and the tensor cores load a whole tile, and a kernel then selects from it or masks its store.
So the launch is tried again with other values there. A read that changes no result is harmless.
"""

import copy
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from refcheck.emulator.engine import launch, state
from refcheck.emulator.engine.plan import Plan, Result
from refcheck.emulator.engine.worker import FaultRecord
from refcheck.emulator.memory import UNWRITTEN, ArrayExtent

# In every type these bytes make zero and both signs of a large number; the last a NaN or -1.
_FILLS = 0x00, 0x7B, 0xF0, 0xFF
# The bytes and the marks of each span that a launch wrote.
_Results = dict[ArrayExtent, tuple[np.ndarray, np.ndarray | None]]


def _is_shared(fault: FaultRecord) -> bool:
    return fault.address_or_value >> state.TAG_SHIFT == state.SHARED_TAG


def may_be_discarded(fault: FaultRecord, plan: Plan) -> bool:
    """Only for plain data: a few fills do not take a flag or a count through all its values."""
    return (
        fault.kind == state.UNWRITTEN_READ
        and (fault.site.is_of_tile or plan.executable.program.loads_tiles)
        and (_is_shared(fault) or plan.space.span_at(fault.address_or_value) is not None)
        and fault.site.action == "read"
        and not fault.site.scope
        and not plan.executable.steers(fault.site)
    )


def _gives(plan: Plan, results: _Results) -> bool:
    """Whether a trial writes the same."""
    trial = launch.run(replace(plan, on_progress=lambda share: None))
    is_same = {*trial.written} == {*results} and not (trial.was_abandoned or trial.stuck)
    for span, (data, marks) in results.items():
        differs = span.bytes() != data
        if marks is not None:
            differs = differs & (marks != UNWRITTEN) | (span.marks != marks)
        is_same = is_same and not differs.any()
    trial.undo()
    return is_same


def _is_dropped(plan: Plan, span: ArrayExtent | None, results: _Results) -> bool:
    """Of all that is unwritten in a span, or with None in shared memory."""
    if span is None:
        return all(_gives(replace(plan, shared_fill=fill), results) for fill in _FILLS)
    data, blank = span.bytes(), span.marks == UNWRITTEN
    if span.original is not None:
        blank &= data == span.original
    poison = data[blank]
    try:
        for fill in _FILLS:
            data[blank] = fill
            if not _gives(plan, results):
                return False
        return True
    finally:
        data[blank] = poison


def discarded(plan: Plan, result: Result) -> Iterable[FaultRecord]:
    """Those faults of a finished launch that are such reads. Memory is left as it was."""
    reads: dict[ArrayExtent | None, list[FaultRecord]] = {}
    for fault in result.faults:
        if may_be_discarded(fault, plan):
            reads.setdefault(plan.space.span_at(fault.address_or_value), []).append(fault)
    if not reads or result.was_abandoned or result.stuck:
        return []
    results = {span: (span.bytes().copy(), copy.copy(span.marks)) for span in result.written}
    result.undo()
    harmless = [span for span in reads if _is_dropped(plan, span, results)]
    for span, (data, marks) in results.items():
        span.bytes()[:] = data
        if span.marks is not None:
            span.marks[:] = marks
    return [fault for span in harmless for fault in reads[span]]
