"""Floating-point formats that LLVM lacks, or rounds in one way only, as integer arithmetic."""

from typing import NamedTuple

from refcheck.emulator.engine.lanes import Lanes, where


class FloatEncoding(NamedTuple):
    exponent_bits: int
    fraction_bits: int
    has_infinity: bool = True

    @property
    def bias(self) -> int:
        return 2 ** (self.exponent_bits - 1) - 1

    @property
    def sign(self) -> int:
        return 1 << self.exponent_bits + self.fraction_bits

    @property
    def nan(self) -> int:
        """The one that a GPU makes."""
        return self.sign - 1

    @property
    def infinity(self) -> int:
        return self.sign - (1 << self.fraction_bits) if self.has_infinity else self.nan


FORMATS = {
    "f64": FloatEncoding(11, 52),
    "f32": FloatEncoding(8, 23),
    "tf32": FloatEncoding(8, 10),
    "f16": FloatEncoding(5, 10),
    "bf16": FloatEncoding(8, 7),
    "e5m2": FloatEncoding(5, 2),
    "e4m3": FloatEncoding(4, 3, has_infinity=False),
}


def widened(bits: Lanes, name: str) -> Lanes:
    """A narrow float's value, as float32."""
    form, single = FORMATS[name], FORMATS["f32"]
    bits, spare = bits.to("u32"), single.fraction_bits - form.fraction_bits
    if name == "bf16":
        return (bits << spare).view("f32")
    size = bits & form.nan
    value = (size << spare) + (single.bias - form.bias << single.fraction_bits)
    subnormal = size.to("s32").to("f32") * 2.0 ** (1 - form.bias - form.fraction_bits)
    value = where(size < 1 << form.fraction_bits, subnormal.view("u32"), value)
    value = where(size >= form.infinity, size << spare | single.infinity, value)
    return (value | where((bits & form.sign).eq(0), 0, single.sign, "u32")).view("f32")


def narrowed(value: Lanes, name: str, mode: str = "rn", *, is_finite: bool = False) -> Lanes:
    """The bits of a float32 or a float64 in a narrower format. `is_finite` clamps infinities."""
    source, form = FORMATS[value.type], FORMATS[name]
    bits = value.view(f"s{value.bits}")
    size, is_negative = bits & source.nan, bits < 0
    exponent = (size >> source.fraction_bits).max(1)
    significand = size - (exponent - 1 << source.fraction_bits)
    exponent += form.bias - source.bias
    shift = (1 - exponent).max(0) + (source.fraction_bits - form.fraction_bits)
    shift = shift.min(source.fraction_bits + 2)
    unit = 1 << shift
    is_away = {"rm": is_negative, "rp": ~is_negative}.get(mode, is_negative.like(mode != "rz"))
    if mode == "rn":
        nudge = (unit >> 1) - (~(significand >> shift) & 1)
    else:
        nudge = where(is_away, unit - 1, 0)
    result = (exponent.max(1) - 1 << form.fraction_bits) + (significand + nudge >> shift)
    overflows = (is_away | size.eq(source.infinity)) & int(not is_finite)
    result = result.min(where(overflows, form.infinity, form.infinity - 1, result.type))
    result = where(value.is_nan, form.nan, where(is_negative, result | form.sign, result))
    return result.to("u32")


def flushed(value: Lanes, name: str) -> Lanes:
    """A float or its bits, with subnormals made zeros of their sign."""
    form, bits = FORMATS[name], value.view(f"u{value.bits}")
    return where((bits & form.infinity).eq(0), bits & form.sign, bits).view(value.type)


def canonical(value: Lanes) -> Lanes:
    """A GPU keeps the payload of a NaN only in float64."""
    if value.type == "f64":
        return value
    # LLVM drops a plain choice between two NaNs.
    all_ones = where(value.is_nan, -1, 0, "u32")
    return ((value.view("u32") | all_ones) & ~(all_ones << 31)).view("f32")


def clamped(value: Lanes) -> Lanes:
    """`.sat`: to the range from 0 to 1, which a NaN leaves as 0."""
    return where(value > 0, where(value < 1, value, 1), 0)


def rectified(value: Lanes) -> Lanes:
    return where(value <= 0, 0, value)
