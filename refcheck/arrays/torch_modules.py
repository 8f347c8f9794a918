"""References that hold PyTorch tensors of their own, as a module holds its weights."""

import copy
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import MethodType
from typing import Any

from refcheck.arrays.reading import map_leaves
from refcheck.arrays.view import View
from refcheck.dtypes import as_dtype


class ModuleReference:
    """An `nn.Module`, or a method of one, as it was when the problem was posed."""

    def __init__(self, module: Any, method: Callable[..., Any] | None) -> None:
        self._module, self._method = _copied(module, widen=False), method
        self.weights = [
            View(0, tuple(weight.shape), (0,) * weight.ndim, as_dtype(weight.dtype), None, None)
            for weight in module.parameters()
        ]

    @classmethod
    def of(cls, reference: object) -> "ModuleReference | None":
        module_type = getattr(sys.modules.get("torch.nn"), "Module", ())
        if isinstance(reference, MethodType) and isinstance(reference.__self__, module_type):
            return cls(reference.__self__, reference.__func__)
        return cls(reference, None) if isinstance(reference, module_type) else None

    def copy(self, widen: bool) -> Callable[..., Any]:
        """A fresh one for each call, since a call may change its buffers."""
        module: Callable[..., Any] = _copied(self._module, widen)
        return MethodType(self._method, module) if self._method else module


def _widened(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return (
        tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
        if is_inexact
        else tensor
    )


def _copied(module: Any, widen: bool) -> Any:
    """Tensors are copied here: `deepcopy` refuses computed ones, and `double` misses attributes."""
    torch, memo = sys.modules["torch"], {}
    for part in module.modules():
        for tensor in (*part.parameters(False), *part.buffers(False), *vars(part).values()):
            if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor):
                fresh = (_widened(tensor.detach()) if widen else tensor.detach()).clone()
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                memo[id(tensor)] = (
                    torch.nn.Parameter(fresh, tensor.requires_grad) if is_parameter else fresh
                )
    return copy.deepcopy(module, memo)


def mixed_types(error: Exception) -> bool:
    """Whether PyTorch refused to combine float64 with a narrower type."""
    is_torchs = isinstance(error, RuntimeError | ValueError) and "torch" in sys.modules
    return is_torchs and bool(re.search("double|float64|mixed dtype", str(error), re.IGNORECASE))


def promoting() -> AbstractContextManager[Any]:
    """In this thread, a tensor that meets a float64 one is widened first."""
    torch = sys.modules["torch"]

    def promote(_: object, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found: set[Any] = set()
        map_leaves(lambda _, leaf: found.add(getattr(leaf, "dtype", None)), (args, kwargs))
        name = getattr(func, "__name__", "")
        is_in_place = (
            name == "__setitem__" or name.startswith("__i") or name[-1:] == "_" != name[-2:-1]
        )
        if torch.float64 in found and not is_in_place and name not in ("grad", "backward"):
            args, kwargs = map_leaves(
                lambda _, leaf: _widened(leaf) if isinstance(leaf, torch.Tensor) else leaf,
                (args, kwargs),
            )
        return func(*args, **(kwargs or {}))

    mode: AbstractContextManager[Any] = type(
        "Promotion", (torch.overrides.TorchFunctionMode,), {"__torch_function__": promote}
    )()
    return mode
