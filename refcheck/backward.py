"""What a check of gradients adds to the loop: missing graphs, and the other backward passes."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from itertools import chain

from refcheck.arrays.reading import label
from refcheck.arrays.transfer import zeros_like
from refcheck.arrays.view import View
from refcheck.backends import open_backend
from refcheck.backends.base import Job, Outcome
from refcheck.backends.bitwise import identical
from refcheck.backends.poison import FIRST, FillPatterns
from refcheck.findings import Finding
from refcheck.judge import judge_output
from refcheck.plan.expectation import ExpectedOutput, OutputKey
from refcheck.plan.gradients import gradient_name
from refcheck.plan.variants import Variant, aligned_variants, variants_of
from refcheck.report.data import Report
from refcheck.strategies.pair import Pair
from refcheck.strategies.tolerance import Tolerance
from refcheck.tolerance.auto import order_tolerance

# What a job's outputs should be.
Expect = Callable[[Job], list[ExpectedOutput]]


def with_backward(
    report: Report, job: Job, first: Outcome, expect: Expect, *, has_variants: bool
) -> Report:
    """`report` is that of the job's plain backward pass, whose first run was `first`."""
    report = _with_graphs_noted(replace(report, _graphed=first.graphed), job, first)
    if not first.graphed:
        return report
    job = job.through(first.graphed)
    if not report:
        report = _with_races_traced(report, job, first)
        if not any(isinstance(key, str) for key in first.outputs or ()):
            report = _lacking(report, "gradients, since the backward pass did not run to its end")
    elif not has_variants:
        return _lacking(report, "other forms of the backward pass, since runs is 1")
    elif first.is_built_in:
        report = _lacking(report, "other layouts of gradients, since only PyTorch's code gets them")
    refused, plain = [], _Plain(first)
    # The results' types are known by now, so less memory needs poison.
    results = [view for key, view in (first.outputs or {}).items() if isinstance(key, tuple)]
    sizes = [view.span().size for view in results if view.size]
    job = replace(job, result_sizes=sizes, is_variant=True)
    variants = variants_of(job.arguments, job.names, in_layouts=not first.is_built_in)
    if doubtful := {output.name for output in report.outputs if output._may_be_scaled}:
        goals = [goal for goal in expect(job) if goal.is_gradient and goal.name in doubtful]
        variants = chain(aligned_variants(goals), variants)
    for variant in variants if report else ():
        outcome = _run(replace(job, arguments=variant.arguments))
        if outcome.refusal:
            refused.append(outcome.refusal)
        elif not (report := _with_variant(report, job, plain, expect, variant, outcome)):
            break
    if refused:
        warning = (
            "the backward pass refuses an incoming gradient that is not contiguous "
            f"({refused[0]}), which training sends after a sum, a transpose or a cat; "
            "call .contiguous() on it"
        )
        report = replace(report, warnings=(*report.warnings, warning))
    gradients = [output.name for output in report.outputs if output.name.endswith(".grad")]
    return replace(report, findings=tuple(_placed(f, gradients) for f in report.findings))


def _lacking(report: Report, check: str) -> Report:
    return replace(report, not_checked=(check, *report.not_checked))


def _placed(finding: Finding, gradients: Collection[str]) -> Finding:
    """A finding on values names its output, which tells the pass."""
    is_backward = finding.argument in gradients or finding.message.split()[0] in gradients
    return replace(finding, phase=finding.phase or ("backward" if is_backward else "forward"))


def _with_graphs_noted(report: Report, job: Job, first: Outcome) -> Report:
    backward = job.arguments.backward
    assert backward is not None
    lacking = [
        job.names[backward.marked[path]] if backward.marked else label("result", path)
        for path in backward.incoming
        if path not in first.graphed and (backward.marked or path in (first.outputs or ()))
    ]
    if not lacking:
        return report
    which = " and ".join(lacking) if first.graphed else "the kernel's result"
    if not backward.is_required:
        through = f" through {which}, which has" if first.graphed else f", since {which} has"
        return _lacking(report, f"gradients{through} no graph")
    remedy = "launch the kernel in a torch.autograd.Function"
    remedy = "if that is meant, detach it in the reference too" if first.graphed else remedy
    name = gradient_name(job.names[backward.wanted[0]])
    message = f"{name} cannot be checked: {which} has no graph, so no gradient flows; {remedy}"
    finding = Finding("unwritten", message, name, phase="backward")
    return replace(report, findings=(*report.findings, finding))


