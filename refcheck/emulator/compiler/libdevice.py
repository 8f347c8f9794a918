"""NVIDIA's libdevice, which also serves `math`.

A float32 function is computed in float64 and rounded once, so it is within the GPU's own error.
"""

import re
from typing import Any

from llvmlite import ir

from refcheck.emulator.compiler.arithmetic import float_to_integer, suffix_of
from refcheck.emulator.compiler.rewriter import Rewriter, typed
from refcheck.emulator.native import dialect
from refcheck.emulator.native.dialect import external, instructions
from refcheck.emulator.runtime import mathematics as m

ROUNDINGS = {"rn": m.NEAREST, "rz": m.TOWARD_ZERO, "rd": m.DOWN, "ru": m.UP}

_IN_C_LIBRARY = """
    acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp2 expm1 fdim fmod hypot
    j0 j1 lgamma log log10 log1p log2 logb pow remainder sin sinh tan tanh tgamma y0 y1
"""
_WRITTEN_HERE = """
    exp10 rsqrt rcbrt powi saturate sinpi cospi normcdf normcdfinv erfcx erfinv erfcinv
    sqrt fabs floor ceil trunc rint copysign fmax fmin
"""
# Each also has a float32 form, whose name ends in "f".
ON_DOUBLES: dict[str, Any] = {
    **{name: external(name, float) for name in _IN_C_LIBRARY.split()},
    **{name: getattr(m, name) for name in _WRITTEN_HERE.split()},
    "nearbyint": m.rint,
    "round": m.nearest_away,
}


def _wide_product(extend: str) -> Any:
    return instructions(
        f"{{r}}.a = {extend} i64 {{0}} to i128\n{{r}}.b = {extend} i64 {{1}} to i128\n"
        "{r}.p = mul i128 {r}.a, {r}.b\n{r}.h = lshr i128 {r}.p, 64\n{r} = trunc i128 {r}.h to i64"
    )


# Their arguments are unsigned where the name starts with "u".
_ON_WORDS: dict[str, Any] = {
    **dict.fromkeys(("isnand", "isnanf"), m.isnan),
    **dict.fromkeys(("isinfd", "isinff"), m.isinf),
    **dict.fromkeys(("isfinited", "finitef"), m.isfinite),
    **dict.fromkeys(("signbitd", "signbitf"), m.signbit),
    **dict.fromkeys(("ffs", "ffsll"), m.ffs),
    **dict.fromkeys(("abs", "llabs"), m.absolute),
    **dict.fromkeys(("mulhi", "umulhi"), m.mulhi),
    **dict.fromkeys(("hadd", "uhadd"), m.hadd),
    **dict.fromkeys(("rhadd", "urhadd"), m.rhadd),
    **dict.fromkeys(("sad", "usad"), m.sad),
    **dict.fromkeys(("frcp_rn", "drcp_rn"), m.reciprocal),
    **dict.fromkeys(("fsqrt_rn", "dsqrt_rn"), m.sqrt),
    "frsqrt_rn": m.rsqrt,
    "clz": m.clz32,
    "clzll": dialect.leading_zeros,
    "popc": m.popc32,
    "popcll": m.population,
    "mul24": m.mul24,
    "umul24": m.umul24,
    "mul64hi": _wide_product("sext"),
    "umul64hi": _wide_product("zext"),
    "byte_perm": m.byte_perm,
    "double2hiint": m.double2hiint,
    "double2loint": dialect.bits_of,
    "hiloint2double": m.hiloint2double,
}
_LLVM_INTRINSICS = {
    **dict.fromkeys(("fma", "fmaf", "fma_rn", "fmaf_rn"), "fma"),
    **dict.fromkeys(("brev", "brevll"), "bitreverse"),
    **dict.fromkeys(("max", "llmax"), "smax"),
    **dict.fromkeys(("min", "llmin"), "smin"),
    **dict.fromkeys(("umax", "ullmax"), "umax"),
    **dict.fromkeys(("umin", "ullmin"), "umin"),
}
# The C library has these with the very same parameters.
_AS_IN_C = re.compile("(frexp|ldexp|scalbn|modf|nextafter|remquo|ilogb)f?|[jy]n")
_CONVERSION = re.compile("(float|double|u?int|u?ll)2(float|double|u?int|u?ll)_(r[nzdu])")


