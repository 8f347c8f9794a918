"""Reduction along one axis: its kernels, its cases and the `reducecalculation` commands."""

import refcheck
from refcheck_kernels.reduction.cases import cases
from refcheck_kernels.reduction.driver import commands
from refcheck_kernels.reduction.launcher import reduce
from refcheck_kernels.reduction.portable import reduction_kernel
from refcheck_kernels.reduction.workloads import WORKLOADS

__all__ = ["plugin", "reduce", "reduction_kernel"]

plugin = refcheck.Plugin(
    name="reduce",
    summary="sum or product along any axis, in float32, float16 or bfloat16",
    kernel=reduce,
    reference=refcheck.references.reduce,
    cases=tuple(cases()),
    commands=commands,
    workloads=WORKLOADS,
)
