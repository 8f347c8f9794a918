"""The one loop: run a kernel, compare its outputs, run it again under other poison, and report."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace

from refcheck.arrays.reading import TORCH
from refcheck.arrays.transfer import to_numpy
from refcheck.arrays.view import Array, View
from refcheck.backends import can_leave_gpu, open_backend
from refcheck.backends.base import Backend, Job, Outcome
from refcheck.backends.bitwise import equal_mask, identical
from refcheck.backends.configurations import naming_configuration, other_configurations
from refcheck.backends.poison import FIRST, SECOND, FillPatterns
from refcheck.backward import Expect, with_backward
from refcheck.coverage import add_coverage
from refcheck.errors import UnsupportedError, UsageError
from refcheck.findings import Finding
from refcheck.judge import (
    Judged,
    find_unwritten,
    judge_output,
    may_hold_poison,
    unmatched,
    unwritten_finding,
)
from refcheck.plan.expectation import ExpectedOutput
from refcheck.report.data import Report
from refcheck.strategies.pair import Run, verdict_of

# Neither a kernel that changes with each call nor one that flips a coin is likely to follow this.
_CONFIRMATION = (SECOND, FIRST, FIRST, SECOND)


def _check(job: Job, expect: Expect, count: int) -> tuple[Report, Outcome]:
    with open_backend(job) as backend:
        report, first = _judge_runs(job, backend, expect, count)
        for other in other_configurations(backend, first):
            if not report:
                break
            later, _ = _judge_runs(job, other, expect, 1)
            add_coverage(report.coverage, later.coverage)
            warnings = tuple(dict.fromkeys((*report.warnings, *later.warnings)))
            report = replace(
                report if later else later, warnings=warnings, coverage=report.coverage
            )
    if job.arguments.backward and first.outputs is not None:
        report = with_backward(report, job, first, expect, has_variants=count > 1)
    return report, first


def _judge_runs(job: Job, backend: Backend, expect: Expect, count: int) -> tuple[Report, Outcome]:
    """The first run is the one judged. Later ones explain it or undo it."""
    runs = _Runs(job, backend)
    # Before any repeat: after a fault, the GPU's copy of the outputs cannot be read.
    compared = runs.compare(expect(job.through(runs.first.graphed)))
    for repeat in range(1, runs.needed(count, compared)):
        later = runs.again(SECOND if repeat % 2 else FIRST)
        for each in compared:
            runs.compare_again(each, later, is_second=repeat == 1)
        if later.outputs is None or runs.has_faulted:
            break
    report = _report(job, runs, [each.judged for each in compared])
    return replace(report, findings=naming_configuration(report.findings, runs.first)), runs.first


def check_on_one(job: Job, expect: Expect, runs: int) -> Report:
    return _check(job, expect, runs)[0]


def _tracked(job: Job) -> Outcome:
    """The emulator's first run, or that of the first configuration with a finding."""
    with open_backend(replace(job, device="cpu")) as backend:
        if (first := backend.run(FIRST)).findings:
            return first
        others = (other.run(FIRST) for other in other_configurations(backend, first))
        return next((outcome for outcome in others if outcome.findings), first)


def check_on_both(job: Job, expect: Expect, runs: int) -> Report:
    """Values from the GPU, races and bounds from the emulator."""
    are_tensors = all(array.library is TORCH for array in job.arguments.arrays)
    job = replace(job, moves_tensors=are_tensors and job.kernel.launches_triton)
    obstacle = "device='both', but this kernel does not run on the emulator"
    if not (job.moves_tensors or can_leave_gpu(job.kernel, job.arguments)):
        return _warning(check_on_one(job, expect, runs), obstacle)
    # The emulator goes first: after a fault, inputs on the GPU cannot be read.
    try:
        tracked = _tracked(job)
    except UnsupportedError as error:
        if not job.moves_tensors:
            raise
        return _warning(check_on_one(job, expect, runs), f"{obstacle}: {error}")
    report, on_gpu = _check(replace(job, lists_kernels=job.kernel.has_host_code), expect, runs)
    raised = [f for f in tracked.findings if f.kind == "crash" and not f.accesses]
    if job.moves_tensors and raised and on_gpu.outputs is not None:
        # Its host code holds tensors of its own on the GPU, which the moved ones cannot meet.
        return _warning(report, f"{obstacle}: {raised[0].message}")
    return joined(report, on_gpu, tracked, _not_checked(job, tracked))


