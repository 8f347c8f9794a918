"""The 128 bytes that describe a tensor to the copy engine. On a GPU too their layout is opaque."""

import struct
from collections.abc import Sequence
from typing import Annotated

from refcheck.emulator.native.dialect import Array, Struct, u32

MAP_BYTES = 128
MAX_RANK = 5
# In the order of `tensormap.replace`. The driver has another.
ELEMENT_TYPES = (
    *("u8", "u16", "u32", "s32", "u64", "s64", "f16"),
    *("f32", "f32.ftz", "f64", "bf16", "tf32", "tf32.ftz"),
)
ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2, 4, 4)
_FROM_THE_DRIVER = (0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 8, 11, 12)

PerAxis = Annotated[Array[u32], MAX_RANK]


class TensorMap(Struct):
    """The innermost axis is first. Fields have the names and values of `tensormap.replace`."""

    global_address: int
    # In bytes, from the second axis on.
    global_stride: Annotated[Array[int], MAX_RANK - 1]
    global_dim: PerAxis
    box_dim: PerAxis
    element_stride: PerAxis
    # One less than the number of axes.
    rank: u32
    elemtype: u32
    interleave_layout: u32
    swizzle_mode: u32
    fill_mode: u32


def encode_tiled(
    data_type: int,
    address: int,
    lengths: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    element_strides: Sequence[int],
    interleave: int = 0,
    swizzle: int = 0,
    fill: int = 0,
) -> bytes:
    """As `cuTensorMapEncodeTiled`, with its enumerations. What that refuses is a `ValueError`."""
    if not 0 <= data_type < len(_FROM_THE_DRIVER):
        raise ValueError(f"an H100's tensor maps have no data type {data_type}")
    kind, rank, unit = _FROM_THE_DRIVER[data_type], len(lengths), 32 if interleave == 2 else 16
    if not (3 if interleave else 1) <= rank <= MAX_RANK:
        raise ValueError(f"a tensor map cannot have {rank} axes")
    row = box[0] * ELEMENT_BYTES[kind]
    for holds, rule in (
        (address % unit == 0, f"its address must be a multiple of {unit}"),
        (all(0 < n <= 2**32 for n in lengths), f"its lengths {(*lengths,)} must be 1 to 2**32"),
        (
            all(0 <= n < 2**40 and n % unit == 0 for n in strides[: rank - 1]),
            f"its strides {(*strides[: rank - 1],)} must be multiples of {unit} bytes",
        ),
        (all(0 < n <= 256 for n in box), f"its box {(*box,)} must be 1 to 256 on each axis"),
        (all(0 < n <= 8 for n in element_strides), "its element strides must be 1 to 8"),
        (0 <= swizzle <= 3, f"an H100 has no swizzle mode {swizzle}"),
        (interleave or row % 16 == 0, f"a row of its box has {row} bytes, no multiple of 16"),
        (
            interleave or not swizzle or row <= 16 << swizzle,
            f"a row of its box has {row} bytes, more than the {16 << swizzle} of its swizzle",
        ),
        (not fill or "f" in ELEMENT_TYPES[kind], "only floating types can be filled with NaN"),
    ):
        if not holds:
            raise ValueError(f"the driver makes no such tensor map: {rule}")

    def padded(values: Sequence[int], count: int = MAX_RANK) -> list[int]:
        return [*values, *[0] * count][:count]

    return struct.pack(
        "<5Q20I8x",
        address,
        *padded(strides[: rank - 1], MAX_RANK - 1),
        *padded([min(length, 2**32 - 1) for length in lengths]),
        *padded(box),
        *padded(element_strides),
        *(rank - 1, kind, interleave, swizzle, fill),
    )
