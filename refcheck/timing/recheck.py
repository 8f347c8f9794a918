"""Check what the timed candidates compute: the baseline's outputs, and the kernel's once more."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from refcheck.arrays.reading import is_plain, label, leaves, looks_like_array, values_of
from refcheck.arrays.transfer import to_numpy
from refcheck.arrays.view import View
from refcheck.backends.base import Job
from refcheck.backends.bitwise import identical
from refcheck.dtypes import is_inexact
from refcheck.errors import UsageError
from refcheck.findings import Finding
from refcheck.judge import Judged, find_unwritten, judge_output, unmatched
from refcheck.plan.arguments import Arguments
from refcheck.plan.expectation import ExpectedOutput, private_copy
from refcheck.report.data import Output, Report
from refcheck.timing.rescaling import BEYOND_ROUNDING, Rescaling, is_auto, quick_verdict
from refcheck.timing.stage import RunFailed, Stage

Outputs = dict[Any, View]


def outputs_of(stage: Stage, result: Any) -> Outputs:
    """Copies, as they are at this moment, by the keys that goals have."""
    views: Outputs = {number: stage.views[number] for number in stage.job.arguments.outputs}
    if not views:
        views = {at: values_of(leaf, label("result", at)) for at, leaf in leaves(result).items()}
    return {key: private_copy(view) for key, view in views.items()} | stage.gradients()


def missing_from(outputs: Outputs, goals: list[ExpectedOutput]) -> list[Finding]:
    keys: list[Any] = [goal.key for goal in goals if not goal.is_gradient]
    lacking = [goal.name for goal in goals if goal.is_gradient and goal.key not in outputs]
    findings = [
        Finding("unwritten", f"{name} is missing", name, phase="backward") for name in lacking
    ]
    return (
        unmatched("result", [key for key in outputs if not isinstance(key, str)], keys) + findings
    )


def failure(validated: Report, findings: list[Finding], when: str, cause: str = "") -> Report:
    told = [replace(finding, message=f"{when}: {finding.message}{cause}") for finding in findings]
    return replace(validated, findings=tuple(told), outputs=(), warnings=())


def _is_rounded_anew(goal: ExpectedOutput, actual: View, now: Output, before: Output) -> bool:
    """A fixed tolerance that was just met can be just missed on other values."""
    is_close = 0 < now.max_abs_error <= BEYOND_ROUNDING / 2 * before.max_abs_error
    return is_close and is_inexact(actual.dtype) and not is_auto(goal)


def _judged(goal: ExpectedOutput, actual: View) -> Judged:
    judged = judge_output(goal, actual)
    number: Any = goal.key
    if judged.findings and goal.is_poisoned:
        found = find_unwritten(goal.name, number, goal.where, actual, None)
        if found and found[0].count == judged.output.mismatches:
            judged.findings = [found[0]]
            judged.output = replace(judged.output, _unwritten=found[1])
    return judged


class Recheck:
    """`validated` and `goals` are for the inputs as given."""

    def __init__(
        self, validated: Report, goals: list[ExpectedOutput], rescaling: Rescaling, job: Job
    ) -> None:
        self._validated, self._change, self._names = validated, rescaling.change, job.names
        self._goals = rescaling.goals_for(job) if rescaling.goals_for else goals
        self._passed: Outputs = {}
        self.warnings: list[str] = []

    def failure_of(self, outputs: Outputs, when: str) -> Report | None:
        """None if they pass. `when` is such as "after the timed runs"."""
        if findings := missing_from(outputs, self._goals):
            return failure(self._validated, findings, when)
        failed = []
        for goal, before in zip(self._goals, self._validated.outputs, strict=True):
            actual = outputs[goal.key]
            if goal.key in self._passed and identical(self._passed[goal.key], actual):
                continue
            judged = _judged(goal.under(self._validated._run), actual)
            if not judged.findings:
                self._passed[goal.key] = actual
            elif self._change and _is_rounded_anew(goal, actual, judged.output, before):
                self.warnings.append(
                    f"on rescaled inputs {goal.name} missed the strategy, but only by errors of "
                    "the size that it had passed with"
                )
            else:
                failed.append(judged)
        return self._report(failed, when) if failed else None

    def _report(self, failed: list[Judged], when: str) -> Report:
        cause = "; it passed before, so it keeps some state between calls"
        if self._change:
            when = f"{when}, with {self._change.described(self._names)} in the same buffers"
            cause = (
                "\nit passed before, so a cached answer is the likely cause; "
                "if it is right only for inputs of this scale, give rescale=False"
            )
        findings = [finding for judged in failed for finding in judged.findings]
        report = failure(self._validated, findings, when, cause)
        return replace(report, outputs=tuple(judged.output for judged in failed))


class BaselineError(UsageError):
    """The baseline does not run. That is no fault of the kernel."""


def baseline_error(failure: RunFailed) -> BaselineError:
    return BaselineError(failure.finding.message.replace("the kernel", "the baseline", 1))


def _forms(arguments: Arguments) -> Iterator[Arguments]:
    """As the kernel is called, then less of that, down to what the reference gets."""
    yield arguments
    if arguments.kwargs:
        yield replace(arguments, kwargs={})
    given = tuple(filter(arguments.is_given, arguments.inputs))
    if len(given) < len(arguments.inputs):
        yield replace(arguments, inputs=given, kwargs={})


def prime_baseline(stage: Stage, goals: Sequence[ExpectedOutput], report: Report) -> list[str]:
    """Settle the form of its calls, and return warnings. `report` is the kernel's.

    A form may run and yet be wrong, as when an `out` lands in the place of an optional bias.
    """
    failures: list[RunFailed] = []
    failing: list[tuple[Arguments, list[str]]] = []
    for form in _forms(stage.job.arguments):
        stage.passed = form
        try:
            discrepancies = list(_discrepancies(stage, stage.prime(), goals, report))
        except RunFailed as failure:
            failures.append(failure)
            continue
        if not discrepancies:
            return []
        failing.append((form, discrepancies))
    if failing:
        stage.passed, discrepancies = failing[0]
        return discrepancies
    # A form that does not fit the parameters says least about what is wrong.
    telling = next((f for f in failures if not isinstance(f.__cause__, TypeError)), failures[-1])
    raise BaselineError(
        f"{baseline_error(telling)}; it must take the kernel's arguments, or those without "
        "out and scratch"
    ) from telling.__cause__


def _outputs(stage: Stage, result: Any, goals: Sequence[ExpectedOutput]) -> list[View] | None:
    found: dict[Any, Any] = leaves(result)
    marked = stage.job.arguments.outputs
    if all(goal.key in found for goal in goals):
        found = {goal.key: found[goal.key] for goal in goals}
    # A launch may return a handle, or a status.
    if all(looks_like_array(leaf) or is_plain(leaf) for leaf in found.values()):
        views = [values_of(leaf, "the baseline's result") for leaf in found.values()]
        if [view.size for view in views] == [goal.expected.size for goal in goals]:
            return views
    has_buffers = marked and len(stage.passed.inputs) == len(stage.job.arguments.inputs)
    if not has_buffers or any(map(looks_like_array, found.values())):
        return None
    return [stage.views[number] for number in marked]


def _discrepancies(
    stage: Stage, result: Any, goals: Sequence[ExpectedOutput], report: Report
) -> Iterator[str]:
    outputs = _outputs(stage, result, [goal for goal in goals if not goal.is_gradient])
    if outputs is None:
        yield "the baseline's result does not match the outputs in number or size, so is unchecked"
        return
    gradients = stage.gradients()
    for at, (goal, kernels) in enumerate(zip(goals, report.outputs, strict=True)):
        if (view := gradients.get(goal.name) if goal.is_gradient else outputs[at]) is None:
            yield f"the baseline may not do the same job: it gives no {goal.name}"
            continue
        if view.shape != goal.expected.shape:
            view = View.of(to_numpy(view).reshape(goal.expected.shape))
        try:
            verdict = quick_verdict(goal, view)
        except UsageError as error:
            yield f"the baseline's {goal.name} could not be checked: {error}"
            continue
        as_good = verdict.max_abs_error <= BEYOND_ROUNDING * kernels.max_abs_error
        if not verdict.passed and not (as_good and kernels.max_abs_error):
            yield (
                f"the baseline may not do the same job: its {goal.name} fails the strategy, with a "
                f"max abs error of {verdict.max_abs_error:.3g} to the kernel's "
                f"{kernels.max_abs_error:.3g}"
            )
