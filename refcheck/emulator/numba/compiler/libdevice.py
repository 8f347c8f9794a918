"""NVIDIA's libdevice, which also serves `math`.

A float32 function is computed in float64 and rounded once, so it is within the GPU's own error.
"""

import math
import re
from typing import Any

from llvmlite import ir

from refcheck.emulator.native import dialect
from refcheck.emulator.native.dialect import external
from refcheck.emulator.numba.compiler import mathematics as m
from refcheck.emulator.numba.compiler.arithmetic import float_to_integer, ptx_type
from refcheck.emulator.numba.compiler.rewriter import Rewriter, typed

ROUNDINGS = {"rn": "rn", "rz": "rz", "rd": "rm", "ru": "rp"}

IN_C_LIBRARY = """
    acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp2 expm1 fdim fmod hypot
    j0 j1 lgamma log log10 log1p log2 logb pow remainder sin sinh tan tanh tgamma y0 y1 jn yn
    ldexp scalbn
"""
_WRITTEN_HERE = """
    exp10 rsqrt rcbrt powi saturate sinpi cospi normcdf normcdfinv erfcx erfinv erfcinv
    sqrt fabs floor ceil trunc rint copysign fmax fmin ilogb
"""
# Each also has a float32 form, whose name ends in "f".
ON_DOUBLES: dict[str, Any] = {
    **{name: external(name, float) for name in IN_C_LIBRARY.split()},
    **{name: getattr(m, name) for name in _WRITTEN_HERE.split()},
    "nearbyint": m.rint,
    "round": m.nearest_away,
}

# Their arguments are unsigned where the name starts with "u".
_ON_WORDS: dict[str, Any] = {
    **dict.fromkeys(("isnand", "isnanf"), m.isnan),
    **dict.fromkeys(("isinfd", "isinff"), m.isinf),
    **dict.fromkeys(("isfinited", "finitef"), m.isfinite),
    **dict.fromkeys(("signbitd", "signbitf"), m.signbit),
    **dict.fromkeys(("ffs", "ffsll"), m.ffs),
    **dict.fromkeys(("hadd", "uhadd"), m.hadd),
    **dict.fromkeys(("rhadd", "urhadd"), m.rhadd),
    "frsqrt_rn": m.rsqrt,
    "double2hiint": m.double2hiint,
    "double2loint": dialect.bits_of,
    "hiloint2double": m.hiloint2double,
}
_INSTRUCTIONS = {
    "abs": "abs.s32", "llabs": "abs.s64", "clz": "clz.b32", "clzll": "clz.b64",
    "popc": "popc.b32", "popcll": "popc.b64", "brev": "brev.b32", "brevll": "brev.b64",
    "mulhi": "mul.hi.s32", "umulhi": "mul.hi.u32", "mul64hi": "mul.hi.s64",
    "umul64hi": "mul.hi.u64", "mul24": "mul24.lo.s32", "umul24": "mul24.lo.u32",
    "sad": "sad.s32", "usad": "sad.u32", "fma": "fma.rn.f64", "fmaf": "fma.rn.f32",
    "half2float": "cvt.f32.f16", "float2half_rn": "cvt.rn.f16.f32",
    "fast_fdividef": "div.approx.f32", "fast_sinf": "sin.approx.f32",
    "fast_cosf": "cos.approx.f32", "fast_log2f": "lg2.approx.f32",
    **{
        prefix + name: f"{name}.{kind}"
        for name in ("min", "max")
        for prefix, kind in (("", "s32"), ("u", "u32"), ("ll", "s64"), ("ull", "u64"))
    },
}  # fmt: skip
# What a function gives, and what it writes through each of its pointers.
_SEVERAL: dict[str, tuple[Any, ...]] = {
    "frexp": (m.mantissa, m.exponent),
    "modf": (m.fraction, m.trunc),
    "remquo": (m.remainder, m.quotient_bits),
    "sincos": (None, ON_DOUBLES["sin"], ON_DOUBLES["cos"]),
    "sincospi": (None, m.sinpi, m.cospi),
}
_FAST_BASES = {"exp": math.e, "exp10": 10, "log": math.e, "log10": 10}
_ROUNDED = re.compile("[fd]?(add|sub|mul|div|rcp|sqrt|fma)f?_(r[nzdu])")
_CONVERSION = re.compile("(float|double|u?int|u?ll)2(float|double|u?int|u?ll)_(r[nzdu])")
_FLOAT = ir.FloatType()


