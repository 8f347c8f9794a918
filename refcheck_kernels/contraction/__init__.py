"""Tensor contraction and convolution: their kernels and cases, and `refcheck contraction`."""

import refcheck
from refcheck_kernels.contraction.cases import contraction_cases, convolution_cases
from refcheck_kernels.contraction.convolution import convolve
from refcheck_kernels.contraction.driver import command
from refcheck_kernels.contraction.launcher import contract
from refcheck_kernels.contraction.problem import reference
from refcheck_kernels.contraction.workloads import WORKLOADS

plugins = (
    refcheck.Plugin(
        name="contraction",
        summary="alpha * sum(A * B) + beta * C over any indices and strides, in 24 type sets",
        kernel=contract,
        reference=reference,
        cases=tuple(contraction_cases()),
        commands=(command,),
        workloads=WORKLOADS,
    ),
    refcheck.Plugin(
        name="convolution",
        summary="forward convolution of NCHW images by KCYX filters",
        kernel=convolve,
        reference=refcheck.references.convolution,
        cases=tuple(convolution_cases()),
    ),
)
