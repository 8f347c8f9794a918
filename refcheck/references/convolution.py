"""A forward convolution of images, as deep learning defines it: the filter is not flipped."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from refcheck.dtypes import is_inexact
from refcheck.errors import UsageError
from refcheck.references.operands import numbers, wide

HeightWidth = int | Sequence[int]


def _pair(value: Any, name: str, least: int) -> tuple[int, int]:
    both = list(value) if isinstance(value, tuple | list) else [value, value]
    if len(both) != 2 or not all(isinstance(n, Integral) and int(n) >= least for n in both):
        raise UsageError(
            f"{name}={value!r} must be a whole number, {least} or more, or one for each of the "
            "height and the width"
        )
    return int(both[0]), int(both[1])


def convolution(
    x: ArrayLike,
    w: ArrayLike,
    stride: HeightWidth = 1,
    padding: HeightWidth = 0,
    dilation: HeightWidth = 1,
) -> NDArray[Any]:
    """Images `(N, C, H, W)` by filters `(K, C, Y, X)` give `(N, K, P, Q)`, in 64 bits.

    `stride`, `padding` and `dilation` are each one number, or a pair for height and width.
    """
    x, w = numbers(x, "x", 4), numbers(w, "w", 4)
    strides, dilations = _pair(stride, "stride", 1), _pair(dilation, "dilation", 1)
    pads = _pair(padding, "padding", 0)
    if x.shape[1] != w.shape[1]:
        raise UsageError(f"x has {x.shape[1]} channels, but w has {w.shape[1]}")
    if is_inexact(x.dtype) or is_inexact(w.dtype):
        x, w = wide(x), wide(w)
    else:
        x, w = x.astype(np.int64), w.astype(np.int64)

    x = np.pad(x, [(0, 0), (0, 0), *((pad, pad) for pad in pads)])
    reach = [(taps - 1) * step + 1 for taps, step in zip(w.shape[2:], dilations, strict=True)]
    if 0 in w.shape[2:] or reach[0] > x.shape[2] or reach[1] > x.shape[3]:
        raise UsageError(
            f"a filter of {w.shape[2]}x{w.shape[3]} with dilation={dilation!r} does not fit "
            f"the padded image of {x.shape[2]}x{x.shape[3]}"
        )
    height, width = ((x.shape[2 + axis] - reach[axis]) // strides[axis] + 1 for axis in (0, 1))

    result = np.zeros((len(x), len(w), height, width), np.result_type(x, w))
    filters = w.reshape(len(w), x.shape[1], w.shape[2] * w.shape[3])
    corners = [(i * dilations[0], j * dilations[1]) for i, j in np.ndindex(w.shape[2:])]
    with np.errstate(all="ignore"):
        # One product for each image: a sum for each tap would cost Auto a rounding of them all.
        for number, image in enumerate(x):
            taps = [image[:, i :: strides[0], j :: strides[1]] for i, j in corners]
            patches = np.stack([tap[:, :height, :width] for tap in taps], 1)
            result[number] = np.tensordot(filters, patches, 2)
    return result
