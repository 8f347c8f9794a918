"""`cvt`: between integers and floats of every width."""

from refcheck.emulator.engine.lanes import Lanes, bits_in, where
from refcheck.emulator.ptx.instructions.floating import ROUNDINGS
from refcheck.emulator.ptx.instructions.form import (
    Form,
    NotEmulated,
    is_floating,
    meaning,
    packed,
    saturated,
    unpacked,
)
from refcheck.emulator.ptx.instructions.formats import (
    FORMATS,
    canonical,
    clamped,
    flushed,
    narrowed,
    rectified,
    widened,
)
from refcheck.emulator.ptx.syntax import TYPE_BITS

_TO_INTEGRAL = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_NATIVE = ("f32", "f64")


@meaning("cvt")
def _convert(f: Form) -> Lanes:
    if f.has("pack"):
        return _pack(f)
    if len(f.types) != 2 or not all(_is_convertible(kind) for kind in f.types):
        raise NotEmulated
    target, source = f.types
    if not is_floating(source) and not is_floating(target):
        value = f.read(1, source)
        f.handler.is_copy = True
        return (saturated(value, target) if f.has("sat") else value).to(target)
    if target == source and source in _NATIVE and not f.unread:
        return f.read(1, source)
    if target == "tf32" and f.has("rna"):
        return _to_nearest_away(f)
    is_ftz = f.has("ftz")
    values = _sources(f, source, is_ftz and target != "f16")
    if integral := f.choice(*_TO_INTEGRAL):
        values = [value.call(_TO_INTEGRAL[integral]) for value in values]
    if not is_floating(target):
        f.has("sat")
        has_odd_nan = source == "f64" or bits_in(target) == 64
        return where(values[0].is_nan, has_odd_nan << bits_in(target) - 1, values[0].to(target))
    name, mode = target.removesuffix("x2"), f.choice(*ROUNDINGS) or "rn"
    is_clamped, is_rectified, is_finite = f.has("sat"), f.has("relu"), f.has("satfinite")
    results = []
    for value in values:
        if not value.is_float:
            value = _from_integer(value, name, mode)
        value = clamped(value) if is_clamped else rectified(value) if is_rectified else value
        if name not in _NATIVE:
            bits = narrowed(value, name, mode, is_finite=is_finite)
            results.append(
                where(value.is_nan, _nan_of(value, name), bits) if source == "f64" else bits
            )
        elif mode != "rn" and bits_in(name) < value.bits:
            results.append(value.rounded("fptrunc", mode, kind=name))
        else:
            results.append(value.to(name))
    if name == "tf32":
        return results[0] << 13
    if name not in _NATIVE:
        return packed(results, TYPE_BITS[target] // len(results))
    result = (
        results[0]
        if source == "f64" or (source == "bf16" and not is_ftz)
        else canonical(results[0])
    )
    return flushed(result, name) if is_ftz and name == "f32" else result


def _nan_of(double: Lanes, name: str) -> Lanes:
    """It keeps its sign and the top of its payload."""
    form, bits = FORMATS[name], double.view("u64")
    payload = (bits >> 52 - form.fraction_bits) & form.nan | 1 << form.fraction_bits - 1
    return (payload | (bits >> 63) * form.sign).to("u32")


def _to_nearest_away(f: Form) -> Lanes:
    """A GPU does this on the bits, and so may make an infinity of a NaN."""
    bits, infinity, unit = f.read(1, "u32"), FORMATS["f32"].infinity, 1 << 13
    bits = where((bits & infinity).eq(infinity), bits, bits + unit // 2) & -unit
    return where((bits & infinity).eq(infinity), bits - unit, bits) if f.has("satfinite") else bits


def _is_convertible(kind: str) -> bool:
    return kind.removesuffix("x2") in FORMATS or (
        kind in TYPE_BITS and kind[0] in "us" and "x" not in kind
    )


def _sources(f: Form, kind: str, is_ftz: bool) -> list[Lanes]:
    """From the one for the low end of the result up."""
    name = kind.removesuffix("x2")
    if kind.endswith("x2"):
        parts = unpacked(f.read(1, kind), f"u{TYPE_BITS[kind] // 2}")
    else:
        parts = f.sources(2 if f.types[0].endswith("x2") else 1, kind)[::-1]
    if name in FORMATS and name not in _NATIVE:
        return [widened(part, name) for part in parts]
    return [flushed(canonical(part), name) if is_ftz and name == "f32" else part for part in parts]


def _from_integer(value: Lanes, name: str, mode: str) -> Lanes:
    """Rounded already for float32 and float64; for narrower types, ready to be rounded once."""
    value = value.to(f"{value.type[0]}{max(value.bits, 32)}")
    if name in _NATIVE:
        if mode == "rn":
            return value.to(name)
        result = value.rounded(f"{value.type[0]}itofp", mode, kind=name)
        return where(value.eq(0), 0, result)
    if value.bits == 64:
        is_large = (abs(value) if value.is_signed else value).view("u64") >= 2**53
        value = where(is_large & (value & 0x7FF).ne(0), value & ~0x7FF | 0x800, value)
    return value.to("f64")


def _pack(f: Form) -> Lanes:
    f.one_of("sat")
    if not f.types or f.types[0] not in [kind + n for kind in "us" for n in ("2", "4", "8", "16")]:
        raise NotEmulated
    kind = f.types[0]
    bits = bits_in(kind)
    high, low = (saturated(value, kind).view("u32") & 2**bits - 1 for value in f.sources(2, "s32"))
    result = high << bits | low
    return result if bits == 16 else result | f.read(3, "u32") << 2 * bits
