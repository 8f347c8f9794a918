"""What `refcheck bench reduce` times: the driver's default shape, and MIOpen's large ones."""

import math
from functools import partial
from typing import Any

import numpy as np

import refcheck
from refcheck_kernels.reduction.cases import random_inputs
from refcheck_kernels.reduction.operands import result_shape
from refcheck_kernels.tuning import peers

# Auto runs the reference many times, which takes too long for more elements than this.
_MOST_FOR_AUTO = 2**24


@refcheck.launcher
def torch_sum(x: Any, y: Any, axis: int, op: str, nan_to_zero: bool) -> Any:
    return peers.tensor(x).sum(axis)


def _workload(shape: tuple[int, ...], axis: int, dtype: str = "float32") -> refcheck.Workload:
    terms, results = math.prod(shape), math.prod(result_shape(shape, axis))
    return refcheck.Workload(
        f"sum of {'x'.join(map(str, shape))} {dtype}, axis {axis}",
        partial(random_inputs, shape, axis, dtype, "sum", False),
        strategy=refcheck.presets.torch(dtype) if terms > _MOST_FOR_AUTO else None,
        bytes=(terms + results) * np.dtype(dtype).itemsize,
        baseline=torch_sum,
        baseline_name="torch.sum",
        target=1,
    )


WORKLOADS = (
    _workload((256, 4, 8732), 1),
    _workload((256, 4, 8732), 1, "float16"),
    _workload((8, 1024, 768), 0),
    _workload((16, 1024, 768), 0),
    _workload((48, 8, 512, 512), 0),
    _workload((16, 311, 98, 512), 2),
)
