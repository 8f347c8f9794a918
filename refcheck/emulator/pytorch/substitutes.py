"""PyTorch's operators for which the CPU has no kernel, or one that rounds otherwise than CUDA's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def _layer_norm(x: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """On the CPU, the gradients of a narrow weight and bias are summed in the narrow type."""
    wide = (t if t is None or t.itemsize > 2 else t.float() for t in (x, weight, bias))
    return torch.nn.functional.layer_norm(next(wide), shape, *wide, eps).to(x.dtype)


def _product(function: Any, *args: Any, out_dtype: Any = None, **kwargs: Any) -> Any:
    if args and isinstance(args[-1], torch.dtype):
        args, out_dtype = args[:-1], args[-1]
    return function(*(x.to(out_dtype) if out_dtype else x for x in args), **kwargs)


def _histc(input: Any, *args: Any, **kwargs: Any) -> Any:
    if input.is_floating_point():
        return torch.histc(input, *args, **kwargs)
    return torch.histc(input.double(), *args, **kwargs).to(input.dtype)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.layer_norm: _layer_norm,
    **{f: partial(_product, f) for f in (torch.mm, torch.bmm, torch.addmm, torch.baddbmm)},
    **dict.fromkeys((torch.histc, torch.Tensor.histc), _histc),
}
