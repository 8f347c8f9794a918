"""What `refcheck bench` times."""

from functools import partial
from typing import Any

import refcheck
from refcheck_kernels.hgemm.cases import product_inputs
from refcheck_kernels.tuning.peers import tensor

SIZE = 4096


@refcheck.launcher
def _cublas(a: Any, b: Any, c: Any) -> Any:
    return tensor(a) @ tensor(b)


workloads = (
    refcheck.Workload(
        f"{SIZE}x{SIZE}x{SIZE}",
        partial(product_inputs, SIZE, SIZE, SIZE),
        flops=2 * SIZE**3,
        baseline=_cublas,
        baseline_name="cuBLAS",
        target=0.6,
    ),
)
