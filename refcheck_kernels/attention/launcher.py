"""Picks the kernel for local attention."""

from typing import Any

import numpy as np

import refcheck
from refcheck_kernels.attention import portable
from refcheck_kernels.tuning import hardware


def _tuned_for(dtype: Any) -> Any:
    if dtype == np.float16:
        from refcheck_kernels.attention import tensor_cores

        return tensor_cores
    from refcheck_kernels.attention import tuned

    return tuned


@refcheck.launcher
def local_attention(qkv: Any, out: Any, window: int = 128, workspace: Any = None) -> None:
    """Fill the device array `out` as `refcheck.references.local_attention` defines.

    It needs no `workspace`, and takes one only to fit every form of the driver's call.
    """
    portable.require_operands(qkv, out, window)
    if hardware.capability() >= hardware.AMPERE and hardware.are_device_arrays(qkv, out):
        tuned = _tuned_for(qkv.dtype)
        if tuned.fits(qkv, out, window):
            tuned.launch(qkv, out, window)
            return
    portable.local_attention(qkv, out, window)
