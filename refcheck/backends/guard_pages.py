"""Run against guard pages, and work out which array a fault belongs to."""

from dataclasses import replace

from refcheck.backends.base import Backend, Job, Outcome
from refcheck.backends.passes import in_pass
from refcheck.backends.poison import FillPatterns, Side
from refcheck.backends.redzones import paged_sides
from refcheck.findings import Finding, Region

_PLACES: dict[Side, tuple[Region, str]] = {
    "front": ("before", "before the start of"),
    "back": ("after", "past the end of"),
}
_MISALIGNED = (
    "; it runs when the arrays keep their alignment, so give InvalidRegion(..., align=16) if it "
    "uses vector loads"
)


class GuardPageBackend:
    """A fault names no address, so the run is repeated with one array fenced at a time."""

    def __init__(self, backend: Backend, job: Job) -> None:
        self._backend, self._job = backend, job
        # For each side, the arrays that are not yet known to fault there.
        self._fenced = dict.fromkeys(paged_sides(job.guard), -1)
        self._runs = 0

    def run(self, fill: FillPatterns) -> Outcome:
        first, *others = self._fenced
        outcome = self._run_on(first, fill)
        for side in others if not self._runs else ():
            if outcome.outputs is not None:
                known = {(f.kind, f.argument, f.region) for f in outcome.findings}
                found = self._run_on(side, fill).findings
                outcome.findings += [
                    f for f in found if (f.kind, f.argument, f.region) not in known
                ]
        self._runs += 1
        return outcome

    def _run_on(self, side: Side, fill: FillPatterns) -> Outcome:
        fill = fill._replace(side=side)
        outcome = self._backend.run(fill._replace(fenced=self._fenced[side]))
        if not outcome.faulted:
            return outcome
        # The same addresses with bands for fences: now a write leaves a mark, and a read none.
        control = self._backend.run(fill)
        if control.outputs is None:
            if side == "back" and not self._backend.run(fill._replace(side=None)).faulted:
                crash = control.findings.pop()
                control.findings.append(replace(crash, message=crash.message + _MISALIGNED))
            return control
        suspects = [g[0] for g in self._job.arguments.groups if self._fenced[side] >> g[0] & 1]
        guilty = False
        for number in suspects:
            alone = (
                outcome
                if len(suspects) == 1
                else self._backend.run(fill._replace(fenced=1 << number))
            )
            if alone.faulted:
                guilty = True
                self._fenced[side] &= ~(1 << number)
                self._name_read(control, side, number, alone.findings[-1])
        if not guilty:
            control.findings.append(outcome.findings[-1])
        return control

    def _name_read(self, control: Outcome, side: Side, number: int, crash: Finding) -> None:
        region, words = _PLACES[side]
        (group,) = (group for group in self._job.arguments.groups if group[0] == number)
        names = [self._job.names[member] for member in group]
        if any(f.argument in names and f.region == region for f in control.findings):
            return
        arrays = self._job.arguments.arrays
        last = max(group, key=lambda member: arrays[member].view.bounds[1])
        name = self._job.names[number if side == "front" else last]
        message = f"the kernel read {words} {name}, and faulted on the guard page there"
        read = Finding("out-of-bounds-read", message, name, crash.line, crash.file, region=region)
        control.findings += in_pass(crash.phase, [read]) if crash.phase else [read]
