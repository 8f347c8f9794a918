"""What `refcheck bench attention` times."""

import math
from functools import cache, partial
from typing import Any

import numpy as np

import refcheck
from refcheck_kernels.attention.cases import USUAL_SHAPE, WINDOW, random_inputs
from refcheck_kernels.tuning import peers


@cache
def _band(length: int, window: int, device: Any) -> Any:
    tokens = peers.pytorch().arange(length, device=device)
    distance = tokens[:, None] - tokens
    return (distance >= 0) & (distance <= window)


@refcheck.launcher
def masked_attention(qkv: Any, out: Any, window: int) -> Any:
    q, k, v = peers.tensor(qkv).permute(2, 0, 3, 1, 4)
    attend = peers.pytorch().nn.functional.scaled_dot_product_attention
    return attend(q, k, v, _band(qkv.shape[1], window, q.device)).transpose(1, 2)


def _workload(dtype: str, target: float) -> refcheck.Workload:
    batch, length, heads, head_size = USUAL_SHAPE
    visible_pairs = batch * heads * sum(min(query, WINDOW) + 1 for query in range(length))
    return refcheck.Workload(
        f"{'x'.join(map(str, USUAL_SHAPE))} {dtype}, window {WINDOW}",
        partial(random_inputs, USUAL_SHAPE, WINDOW, dtype=dtype),
        bytes=4 * math.prod(USUAL_SHAPE) * np.dtype(dtype).itemsize,
        # Each pair takes a multiplication and an addition for each column of K, and of V.
        flops=4 * head_size * visible_pairs,
        baseline=masked_attention,
        baseline_name="masked scaled_dot_product_attention",
        target=target,
    )


WORKLOADS = _workload("float32", 3), _workload("float16", 1.5)