def rewrite(rewriter: Rewriter, name: str) -> None:
    call = rewriter.instruction
    arguments = ", ".join(map(typed, call.args))
    plain = name.removeprefix("fast_")
    function = _ON_WORDS.get(name) or ON_DOUBLES.get(plain) or ON_DOUBLES.get(plain[:-1])
    if function:
        values = [rewriter.widen(value, signed=not name.startswith("u")) for value in call.args]
        rewriter.result(rewriter.call(function, *values))
    elif name in _LLVM_INTRINSICS:
        intrinsic = f"llvm.{_LLVM_INTRINSICS[name]}.{suffix_of(call.type)}"
        rewriter.define(f"call {call.type} @{intrinsic}({arguments})")
    elif _AS_IN_C.fullmatch(name):
        parameters = ", ".join(str(value.type) for value in call.args)
        rewriter.unit.add(name, f"declare {call.type} @{name}({parameters})")
        rewriter.define(f"call {call.type} @{name}({arguments})")
    elif match := re.fullmatch("[fd](add|sub|mul|div)_rn|fast_f(div)idef", name):
        left, right = call.args
        rewriter.define(f"f{match[1] or match[2]} {typed(left)}, {right.get_reference()}")
    elif "_as_" in name:
        rewriter.define(f"bitcast {arguments} to {call.type}")
    elif match := re.fullmatch("sincos(pi)?f?", plain):
        _sine_and_cosine(rewriter, match[1] or "")
    elif match := re.fullmatch("ll(rint|round)f?", name):
        rounded = rewriter.call(ON_DOUBLES[match[1]], rewriter.widen(call.args[0]))
        rewriter.alias(float_to_integer(rewriter, "double", rounded.text, 64, signed=True))
    elif name == "half2float":
        rewriter.result(rewriter.call(m.decode, rewriter.widen(call.args[0]), 10))
    elif name == "float2half_rn":
        rewriter.result(rewriter.call(m.encode, rewriter.widen(call.args[0]), 10, 16, m.NEAREST))
    elif not ((match := _CONVERSION.fullmatch(name)) and _convert(rewriter, *match.groups())):
        raise rewriter.unsupported(f"libdevice.{name}")


def _sine_and_cosine(rewriter: Rewriter, suffix: str) -> None:
    angle, *outputs = rewriter.instruction.args
    for name, output in zip(("sin", "cos"), outputs, strict=True):
        value = rewriter.call(ON_DOUBLES[name + suffix], rewriter.widen(angle))
        rewriter.lines.append(
            f"store {angle.type} {rewriter.narrow(value, angle.type)}, {typed(output)}"
        )


def _convert(rewriter: Rewriter, source: str, target: str, rounding: str) -> bool:
    (value,) = rewriter.instruction.args
    kind = rewriter.instruction.type
    from_integer = isinstance(value.type, ir.IntType)
    operation = "uitofp" if source.startswith("u") else "sitofp"
    if isinstance(kind, ir.IntType):
        rounded = rewriter.call(m.round_to_integer, rewriter.widen(value), ROUNDINGS[rounding])
        name = rewriter.narrow(rounded, value.type)
        signed = not target.startswith("u")
        rewriter.alias(float_to_integer(rewriter, value.type, name, kind.width, signed))
    elif from_integer and rounding == "rn":
        rewriter.define(f"{operation} {typed(value)} to {kind}")
    elif source.endswith("ll"):
        return False  # A double cannot hold it, so the directed rounding would be a guess.
    else:
        exact = value.get_reference()
        if from_integer:
            exact = rewriter.emit(f"{operation} {typed(value)} to double")
        wide = rewriter.widen_text(ir.DoubleType(), exact)
        bits = rewriter.call(m.encode, wide, 23, 32, ROUNDINGS[rounding])
        rewriter.define(f"bitcast i32 {rewriter.narrow(bits, 'i32')} to float")
    return True
