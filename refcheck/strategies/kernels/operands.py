"""What a comparison kernel takes and gives: the rule, element formats, the walk, a result row."""

import math
import struct
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from refcheck.arrays.view import Array, LoopAxis, View, dense_strides, joint_axes
from refcheck.dtypes import DType, kind_of, part_type


class Rule(NamedTuple):
    """An element passes if `error <= atol + rtol*|expected| + actual_rtol*|actual| + bound`.

    Every field is a float, switches too, so that it reaches a GPU as one flat row.
    """

    rtol: float
    atol: float
    equal_nan: float
    # The direct kernels ignore everything from here on.
    actual_rtol: float = 0.0
    strict: float = 0.0
    by_part: float = 0.0
    # Rounding of `expected`: 1.5 * 2**(52 - mantissa bits), or 0 for none.
    round_shift: float = 0.0
    smallest_normal: float = 0.0
    largest: float = math.inf
    past_largest: float = math.inf
    # Errors are multiplied by this before they are squared.
    scale: float = 1.0


class Operands(NamedTuple):
    actual: View
    expected: View
    bound: View | None = None
    where: View | None = None


# Each chunk or block fills a row of 8-byte numbers, and a scan returns them merged into one.
# These are summed:
MISMATCHES, SKIPPED = 0, 1
# These are maxima:
MAX_ERROR, MAX_RELATIVE, MAX_RATIO, PEAK, SAW_FINITE, ZERO_FAILS, WORST = range(2, 9)
SQUARES = 9
# Flat indices in C order, or NOWHERE:
FIRST_INDEX, WORST_INDEX = 10, 11
COLUMNS = 12
ROW = struct.Struct("2q4d3qd2q")
NOWHERE = 2**63 - 1
# On the CPU a general scan keeps this many running sums of squares, and then adds them in order.
# So the sum vectorises, and still has the same bits on every processor, and in NumPy.
LANES = 256


# Every one-byte type, bool and float8 among them, is looked up in a table of 256 values.
TABLE, INT16, UINT16, INT32, UINT32, INT64, UINT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = range(11)
# Not memory at all: the address itself is the value, which is how a walk yields flat indices.
POSITION = 11
BASE_MASK = 15

COMPLEX_FORMAT = 16
SWAPPED = 32
# A 64-bit integer comes as its nearest float and a remainder, unless the partner is complex.
WITH_REMAINDER = 64
TWO_PARTS = COMPLEX_FORMAT | WITH_REMAINDER

_BASES = {
    "int16": INT16,
    "uint16": UINT16,
    "int32": INT32,
    "uint32": UINT32,
    "int64": INT64,
    "uint64": UINT64,
    "float16": FLOAT16,
    "bfloat16": BFLOAT16,
    "float32": FLOAT32,
    "float64": FLOAT64,
}
_PART_BYTES = (1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 8)

# Every format that GPU memory can have.
DEVICE_FORMATS = (
    *range(POSITION),
    *(base | COMPLEX_FORMAT for base in (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)),
    *(base | WITH_REMAINDER for base in (INT64, UINT64)),
)


@cache
def format_of(dtype: DType, among_complex: bool = False) -> int:
    if dtype.itemsize == 1:
        return TABLE
    code = _BASES[part_type(dtype).name]
    if code in (INT64, UINT64) and not among_complex:
        code |= WITH_REMAINDER
    if kind_of(dtype) == "complex":
        code |= COMPLEX_FORMAT
    return code if dtype.isnative else code | SWAPPED


def part_bytes(code: int) -> int:
    return _PART_BYTES[code & BASE_MASK]


def item_bytes(code: int) -> int:
    return part_bytes(code) * (2 if code & COMPLEX_FORMAT else 1)


@cache
def value_table(dtype: DType) -> Array:
    """The value of each byte in a one-byte type."""
    every_byte = np.arange(256, dtype=np.uint8)
    if kind_of(dtype) == "bool":
        return (every_byte != 0).astype(np.float64)
    with np.errstate(invalid="ignore"):
        return every_byte.view(dtype).astype(np.float64)


_PLAIN_TAIL = Rule(0.0, 0.0, 0.0)[3:]
_DIRECT_FORMATS = range(INT16, FLOAT64 + 1)


class Walk(NamedTuple):
    """The order in which a kernel visits its operands."""

    size: int
    is_complex: bool
    # Of actual, expected, bound and where; None for one that is absent.
    formats: tuple[int | None, ...]
    # Their strides, and last that of the flat index in C order.
    axes: list[LoopAxis]
    # The formats of actual and expected, if the rule is plain and both are dense and real.
    direct: tuple[int, int] | None

    @property
    def is_in_c_order(self) -> bool:
        return len(self.axes) == 1


_Form = tuple[DType, tuple[int, ...]]


@lru_cache(256)
def _plan(shape: tuple[int, ...], is_plain: bool, *forms: _Form | None) -> Walk:
    types = [form[0] for form in forms[:2] if form]
    is_complex = "complex" in map(kind_of, types)
    pair = format_of(types[0], is_complex), format_of(types[1], is_complex)
    extras = [form and format_of(form[0]) for form in forms[2:]]
    strides = [form[1] if form else (0,) * len(shape) for form in forms]
    axes = joint_axes(shape, [*strides, dense_strides(shape, 1)])

    memory = joint_axes(shape, strides[:2])
    is_direct = (
        is_plain
        and not any(forms[2:])
        and all(code in _DIRECT_FORMATS for code in pair)
        and len(memory) == 1
        and memory[0].strides == (types[0].itemsize, types[1].itemsize)
    )
    return Walk(math.prod(shape), is_complex, (*pair, *extras), axes, pair if is_direct else None)


def plan_walk(operands: Operands, rule: Rule, plain: bool) -> Walk:
    forms = [None if view is None else (view.dtype, view.strides) for view in operands]
    return _plan(operands.actual.shape, plain and rule[3:] == _PLAIN_TAIL, *forms)