@dataclass(eq=False)
class _Compared:
    """One output of the first run."""

    wanted: ExpectedOutput
    actual: View
    judged: Judged
    # Whether any difference between runs is accounted for.
    is_settled: bool

    @property
    def poisoned_number(self) -> int | None:
        """Its argument's number, if it started as poison."""
        key = self.wanted.key
        return key if self.wanted.is_poisoned and isinstance(key, int) else None

    def output_in(self, outcome: Outcome) -> View | None:
        return (outcome.outputs or {}).get(self.wanted.key)

    def differs_in(self, outcome: Outcome) -> bool:
        passed = self.judged.output.passed
        return _differs(self.wanted, self.actual, passed, self.output_in(outcome))


class _UnfinishedRun(Exception):
    pass


class _Runs:
    """A kernel's runs on one backend, and their findings other than wrong values."""

    def __init__(self, job: Job, backend: Backend) -> None:
        self._job, self._backend, self._count = job, backend, 1
        self.first = first = backend.run(FIRST)
        self.findings = list(first.findings)
        self.has_faulted = False
        dtypes = tuple(
            view.dtype for key, view in (first.outputs or {}).items() if not isinstance(key, str)
        )
        self.run = Run(dtypes, bool(job.arguments.outputs), first.switches)

    def compare(self, expected: list[ExpectedOutput]) -> list[_Compared]:
        if (outputs := self.first.outputs) is None:
            return []
        if not self._job.arguments.outputs:
            self.findings += _wrong_result(self.first, expected)
        # The emulator has followed every access, so what it found needs no explaining.
        is_settled = self.first.tracked and bool(self.findings)
        goals = [each.under(self.run) for each in expected if each.key in outputs]
        # Gradients first, since their noisy run has the forward pass in it.
        verdicts = {
            goal: judge_output(goal, outputs[goal.key], is_missing=goal.key in self.first.missing)
            for goal in sorted(goals, key=lambda goal: not goal.is_gradient)
        }
        compared = []
        for wanted in goals:
            actual, judged = outputs[wanted.key], verdicts[wanted]
            compared.append(each := _Compared(wanted, actual, judged, is_settled))
            blank = self.first.unwritten.get(wanted.key)
            if blank is not None and judged.output.checked == blank.size:
                each.is_settled = True
                self._note_unwritten(each, unwritten_finding(wanted.name, blank), blank)
        return compared

    def needed(self, asked: int, compared: list[_Compared]) -> int:
        if not compared:
            return 1
        if asked > 1 and not self.first.is_deterministic:
            return asked
        poisoned = [(each.actual, each.poisoned_number) for each in compared]
        return 1 + any(n is not None and may_hold_poison(view, n) for view, n in poisoned)

    def again(self, fill: FillPatterns) -> Outcome:
        outcome = self._backend.run(fill)
        self._count += 1
        self.has_faulted |= outcome.faulted
        suffix = f" (in run {self._count})"
        self._add([replace(f, message=f.message + suffix) for f in outcome.findings])
        return outcome

    def compare_again(self, each: _Compared, later: Outcome, *, is_second: bool) -> None:
        if self.has_faulted or (is_second and self._finds_unwritten(each, later)):
            each.is_settled = True
        if each.is_settled or not each.judged.output.checked or later.outputs is None:
            return

        def differs_under(fill: FillPatterns) -> bool:
            outcome = self.again(fill)
            if outcome.outputs is None:
                raise _UnfinishedRun
            return each.differs_in(outcome)

        if each.differs_in(later):
            each.is_settled = True
            # A run that does not finish is a finding of its own, and ends the search.
            with contextlib.suppress(_UnfinishedRun):
                name, is_reordered = each.wanted.name, self.first.depends_on_order
                self._add(_explain_difference(name, self._job, differs_under, is_reordered))

    def _add(self, findings: list[Finding]) -> None:
        known = {(finding.kind, finding.argument, finding.region) for finding in self.findings}
        self.findings += [f for f in findings if (f.kind, f.argument, f.region) not in known]

    def _finds_unwritten(self, each: _Compared, second: Outcome) -> bool:
        if (number := each.poisoned_number) is None:
            return False
        wanted, view = each.wanted, each.actual
        found = find_unwritten(wanted.name, number, wanted.where, view, each.output_in(second))
        if found is not None:
            self._note_unwritten(each, *found)
        return found is not None

    def _note_unwritten(self, each: _Compared, finding: Finding, unwritten: Array) -> None:
        wanted, view, judged = each.wanted, each.actual, each.judged
        self.findings.append(finding)
        if judged.output.mismatches == finding.count:
            # They are the same elements, and were never written: that says more.
            judged.findings = [f for f in judged.findings if f.kind != "mismatch"]
        output = judged.output
        if output.passed:
            output = replace(output, passed=False, _views=(view, wanted.expected))
        judged.output = replace(output, _unwritten=unwritten)


