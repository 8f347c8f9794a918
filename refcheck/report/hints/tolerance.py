"""The tolerance under which a failed output would have passed."""

import math
from decimal import ROUND_CEILING, Context

import numpy as np

from refcheck.report.hints.fitting import finite_median
from refcheck.report.hints.survey import Survey
from refcheck.strategies.pointwise import Pointwise
from refcheck.strategies.tolerance import Tolerance


def _rounded_up(number: float) -> float:
    """To two digits, so that it prints as it is."""
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(repr(number)))


def _passes_a_constant(survey: Survey, rtol: float, atol: float) -> bool:
    """If the expected values are all one, only zeros count: no rule could refuse that value."""
    expected = survey.seen.expected[np.isfinite(survey.seen.expected)]
    allowed = atol + rtol * abs(expected)
    if np.all(expected == expected[0]):
        return bool(abs(expected[0]) <= allowed[0])
    parts = expected.real, expected.imag
    return all(np.max(part - allowed) <= np.min(part + allowed) for part in parts)


def passing_rule(survey: Survey) -> Pointwise | None:
    """The tighter of a relative and an absolute rule, of those that still test something."""
    output, evidence = survey.output, survey.evidence
    pair, rule = evidence.pair, evidence.tolerance
    if survey.has_unwritten or not math.isfinite(output.max_abs_error):
        return None
    absolute, relative = output.max_abs_error, output.max_rel_error
    if rule is None or rule.round_expected or rule.by_part:
        summary = pair.scan(Tolerance(atol=math.inf, equal_nan=True))
        absolute, relative = summary.max_abs_error, summary.max_rel_error
    # With a margin over the largest error this must pass, which spares a large output a trial.
    safe = _rounded_up(absolute * 1.001)
    options = [(0.0, _rounded_up(absolute))] * survey.is_complete + [(0.0, safe)]
    if relative < 0.5:
        is_tighter = relative * finite_median(abs(survey.typical.expected)) < absolute
        options.insert(0 if is_tighter else len(options), (_rounded_up(relative), 0.0))
    may_hold_nan = rule is None or rule.equal_nan
    for rtol, atol in options:
        if not math.isfinite(atol) or _passes_a_constant(survey, rtol, atol):
            continue
        if atol and not survey.is_complete:
            return Pointwise(atol=atol, equal_nan=may_hold_nan)
        for equal_nan in (False, True) if may_hold_nan else (False,):
            tolerance = Tolerance(rtol=rtol, atol=atol, equal_nan=equal_nan)
            if not pair.scan(tolerance).mismatches:
                return Pointwise(rtol=rtol, atol=atol, equal_nan=equal_nan)
    return None
