"""Elementwise arithmetic on large GPU tensors, put off until one kernel can do all of it.

Noise takes a dozen operations for each of the reference's, and each would be a pass over memory.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from refcheck import emulator
from refcheck.tracing import arrays
from refcheck.tracing.arrays import Array
from refcheck.tracing.operations import Operation

# Below this many elements, the passes take less time than compiling does.
SMALLEST_FUSED = 2**24


# C++, with a field for each operand. The first are PyTorch's operations of these names.
FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "rsub": "{1} - {0}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "exp": "::exp({0})",
    "clone": "{0}",
    "abs": "::fabs({0})",
    "fmin": "::fmin({0}, {1})",
    "fmax": "::fmax({0}, {1})",
    # See `Noise.moved`.
    "signs": "__longlong_as_double(__double_as_longlong({0} * {1}) << int({2}))",
    "error": "::copysign(::isfinite({0}) ? {0} : 0.0, {1})",
    "moved": "::isinf({0} + {1}) ? {0} : {0} + {1}",
}
_TRACED = {"add": 2, "sub": 2, "rsub": 2, "mul": 2, "div": 2, "exp": 1}


class Deferred(arrays.Promised):
    """A float64 tensor to be. Each operand is a tensor, a number or another of these."""

    def __init__(self, name: str, *operands: Any) -> None:
        self.name, self.operands = name, operands
        shapes = {tuple(each.shape) for each in operands if hasattr(each, "shape")}
        self.shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)

    def __abs__(self) -> "Deferred":
        return Deferred("abs", self)

    def __add__(self, other: Any) -> "Deferred":
        return Deferred("add", self, other)

    def __mul__(self, other: Any) -> "Deferred":
        return Deferred("mul", self, other)

    def evaluated(self) -> Array:
        names: dict[int, str] = {}
        tensors: list[Array] = []
        numbers: dict[str, float] = {}
        lines: list[str] = []

        def name_of(value: Any) -> str:
            if isinstance(value, int | float):
                numbers[name := f"n{len(numbers)}"] = float(value)
                return name
            if id(value) not in names and isinstance(value, Deferred):
                formula = FORMULAS[value.name].format(*map(name_of, value.operands))
                names[id(value)] = f"v{len(lines)}"
                lines.append(f"T {names[id(value)]} = {formula};")
            elif id(value) not in names:
                names[id(value)] = f"t{len(tensors)}"
                tensors.append(value.resolve_neg())
            return names[id(value)]

        body = f"return {name_of(self)};"
        kernel = _kernel(len(tensors), tuple(numbers), " ".join([*lines, body]))
        device = next(tensor.device for tensor in tensors if tensor.is_cuda)
        return kernel(*(tensor.to(device) for tensor in tensors), **numbers)


@cache
def _kernel(tensors: int, numbers: tuple[str, ...], body: str) -> Any:
    """PyTorch compiles it at the first call, and keeps the code on disk."""
    from torch.cuda.jiterator import _create_jit_fn

    parameters = ", ".join(f"T {name}" for name in (*(f"t{n}" for n in range(tensors)), *numbers))
    source = f"template <typename T> T refcheck_noise({parameters}) {{ {body} }}"
    return _create_jit_fn(source, **dict.fromkeys(numbers, 0.0))


def _is_on_gpu(array: Array) -> bool:
    # The emulator's CPU tensors say that they are on a GPU.
    return array.is_cuda and not emulator.is_hosting()


def pays_for(array: Array) -> bool:
    if isinstance(array, Deferred):
        return True
    is_large = arrays.is_tensor(array) and arrays.size(array) >= SMALLEST_FUSED
    return is_large and _is_on_gpu(array) and arrays.type_name(array) == "float64"


def evaluated(value: Any) -> Any:
    return value.evaluated() if isinstance(value, Deferred) else value


def applied(op: Operation, values: Sequence[Any]) -> Any:
    """The operation's result, put off too if it has a formula."""
    if _TRACED.get(op.name) == len(values) and any(map(pays_for, values)):
        given = [value for value in values if not isinstance(value, int | float)]
        if all(arrays.type_name(value) == "float64" for value in given):
            return Deferred(op.name, *values)
    return op.function(*map(evaluated, values))


def sizes_of(value: Any, result: Array) -> Any:
    """The absolute values in float64, of an array or a number, for work on `result`."""
    is_array = arrays.is_array(value)
    if pays_for(result):
        return Deferred("abs", arrays.wide(value)) if is_array else abs(float(value))
    value = evaluated(value) if is_array else arrays.beside(result, value)
    return abs(arrays.wide(value))


def smaller_of(sizes: Any, other: Any) -> Any:
    if isinstance(sizes, Deferred) or isinstance(other, Deferred):
        return Deferred("fmin", sizes, other)
    is_number = isinstance(other, float)
    return sizes.clip(max=other) if is_number else arrays.namespace(sizes).minimum(sizes, other)


def larger_of(sizes: Any, other: Array) -> Any:
    if isinstance(sizes, Deferred):
        return Deferred("fmax", sizes, other)
    return arrays.namespace(sizes).maximum(sizes, other)
