"""Have PyTorch's selections share a gradient evenly among ties, as `amax` does."""

import math
import re
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# Functions that give values and indices, and the place of `dim` among their arguments.
_RANKINGS = {"max": 1, "min": 1, "median": 1, "nanmedian": 1, "sort": 1, "topk": 2, "kthvalue": 2}
_POOLING = re.compile(r"(adaptive_)?max_pool(\d)d(_with_indices)?")


def _means_of_ties(x: torch.Tensor, dim: int) -> torch.Tensor:
    """The same values, each as the mean of all along `dim` that equal it."""
    ordered, order = x.detach().sort(dim)
    ranks = (ordered != ordered.roll(1, dim)).cumsum(dim)
    groups = torch.empty_like(order).scatter(dim, order, ranks % x.shape[dim])
    means = torch.zeros_like(x).scatter_reduce(dim, groups, x, "mean", include_self=False)
    return means.gather(dim, groups)


def _ranked(x: torch.Tensor, dim: int, indices: torch.Tensor) -> torch.Tensor:
    picks = indices if indices.ndim == x.ndim else indices.unsqueeze(dim)
    return _means_of_ties(x, dim).gather(dim, picks).reshape(indices.shape)


def _windows(length: int, count: int, axis: int, options: dict[str, Any] | None) -> torch.Tensor:
    """A row of indices for each, with `length` for none. Adaptive pooling has no options."""
    numbers = torch.arange(count)[:, None]
    if options is None:
        starts, ends = numbers * length // count, -(-(numbers + 1) * length // count)
        indices = starts + torch.arange(int((ends - starts).max()))
        return indices.where(indices < ends, length)

    def option(name: str, default: int) -> int:
        value = options.get(name) or default
        return int(value if isinstance(value, int) else value[axis % len(value)])

    width = option("kernel_size", 1)
    starts = numbers * option("stride", width) - option("padding", 0)
    indices = starts + torch.arange(width) * option("dilation", 1)
    return indices.where((indices >= 0) & (indices < length), length)


def _pooled(x: torch.Tensor, shape: Any, options: dict[str, Any] | None) -> torch.Tensor:
    """`shape` is that of the result's pooled axes."""
    first = x.ndim - len(shape)
    windows = torch.nn.functional.pad(x, (0, 1) * len(shape), value=-math.inf)
    for axis in reversed(range(len(shape))):
        indices = _windows(x.shape[first + axis], shape[axis], axis, options).to(x.device)
        windows = windows[(slice(None),) * (first + axis) + (indices,)]
    return windows.amax([first + 2 * axis + 1 for axis in range(len(shape))])


class SharedTies(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result = func(*args, **kwargs)
        pooling, is_pair = _POOLING.fullmatch(name), isinstance(result, tuple)
        if not (pooling or (name in _RANKINGS and is_pair)):
            return result
        x, values = args[0] if args else kwargs["input"], result[0] if is_pair else result
        if not (values.requires_grad and values.numel() and x.ndim):
            return result
        if pooling:
            names = "kernel_size", "stride", "padding", "dilation"
            options = None if pooling[1] else dict(zip(names, args[1:], strict=False)) | kwargs
            shared = _pooled(x, values.shape[-int(pooling[2]) :], options)
        else:
            named = kwargs.get("dim", kwargs.get("axis", -1))
            shared = _ranked(x, (*args[_RANKINGS[name] :], named)[0], result[1])
        return type(result)((shared, result[1])) if is_pair else shared
