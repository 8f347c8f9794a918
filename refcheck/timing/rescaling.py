"""Find other inputs, on which a right kernel still passes and its earlier answer does not."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refcheck.arrays.transfer import to_numpy
from refcheck.arrays.view import View
from refcheck.dtypes import DType, float_info, is_inexact
from refcheck.errors import UsageError
from refcheck.plan.arguments import Arguments
from refcheck.plan.expectation import ExpectedOutput
from refcheck.report.data import Report
from refcheck.strategies.pair import ANY_FINITE, Pair, Verdict, verdict_of
from refcheck.strategies.tolerance import Tolerance
from refcheck.timing.changes import Change, candidates
from refcheck.tolerance.auto import Auto

# What the outputs should be, given the names of a kernel's arrays.
GoalsFor = Callable[[list[str]], list[ExpectedOutput]]
# Runs the reference on these arguments.
Pose = Callable[[Arguments], GoalsFor]
# An error of more than this many times the validated kernel's is no matter of rounding.
BEYOND_ROUNDING = 8


@dataclass(frozen=True, eq=False)
class Rescaling:
    """The problem that is put to the kernel during and after the timed runs."""

    arguments: Arguments
    # Both are None if these are the inputs as given; `obstacle` then says why.
    goals_for: GoalsFor | None = None
    change: Change | None = None
    obstacle: str = ""
    # A change that the reference took, for the other runs to be like.
    tolerated: Change | None = None
    # The keys of the outputs whose old answer would still pass.
    unmoved: tuple[Any, ...] = ()
    # For a change of sign: one without it, which moves fewer outputs.
    gentler: "Rescaling | None" = None


def is_auto(goal: ExpectedOutput) -> bool:
    return goal.strategy is None or isinstance(goal.strategy, Auto)


def quick_verdict(goal: ExpectedOutput, actual: View) -> Verdict:
    """By the goal's strategy, but with no reference for `Auto` to spend many runs on."""
    return verdict_of(goal.strategy_for(actual), replace(goal.pair(actual), source=None))


def _beyond_range(goal: ExpectedOutput, dtype: DType) -> int:
    if is_inexact(dtype):
        largest = float(float_info(dtype).max)
    else:
        largest = float(np.iinfo(dtype).max) if dtype.kind in "iu" else math.inf
    zeros = Pair(goal.expected, goal.expected, goal.where).with_zeros()
    return zeros.scan(Tolerance(atol=largest)).mismatches


def _is_fair(old: ExpectedOutput, new: ExpectedOutput, dtype: DType) -> bool:
    """Whether a kernel that is right about `old` can be expected to pass `new`."""
    if old.expected.shape == new.expected.shape:
        both = Pair(new.expected, old.expected, old.where)
        if both.scan(replace(ANY_FINITE, equal_nan=True)).mismatches:
            return False
        if _beyond_range(new, dtype) > _beyond_range(old, dtype):
            return False
    elif old.is_marked:
        return False
    if is_auto(new):
        return True
    # A strategy may hold something of the old inputs, and then refuses even the best answer.
    return quick_verdict(new, View.of(to_numpy(new.expected).astype(dtype))).passed


def _fails_stale(old: ExpectedOutput, new: ExpectedOutput, stale: View, rounding: float) -> bool:
    if stale.shape != new.expected.shape or stale.shape != old.expected.shape:
        return True
    verdict = quick_verdict(new, stale)
    if verdict.passed:
        return False
    if is_inexact(stale.dtype):
        return not verdict.max_abs_error <= BEYOND_ROUNDING * rounding
    # Auto excuses ties and steps, which a quick verdict counts against the old goal too.
    before = quick_verdict(old, stale)
    return before.passed or verdict.mismatches > before.mismatches


def _unmoved(
    old: list[ExpectedOutput], new: list[ExpectedOutput], stale: Mapping[Any, View], report: Report
) -> tuple[Any, ...]:
    return tuple(
        before.key
        for before, after, output in zip(old, new, report.outputs, strict=True)
        if not _fails_stale(before, after, stale[before.key], output.max_abs_error)
    )


class Rescaler:
    """Chooses once, for all the kernels of a problem: each candidate costs a reference's run."""

    def __init__(self, arguments: Arguments, pose: Pose | None) -> None:
        self._arguments, self._pose = arguments, pose
        self._chosen: Rescaling | None = None

    def choose(
        self, old: list[ExpectedOutput], names: list[str], stale: Mapping[Any, View], report: Report
    ) -> Rescaling:
        """The goals, outputs and report are those of a right kernel on the inputs as given."""
        self._chosen = self._chosen or self._search(old, names, stale, report)
        return self._chosen

    def _search(
        self, old: list[ExpectedOutput], names: list[str], stale: Mapping[Any, View], report: Report
    ) -> Rescaling:
        as_given = Rescaling(self._arguments)
        if self._pose is None:
            return replace(as_given, obstacle="the expected result is a stored one")
        if not any(output.checked for output in report.outputs):
            return replace(as_given, obstacle="no element is compared")
        changes = candidates(
            self._arguments,
            exact=not all(map(is_auto, old)),
            integer_outputs=not all(is_inexact(view.dtype) for view in stale.values()),
        )
        if not changes:
            return replace(as_given, obstacle="no input is a floating array that can be rescaled")
        tolerated = None
        best: Rescaling | None = None
        for change in changes:
            if tolerated and change.factor > 1:
                # It is only the other direction, for where the first was refused.
                continue
            if best and change.factor > 0:
                # An output that one scale left alone is an order or the like.
                continue
            rescaling = self._attempt(self._pose, change, names, old, stale)
            if rescaling is None or rescaling.goals_for is None:
                continue
            tolerated = tolerated or change
            unmoved = _unmoved(old, rescaling.goals_for(names), stale, report)
            if len(unmoved) < len(best.unmoved if best else old):
                gentler = best if change.factor < 0 else None
                best = replace(rescaling, tolerated=tolerated, unmoved=unmoved, gentler=gentler)
                if not unmoved:
                    break
            # Its memory is needed for the next.
            del rescaling
        if best:
            return best
        if tolerated:
            obstacle = "the answer passes for rescaled inputs too"
        else:
            obstacle = "the reference, the strategy or an output's type refuses rescaled inputs"
        return replace(as_given, obstacle=obstacle, tolerated=tolerated)

    def _attempt(
        self,
        pose: Pose,
        change: Change,
        names: list[str],
        old: Sequence[ExpectedOutput],
        stale: Mapping[Any, View],
    ) -> Rescaling | None:
        arguments = change.applied_to(self._arguments)
        try:
            with np.errstate(all="ignore"):
                goals_for = pose(arguments)
                new = goals_for(names)
                is_fair = [goal.key for goal in new] == [goal.key for goal in old] and all(
                    _is_fair(before, after, stale[before.key].dtype)
                    for before, after in zip(old, new, strict=True)
                )
        except UsageError:
            return None
        return Rescaling(arguments, goals_for, change) if is_fair else None
