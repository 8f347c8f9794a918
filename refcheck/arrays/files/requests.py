"""What a caller asks of a file, a type and a shape, and the errors that answer it."""

import math
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from refcheck.arrays.view import Array
from refcheck.dtypes import DType, as_dtype, is_from_ml_dtypes, kind_of, name_of, native
from refcheck.errors import UsageError
from refcheck.wording import count_of, first_true, subscript

Shape = tuple[int, ...]
# NumPy's limit.
MOST_AXES = 64

# NumPy reads the first three as 64 bits wide, and the author of a C++ kernel means 32.
_TWO_MEANINGS = {
    "float": "float32 or float64",
    "int": "int32 or int64",
    "uint": "uint32 or uint64",
    "long": "int32 or int64",
    "complex": "complex64 or complex128",
    "fp8": "float8_e4m3fn or float8_e5m2",
    "float8": "float8_e4m3fn or float8_e5m2",
}
# "f16" is among them since NumPy would read it as 16 bytes.
_SHORT_NAMES = {"bf16": "bfloat16"} | {
    f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)
}


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "()"


def quoted(text: str, limit: int = 48) -> str:
    text = text.strip()
    return repr(text if len(text) <= limit else text[:limit] + "...")


@dataclass(frozen=True)
class FileOrigin:
    """Where an array comes from, for messages."""

    name: str
    # A remedy is spelled as its reader would type it.
    on_command_line: bool = False

    def member(self, key: str) -> "FileOrigin":
        return replace(self, name=f"{self.name}[{quoted(key, 200)}]")

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.name} {problem}")

    def error_at(self, line: int, problem: str) -> UsageError:
        return UsageError(f"{self.name}, line {line}: {problem}")

    def dtype_option(self, name: str) -> str:
        return f"--dtype {name}" if self.on_command_line else f"dtype='{name}'"

    def shape_option(self, shape: Shape) -> str:
        return f"--shape {shape_text(shape)}" if self.on_command_line else f"shape={shape}"


def requested_dtype(spec: object, option: str) -> DType | None:
    if spec is None:
        return None
    if isinstance(spec, str):
        if spec in _TWO_MEANINGS:
            raise UsageError(f"{option}{spec} has two meanings; give {_TWO_MEANINGS[spec]}")
        spec = _SHORT_NAMES.get(spec.lower(), spec)
    try:
        dtype = as_dtype(spec)
    except (UsageError, SyntaxError):
        dtype = None
    if dtype is None or kind_of(dtype) is None:
        raise UsageError(
            f"{option}{spec} is not a type of number; give one such as float32, bfloat16 or int32"
        )
    return dtype


def requested_shape(spec: int | Iterable[int] | str | None, option: str) -> Shape | None:
    if spec is None:
        return None
    try:
        if isinstance(spec, str):
            shape = tuple(map(int, re.split(r"[xX*,\u00d7]", spec.strip("()[], "))))
        else:
            shape = tuple(map(operator.index, spec if isinstance(spec, Iterable) else [spec]))
    except (TypeError, ValueError):
        shape = (-1,)
    if min(shape, default=0) < 0:
        example = "2x3" if isinstance(spec, str) else "(2, 3)"
        raise UsageError(f"{option}{spec} is no shape; give lengths of 0 or more, as in {example}")
    return shape


def reshaped(array: Array, shape: Shape | None, origin: FileOrigin) -> Array:
    if shape is None or shape == array.shape:
        return array
    if math.prod(shape) != array.size:
        raise origin.error(
            f"holds {count_of(array.size, 'value')}, "
            f"but {origin.shape_option(shape)} needs {math.prod(shape):,}"
        )
    try:
        return array.reshape(shape)
    except ValueError as error:
        raise origin.error(f"cannot take {origin.shape_option(shape)}: {error}") from None


def converted_exactly(array: Array, dtype: DType, origin: FileOrigin) -> Array:
    """The same values in another type, or an error that names one which would change."""
    if native(dtype) == native(array.dtype):
        return array
    holds, asked = f"holds {name_of(array.dtype)}", origin.dtype_option(name_of(dtype))
    kinds = kind_of(array.dtype), kind_of(dtype)
    if kinds == ("integer", "floating") and array.itemsize == dtype.itemsize <= 2:
        raise origin.error(
            f"{holds}, so {asked} could mean its values or its bits; "
            "leave that out, or save bits as a raw file"
        )
    if kinds[0] == "complex" and kinds[1] != "complex":
        raise origin.error(f"{holds}, and {asked} would drop the imaginary parts; leave that out")
    with np.errstate(all="ignore"):
        source = array
        if is_from_ml_dtypes(array.dtype):
            source = array.astype(np.complex128 if kinds[0] == "complex" else np.float64)
        result = source.astype(dtype)
        real = result.astype(np.complex128).real if kinds[0] != kinds[1] == "complex" else result
        back = real.astype(source.dtype)
        changed = (back != source) & ((back == back) | (source == source))
        if "complex" not in kinds:
            # Between signed and unsigned, a value wraps there and back again.
            changed |= (source < 0) != (result.astype(np.float64) < 0)
    if changed.any():
        index = first_true(changed)
        raise origin.error(
            f"{holds}, and {asked} would change {subscript('', index)} "
            f"from {array[index]!s} to {result[index]!s}; leave that out"
        )
    return np.asarray(result)
