"""How far a kernel is from the full bound, and not from the first one that happens to pass."""

from contextlib import contextmanager
from unittest import mock

import refcheck
from refcheck.tolerance import auto, comparison


@contextmanager
def full_bounds_only():
    with (
        mock.patch.object(comparison, "stages", lambda runs: [runs]),
        mock.patch.object(auto, "_if_exact", lambda _: None),
    ):
        yield


def worst_ratio(report):
    return max((output.worst_ratio or 0.0 for output in report.outputs), default=0.0)


def reports_of(case, strategy=None):
    """The reports of a case's right kernels, and those of its wrong ones, by name."""
    problem = refcheck.prepare(case.reference, case.inputs, strategy=strategy)
    return tuple(
        {name: problem.check(kernel) for name, kernel in kernels.items()}
        for kernels in (case.right, case.wrong)
    )
