"""Elementwise arithmetic on large GPU tensors, put off until one kernel can do all of it.

Noise takes a dozen operations for each of the reference's, and each would be a pass over memory.
"""

import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from refcheck import emulator
from refcheck.arrays.view import joint_axes
from refcheck.gpu import driver
from refcheck.gpu.programs import loaded
from refcheck.toolchain import compiler
from refcheck.toolchain.source import source_of
from refcheck.tracing import arrays
from refcheck.tracing.arrays import Array
from refcheck.tracing.operations import Operation

# Below this many elements, the passes take less time than compiling does.
SMALLEST_FUSED = 2**24
_THREADS, _EACH = 256, 4


# C++, with a field for each operand. The first are PyTorch's operations of these names.
FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "rsub": "{1} - {0}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "exp": "::exp({0})",
    "clone": "{0}",
    "sqrt": "::sqrt({0})",
    "ne": "{0} != {1}",
    "abs": "::fabs({0})",
    "fmin": "::fmin({0}, {1})",
    "finite": "::isfinite({0}) ? {0} : 0.0",
    "fmax": "::fmax({0}, {1})",
    # See `Noise.moved`.
    "signs": "__longlong_as_double(__double_as_longlong({0} * {1}) << int({2}))",
    "copysign": "::copysign({0}, {1})",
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

    __radd__ = __add__

    def __mul__(self, other: Any) -> "Deferred":
        return Deferred("mul", self, other)

    def evaluated(self) -> Array:
        torch = sys.modules["torch"]
        listing = _Listing(self)
        body, tensors, numbers = listing.body, listing.tensors, listing.numbers
        device = next(tensor.device for tensor in tensors if tensor.is_cuda)
        tensors = [tensor.to(device).resolve_neg().expand(self.shape) for tensor in tensors]
        # A result takes the layout of its operands, which the reference may rely on.
        result = torch.empty_like(min(tensors, key=lambda tensor: tensor.stride().count(0)))
        count, tensors = result.numel(), [result, *tensors]
        program = _kernel(body, len(numbers), self.shape, *(each.stride() for each in tensors))
        integers = count, *(tensor.data_ptr() for tensor in tensors)
        stream = torch.cuda.current_stream(device).cuda_stream
        with driver.context(device.index) as context:
            blocks = -(-count // (_THREADS * _EACH))
            loaded(program, context).launch(blocks, _THREADS, integers, numbers, stream)
        return result


class _Listing:
    """Statements that give a result, and the tensors `x1`... and numbers `n0`... that they name."""

    def __init__(self, result: Deferred) -> None:
        self.tensors: list[Array] = []
        self.numbers: list[float] = []
        self._lines: list[str] = []
        self._names: dict[int, str] = {}
        last = f"double y = {self._name_of(result)};"
        self.body = " ".join([*self._lines, last])

    def _name_of(self, value: Any) -> str:
        if isinstance(value, (int, float)):
            self.numbers.append(float(value))
            return f"n{len(self.numbers) - 1}"
        if name := self._names.get(id(value)):
            return name
        if isinstance(value, Deferred):
            formula = FORMULAS[value.name].format(*map(self._name_of, value.operands))
            name = f"v{len(self._lines)}"
            self._lines.append(f"double {name} = {formula};")
        else:
            self.tensors.append(arrays.wide(value))
            name = f"x{len(self.tensors)}"
        self._names[id(value)] = name
        return name


class FusedKernel(NamedTuple):
    source: str

    def ptx(self, capability: tuple[int, int]) -> str:
        source = source_of(self.source, None, ())
        return compiler.build(source, None, "{}{}".format(*capability), ()).ptx


@lru_cache(256)
def _kernel(body: str, numbers: int, shape: tuple[int, ...], *strides: Any) -> FusedKernel:
    """`strides` are the result's and then each tensor's. The slowest extent may be any."""
    offsets, below, axes = ["0"] * len(strides), 1, joint_axes(shape, strides)
    for axis in axes:
        index = f"i / {below}" + f" % {axis.extent}" * (axis is not axes[-1])
        offsets = [f"{at} + {index} * {n}" for at, n in zip(offsets, axis.strides, strict=True)]
        below *= axis.extent
    parameters = [f"double* __restrict__ t{n}" for n in range(len(strides))]
    parameters += [f"double n{n}" for n in range(numbers)]
    loads = " ".join(f"double x{n} = t{n}[{at}];" for n, at in enumerate(offsets) if n)
    return FusedKernel(f"""
        extern "C" __global__ void refcheck_noise(size_t count, {", ".join(parameters)}) {{
            size_t first = size_t(blockIdx.x) * {_THREADS * _EACH} + threadIdx.x;
            double results[{_EACH}];
            // All loads come before any store, so that they overlap.
            #pragma unroll
            for (int k = 0; k < {_EACH}; ++k) {{
                size_t i = min(first + k * {_THREADS}, count - 1);
                {loads} {body} results[k] = y;
            }}
            #pragma unroll
            for (int k = 0; k < {_EACH}; ++k)
                if (size_t i = first + k * {_THREADS}; i < count) t0[{offsets[0]}] = results[k];
        }}""")


def _is_on_gpu(array: Array) -> bool:
    # The emulator's CPU tensors say that they are on a GPU. A wrapper has no memory.
    return bool(array.is_cuda and not emulator.is_hosting() and array.data_ptr())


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


def nonzero(sizes: Any) -> Any:
    """1.0 or 0.0 for each."""
    return Deferred("ne", sizes, 0) if pays_for(sizes) else arrays.wide(sizes != 0)


def quotient(dividend: Any, sizes: Any) -> Any:
    return Deferred("div", dividend, sizes) if isinstance(sizes, Deferred) else dividend / sizes


def finite_part(sizes: Any) -> Array:
    if isinstance(sizes, Deferred):
        return Deferred("finite", sizes).evaluated()
    return arrays.finite_or_zero(sizes)


def smaller_of(sizes: Any, other: Any) -> Any:
    if isinstance(sizes, Deferred) or isinstance(other, Deferred):
        return Deferred("fmin", sizes, other)
    is_number = isinstance(other, float)
    return sizes.clip(max=other) if is_number else arrays.namespace(sizes).minimum(sizes, other)
