"""Find out how a baseline is called, and whether it does the kernel's job."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from refcheck.arrays.reading import is_plain, leaves, looks_like_array, values_of
from refcheck.arrays.transfer import to_numpy
from refcheck.arrays.view import View
from refcheck.errors import UsageError
from refcheck.plan.arguments import Arguments
from refcheck.plan.expectation import ExpectedOutput
from refcheck.report.data import Report
from refcheck.timing.rescaling import BEYOND_ROUNDING, quick_verdict
from refcheck.timing.stage import RunFailed, Stage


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
    doubtful: list[tuple[Arguments, list[str]]] = []
    for form in _forms(stage.job.arguments):
        stage.passed = form
        try:
            doubts = list(_doubts(stage, stage.prime(), goals, report))
        except RunFailed as failure:
            failures.append(failure)
            continue
        if not doubts:
            return []
        doubtful.append((form, doubts))
    if doubtful:
        stage.passed, doubts = doubtful[0]
        return doubts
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


def _doubts(
    stage: Stage, result: Any, goals: Sequence[ExpectedOutput], report: Report
) -> Iterator[str]:
    outputs = _outputs(stage, result, goals)
    if outputs is None:
        yield "the baseline's result does not match the outputs in number or size, so is unchecked"
        return
    for goal, view, kernels in zip(goals, outputs, report.outputs, strict=True):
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
