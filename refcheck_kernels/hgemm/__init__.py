"""Half-precision GEMM: the plugin and its driver."""

import refcheck
from refcheck_kernels.hgemm.cases import cases
from refcheck_kernels.hgemm.driver import command
from refcheck_kernels.hgemm.kernel import hgemm
from refcheck_kernels.hgemm.workloads import workloads

plugin = refcheck.Plugin(
    name="hgemm",
    summary="float16 matrix product, accumulated in float32",
    kernel=hgemm,
    reference=refcheck.references.gemm,
    cases=tuple(cases()),
    commands=[command],
    workloads=workloads,
)
