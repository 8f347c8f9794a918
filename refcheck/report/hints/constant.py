"""An output that holds one value everywhere."""

import numpy as np

from refcheck.report.hints.survey import Survey


def constant(survey: Survey) -> str | None:
    actual, expected = survey.seen.actual, survey.seen.expected
    value = actual[0]
    if len(actual) < 2 or survey.has_unwritten or not np.isfinite(value) or np.any(actual != value):
        return None
    # Then it is meant to be constant, and only the value is wrong.
    if value and np.all(expected == expected[0]):
        return None
    is_all = len(actual) == survey.output.size
    which = "element" if is_all else "compared element" if survey.is_complete else "sampled element"
    digits = 16 if survey.is_integer else 7
    shown = bool(value) if survey.output.dtype == "bool" else f"{value or 0:.{digits}g}"
    return (
        f"the output is constant: every {which} is {shown}; "
        "check that the kernel reads its inputs and stores its result"
    )
