"""Elementwise arithmetic on large GPU tensors, put off until one kernel can do all of it.

Noise takes a dozen operations for each of the reference's, and each would be a pass over memory.
"""

from functools import cache
from typing import Any

from refcheck import emulator
from refcheck.tracing import arrays
from refcheck.tracing.arrays import Array

# Below this many elements, the passes take less time than compiling does.
SMALLEST_FUSED = 2**24


class Deferred:
    """`formula` is C++, with a field for each operand: a tensor, a number or another of these."""

    def __init__(self, formula: str, *operands: Any) -> None:
        self._formula, self._operands = formula, operands

    def __abs__(self) -> "Deferred":
        return Deferred("::fabs({})", self)

    def __add__(self, other: Any) -> "Deferred":
        return Deferred("{} + {}", self, other)

    def __mul__(self, other: Any) -> "Deferred":
        return Deferred("{} * {}", self, other)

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
                formula = value._formula.format(*map(name_of, value._operands))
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


def pays_for(array: Array) -> bool:
    is_large = arrays.is_tensor(array) and arrays.size(array) >= SMALLEST_FUSED
    # The emulator's CPU tensors say that they are on a GPU.
    is_on_gpu = is_large and array.is_cuda and not emulator.is_hosting()
    return is_on_gpu and arrays.type_name(array) == "float64"


def sizes_of(array: Array, result: Array) -> Any:
    """The absolute values in float64, for work on `result`."""
    values = arrays.wide(array)
    return abs(Deferred("{}", values) if pays_for(result) else values)


def smaller_of(sizes: Any, other: Any) -> Any:
    if isinstance(sizes, Deferred):
        return Deferred("::fmin({}, {})", sizes, other)
    is_number = isinstance(other, float)
    return sizes.clip(max=other) if is_number else arrays.namespace(sizes).minimum(sizes, other)
