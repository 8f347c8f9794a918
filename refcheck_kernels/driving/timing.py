"""A driver's timing flags, by way of `Problem.benchmark`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import refcheck


class Times(NamedTuple):
    """Milliseconds for each run. Only the wall times include the launch from Python."""

    device_ms: list[float]
    wall_ms: list[float]
    # Lines to print. The check's own warnings, which the driver has shown, are not among them.
    warnings: Sequence[str] = ()


def time_kernel(kernel: Any, problem: refcheck.Problem, warmups: int, runs: int) -> Times:
    """Call it only if `on_gpu`. A kernel that fails, also while timed, raises ValidationError."""
    result = problem.benchmark(kernel, warmups=warmups, runs=runs)
    shown = () if result.report is None else result.report.warnings
    return Times(
        [1000 * seconds for seconds in result.samples],
        [1000 * seconds for seconds in result.wall_samples],
        [f"warning: {warning}" for warning in result.warnings if warning not in shown],
    )
