"""Turn an output into findings: its structure, its values, and what was never written."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from refcheck.arrays.reading import Path, label
from refcheck.arrays.transfer import constant, to_numpy
from refcheck.arrays.view import Array, View
from refcheck.backends.bitwise import equal_mask, identical, unequal_words
from refcheck.backends.poison import FIRST, SECOND, FillPatterns, poison
from refcheck.dtypes import is_inexact, kind_of, name_of
from refcheck.findings import Finding
from refcheck.plan.expectation import ExpectedOutput
from refcheck.report.data import Output
from refcheck.strategies.pair import Evidence, Pair, Strategy, Verdict, verdict_of
from refcheck.wording import count_of, first_true, subscript

_UNCOMPARED = Verdict(passed=False, checked=0, saw_finite=False)
_FEW = 64


@dataclass(eq=False)
class Judged:
    output: Output
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Those of the warnings which say that a pass shows little.
    weaknesses: list[str] = field(default_factory=list)
    advice: Callable[[], str] | None = None

    def advised(self) -> list[Finding]:
        """The findings, with the strategy's advice on a mismatch."""
        output = self.output
        # To loosen the check is bad advice for errors that have a bug's structure.
        if not (self.advice and self.findings and output._explanation.may_be_rounding):
            return self.findings
        if not (advice := self.advice()):
            return self.findings
        return [replace(f, message=f"{f.message}; {advice}") for f in self.findings]


def _wrong_form(name: str, pair: Pair, any_kind: bool) -> Finding | None:
    expected = pair.expected_view
    if pair.shape != expected.shape:
        message = f"{name} has shape {pair.shape}, but {expected.shape} was expected"
        return Finding("shape", message, name)
    kinds = kind_of(pair.dtype), kind_of(expected.dtype)
    loses_a_part = kinds[1] == "complex"
    if kinds[0] != kinds[1] and (loses_a_part or not any_kind):
        message = (
            f"{name} is {name_of(pair.dtype)}, but {kinds[1]} values ({name_of(expected.dtype)}) "
            "were expected; convert one of the two if that is meant"
        )
        return Finding("dtype", message, name)
    return None


def _mismatch(name: str, verdict: Verdict) -> Finding:
    if verdict.kind == "dtype":
        return Finding("dtype", f"{name} {verdict.reason}", name)
    parts = [verdict.reason] if verdict.reason else []
    if verdict.mismatches and verdict.checked:
        share = 100 * verdict.mismatches / verdict.checked
        total = count_of(verdict.checked, "element")
        verb = "is" if verdict.mismatches == 1 else "are"
        parts.insert(0, f"{verdict.mismatches:,} of {total} ({share:.3g}%) {verb} wrong")
        if verdict.first_mismatch is not None:
            parts[0] += f", first {subscript(name, verdict.first_mismatch)}"
    message = f"in {name}, {'; '.join(parts) or 'the strategy rejects the values'}"
    count = max(verdict.mismatches, 1)
    return Finding("mismatch", message, name, count=count, index=verdict.first_mismatch)


def _passes(strategy: Strategy, pair: Pair) -> bool:
    # A user's rule, such as a cosine, may have no answer for zeros. Then it does not pass them.
    with contextlib.suppress(ArithmeticError, ValueError), np.errstate(all="ignore"):
        return verdict_of(strategy, pair).passed
    return False


def _passes_a_constant(strategy: Strategy, pair: Pair) -> bool:
    """Tries the middle of a few expected values."""
    few = pair.take(np.unique(np.linspace(0, pair.actual_view.size - 1, _FEW).astype(np.int64)))
    values = few.expected if few.where is None else few.expected[to_numpy(few.where)]
    if not values.size:
        return False
    with np.errstate(all="ignore"):
        low, high = np.sort(values)[[0, -1]]
        middle = np.asarray(low if low == high else low / 2 + high / 2).astype(pair.dtype)
    return _passes(strategy, pair.with_constant(middle))


def _weaknesses(name: str, pair: Pair, strategy: Strategy, verdict: Verdict) -> list[str]:
    if not verdict.checked:
        return [f"no element of {name} was compared; use inputs that give it some"]
    if not verdict.saw_finite:
        return [
            f"no finite value of {name} was compared; use inputs in the reference's domain, "
            "and small enough not to overflow"
        ]
    zeros_pass, constant_passes = verdict.zeros_pass, verdict.constant_passes
    if _passes(strategy, pair.with_zeros()) if zeros_pass is None else zeros_pass:
        return [f"zeros would pass for {name} too; use larger inputs or a tighter strategy"]
    # Only a kernel can be lazy, and to compare arrays takes one pass.
    if constant_passes is None and pair.run.dtypes and verdict.checked > 1 and pair.shape:
        constant_passes = _passes_a_constant(strategy, pair)
    if constant_passes:
        return [
            f"one constant would pass for all of {name} too; use inputs that make it vary, "
            "such as random ones of both signs and a wider spread"
        ]
    return []


def _label(strategy: Strategy) -> str:
    return type(strategy).__name__ if type(strategy).__repr__ is object.__repr__ else repr(strategy)


