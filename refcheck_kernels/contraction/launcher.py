"""Picks the kernel for a contraction."""

from typing import Any

import refcheck
from refcheck_kernels.contraction import kernel
from refcheck_kernels.tuning import hardware


@refcheck.launcher
def contract(spec: str, a: Any, b: Any, c: Any, d: Any, alpha: Any = 1, beta: Any = 0) -> None:
    """Write `refcheck.references.contraction` of device arrays into `d`, which may be `c`."""
    if hardware.capability() >= hardware.AMPERE and hardware.are_device_arrays(a, b, c, d):
        from refcheck_kernels.contraction import tuned

        if tuned.fits(spec, a, b, c, d, alpha, beta):
            tuned.launch(spec, a, b, c, d, alpha, beta)
            return
    kernel.contract(spec, a, b, c, d, alpha, beta)