def _wrong_result(outcome: Outcome, expected: list[ExpectedOutput]) -> list[Finding]:
    if any(finding.kind == "dtype" for finding in outcome.findings):
        # The backend has said which part is no array.
        return []
    if not outcome.outputs:
        message = (
            "the kernel returned nothing and inputs mark no output; "
            "mark what it writes with refcheck.out(shape, dtype) or refcheck.inout(array)"
        )
        return [Finding("shape", message, "result")]
    returned = [key for key in outcome.outputs if isinstance(key, tuple)]
    return unmatched("result", returned, [e.key for e in expected if isinstance(e.key, tuple)])


def _differs(wanted: ExpectedOutput, first: View, first_passed: bool, other: View | None) -> bool:
    """Whether a later run's output is further from the first run's than the strategy allows."""
    if other is None or (other.shape, other.dtype) != (first.shape, first.dtype):
        return True
    if identical(first, other):
        return False
    strategy = wanted.strategy_for(first)
    other_passed = verdict_of(strategy, wanted.pair(other)).passed
    if first_passed or other_passed:
        return first_passed != other_passed
    # Both are wrong. Leave out what they share, since NaN is not even close to itself.
    changed = ~equal_mask(first, other)
    if wanted.where is not None:
        changed &= to_numpy(wanted.where)
    between = replace(
        wanted.pair(other),
        expected_view=first,
        where=View.of(changed.reshape(first.shape)),
        run=replace(wanted.run, is_marked=True, is_between_runs=True),
    )
    try:
        return not verdict_of(strategy, between).passed
    except UsageError:
        # A strategy may refuse a wrong output as expected values, as TopK does.
        return True


def _explain_difference(
    name: str, job: Job, differs_under: Callable[[FillPatterns], bool], is_reordered: bool
) -> list[Finding]:
    """Output `name` changed when the poison and the redzones did. Was it because of them?

    `differs_under(fill)` runs the kernel again, and compares the output with the first run's.
    """
    arguments, names = job.arguments, job.names
    # This has the second poison in every argument, but not the emulator's second order.
    everywhere = (1 << len(arguments.arrays)) - 1
    if is_reordered and not differs_under(FillPatterns(everywhere, everywhere)):
        message = (
            f"{name} changes by more than the strategy allows when blocks, warps and atomics run "
            "in another order, or when an undefined value, as from a shuffle's absent lane, "
            "is another"
        )
        return [Finding("nondeterministic", message, name)]
    if all(differs_under(fill) == (fill == SECOND) for fill in _CONFIRMATION):
        findings = []
        for number, array in enumerate(arguments.arrays):
            if not array.has_values and differs_under(FillPatterns(1 << number, 0)):
                message = f"{name} depends on what {names[number]} held before the kernel wrote it"
                findings.append(Finding("uninitialized-read", message, names[number]))
        for number in (group[0] for group in arguments.groups):
            if differs_under(FillPatterns(0, 1 << number)):
                message = f"{name} depends on memory outside the elements of {names[number]}"
                findings.append(Finding("out-of-bounds-read", message, names[number]))
        if findings:
            return findings
        if differs_under(FillPatterns(SECOND.poison, 0)):
            return [Finding("uninitialized-read", f"{name} depends on unwritten memory", name)]
        return [Finding("out-of-bounds-read", f"{name} depends on memory outside the arrays", name)]
    message = f"runs on the same inputs differ in {name} by more than the strategy allows"
    return [Finding("nondeterministic", message, name)]


