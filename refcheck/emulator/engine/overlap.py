"""A programmatic dependent launch may start before the launch before it has ended.

A trial run, which is undone, finds its accesses to what that one wrote that follow no wait.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from refcheck.emulator.engine import launch, state
from refcheck.emulator.engine.diagnostics import Diagnosis
from refcheck.emulator.engine.worker import FaultRecord
from refcheck.emulator.memory import Span, common_runs
from refcheck.emulator.streams import Use
from refcheck.findings import Finding

# For a span: how the launch before wrote to it, if that may still be running.
Unfinished = Callable[[Span], Sequence[Use]]
Diagnosed = Callable[[launch.Plan], tuple[launch.Result, Diagnosis]]


def early_accesses(
    plan: launch.Plan, unfinished: Unfinished, diagnosed: Diagnosed
) -> Iterator[Finding]:
    spans = (*plan.spans, *(owned.span for owned in plan.space.variables.values()))
    if not (uses := [(span, use) for span in spans for use in unfinished(span)]):
        return
    writes = [(s, common_runs(use.runs, np.array([[s.start, s.end]]))) for s, use in uses]
    sample = [range(plan.shape.blocks)], None
    result, diagnosis = diagnosed(replace(plan, sample=sample, unfinished=writes))

    def meets_atomic(fault: FaultRecord) -> bool:
        """Whether both launches use the place with strong operations."""
        if not fault.site.scope or not (span := plan.space.span_at(fault.address_or_value)):
            return False
        host = fault.address_or_value - plan.space.start_of(span) + span.start
        atomics = (use.runs for _, use in uses if use.action == "atomic")
        return any(len(common_runs(runs, np.array([[host, host + 1]]))) for runs in atomics)

    early = [f for f in result.faults if f.kind == state.RACE and f.other_site is None]
    # One that reads a flag of the other's has its own way to wait, which is not followed.
    if not any(fault.site.observes and meets_atomic(fault) for fault in early):
        name = uses[0][1].work.name
        yield from (diagnosis.of_early_access(f, name) for f in early if not meets_atomic(f))
