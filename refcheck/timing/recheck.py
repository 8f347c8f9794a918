"""Judge a run that was timed, and one after those."""

from dataclasses import replace
from typing import Any

from refcheck.arrays.reading import label, leaves, values_of
from refcheck.arrays.view import View
from refcheck.backends.bitwise import identical
from refcheck.dtypes import is_inexact
from refcheck.findings import Finding
from refcheck.judge import Judged, find_unwritten, judge_values, unmatched
from refcheck.plan.expectation import ExpectedOutput, private_copy
from refcheck.report.data import Output, Report
from refcheck.timing.rescaling import BEYOND_ROUNDING, Rescaling, is_auto
from refcheck.timing.stage import Stage

Outputs = dict[Any, View]


def outputs_of(stage: Stage, result: Any) -> Outputs:
    """Copies, as they are at this moment, by the keys that goals have."""
    views: Outputs = {number: stage.views[number] for number in stage.job.arguments.outputs}
    if not views:
        views = {at: values_of(leaf, label("result", at)) for at, leaf in leaves(result).items()}
    return {key: private_copy(view) for key, view in views.items()}


def missing_from(outputs: Outputs, goals: list[ExpectedOutput]) -> list[Finding]:
    keys: list[Any] = [goal.key for goal in goals]
    return unmatched("result", outputs, keys)


def failure(validated: Report, findings: list[Finding], when: str, cause: str = "") -> Report:
    told = [replace(finding, message=f"{when}: {finding.message}{cause}") for finding in findings]
    return replace(validated, findings=tuple(told), outputs=(), warnings=())


def _is_rounded_anew(goal: ExpectedOutput, actual: View, now: Output, before: Output) -> bool:
    """A fixed tolerance that was just met can be just missed on other values."""
    is_close = 0 < now.max_abs_error <= BEYOND_ROUNDING / 2 * before.max_abs_error
    return is_close and is_inexact(actual.dtype) and not is_auto(goal)


def _judged(goal: ExpectedOutput, actual: View) -> Judged:
    strategy = goal.strategy_for(actual)
    judged = judge_values(goal.name, goal.pair(actual), strategy, any_kind=goal.is_marked)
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
        self, validated: Report, goals: list[ExpectedOutput], rescaling: Rescaling, names: list[str]
    ) -> None:
        self._validated, self._change, self._names = validated, rescaling.change, names
        self._goals = rescaling.goals_for(names) if rescaling.goals_for else goals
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
            judged = _judged(replace(goal, run=self._validated._run), actual)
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