def _output(name: str, pair: Pair, strategy: Strategy, verdict: Verdict) -> Output:
    arrays: Any = None if verdict.passed else (pair.actual_view, pair.expected_view)
    evidence = None
    if verdict.checked and not verdict.passed:
        evidence = verdict.evidence or Evidence(pair)
    return Output(
        name=name,
        shape=pair.shape,
        dtype=name_of(pair.dtype),
        strategy=_label(strategy),
        passed=verdict.passed,
        size=pair.actual_view.size,
        checked=verdict.checked or 0,
        mismatches=verdict.mismatches,
        max_abs_error=verdict.max_abs_error,
        max_rel_error=verdict.max_rel_error,
        rmse=verdict.rmse,
        first_mismatch=verdict.first_mismatch,
        worst=verdict.worst,
        worst_ratio=verdict.worst_ratio,
        notes=verdict.notes,
        _views=arrays,
        _evidence=evidence,
        _may_be_scaled=verdict.may_be_scaled,
    )


def judge_values(name: str, pair: Pair, strategy: Strategy, *, any_kind: bool) -> Judged:
    """`any_kind` lets integers stand against floats: for types that the user declared."""
    if finding := _wrong_form(name, pair, any_kind):
        nan = float("nan")
        verdict = replace(_UNCOMPARED, max_abs_error=nan, max_rel_error=nan, rmse=nan)
        return Judged(_output(name, pair, strategy, verdict), [finding])
    verdict = verdict_of(strategy, pair)
    judged = Judged(_output(name, pair, strategy, verdict))
    judged.warnings += [f"{name}: {warning}" for warning in verdict.warnings]
    if verdict.passed:
        judged.weaknesses = [f"for {name}, {weakness}" for weakness in verdict.weaknesses]
        judged.weaknesses += _weaknesses(name, pair, strategy, verdict)
        judged.warnings += judged.weaknesses
    else:
        judged.advice = verdict.advice
        judged.findings.append(_mismatch(name, verdict))
    return judged


def judge_output(wanted: ExpectedOutput, actual: View, *, is_missing: bool = False) -> Judged:
    """`is_missing` is for a gradient that was None, which stands for zeros."""
    name, strategy = wanted.name, wanted.strategy_for(actual)
    judged = judge_values(name, wanted.pair(actual), strategy, any_kind=wanted.is_marked)
    if is_missing and judged.findings:
        message = (
            f"{name} is missing: the backward pass gave none, but the reference's is not zero; see "
            "what it returns, and how it uses ctx.needs_input_grad. An input that has no gradient "
            "by design needs requires_grad=False, and no gradients=True"
        )
        output = replace(judged.output, _evidence=None)
        return Judged(output, [Finding("unwritten", message, name, count=actual.size)])
    # A result that does not depend on an input is no fault of the inputs.
    return Judged(judged.output) if is_missing else judged


def unmatched(root: str, found: Collection[Path], wanted: Collection[Path]) -> list[Finding]:
    if len(found) == len(wanted) and all(path in wanted for path in found):
        return []

    def names(paths: Collection[Path]) -> str:
        return ", ".join(label(root, path) for path in list(paths)[:8]) + ", ..." * (len(paths) > 8)

    message = f"the outputs are {names(found)}, but the expected ones are {names(wanted)}"
    return [Finding("shape", message, root)]


def _poison_for(view: View, fill: FillPatterns, number: int, device: int | None) -> View:
    return constant(poison(view.dtype, fill, number), view.shape, device)


def may_hold_poison(view: View, number: int) -> bool:
    unequal, words = unequal_words(view, _poison_for(view, FIRST, number, view.device))
    return unequal < words


def find_unwritten(
    name: str, number: int, where: View | None, first: View, second: View | None
) -> tuple[Finding, Array] | None:
    """The finding, and True for each of its elements.

    `second` is the same output from a run with the other poison, if that run finished: an integer
    may equal one poison by right, but not both.
    """
    if (second is not None and identical(first, second)) or not may_hold_poison(first, number):
        return None
    unwritten = equal_mask(first, _poison_for(first, FIRST, number, None))
    if where is not None:
        unwritten &= to_numpy(where)
    if is_inexact(first.dtype):
        # Only a NaN that was copied from an input comes out the same both times.
        if second is not None:
            unwritten &= ~equal_mask(first, second)
    elif second is not None:
        unwritten &= equal_mask(second, _poison_for(second, SECOND, number, None))
    else:
        return None
    return (unwritten_finding(name, unwritten), unwritten) if unwritten.any() else None


def unwritten_finding(name: str, unwritten: Array) -> Finding:
    count, index = int(np.count_nonzero(unwritten)), first_true(unwritten)
    flat_last = unwritten.size - 1 - int(unwritten.ravel()[::-1].argmax())
    last = tuple(map(int, np.unravel_index(flat_last, unwritten.shape)))
    place = subscript(name, index)
    place = place if count == 1 else f"from {place} to {subscript(name, last)}"
    verb = "was" if count == 1 else "were"
    message = f"{count:,} of {count_of(unwritten.size, 'element')} {verb} never written: {place}"
    return Finding("unwritten", message, name, count=count, index=index)
