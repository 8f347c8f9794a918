"""A product of 64 by 64 matrices in Triton."""

import triton
import triton.language as tl


@triton.jit
def _dot(a, b, c, PRECISION: tl.constexpr):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(c + at, tl.dot(tl.load(a + at), tl.load(b + at), input_precision=PRECISION))


def product(a, b, precision):
    c = a.new_empty(64, 64)
    _dot[(1,)](a, b, c, precision)
    return c