def _instruction(rewriter: Rewriter, name: str, result: Any, *operands: str) -> str:
    is_flushed = rewriter.layout.is_fast and name.endswith(".f32") and not name.startswith("cvt")
    return rewriter.compute(
        name.replace(".f32", ".ftz.f32") if is_flushed else name, result, *operands
    )


def _fast(rewriter: Rewriter, name: str, x: str, *rest: str) -> str:
    """By way of base 2, so that a power of a negative number is NaN."""

    def step(instruction: str, *operands: str) -> str:
        return f"float {_instruction(rewriter, instruction + '.f32', _FLOAT, *operands)}"

    scale = math.log2(_FAST_BASES.get(name, 2))
    if name == "pow":
        result = step("ex2.approx", step("mul.rn", step("lg2.approx", x), *rest))
    elif name == "tan":
        result = step("div.approx", step("sin.approx", x), step("cos.approx", x))
    elif name.startswith("exp"):
        result = step("ex2.approx", step("mul.rn", x, str(_FLOAT(scale))))
    else:
        result = step("mul.rn", step("lg2.approx", x), str(_FLOAT(1 / scale)))
    return result.removeprefix("float ")


def rewrite(rewriter: Rewriter, name: str) -> None:
    call = rewriter.instruction
    kind, arguments = call.type, list(map(typed, call.args))
    plain = name.removeprefix("fast_")
    plain = plain if plain in (*ON_DOUBLES, *_SEVERAL, "nextafter") else plain.removesuffix("f")
    if name in _INSTRUCTIONS:
        rewriter.alias(_instruction(rewriter, _INSTRUCTIONS[name], kind, *arguments))
    elif name.startswith("fast_") and plain in (*_FAST_BASES, "pow", "tan"):
        rewriter.alias(_fast(rewriter, plain, *arguments))
    elif function := _ON_WORDS.get(name) or ON_DOUBLES.get(plain):
        values = [rewriter.widen(value, signed=not name.startswith("u")) for value in call.args]
        rewriter.result(rewriter.call(function, *values))
    elif plain in _SEVERAL:
        _several(rewriter, *_SEVERAL[plain])
    elif plain == "nextafter":
        bits = ir.IntType(32 if kind == _FLOAT else 64)
        own = rewriter.widen_text(bits, rewriter.emit(f"bitcast {arguments[0]} to {bits}"))
        values = [*map(rewriter.widen, call.args), own]
        following = rewriter.call(m.next_after, *values, -(1 << bits.width - 1))
        rewriter.define(f"bitcast {bits} {rewriter.narrow(following, bits)} to {kind}")
    elif name == "byte_perm":
        selector = rewriter.emit(f"and {arguments[2]}, {0x7777}")
        rewriter.alias(rewriter.compute("prmt.b32", kind, *arguments[:2], f"i32 {selector}"))
    elif match := _ROUNDED.fullmatch(name):
        instruction = f"{match[1]}.{ROUNDINGS[match[2]]}.{ptx_type(kind)}"
        rewriter.alias(_instruction(rewriter, instruction, kind, *arguments))
    elif "_as_" in name:
        rewriter.define(f"bitcast {arguments[0]} to {kind}")
    elif match := re.fullmatch("ll(rint|round)f?", name):
        rounded = rewriter.call(ON_DOUBLES[match[1]], rewriter.widen(call.args[0]))
        rewriter.alias(float_to_integer(rewriter, "double", rounded.text, kind, signed=True))
    elif match := _CONVERSION.fullmatch(name):
        source, target = (
            ptx_type(call.args[0].type, match[1][0] != "u"),
            ptx_type(kind, match[2][0] != "u"),
        )
        rounding = ROUNDINGS[match[3]] + "i" * isinstance(kind, ir.IntType)
        rewriter.alias(rewriter.compute(f"cvt.{rounding}.{target}.{source}", kind, *arguments))
    else:
        raise rewriter.unsupported(f"libdevice.{name}")


def _several(rewriter: Rewriter, returned: Any, *written: Any) -> None:
    arguments = rewriter.instruction.args
    inputs = [rewriter.widen(value) for value in arguments[: -len(written)]]
    for function, pointer in zip(written, arguments[-len(written) :], strict=True):
        value = rewriter.call(function, *inputs)
        kind = "i32" if value.type is int else arguments[0].type
        rewriter.lines.append(f"store {kind} {rewriter.narrow(value, kind)}, {typed(pointer)}")
    if returned:
        rewriter.result(rewriter.call(returned, *inputs))
