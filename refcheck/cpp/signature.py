"""Checks a launch's arguments against the kernel's parameters, and packs them as it reads them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from refcheck.arrays.reading import is_number, library_of, resolved
from refcheck.arrays.transfer import to_numpy
from refcheck.arrays.view import View
from refcheck.dtypes import DType, as_dtype, kind_of, name_of, part_type
from refcheck.emulator.ptx.dwarf import VOID, CType
from refcheck.emulator.ptx.lowering import parameters_of
from refcheck.emulator.ptx.module import PtxModule
from refcheck.emulator.ptx.syntax import Function, Variable
from refcheck.errors import UsageError

# The structs that CUDA's and PyTorch's headers have for narrow floats.
_NARROW_FLOATS = {
    **dict.fromkeys(("__half", "half", "Half"), "float16"),
    **dict.fromkeys(("__nv_bfloat16", "nv_bfloat16", "BFloat16"), "bfloat16"),
    "__nv_fp8_e4m3": "float8_e4m3fn",
    "__nv_fp8_e5m2": "float8_e5m2",
}


class Raw(bytes):
    """An argument that is passed as these bytes, whatever the parameter's type, as CuPy does."""


class Parameter(NamedTuple):
    name: str
    type: CType
    offset: int


class Packed(NamedTuple):
    """The bytes of all parameters, but for the pointers: each with its place and its name."""

    parameters: bytes
    pointers: list[tuple[int, str, View]]


def _from_ptx(variable: Variable) -> CType:
    """All that is known without debug information. A `void` parameter goes by its argument."""
    if variable.shape:
        return CType("struct", f"{variable.size} bytes", variable.size)
    is_float = variable.type in ("f32", "f64")
    return CType("float" if is_float else "void", f".{variable.type}", variable.size)


def view_of(value: object, name: str) -> View | None:
    if isinstance(value, View):
        return value
    return library.view(resolved(value), name) if (library := library_of(value)) else None


def _float_type(kind: CType) -> DType | None:
    if kind.kind == "float":
        return np.dtype(f"f{kind.size}")
    is_narrow = kind.kind == "struct" and kind.name in _NARROW_FLOATS
    return as_dtype(_NARROW_FLOATS[kind.name]) if is_narrow else None


def _fits(dtype: DType, element: CType) -> bool:
    """Whether an array of `dtype` may be given for a pointer to `element`."""
    is_integer = dtype.kind in "iub" and dtype.itemsize == element.size
    if element.kind == "array" and element.target:
        return _fits(dtype, element.target)
    if (wanted := _float_type(element)) is not None:
        return part_type(dtype) == wanted or (dtype.kind == "u" and is_integer and element.size < 4)
    if element.kind == "struct" and dtype.names:
        return dtype.itemsize == element.size and _has_layout(dtype, element)
    if element.kind == "struct":
        return element.size % dtype.itemsize == 0
    return is_integer or element.kind == "void" or (element.size == 1 and element.kind != "bool")


def _has_layout(dtype: DType, kind: CType) -> bool:
    fields = list((dtype.fields or {}).values())
    return len(fields) != len(kind.members) or all(
        offset == place and (member.kind in ("struct", "array") or _fits(field, member))
        for (field, offset, *_), (_, place, member) in zip(fields, kind.members, strict=True)
    )


