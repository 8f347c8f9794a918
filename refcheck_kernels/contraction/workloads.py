"""What `refcheck bench contraction` times."""

from typing import Any

import numpy as np

import refcheck
from refcheck_kernels.contraction.problem import GEMM
from refcheck_kernels.tuning import peers

SIZE = 4096


def _inputs(rng: np.random.Generator) -> tuple[Any, ...]:
    """An identifier has its first axis fastest."""
    a, b = (rng.standard_normal((1, SIZE, SIZE), np.float32).T for _ in "ab")
    return GEMM, a, b, None, refcheck.out(a.shape, "float32", (1, SIZE, SIZE * SIZE)), 1, 0


@refcheck.launcher
def torch_matmul(spec: str, a: Any, b: Any, c: Any, d: Any, alpha: Any, beta: Any) -> Any:
    """The product of the transposes is the transposed product, which lies in memory as D does."""
    settings = peers.pytorch().backends.cuda.matmul
    was_allowed, settings.allow_tf32 = settings.allow_tf32, False
    try:
        return (peers.tensor(b)[..., 0].T @ peers.tensor(a)[..., 0].T).T[..., None]
    finally:
        settings.allow_tf32 = was_allowed


WORKLOADS = (
    refcheck.Workload(
        f"{SIZE}x{SIZE}x{SIZE} float32, no TF32",
        _inputs,
        bytes=3 * SIZE**2 * np.dtype(np.float32).itemsize,
        flops=2 * SIZE**3,
        baseline=torch_matmul,
        baseline_name="cuBLAS",
        target=0.7,
    ),
)