def _not_checked(job: Job, outcome: Outcome) -> tuple[str, ...]:
    if outcome.outputs is None:
        return ("values and memory, since the kernel did not finish",)
    skipped = []
    if not outcome.tracked:
        reads = "" if job.guard.mode == "pages" else " and out-of-bounds reads"
        skipped.append(f"races{reads} that leave the result right")
        if job.guard.mode == "off":
            skipped.append("out-of-bounds writes, since the guard is off")
    if not job.arguments.outputs and not outcome.tracked:
        skipped.append("poison and guards of the result, which the kernel allocates itself")
    return tuple(skipped)


def _report(job: Job, runs: _Runs, judged: list[Judged]) -> Report:
    first = runs.first
    warnings = first.warnings + [warning for each in judged for warning in each.warnings]
    if job.device == "cuda" and first.device != "cuda" and first.outputs is not None:
        warnings.append("device='cuda', but no array was on a GPU and no kernel ran there")
    return Report(
        findings=(*runs.findings, *(finding for each in judged for finding in each.advised())),
        warnings=tuple(warnings),
        outputs=tuple(each.output for each in judged),
        device=first.device,
        kernel=job.kernel.name,
        ran_on=first.ran_on,
        not_checked=_not_checked(job, first),
        _weaknesses=tuple(weakness for each in judged for weakness in each.weaknesses),
        _run=runs.run,
        coverage=first.coverage,
        _causes=tuple(first.causes),
    )


def _warning(report: Report, warning: str) -> Report:
    return replace(report, warnings=(*report.warnings, warning))


def _on_gpu_alone(on_gpu: Outcome, on_emulator: Outcome) -> str:
    """A host function may pick other kernels there. Numba's own, as for a copy, do not count."""
    names = sorted(on_gpu.kernels - on_emulator.kernels)
    return ", ".join(name for name in names if not name.startswith("numba."))


def joined(
    report: Report, on_gpu: Outcome, on_emulator: Outcome, not_checked: tuple[str, ...]
) -> Report:
    """Where both found a fault, the emulator's account stays: it has the line and the thread."""
    if not on_emulator.tracked and on_emulator.outputs is not None:
        return _warning(report, "device='both', but no kernel ran on the emulator")
    located = {(finding.kind, finding.argument) for finding in on_emulator.findings}
    others = [f for f in report.findings if (f.kind, f.argument) not in located]
    warnings = [*on_emulator.warnings, *report.warnings]
    if on_emulator.outputs is None:
        not_checked = ("races and bounds, since the kernel did not finish on the emulator",)
    elif untracked := _on_gpu_alone(on_gpu, on_emulator):
        warnings.append(f"device='both', but the emulator ran other kernels than {untracked}")
        not_checked = (*not_checked, f"races and out-of-bounds reads in {untracked}")
    if not report.outputs:
        not_checked = (*not_checked, *report.not_checked)
    return replace(
        report,
        findings=(*on_emulator.findings, *others),
        warnings=tuple(dict.fromkeys(warnings)),
        device="both",
        ran_on=f"{report.ran_on} and {on_emulator.ran_on}",
        not_checked=not_checked,
        coverage=on_emulator.coverage,
        _causes=tuple(on_emulator.causes),
    )
