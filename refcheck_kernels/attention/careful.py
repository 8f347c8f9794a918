"""What a tuned kernel falls back on where its result is not finite.

The cause may be a hidden value times its weight of zero, or the range of float32. So this works in
float64, and never looks at a hidden key.
"""

import math
from typing import Any

from numba import cuda, float64

from refcheck_kernels.attention.portable import K, V
from refcheck_kernels.tuning.threads import ALL_LANES, WARP


@cuda.jit(device=True)
def attend_carefully(source: Any, target: Any, query: int, window: int, head_size: int) -> None:
    """A whole warp calls this for one query.

    `source` is qkv's memory, the head's offset there, and the strides of a token and of a part.
    `target` is the same for the result, which has no parts.
    """
    (qkv, first, token_stride, part_stride), (out, out_first, out_stride) = source, target
    lane = cuda.threadIdx.x % WARP
    for start in range(0, head_size, WARP):
        column = min(start + lane, head_size - 1)
        peak, total, result = -math.inf, 0.0, 0.0
        for key in range(max(query - window, 0), query + 1):
            q, k = first + query * token_stride, first + key * token_stride + K * part_stride
            score = 0.0
            for d in range(lane, head_size, WARP):
                score += float64(qkv[q + d]) * float64(qkv[k + d])
            for bit in range(5):
                score += cuda.shfl_xor_sync(ALL_LANES, score, 1 << bit)
            score /= math.sqrt(head_size)
            old_peak, peak = peak, score if score > peak else peak
            shift = peak if peak > -math.inf else 0.0
            decay, weight = math.exp(old_peak - shift), math.exp(score - shift)
            total = total * decay + weight
            result = result * decay + weight * float64(qkv[k + (V - K) * part_stride + column])
        if start + lane < head_size:
            out[out_first + query * out_stride + column] = result / total
