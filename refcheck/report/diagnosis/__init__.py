"""Likely causes of a mismatch, read from the shape of the error.

No hint is better than a wrong one, so each needs evidence that chance would hardly give.
"""

import math
from collections.abc import Callable
from decimal import ROUND_CEILING, Context
from typing import TypeVar

import numpy as np

from refcheck.report.diagnosis.displacements import shifted, transposed
from refcheck.report.diagnosis.models import (
    Fit,
    constant,
    finite_median,
    scaled_or_offset,
)
from refcheck.report.diagnosis.overflow import overflow, overflow_within
from refcheck.report.diagnosis.places import Places, edge, periodic
from refcheck.report.diagnosis.rounding import is_rounding, is_truncation, noisy, rounded
from refcheck.report.diagnosis.statistics import ErrorStatistics, statistics_of
from refcheck.report.records import Explanation, Hint, HintKind, OutputRecord
from refcheck.strategies.pair import Element, Evidence
from refcheck.strategies.rules import Pointwise
from refcheck.strategies.tolerance import Tolerance

Cause = tuple[HintKind, str]


def _by_place(stats: ErrorStatistics | None) -> Cause | None:
    if stats is None or stats.is_sorted or stats.is_wrong.all():
        return None
    frames = [Places(stats, stats.output.shape)]
    if len(frames[0].axes) > 1:
        frames.append(Places(stats, (stats.output.size,)))
    for places in frames:
        if message := edge(places):
            return "edge", message
        if message := periodic(places):
            return "periodic", message
    return None


def _best_model(stats: ErrorStatistics, linear: Fit | None) -> Fit | None:
    fits = [linear] if linear and linear.is_everywhere else []
    if stats.can_look_around and stats.output.size > 1:
        fits += filter(None, (transposed(stats), shifted(stats)))
    # Of models that explain as much, the first is the simpler, unless another is far closer.
    best = None
    for fit in fits:
        if best is None or (fit.explained, best.left) > (best.explained, max(4 * fit.left, 1e-3)):
            best = fit
    return best


def causes(stats: ErrorStatistics, is_noise: bool) -> list[Cause]:
    """A cause that accounts for every value also accounts for where the mismatches fall."""
    if message := overflow(stats):
        return [("overflow", message)]
    if message := constant(stats):
        return [("constant", message)]
    if message := rounded(stats):
        return [("precision", message)]
    linear, noise = scaled_or_offset(stats), noisy(stats) if is_noise else None
    if noise and linear and linear.kind == "scaled" and is_truncation(stats):
        return [("precision", noise)]
    if model := _best_model(stats, linear):
        return [(model.kind, model.message)]
    place = _by_place(stats)
    if noise:
        return [("precision", noise)] if place is None else _noise_or_place(stats, noise, place)
    place = place or _by_place(stats.without_noise())
    found = [place] if place else []
    # Scattered elements that are off by a constant are common among unrelated faults.
    if place and linear:
        found.append((linear.kind, linear.message))
    if message := overflow_within(stats):
        found.append(("overflow", message))
    return found


def _noise_or_place(stats: ErrorStatistics, noise: str, place: Cause) -> list[Cause]:
    """On smooth data, even noise fails in one stretch. A real fault there stands above it."""
    wrong, right = stats.wrong, stats.right
    stands_out = len(right) >= 0.1 * len(wrong) and wrong.error.mean() > 4 * right.error.max()
    return [place] if stands_out else [("precision", noise)]


def _rounded_up(number: float) -> float:
    """To two digits, so that it prints as it is."""
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(repr(number)))


def _passes_a_constant(stats: ErrorStatistics, rtol: float, atol: float) -> bool:
    """If the expected values are all one, only zeros count: no rule could refuse that value."""
    expected = stats.seen.expected[np.isfinite(stats.seen.expected)]
    allowed = atol + rtol * abs(expected)
    if np.all(expected == expected[0]):
        return bool(abs(expected[0]) <= allowed[0])
    parts = expected.real, expected.imag
    return all(np.max(part - allowed) <= np.min(part + allowed) for part in parts)


def passing_rule(stats: ErrorStatistics) -> Pointwise | None:
    """The tighter of a relative and an absolute rule, of those that still test something."""
    output, evidence = stats.output, stats.evidence
    pair, rule = evidence.pair, evidence.tolerance
    if stats.has_unwritten or not math.isfinite(output.max_abs_error):
        return None
    absolute, relative = output.max_abs_error, output.max_rel_error
    if rule is None or rule.round_expected or rule.by_part:
        summary = pair.scan(Tolerance(atol=math.inf, equal_nan=True))
        absolute, relative = summary.max_abs_error, summary.max_rel_error
    # With a margin over the largest error this must pass, which spares a large output a trial.
    safe = _rounded_up(absolute * 1.001)
    options = [(0.0, _rounded_up(absolute))] * stats.is_complete + [(0.0, safe)]
    if relative < 0.5:
        is_tighter = relative * finite_median(abs(stats.typical.expected)) < absolute
        options.insert(0 if is_tighter else len(options), (_rounded_up(relative), 0.0))
    may_hold_nan = rule is None or rule.equal_nan
    for rtol, atol in options:
        if not math.isfinite(atol) or _passes_a_constant(stats, rtol, atol):
            continue
        if atol and not stats.is_complete:
            return Pointwise(atol=atol, equal_nan=may_hold_nan)
        for equal_nan in (False, True) if may_hold_nan else (False,):
            tolerance = Tolerance(rtol=rtol, atol=atol, equal_nan=equal_nan)
            if not pair.scan(tolerance).mismatches:
                return Pointwise(rtol=rtol, atol=atol, equal_nan=equal_nan)
    return None


_NEXT_WORST = 2
T = TypeVar("T")


def _attempt(step: Callable[[], T]) -> T | None:
    """A report must print whatever has become of its data: a GPU may have faulted since."""
    try:
        with np.errstate(all="ignore"):
            return step()
    except Exception:
        return None


def _next_worst(stats: ErrorStatistics) -> tuple[Element, ...]:
    output, wrong = stats.output, stats.seen[stats.is_wrong]
    if not stats.evidence.pair.shape or stats.has_unwritten:
        return ()
    has_bounds = bool(np.all(wrong.allowed != 0))
    badness = np.nan_to_num(wrong.error / wrong.allowed if has_bounds else wrong.error, nan=np.inf)
    elements = []
    for _ in range(min(_NEXT_WORST + 1, len(wrong))):
        at = int(np.argmax(badness))
        badness[at] = -1
        elements.append(stats.evidence.element(int(stats.positions[stats.is_wrong][at])))
    shown = output.worst and output.worst.index
    return tuple(element for element in elements if element.index != shown)[:_NEXT_WORST]


def explain(output: OutputRecord, evidence: Evidence) -> Explanation:
    stats = _attempt(lambda: statistics_of(output, evidence))
    if stats is None:
        return Explanation()
    is_noise = bool(_attempt(lambda: is_rounding(stats)))
    found = _attempt(lambda: causes(stats, is_noise)) or []
    # A tolerance that covers a bug would be taken for a remedy. Past a derived bound, noise
    # that fits no type is a bug too.
    kinds = {kind for kind, _ in found}
    is_excusable = kinds == {"precision"} or (is_noise and not kinds and not stats.is_derived)
    return Explanation(
        tuple(Hint(kind, message, output.name) for kind, message in found),
        _attempt(lambda: _next_worst(stats)) or (),
        _attempt(lambda: passing_rule(stats)) if is_excusable else None,
        not stats.evidence.pair.is_whole,
        kinds == {"precision"} or (stats.is_integer and not kinds),
    )