class Signature:
    def __init__(self, name: str, entry: Function, names: PtxModule, symbol: str) -> None:
        """`names` has the debug information, in which the kernel is `symbol`."""
        variables = [each for each in entry.parameters if isinstance(each, Variable)]
        declared = names.debug.parameters(symbol)
        if [kind.size for _, kind in declared] != [variable.size for variable in variables]:
            declared = [(v.name.removeprefix(entry.name + "_"), _from_ptx(v)) for v in variables]
        places = parameters_of(entry)
        self.name, self._size = name, sum(places[-1]) if places else 0
        self.parameters = [
            Parameter(own or f"parameter_{number}", kind, place.offset)
            for number, ((own, kind), place) in enumerate(zip(declared, places, strict=True))
        ]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{p.type.name} {p.name}' for p in self.parameters)})"

    def pack(self, arguments: Sequence[Any], *, takes_addresses: bool = True) -> Packed:
        if len(arguments) != len(self.parameters):
            raise UsageError(
                f"{self} takes {len(self.parameters)} arguments, but {len(arguments)} were given; "
                "give one for each, and each output as refcheck.out(shape, dtype)"
            )
        data, pointers = bytearray(self._size), []
        for (name, kind, offset), value in zip(self.parameters, arguments, strict=True):
            for place, part, content in self._parts(offset, name, kind, value, takes_addresses):
                if isinstance(content, View):
                    pointers.append((place, part, content))
                else:
                    data[place : place + len(content)] = content
        return Packed(bytes(data), pointers)

    def _refusal(self, name: str, kind: CType, problem: str) -> UsageError:
        return UsageError(f"the parameter {name} of {self.name} is {kind.name}, but {problem}")

    def _parts(
        self, place: int, name: str, kind: CType, value: Any, takes_addresses: bool
    ) -> Iterator[tuple[int, str, bytes | View]]:
        view = view_of(value, name)
        if isinstance(value, Raw):
            yield place, name, value[: kind.size]
        elif kind.kind == "pointer" or (
            kind.kind == "void" and kind.size == 8 and view is not None
        ):
            yield (
                place,
                name,
                self._pointer(name, kind, value if view is None else view, takes_addresses),
            )
        elif kind.kind in ("struct", "array") and _float_type(kind) is None:
            value = value if view is None else to_numpy(view)[()]
            members = self._members(name, kind, value)
            if members is None:
                yield place, name, value.tobytes()
            for part, offset, member, each in members or ():
                yield from self._parts(place + offset, part, member, each, takes_addresses)
        elif view is not None:
            raise self._refusal(name, kind, "an array was given; give a number")
        else:
            yield place, name, self._number(name, kind, value)

    def _pointer(self, name: str, kind: CType, value: Any, takes_addresses: bool) -> bytes | View:
        if isinstance(value, View):
            if not _fits(value.dtype, kind.target or VOID):
                is_same_size = value.dtype.itemsize == (kind.target or VOID).size
                remedy = ", or wrap it in refcheck.bits()" * (
                    is_same_size and kind_of(value.dtype) == "float"
                )
                problem = (
                    f"the array is {name_of(value.dtype)}; give one of the pointer's type{remedy}"
                )
                raise self._refusal(name, kind, problem)
            return value
        is_address = isinstance(value, int | np.integer) and 0 <= int(value) < 2**64
        if value is None or (is_address and (takes_addresses or value == 0)):
            return int(value or 0).to_bytes(8, "little")
        shown = f"a {type(value).__name__}" if isinstance(value, list | tuple) else f"{value!r:.40}"
        raise self._refusal(
            name, kind, f"{shown} is no array; give one, or None for a null pointer"
        )

    def _members(
        self, name: str, kind: CType, value: Any
    ) -> list[tuple[str, int, CType, Any]] | None:
        """None for a record that is passed as its bytes."""
        members = [(f"{name}.{member}", offset, inner) for member, offset, inner in kind.members]
        if kind.kind == "array" and kind.target:
            flat = np.ravel(value) if len(kind.shape) > 1 else value
            steps = range(math.prod(kind.shape))
            members, value = (
                [(f"{name}[{n}]", n * kind.target.size, kind.target) for n in steps],
                flat,
            )
        fields = getattr(getattr(value, "dtype", None), "names", None) or getattr(
            value, "_fields", None
        )
        named = (
            value
            if isinstance(value, Mapping)
            else dict(zip(fields, value, strict=True))
            if fields
            else {}
        )
        if named and set(named) == {member for member, _, _ in kind.members}:
            values = [named[member] for member, _, _ in kind.members]
        elif (fields or isinstance(value, tuple | list) or np.ndim(value)) and len(value) == len(
            members
        ) > 0:
            values = list(value)
        elif isinstance(value, complex) and len(members) == 2:
            values = [value.real, value.imag]
        elif isinstance(value, np.generic | np.ndarray) and value.nbytes == kind.size:
            return None
        else:
            listed = ", ".join(member for member, _, _ in kind.members) or f"{kind.size} bytes"
            raise self._refusal(
                name, kind, f"{value!r:.60} is no NumPy record or tuple of {listed}"
            )
        return [(*member, each) for member, each in zip(members, values, strict=True)]

    def _number(self, name: str, kind: CType, value: Any) -> bytes:
        given: Any = value.item() if isinstance(value, np.generic) else value
        if not is_number(given) or isinstance(given, complex):
            raise self._refusal(name, kind, f"{value!r:.40} is no real number")
        dtype = _float_type(kind)
        if kind.kind == "void" and isinstance(given, float) and kind.size > 1:
            dtype = np.dtype(f"f{kind.size}")
        if dtype is not None:
            is_finite = isinstance(given, int) or math.isfinite(given)
            with np.errstate(over="ignore"):
                is_huge = isinstance(given, int) and given.bit_length() > 1023
                converted = np.array(math.inf if is_huge else float(given)).astype(dtype)
            if is_finite and not np.isfinite(converted):
                raise self._refusal(name, kind, f"{value!r:.40} is too large for it")
            return converted.tobytes()
        bits = 1 if kind.kind == "bool" else 8 * kind.size
        low = 0 if kind.kind in ("unsigned", "bool") else -(2 ** (bits - 1))
        high = 2 ** (bits - (kind.kind == "signed")) - 1
        if not low <= given <= high or given != int(given):
            raise self._refusal(
                name, kind, f"{value!r:.40} is no whole number from {low:,} to {high:,}"
            )
        return (int(given) % 2**bits).to_bytes(kind.size, "little")
