"""The bytes that fill outputs, workspaces and redzones before a run."""

from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from refcheck.arrays.view import Array
from refcheck.dtypes import DType, bits_type, float_info, is_inexact, part_type

Side = Literal["front", "back"]


class FillPatterns(NamedTuple):
    """Which arguments get the second of two patterns, in their poison and in their guards.

    Each field has a bit for each argument. The first pattern is NaN wherever the type has one, and
    else a large negative integer. The second is large, finite and positive, since a maximum or a
    comparison can swallow NaN.
    """

    poison: int
    guard: int
    # The end of the arrays that lies at a page's edge, and which of them have a fence there.
    side: Side | None = None
    fenced: int = 0
    # Which configuration an autotuned kernel takes on the emulator.
    configuration: int = 0
    # A kernel's parameter that gets NaN after a backward launch races on it, to show what it feeds.
    dyed: str = ""


FIRST, SECOND = FillPatterns(0, 0), FillPatterns(-1, -1)


def _float_bits(dtype: DType, variant: int, salt: int) -> int:
    if dtype.itemsize == 1:
        with np.errstate(invalid="ignore"):
            values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float64)
        nans = np.flatnonzero(np.isnan(values))
        if variant == 0 and nans.size:
            return int(nans[salt % nans.size])
        # The finite values in order, without the unused high bits of a type under one byte.
        finite = np.unique(np.where(np.isfinite(values), values, 0), return_index=True)[1]
        return int(finite[(salt % 6) if variant == 0 else -2 - salt % 6])
    mantissa = float_info(dtype).nmant
    exponent = (1 << (8 * dtype.itemsize - 1 - mantissa)) - 1
    # The top bit of the payload stays clear: arithmetic on a signalling NaN changes its bits.
    payloads = (1 << (mantissa - 1)) - 1
    payload = 1 + (0x5A5A5A5A5A5A5 + salt) % payloads
    return ((exponent if variant == 0 else exponent - exponent // 8) << mantissa) | payload


@cache
def pattern(dtype: DType, variant: int, salt: int) -> Array:
    """One element. Each `salt` gives other bytes, so that a copy of another pattern shows."""
    part = part_type(dtype)
    if is_inexact(dtype) and part.itemsize <= 8:
        words = np.full(dtype.itemsize // part.itemsize, _float_bits(part, variant, salt), "u8")
        raw = words.astype(bits_type(part)).view(np.uint8)
    else:
        raw = np.full(dtype.itemsize, (0xA5, 0x5A)[variant] + salt % 37, np.uint8)
    return raw.view(dtype).reshape(())


def poison(dtype: DType, fill: FillPatterns, number: int) -> Array:
    """What argument `number` holds until the kernel writes it."""
    return pattern(dtype, fill.poison >> number & 1, 2 * number)


def guard_pattern(dtype: DType, fill: FillPatterns, number: int) -> Array:
    return pattern(dtype, fill.guard >> number & 1, 2 * number + 1)
