"""Write a floating array times a factor, on the host or a GPU."""

import math
from collections.abc import Sequence

import numpy as np

from refcheck.arrays.transfer import on_device, upload_table
from refcheck.arrays.view import Array, View, axis_table, joint_axes
from refcheck.dtypes import DType, bits_type, is_extended, is_inexact, part_type
from refcheck.gpu import driver
from refcheck.gpu.programs import GpuProgram, loaded

SCALE = GpuProgram("refcheck.timing.scale_kernel", "scale_kernel")
_THREADS = 256


def can_scale(views: Sequence[View]) -> bool:
    """Whether arrays that share memory, or just one, agree on where each floating value is."""
    dtype = views[0].dtype
    if not is_inexact(dtype) or is_extended(dtype):
        return False
    word = part_type(dtype).itemsize
    return all(view.size and view.dtype == dtype and view.word_size >= word for view in views)


def products_table(part: DType, factor: float) -> Array:
    """For the bits of each value of a narrow type, those of its product. NaN stays as it is."""
    bits = np.arange(256**part.itemsize).astype(bits_type(part))
    with np.errstate(all="ignore"):
        values = bits.view(part).astype(np.float32)
        products = (values * np.float32(factor)).astype(part)
    return np.where(np.isnan(values), bits, products.view(bits.dtype))


def scale(target: View, source: View, factor: float) -> None:
    """`source` is other memory, on the same device. The gaps in `target` are left alone."""
    part = part_type(target.dtype)
    to, at = target.as_words(part.itemsize), source.as_words(part.itemsize)
    products = products_table(part, factor) if part.itemsize <= 2 else None
    if target.device is not None:
        _scale_on_gpu(to, at, factor, products, target.device)
    elif products is None:
        with np.errstate(all="ignore"):
            np.multiply(at.as_type(part).numpy(), part.type(factor), out=to.as_type(part).numpy())
    else:
        to.numpy()[...] = products[at.numpy()]


def _scale_on_gpu(to: View, at: View, factor: float, products: Array | None, device: int) -> None:
    axes = joint_axes(to.shape, (to.strides, at.strides))
    count = math.prod(axis.extent for axis in axes)
    uploaded = None if products is None else on_device(View.of(products), device)
    with driver.context(device) as context:
        blocks = min(-(-count // _THREADS), 8 * context.multiprocessors)
        table = upload_table(axis_table(axes), context)
        integers = (to.address, at.address, count, table, len(axes), to.dtype.itemsize)
        lookup = 0 if uploaded is None else uploaded.address
        loaded(SCALE, context).launch(blocks, _THREADS, (*integers, lookup), (factor,))
        driver.wait()
