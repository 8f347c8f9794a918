"""Floating-point arithmetic in 16, 32 and 64 bits."""

import math
from collections.abc import Callable

from refcheck.emulator.engine.lanes import Lanes, where
from refcheck.emulator.ptx.instructions.form import (
    Form,
    NotEmulated,
    meaning,
    packed,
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

ROUNDINGS = ("rn", "rz", "rm", "rp")
_HALVES = ("f16", "bf16")


def element_of(kind: str) -> str:
    if (name := kind.removesuffix("x2")) not in (*_HALVES, "f32", "f64"):
        raise NotEmulated
    return name


def floats(f: Form, operand: int, kind: str, is_ftz: bool) -> list[Lanes]:
    """The one or two values of an operand. Narrow ones come as float32."""
    name, whole = element_of(kind), f.read(operand, kind)
    parts = unpacked(whole, "u16") if name in _HALVES else [whole]
    parts = [flushed(part, name) if is_ftz else part for part in parts]
    return [widened(part, name) for part in parts] if name in _HALVES else parts


def _apply(
    f: Form,
    count: int,
    function: Callable[..., Lanes],
    is_ftz: bool = False,
    scaled: tuple[int, ...] = (),
) -> Lanes:
    """`function` gets each element, and its result is brought back to the instruction's type.

    Doubling the `scaled` operands doubles the result. That shows one that was rounded up to the
    least normal number, which `.ftz` flushes all the same.
    """
    name = element_of(f.type)
    is_ftz = (f.has("ftz") or is_ftz) and name != "f64"
    is_clamped, is_rectified = f.has("sat"), f.has("relu")

    def finished(value: Lanes) -> Lanes:
        value = clamped(value) if is_clamped else rectified(value) if is_rectified else value
        return narrowed(value, name) if name in _HALVES else canonical(value)

    results = []
    for values in zip(*(floats(f, n + 1, f.type, is_ftz) for n in range(count)), strict=True):
        result = finished(function(*values))
        if is_ftz and scaled:
            doubled = finished(
                function(*(v * 2 if n in scaled else v for n, v in enumerate(values)))
            )
            form, bits = FORMATS[name], result.view("u32")
            least = 1 << form.fraction_bits
            is_tiny = (bits & form.nan).eq(least) & ((doubled.view("u32") & form.nan) < 2 * least)
            result = where(is_tiny, bits & form.sign, bits).view(result.type)
        results.append(flushed(result, name) if is_ftz else result)
    return packed(results, 16) if name in _HALVES else results[0]


def _sum_rounded_to_odd(a: Lanes, b: Lanes) -> Lanes:
    """Rounding this to fewer bits gives what rounding the exact sum would."""
    total = a + b
    rest = total - a
    error = (a - (total - rest)) + (b - rest)
    bits = total.view("s64")
    toward_zero = where((error.view("s64") ^ bits) < 0, bits - 1, bits)
    return where(abs(error) > 0, toward_zero | 1, bits).view("f64")


@meaning("add", "sub", "mul", "fma", "mad", floating=True)
def _arithmetic(f: Form) -> Lanes:
    mode, is_fused = f.choice(*ROUNDINGS) or "rn", f.opcode in ("fma", "mad")

    def compute(a: Lanes, *others: Lanes) -> Lanes:
        if element_of(f.type) in _HALVES:
            if mode != "rn":
                raise NotEmulated
            if is_fused:
                return _sum_rounded_to_odd(a.to("f64") * others[0].to("f64"), others[1].to("f64"))
            # With over twice the bits, rounding twice is harmless; but bfloat16 needs the range.
            if f.opcode == "mul" and f.type.startswith("bf16"):
                return a.to("f64") * others[0].to("f64")
        if mode != "rn":
            return a.rounded("fma" if is_fused else "f" + f.opcode, mode, *others)
        return a.call("fma", *others) if is_fused else getattr(a, f"__{f.opcode}__")(*others)

    return _apply(
        f, 3 if is_fused else 2, compute, scaled=(0, 2) if is_fused or f.opcode == "mul" else ()
    )


def _quotient(a: Lanes, b: Lanes, mode: str) -> Lanes:
    return a.rounded("fdiv", mode, b) if mode in ROUNDINGS[1:] else a / b


@meaning("div", floating=True)
def _divide(f: Form) -> Lanes:
    mode = f.one_of("approx", "full", *ROUNDINGS)
    if mode == "approx":
        # A product with the reciprocal, which is zero for the largest divisors.
        return _apply(f, 2, lambda a, b: where(abs(b) > 2.0**126, a * (b.like(0) / b), a / b))
    return _apply(f, 2, lambda a, b: _quotient(a, b, mode), scaled=(0,))


def _coarse(f: Form, function: Callable[[Lanes], Lanes]) -> Lanes:
    """The float64 approximations that use and give only the upper word."""
    upper = -(2**32)
    value = function(flushed(f.read(1, "u64") & upper, "f64").view("f64"))
    return where(value.is_nan, FORMATS["f64"].nan, flushed(value.view("u64"), "f64")) & upper


@meaning("rcp", floating=True)
def _reciprocal(f: Form) -> Lanes:
    mode = f.one_of("approx", *ROUNDINGS)
    if f.type == "f64" and mode == "approx" and f.has("ftz"):
        return _coarse(f, lambda a: a.like(1) / a)
    return _apply(f, 1, lambda a: _quotient(a.like(1), a, mode))


@meaning("sqrt", floating=True)
def _square_root(f: Form) -> Lanes:
    mode = f.one_of("approx", *ROUNDINGS)
    return _apply(
        f, 1, lambda a: a.rounded("sqrt", mode) if mode in ROUNDINGS[1:] else a.call("sqrt")
    )


@meaning("rsqrt", floating=True)
def _reciprocal_root(f: Form) -> Lanes:
    def compute(a: Lanes) -> Lanes:
        root = a.to("f64").call("sqrt")
        return (root.like(1) / root).to(a.type)

    f.one_of("approx")
    return _coarse(f, compute) if f.type == "f64" and f.has("ftz") else _apply(f, 1, compute)


@meaning("sin", "cos", floating=True)
def _wave(f: Form) -> Lanes:
    def compute(a: Lanes) -> Lanes:
        # A GPU counts turns in float32, and so loses large angles.
        turns = a.rounded("fmul", "rz", a.like(1 / math.tau))
        return ((turns - turns.call("roundeven")).to("f64") * math.tau).call(f.opcode).to("f32")

    f.one_of("approx")
    return _apply(f, 1, compute, is_ftz=True)


@meaning("ex2", "lg2", "tanh", floating=True)
def _transcendental(f: Form) -> Lanes:
    f.one_of("approx")
    return _apply(f, 1, lambda a: a.call({"ex2": "exp2", "lg2": "log2"}.get(f.opcode, f.opcode)))


@meaning("abs", "neg", floating=True)
def _sign(f: Form) -> Lanes:
    return _apply(f, 1, abs if f.opcode == "abs" else lambda a: -a)


@meaning("copysign", floating=True)
def _copy_sign(f: Form) -> Lanes:
    if f.type not in ("f32", "f64"):
        raise NotEmulated
    sign, size = f.sources(2)
    return size.call("copysign", sign)


@meaning("min", "max", floating=True)
def _extreme(f: Form) -> Lanes:
    keeps_nan, joins_signs = f.has("NaN"), f.has("xorsign") and f.has("abs")

    def compute(a: Lanes, b: Lanes) -> Lanes:
        kind = f"s{a.bits}"
        signs = (a.view(kind) ^ b.view(kind)).view(a.type)
        if joins_signs:
            a, b = abs(a), abs(b)
        is_less = (a < b) | a.eq(b) & (a.view(kind) < 0)
        result = where(is_less, a, b) if f.opcode == "min" else where(is_less, b, a)
        result = where(a.is_nan, b, where(b.is_nan, a, result))
        result = where(a.is_nan | b.is_nan if keeps_nan else result.is_nan, a + b, result)
        return result.call("copysign", signs) if joins_signs else result

    return _apply(f, 2, compute)


@meaning("testp", floating=True)
def _classify(f: Form) -> Lanes:
    if f.type not in ("f32", "f64"):
        raise NotEmulated
    size = abs(f.read(1, f.type))
    is_subnormal = (size > 0) & (size < 2.0 ** (1 - FORMATS[f.type].bias))
    classes = {
        "finite": size < math.inf,
        "infinite": size.eq(math.inf),
        "number": ~size.is_nan,
        "notanumber": size.is_nan,
        "normal": (size < math.inf) & ~is_subnormal,
        "subnormal": is_subnormal,
    }
    return classes[f.one_of(*classes)]