def _run(job: Job, fill: FillPatterns = FIRST) -> Outcome:
    with open_backend(job) as backend:
        return backend.run(fill)


def _count_of_nan(view: View) -> int:
    return Pair(view, view).scan(Tolerance()).mismatches


def _with_races_traced(report: Report, job: Job, first: Outcome) -> Report:
    """A race on a workspace of the backward pass goes by the gradient that the workspace feeds."""

    @cache
    def fed_by(array: str) -> list[str]:
        clean, dyed = first.outputs or {}, _run(job, FIRST._replace(dyed=array)).outputs or {}
        names = [key for key in dyed if isinstance(key, str) and key in clean]
        return [name for name in names if _count_of_nan(dyed[name]) > _count_of_nan(clean[name])]

    def traced(finding: Finding) -> Finding:
        array, is_race = finding.argument, (finding.kind, finding.phase) == ("race", "backward")
        if not (is_race and array and array not in job.names and (fed := fed_by(array))):
            return finding
        message = f"{finding.message} {array} goes into {' and '.join(fed)}."
        return replace(finding, message=message, argument=fed[0])

    return replace(report, findings=tuple(map(traced, report.findings)))


class _Plain:
    """The outputs of a pass on dense gradients, which other passes should repeat."""

    def __init__(self, outcome: Outcome) -> None:
        self.reused, self._outputs = outcome.reused, outcome.outputs or {}
        self._tolerances: dict[OutputKey, Tolerance] = {}

    def agrees(self, key: OutputKey, view: View) -> bool:
        """To within another order of the same sums, which takes no reference to tell."""
        known = self._outputs.get(key)
        if known is None or (known.shape, known.dtype) != (view.shape, view.dtype):
            return False
        if key not in self._tolerances:
            if identical(view, known):
                return True
            self._tolerances[key] = order_tolerance(Pair(view, known))
        return not Pair(view, known).scan(self._tolerances[key]).mismatches


def _add_missing(outcome: Outcome, variant: Variant, names: list[str]) -> None:
    """With no graph, no gradient flows. That is right only if the reference's are zero."""
    assert outcome.outputs is not None and variant.arguments.backward is not None
    for number in variant.arguments.backward.wanted:
        outcome.missing.append(name := gradient_name(names[number]))
        outcome.outputs[name] = zeros_like(variant.arguments.arrays[number].view)


def _with_variant(
    report: Report, job: Job, first: _Plain, expect: Expect, variant: Variant, outcome: Outcome
) -> Report:
    """The reference is asked only about what differs from a plain pass on the same values."""
    findings = [
        f for f in outcome.findings if f.kind != "input-modified" or f.argument not in first.reused
    ]
    outputs = {output.name: output for output in report.outputs}
    if outcome.outputs is not None:
        plain = _Plain(_run(replace(job, arguments=variant.plain))) if variant.plain else first
        if not outcome.graphed:
            _add_missing(outcome, variant, job.names)
        changed = {k: view for k, view in outcome.outputs.items() if not plain.agrees(k, view)}
        goals = expect(replace(job, arguments=variant.arguments)) if changed else []
        for wanted in (goal.under(report._run) for goal in goals if goal.key in changed):
            is_missing = wanted.key in outcome.missing
            judged = judge_output(wanted, changed[wanted.key], is_missing=is_missing)
            if judged.findings:
                findings += judged.findings
                outputs[wanted.name] = judged.output
    told = [replace(f, message=f"with {variant.words}: {f.message}") for f in findings]
    return replace(report, findings=tuple(told), outputs=tuple(outputs.values()))
