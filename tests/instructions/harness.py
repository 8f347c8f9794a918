"""A kernel that runs many forms on one table of operands."""

import re

import numpy as np

import refcheck

LANES, THREADS, COLUMNS = 1024, 256, 10
# Of the first 256 lanes, each has a pair of edge values.
EDGES = 16
_OPERAND = re.compile(r"\b([a-z]+\d*(?:x2)?)_(\d)\b")
_RESULT = re.compile(r"\b(?:[de](?:16|32|64)|p|q)\b")
# The bits of the exponent and of the fraction.
_FLOATS = {"f16": (5, 10), "bf16": (8, 7), "f32": (8, 23), "f64": (11, 52)}
KINDS = ["b16", "b32", "b64", "count", "pred", *_FLOATS, "f16x2", "bf16x2"]


def mixed(numbers):
    """A hash, so that the operands depend on no library's generator."""
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        numbers = (numbers ^ numbers >> np.uint64(29)) * np.uint64(factor)
    return numbers ^ numbers >> np.uint64(32)


def _floats(kind, noise, more):
    exponents, fraction = _FLOATS[kind]
    sign, bias, unit = 1 << exponents + fraction, 2 ** (exponents - 1) - 1, 1 << fraction
    one, infinity = bias * unit, sign - unit
    edges = [0, 1, unit - 1, unit, one - 1, one + 1, one + unit + unit // 4, infinity - 1, infinity]
    edges += [sign, sign + unit // 2, sign + one, sign + one - unit, sign + infinity]
    edges += [infinity + unit // 2 + 5, sign + infinity + 1]
    # A warp's numbers are of one size: near 1, or near the limits of some type.
    powers = [
        0,
        0,
        0,
        1,
        -1,
        3,
        7,
        8,
        14,
        15,
        -7,
        -9,
        -14,
        -22,
        30,
        31,
        62,
        63,
        -63,
        -70,
        126,
        -126,
    ]
    power = np.resize([*powers, -bias, -(bias // 2)], LANES // 32).repeat(32)
    exponent = np.clip(np.roll(power, 256) + (more % 4).astype(int) - 1 + bias, 0, 2 * bias)
    # With its low bits cleared, a number is often a tie for a narrower type.
    cleared = (more >> np.uint64(8)) % np.uint64(2 * fraction)
    cleared[cleared > fraction] = 0
    bits = (noise & np.uint64(sign + unit - 1)) >> cleared << cleared
    return edges, bits | exponent.astype(np.uint64) << np.uint64(fraction)


def _column(kind, column, salt=0):
    seed = (KINDS.index(kind) * 4 + salt) * COLUMNS + column
    noise = mixed(np.arange(LANES, dtype=np.uint64) + np.uint64(LANES * (seed + 1)))
    more = mixed(noise)
    if kind.endswith("x2"):
        low, high = (_column(kind[:-2], column, n) for n in (1, 2))
        return low | np.roll(high, 32) << np.uint64(16)
    if kind in _FLOATS:
        edges, values = _floats(kind, noise, more)
    elif kind == "count":
        edges, values = [0, 1, 2, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 255, 257, -1], noise % 36
    elif kind == "pred":
        edges, values = [0] * 7 + [1] * 9, noise % 2
    else:
        top = 1 << int(kind[1:]) - 1
        edges = [0, 1, 2, 127, 128, 255, 0x7FFF, 0x800000, top // 3, top - 1, top, top + 1]
        edges, values = (
            [*edges, -129, -128, -2, -1],
            noise.view(np.int64) >> (more % 64).astype(int),
        )
        values = np.where(more >> np.uint64(63), values.view(np.uint64), noise)
    lane = np.arange(EDGES**2)
    picks = [lane // EDGES, lane, lane // EDGES + lane][min(column, 2)] + 3 * max(column - 2, 0)
    values[: EDGES**2] = np.array([edge % 2**64 for edge in edges], np.uint64)[picks % EDGES]
    return values


OPERANDS = np.array([[_column(kind, n) for n in range(COLUMNS)] for kind in KINDS])


def _width(kind):
    return 16 if kind in ("b16", "f16", "bf16") else 64 if kind.endswith("64") else 32


def program(forms):
    """Each form is on a line of its own, after a first line that ends in `// forms`."""
    loads = []
    for kind, number in sorted({found for form in forms for found in _OPERAND.findall(form)}):
        place = f"[table+{8 * LANES * (KINDS.index(kind) * COLUMNS + int(number))}]"
        name, width = f"{kind}_{number}", _width(kind)
        if kind == "pred":
            loads.append(
                f".reg .pred {name}; ld.global.b32 t0, {place}; setp.ne.u32 {name}, t0, 0;"
            )
        else:
            loads.append(f".reg .b{width} {name}; ld.global.b{width} {name}, {place};")
    lines = []
    for number, form in enumerate(forms):
        line = form if form.endswith("}") and form.startswith("{") else form + ";"
        for name in dict.fromkeys(_RESULT.findall(form)):
            place = f"[results+{8 * LANES * (4 * number + 'depq'.index(name[0]))}]"
            if name in "pq":
                line += f" selp.u32 t0, 1, 0, {name}; st.global.b32 {place}, t0;"
            else:
                line += f" st.global.b{name[1:]} {place}, {name};"
        lines.append(line)
    return "\n".join([
        ".version 8.3\n.target sm_90\n.address_size 64",
        ".visible .entry run(.param .u64 operands, .param .u64 out, .param .u64 scratch) {",
        f".shared .align 16 .b8 rows[{32 * THREADS}]; .reg .pred p, q; .reg .b16 d16, e16;",
        ".reg .b32 t<4>, half, d32, e32; .reg .b64 table, results, own, near, d64, e64;",
        "ld.param.u64 table, [operands]; ld.param.u64 results, [out]; ld.param.u64 own, [scratch];",
        f"mov.u32 t0, %tid.x; mov.u32 t1, %ctaid.x; mad.lo.u32 t1, t1, {THREADS}, t0;",
        "mad.wide.u32 table, t1, 8, table; mad.wide.u32 results, t1, 8, results;",
        "mad.wide.u32 own, t1, 32, own; mov.u64 near, rows; mad.wide.u32 near, t0, 32, near;",
        "and.b32 t0, t0, 16; shl.b32 half, 0xffff, t0;",
        " ".join(loads) + " // forms",
        *lines,
        "ret; }",
    ])  # fmt: skip


def results_of(forms):
    """For each form `d`, `e`, `p` and `q` of every lane: on a GPU, or inside `simulate()`."""
    results = np.zeros((len(forms), 4, LANES), np.uint64)
    kernel = refcheck.cuda_module(program(forms))["run"][LANES // THREADS, THREADS]
    kernel(OPERANDS, results, np.zeros((LANES, 4), np.uint64))
    return results


def batches(forms, size=100):
    return [forms[at : at + size] for at in range(0, len(forms), size)]
