"""A launch's arguments as the words that the compiled kernel reads."""

import inspect
from typing import Any

import numpy as np
from numba.core import types

from refcheck.emulator.engine.limits import LaunchError
from refcheck.emulator.numba import internals
from refcheck.emulator.numba.arrays import SimulatedArray, as_numpy, tensor_memory
from refcheck.emulator.numba.compiler import front_end
from refcheck.emulator.ptx.execution import Pointer
from refcheck.errors import UsageError

_WORD = 8


class MisreadArguments(LaunchError):
    pass


def _on_host(value: Any) -> Any:
    if isinstance(value, tuple):
        parts = [_on_host(part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if isinstance(value, internals.ArgumentHint):
        inner = _on_host(value.value)
        is_copied = isinstance(value, internals.cuda.In) and inner is value.value
        return inner.copy() if is_copied else inner
    is_array = isinstance(value, np.ndarray | SimulatedArray) or tensor_memory(value) is not None
    return as_numpy(value) if is_array or hasattr(value, "__cuda_array_interface__") else value


class LaunchArguments:
    def __init__(self, dispatcher: Any, given: tuple[Any, ...]) -> None:
        names = list(inspect.signature(dispatcher.py_func).parameters)
        if len(given) != len(names):
            raise UsageError(
                f"The kernel {dispatcher.py_func.__name__} takes {len(names)} arguments "
                f"({', '.join(names)}), but {len(given)} were given. Give one for each."
            )
        self.pointers: list[Pointer] = []
        self.words = bytearray()
        self._extensions = dispatcher.targetoptions.get("extensions") or []
        values = [_on_host(value) for value in given]
        found = tuple(_type_of(dispatcher, *pair) for pair in zip(names, values, strict=True))
        chosen = front_end.choose_signature(dispatcher, found)
        declared = internals.declared_signatures(dispatcher)
        if chosen is None and len(declared) == 1:
            alike = tuple(map(_with_declared_sign, found, declared[0][0]))
            chosen = front_end.choose_signature(dispatcher, alike)
        if chosen is None:
            listed = " or ".join(_listed(arguments) for arguments, _ in declared)
            # With one signature, Numba does not look at the types.
            error = MisreadArguments if len(declared) == 1 else LaunchError
            raise error(f"the arguments are {_listed(found)}, but the kernel takes {listed}")
        self.types = chosen
        self._values = dict(zip(names, values, strict=True))

    def pack(self) -> None:
        for kind, (name, value) in zip(self.types, self._values.items(), strict=True):
            self._add(name, kind, value)

    def add_pointer(self, name: str | None, array: np.ndarray) -> None:
        self.pointers.append((len(self.words), name, array))
        self._add_words(0)

    def _add_words(self, *words: int) -> None:
        for word in words:
            self.words += (word % 2**64).to_bytes(_WORD, "little")

    def _add(self, name: str, kind: Any, value: Any) -> None:
        for extension in reversed(self._extensions):
            kind, value = extension.prepare_args(kind, value, stream=0, retr=[])
            value = _on_host(value)
        if isinstance(kind, types.Array):
            self._add_words(0, 0, value.size, value.itemsize)
            self.add_pointer(name, value)
            self._add_words(*value.shape, *value.strides)
        elif isinstance(kind, types.Record):
            self.add_pointer(name, np.asarray(value))
        elif isinstance(kind, types.BaseTuple):
            for position, (part_kind, part) in enumerate(zip(kind, value, strict=True)):
                self._add(f"{name}[{position}]", part_kind, part)
        elif isinstance(kind, types.EnumMember):
            self._add(name, kind.dtype, value.value)
        elif isinstance(kind, types.Complex):
            self._add(name, kind.underlying_float, value.real)
            self._add(name, kind.underlying_float, value.imag)
        elif isinstance(kind, types.Integer) and isinstance(value, float | np.floating):
            raise LaunchError(f"the argument {name} is {value}, but the signature says {kind}")
        elif isinstance(kind, types.Integer | types.Boolean | types.CPointer):
            self._add_words(int(value))
        elif isinstance(kind, types.Number | types.NPDatetime | types.NPTimedelta):
            dtype = kind.name if isinstance(kind, types.Float) else None
            with np.errstate(over="ignore"):
                self.words += np.asarray(value, dtype).tobytes().ljust(_WORD, b"\0")
        else:
            raise LaunchError(f"the argument {name} is a {kind}, which no kernel can be passed")


def _with_declared_sign(found: Any, declared: Any) -> Any:
    """Integers of one width are the same bytes."""
    kinds = [getattr(each, "dtype", None) for each in (found, declared)]
    widths = {kind.bitwidth if isinstance(kind, types.Integer) else None for kind in kinds}
    is_alike = isinstance(found, types.Array) and len(widths) == 1 and None not in widths
    return found.copy(dtype=kinds[1]) if is_alike else found


def _type_of(dispatcher: Any, name: str, value: Any) -> Any:
    try:
        return front_end.type_of(dispatcher, value)
    except Exception as error:
        kind = getattr(value, "dtype", type(value).__name__)
        raise LaunchError(f"Numba has no type for the argument {name} ({kind})") from error


def _listed(kinds: tuple[Any, ...]) -> str:
    return f"({', '.join(map(str, kinds))})"
