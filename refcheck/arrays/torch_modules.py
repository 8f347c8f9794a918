"""Kernels and references that hold PyTorch tensors of their own, as a module holds its weights."""

import copy
import re
import sys
from contextlib import AbstractContextManager
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from refcheck.arrays import closures
from refcheck.arrays.reading import map_leaves
from refcheck.arrays.view import View
from refcheck.dtypes import as_dtype

# The attribute of a function under which `with_held_module` keeps its module.
_HELD = "_refcheck_module"


def is_parameter(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Parameter", ()))


def module_of(function: Any) -> Any:
    """The `nn.Module` that this is, or is a method or a partial of, or holds; or else None."""
    function = function.func if isinstance(function, partial) else function
    owner = function.__self__ if isinstance(function, MethodType) else function
    owner = vars(owner).get(_HELD) if isinstance(owner, FunctionType) else owner
    return owner if isinstance(owner, getattr(sys.modules.get("torch.nn"), "Module", ())) else None


def _is_trained(value: object) -> bool:
    torch = sys.modules["torch"]
    if isinstance(value, torch.nn.Module):
        return any(each.requires_grad for each in value.parameters())
    return isinstance(value, torch.Tensor) and value.is_leaf and value.requires_grad


def with_held_module(function: Any) -> Any:
    """A function that names trainable modules or tensors, as a copy whose module they are.

    One module keeps the names of its parameters. Otherwise they go by the function's variables.
    """
    if not (isinstance(function, FunctionType) and (torch := sys.modules.get("torch"))):
        return function
    found = {name: each for name, each in closures.named_by(function).items() if _is_trained(each)}
    if not found:
        return function
    holder, made = torch.nn.Module(), dict[int, Any]()
    for name, each in found.items():
        is_bare = isinstance(each, torch.Tensor) and not is_parameter(each)
        own = made.setdefault(id(each), torch.nn.Parameter(each.detach()) if is_bare else each)
        (holder._parameters if is_parameter(own) else holder._modules)[name] = own
    held = closures.rebound(function, dict(made))
    vars(held)[_HELD] = own if len(made) == 1 and not is_parameter(own) else holder
    return held


def parameters_of(function: Any) -> dict[str, Any]:
    """By the names that they have without `torch.compile`."""
    module = module_of(function)
    named = () if module is None else module.named_parameters()
    return {name.replace("_orig_mod.", ""): parameter for name, parameter in named}


def unequal_parameters(function: Any, other: Any) -> list[str]:
    """The names that both have, for values that differ in the first one's type."""
    others, torch = parameters_of(other), sys.modules.get("torch")
    pairs = {
        name: (own, others[name]) for name, own in parameters_of(function).items() if name in others
    }
    return [
        name
        for name, (own, theirs) in pairs.items()
        if torch and not any(map(torch.nn.parameter.is_lazy, (own, theirs)))
        if not own.equal(theirs.to(own))
    ]


def with_own_module(function: Any, widen: bool = False) -> Any:
    """The same callable, around a copy of its module."""
    if isinstance(function, partial):
        return partial(with_own_module(function.func, widen), *function.args, **function.keywords)
    module = _copied(old := module_of(function), widen)
    if isinstance(function, FunctionType):
        parts = ([*each.modules(), *each.parameters()] for each in (old, module))
        held = closures.rebound(function, {id(a): b for a, b in zip(*parts, strict=True)})
        vars(held)[_HELD] = module
        return held
    return MethodType(function.__func__, module) if isinstance(function, MethodType) else module


class ModuleReference:
    """An `nn.Module`, or a method of one, as it was when the problem was posed."""

    def __init__(self, reference: Any) -> None:
        self._reference = with_own_module(reference)
        self.weights = [
            View(0, tuple(weight.shape), (0,) * weight.ndim, as_dtype(weight.dtype), None, None)
            for weight in parameters_of(reference).values()
        ]

    @classmethod
    def of(cls, reference: object) -> "ModuleReference | None":
        return None if module_of(reference) is None else cls(reference)

    def copy(self, widen: bool) -> Any:
        """A fresh one for each call, since a call may change its buffers."""
        return with_own_module(self._reference, widen)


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
                memo[id(tensor)] = (
                    torch.nn.Parameter(fresh, tensor.requires_grad)
                    if is_parameter(tensor)
                    else fresh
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
