"""Picks the kernel for a reduction."""

from typing import Any

import refcheck
from refcheck_kernels.reduction import portable
from refcheck_kernels.reduction.operands import require_operands
from refcheck_kernels.tuning import hardware


@refcheck.launcher
def reduce(x: Any, y: Any, axis: int, op: str = "sum", nan_to_zero: bool = False) -> None:
    """Reduce `axis` of the device array `x` into `y`, as `refcheck.references.reduce` defines."""
    require_operands(x, y, axis, op)
    if hardware.capability() >= hardware.AMPERE:
        from refcheck_kernels.reduction import tuned, tuned_rows

        for candidate in (tuned, tuned_rows):
            if candidate.fits(x, y, axis):
                candidate.launch(x, y, axis, op, nan_to_zero)
                return
    portable.reduce(x, y, axis, op, nan_to_zero)
