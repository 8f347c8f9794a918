"""Packs a launch's arguments as Triton's own launcher does."""

import struct
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from refcheck.dtypes import as_dtype
from refcheck.emulator.engine.form import Program
from refcheck.emulator.memory import Memory
from refcheck.emulator.ptx.execution import Pointer
from refcheck.emulator.tensor_maps import encode_tiled
from refcheck.errors import UnsupportedError

# The driver's numbers for the types that the device numbers otherwise.
_DRIVER_TYPES = {8: 10, 9: 8, 10: 9}
_TF32 = 11


def _flat(name: str, kind: Any, value: Any) -> Iterator[tuple[str, str, Any]]:
    if isinstance(kind, tuple):
        fields = getattr(value, "_fields", None)
        for at, (inner, item) in enumerate(zip(kind, value, strict=True)):
            yield from _flat(f"{name}.{fields[at]}" if fields else f"{name}[{at}]", inner, item)
    elif kind != "constexpr":
        yield name, kind, value


def _number(kind: str, value: Any) -> bytes:
    if kind[0] in "iu":
        size = max(int(kind[1:]) // 8, 1)
        return (int(value) % 256**size).to_bytes(size, "little")
    with np.errstate(over="ignore"):
        if kind == "bf16":
            # Triton cuts off the low half, and does not round.
            return np.float32(value).tobytes()[2:]
        return np.array(value, as_dtype(f"float{kind[-2:]}")).tobytes()


class TritonArguments:
    """`words` and `pointers` are for a `PtxLaunch`."""

    def __init__(self, program: Program, memory: Memory) -> None:
        self.words = bytearray(program.parameter_memory.size)
        self.pointers: list[Pointer] = []
        self._places, self._memory = iter(program.parameters), memory

    def add_all(self, kernel: Any, values: Sequence[Any]) -> None:
        maps = iter(getattr(kernel.metadata, "tensordesc_meta", None) or ())
        for (parameter, kinds), given in zip(kernel.src.signature.items(), values, strict=True):
            for name, kind, value in _flat(str(parameter), kinds, given):
                if kind.startswith("*"):
                    self.add_pointer(name, value)
                elif kind.startswith("tensordesc"):
                    self._add_descriptor(name, value, next(maps, None))
                else:
                    self._add(_number(kind, value))

    def _add(self, data: bytes) -> int:
        offset, size = next(self._places)
        self.words[offset : offset + size] = data.ljust(size, b"\0")[:size]
        return offset

    def _array(self, name: str, value: Any) -> np.ndarray | int:
        """What a pointer points at; its bare address if that is in no known memory."""
        if isinstance(value, np.ndarray):
            return value
        tensor = getattr(sys.modules.get("torch"), "Tensor", ())
        # `triton.reinterpret` wraps a tensor.
        held = value if isinstance(value, tensor) else getattr(value, "base", None)
        if isinstance(held, tensor):
            from refcheck.emulator.pytorch.storages import device_array

            return device_array(held, name)
        address = int(value.data_ptr() if hasattr(value, "data_ptr") else value or 0)
        spans = (span for span in self._memory.spans if span.start <= address < span.end)
        span = next(spans, None)
        return address if span is None else span.bytes()[address - span.start :]

    def add_pointer(self, name: str, value: Any, rest: bytes = b"") -> None:
        array = self._array(name, value)
        offset = self._add(struct.pack("<Q", array if isinstance(array, int) else 0) + rest)
        if not isinstance(array, int):
            self.pointers.append((offset, name, array))

    def _add_descriptor(self, name: str, descriptor: Any, layout: dict[str, Any] | None) -> None:
        shape, strides = list(descriptor.shape), list(descriptor.strides)
        pads_nan, rounds = (
            descriptor.padding == "nan",
            getattr(descriptor, "round_f32_to_tf32", None),
        )
        if layout is None:
            # The compiler made plain loads of it.
            self.add_pointer(name, descriptor.base)
            for number in (*shape, *strides, pads_nan, *([] if rounds is None else [rounds])):
                self._add(_number("i64", number))
        elif layout.get("is_im2col") or layout["fp4_padded"]:
            raise UnsupportedError(f"the emulator runs only tiled tensor maps, and {name} is none")
        else:
            tensor_map = encode_tiled(
                _TF32 if rounds else _DRIVER_TYPES.get(layout["elem_type"], layout["elem_type"]),
                descriptor.base.data_ptr(),
                shape[::-1],
                [stride * layout["elem_size"] for stride in strides[-2::-1]],
                layout["block_size"][::-1],
                [1] * len(shape),
                swizzle=layout["swizzle"],
                fill=pads_nan,
            )
            self.add_pointer(name, descriptor.base, tensor_map[8:])
        for number in (*shape, *strides):
            self._add(_number("i64", number))
