"""PyTorch, whose kernels are the baselines of `refcheck bench`."""

from functools import cache
from typing import Any

import refcheck


@cache
def pytorch() -> Any:
    try:
        import torch
    except ImportError:
        raise refcheck.UnsupportedError("the baseline needs PyTorch") from None
    if not torch.cuda.is_available():
        raise refcheck.UnsupportedError("the baseline needs a build of PyTorch for CUDA")
    return torch


def tensor(array: Any) -> Any:
    """A Numba device array as a tensor over the same memory."""
    torch = pytorch()
    if array.dtype.name != "bfloat16":
        return torch.as_tensor(array, device="cuda")
    # The CUDA Array Interface has no name for it.
    bits = array.reshape(array.size).view("int16")
    return torch.as_tensor(bits, device="cuda").view(torch.bfloat16).reshape(array.shape)
