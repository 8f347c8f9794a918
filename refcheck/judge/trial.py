"""Run one kernel as often as its verdict needs, and gather the findings."""

import contextlib
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from refcheck.arrays.transfer import to_numpy
from refcheck.arrays.view import View
from refcheck.errors import UsageError
from refcheck.findings import Finding
from refcheck.judge.repeats import explain_difference
from refcheck.judge.unwritten import find_unwritten, may_hold_poison
from refcheck.judge.values import Judged, judge_values
from refcheck.memory.bitwise import equal_mask, identical
from refcheck.memory.patterns import FIRST, SECOND, Fill
from refcheck.plan.arguments import Arguments
from refcheck.run.outcome import Outcome, Runner
from refcheck.strategies.pair import Pair, Run, Source, Strategy, verdict_of
from refcheck.tolerance.auto import Auto


@dataclass(frozen=True, eq=False)
class Goal:
    """What one output should be."""

    # Its key in `Outcome.outputs`.
    key: Hashable
    name: str
    expected: View
    where: View | None
    strategy: Strategy | None
    source: Source | None
    position: int
    # Whether the user declared its type.
    is_marked: bool
    is_poisoned: bool
    # What an `inout` holds before the kernel runs.
    before: View | None = None
    run: Run = field(default_factory=Run)

    def pair(self, actual: View) -> Pair:
        return Pair(
            actual, self.expected, self.where, self.source, self.position, self.run, self.before
        )

    def may_be_unwritten(self, actual: View) -> bool:
        return self.is_poisoned and isinstance(self.key, int) and may_hold_poison(actual, self.key)

    def strategy_for(self, actual: View) -> Strategy:
        return Auto() if self.strategy is None else self.strategy


def for_run(goals: list[Goal], outcome: Outcome) -> list[Goal]:
    """The goals, with what a strategy may know of the kernel that is to meet them."""
    dtypes = tuple(view.dtype for view in (outcome.outputs or {}).values())
    run = Run(dtypes, all(goal.is_marked for goal in goals), outcome.switches)
    return [replace(goal, run=run) for goal in goals]


def _output_of(outcome: Outcome, goal: Goal) -> View | None:
    outputs: Any = outcome.outputs or {}
    return outputs.get(goal.key)


def _differs(goal: Goal, first: View, first_passed: bool, other: View | None) -> bool:
    """Whether a later run's output is further from the first run's than the strategy allows."""
    if other is None or (other.shape, other.dtype) != (first.shape, first.dtype):
        return True
    if identical(first, other):
        return False
    strategy = goal.strategy_for(first)
    other_passed = verdict_of(strategy, goal.pair(other)).passed
    if first_passed or other_passed:
        return first_passed != other_passed
    # Both are wrong. Leave out what they share, since NaN is not even close to itself.
    changed = ~equal_mask(first, other)
    if goal.where is not None:
        changed &= to_numpy(goal.where)
    between = replace(
        goal.pair(other),
        expected_view=first,
        where=View.of(changed.reshape(first.shape)),
        run=replace(goal.run, is_marked=True, is_between_runs=True),
    )
    try:
        return not verdict_of(strategy, between).passed
    except UsageError:
        # A strategy may refuse a wrong output as expected values, as TopK does.
        return True


class _UnfinishedRun(Exception):
    pass


class Trial:
    """The first run is the one judged. Later ones, under other poison, explain it or undo it."""

    def __init__(self, runner: Runner, arguments: Arguments, names: list[str]) -> None:
        self._runner, self._arguments, self._names = runner, arguments, names
        self.first = runner.run(FIRST)
        self.runs = 1
        self.findings: list[Finding] = list(self.first.findings)
        self.judged: list[Judged] = []
        # The outputs whose differences between runs are accounted for.
        self._settled: set[Hashable] = set()
        # After a fault, the GPU's copy of the first run's outputs can no longer be read.
        self._has_faulted = False

    def judge(self, goals: list[Goal], runs: int) -> None:
        """Call only if the first run finished, with a goal for each of its outputs."""
        goals = for_run(goals, self.first)
        outputs = [(goal, view) for goal in goals if (view := _output_of(self.first, goal))]
        for goal, view in outputs:
            strategy = goal.strategy_for(view)
            pair = goal.pair(view)
            self.judged.append(judge_values(goal.name, pair, strategy, any_kind=goal.is_marked))

        if self.first.is_deterministic:
            runs = 1
        if runs == 1 and any(goal.may_be_unwritten(view) for goal, view in outputs):
            runs = 2
        if self.first.tracked and self.findings:
            # The emulator has followed every access, so what it found needs no explaining.
            self._settled = {goal.key for goal in goals}
        for repeat in range(1, runs):
            later = self._run(SECOND if repeat % 2 else FIRST)
            for (goal, view), judged in zip(outputs, self.judged, strict=True):
                if not self._has_faulted:
                    self._compare_runs(goal, view, later, judged, is_second=repeat == 1)
            if later.outputs is None or self._has_faulted:
                break
        self.findings += [finding for judged in self.judged for finding in judged.advised()]

    def _compare_runs(
        self, goal: Goal, view: View, later: Outcome, judged: Judged, *, is_second: bool
    ) -> None:
        other = _output_of(later, goal)
        if is_second and goal.is_poisoned and self._is_unwritten(goal, view, other, judged):
            self._settled.add(goal.key)
        if goal.key in self._settled or not judged.output.checked or later.outputs is None:
            return
        if _differs(goal, view, judged.output.passed, other):
            self._settled.add(goal.key)
            self._explain(goal, view, judged.output.passed)

    def _run(self, fill: Fill) -> Outcome:
        outcome = self._runner.run(fill)
        self.runs += 1
        self._has_faulted |= outcome.faulted
        self._add(
            [replace(f, message=f"{f.message} (in run {self.runs})") for f in outcome.findings]
        )
        return outcome

    def _add(self, findings: list[Finding]) -> None:
        known = {(finding.kind, finding.argument, finding.region) for finding in self.findings}
        self.findings += [f for f in findings if (f.kind, f.argument, f.region) not in known]

    def _is_unwritten(self, goal: Goal, view: View, other: View | None, judged: Judged) -> bool:
        number: Any = goal.key
        found = find_unwritten(goal.name, number, goal.where, view, other)
        if found is None:
            return False
        finding, unwritten = found
        self.findings.append(finding)
        if judged.output.mismatches == finding.count:
            # They are the same elements, and were never written: that says more.
            judged.findings = [f for f in judged.findings if f.kind != "mismatch"]
        output = judged.output
        if output.passed:
            output = replace(output, passed=False, _views=(view, goal.expected))
        judged.output = replace(output, _unwritten=unwritten)
        return True

    def _explain(self, goal: Goal, view: View, passed: bool) -> None:
        def differs_under(fill: Fill) -> bool:
            outcome = self._run(fill)
            if outcome.outputs is None:
                raise _UnfinishedRun
            return _differs(goal, view, passed, _output_of(outcome, goal))

        # A run that does not finish is a finding of its own, and ends the search.
        with contextlib.suppress(_UnfinishedRun):
            self._add(explain_difference(goal.name, self._arguments, self._names, differs_under))
