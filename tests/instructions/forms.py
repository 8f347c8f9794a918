"""The instruction forms whose results are recorded. Those that the assembler refuses are dropped.

A form is PTX in which `f32_0` is the first operand of that type, `d32` and `e64` are results of
those widths, `p` and `q` are resulting predicates, and `[own]` and `[near]` are a lane's own 32
bytes of global and shared memory.
"""

from itertools import product

from refcheck.emulator.ptx.syntax import TYPE_BITS

INTEGERS = ["u16", "s16", "u32", "s32", "u64", "s64"]
BITS = ["b16", "b32", "b64"]
HALVES = ["f16", "f16x2", "bf16", "bf16x2"]
ROUNDINGS = [".rn", ".rz", ".rm", ".rp"]
FTZ, SAT = ["", ".ftz"], ["", ".sat"]
ORDERS = ["eq", "ne", "lt", "le", "gt", "ge"]
FLOAT_ORDERS = [*ORDERS, *(f"{order}u" for order in ORDERS), "num", "nan"]


def each(*parts):
    return [
        "".join(chosen) for chosen in product(*([p] if isinstance(p, str) else p for p in parts))
    ]


def source(kind, number):
    """Integers of one width share their operands."""
    bits = max(TYPE_BITS[kind], 16)
    return f"b{bits}_{number}" if kind[0] in "bus" and "f" not in kind else f"{kind}_{number}"


def result(kind):
    return f"d{max(TYPE_BITS[kind], 16)}"


def plain(names, kinds, count, *extra, gives=None):
    return [
        f"{name}.{kind} {gives or result(kind)}, "
        + ", ".join([*(source(kind, n) for n in range(count)), *extra])
        for name in names
        for kind in kinds
    ]


def integer():
    wide, packed = ["u32", "s32", "u64", "s64"], ["u16x2", "s16x2"]
    yield from plain(["add", "sub", "min", "max", "div", "rem"], INTEGERS, 2)
    yield from plain(["add", "min", "max", "min.relu", "max.relu"], packed, 2)
    yield from plain(["add.sat", "sub.sat", "min.relu", "max.relu"], ["s32"], 2)
    yield from plain(each(["mul", "mul24"], [".lo", ".hi"]), INTEGERS, 2)
    yield from plain([*each(["mad", "mad24"], [".lo", ".hi", ".hi.sat"]), "sad"], INTEGERS, 3)
    for kind in INTEGERS[:4]:
        bits = 2 * TYPE_BITS[kind]
        yield from plain(["mul.wide"], [kind], 2, gives=f"d{bits}")
        yield from plain(["mad.wide"], [kind], 2, f"b{bits}_2", gives=f"d{bits}")
    yield from plain(["abs", "neg"], INTEGERS[1::2], 1)
    yield from plain(["popc", "clz"], BITS[1:], 1, gives="d32")
    yield from plain(["bfind", "bfind.shiftamt"], wide, 1, gives="d32")
    yield from plain(["brev", "not", "cnot"], BITS, 1)
    yield from plain(["and", "or", "xor"], BITS, 2)
    yield from plain(["shl", "shr"], BITS + INTEGERS, 1, "count_1")
    yield from plain(each("shf", [".l", ".r"], [".clamp", ".wrap"]), ["b32"], 2, "count_2")
    yield from plain(["bfe"], wide, 1, "count_1", "count_2")
    yield from plain(["bfi"], BITS[1:], 2, "count_2", "count_3")
    yield from plain(["szext.clamp", "szext.wrap"], ["u32", "s32"], 1, "count_1")
    yield from each("bmsk", [".clamp", ".wrap"], ".b32 d32, count_0, count_1")
    yield "and.b32 t0, count_1, 31; rem.s32 t1, b32_2, 20; fns.b32 d32, b32_0, t0, t1"
    yield from plain(each(["dp4a", "dp2a.lo", "dp2a.hi"], [".u32", ".s32"]), ["u32", "s32"], 3)
    modes = ["", ".f4e", ".b4e", ".rc8", ".ecl", ".ecr", ".rc16"]
    yield from each("prmt.b32", modes, " d32, b32_0, b32_1, b32_2")
    yield from each("lop3.b32 d32, b32_0, b32_1, b32_2, ", ["0x1A", "0x96", "0xE8", "0xFE"])
    yield from each("lop3", [".or", ".and"], ".b32 d32|p, b32_0, b32_1, b32_2, 0x40, pred_0")
    for kind in wide:
        a, b, c = (source(kind, n) for n in range(3))
        d, e = result(kind), "e" + result(kind)[1:]
        pairs = each(["add", "sub"], [".cc", "c", "c.cc"], f".{kind} {d}, {a}, {b}")
        triples = each(["mad", "madc"], [".lo", ".hi"], [".cc", ""], f".{kind} {d}, {a}, {b}, {c}")
        for first, then in product(["add", "sub"], pairs + triples):
            yield f"{first}.cc.{kind} {e}, {c}, {a}; {then}; addc.{kind} {e}, 0, 0"


def floating():
    modes = each(["", *ROUNDINGS], FTZ, SAT)
    yield from plain(each(["add", "sub", "mul"], modes), ["f32", "f64", *HALVES], 2)
    yield from plain(each(["fma", "mad"], modes), ["f32", "f64"], 3)
    yield from plain(each("fma.rn", FTZ, [*SAT, ".relu"]), HALVES, 3)
    yield from plain(each("div", [*ROUNDINGS, ".approx", ".full"], FTZ), ["f32", "f64"], 2)
    yield from plain(
        each(["rcp", "sqrt", "rsqrt"], [*ROUNDINGS, ".approx"], FTZ), ["f32", "f64"], 1
    )
    yield from plain(
        each(["sin", "cos", "lg2", "ex2", "tanh"], ".approx", FTZ), ["f32", *HALVES], 1
    )
    yield from plain(each(["abs", "neg"], FTZ), ["f32", "f64", *HALVES], 1)
    extremes = each(["min", "max"], FTZ, ["", ".NaN"], ["", ".xorsign.abs"])
    yield from plain([*extremes, "copysign"], ["f32", "f64", *HALVES], 2)
    classes = ["finite", "infinite", "number", "notanumber", "normal", "subnormal"]
    yield from plain(each("testp.", classes), ["f32", "f64"], 1, gives="p")


def selection():
    floats = ["f32", "f64", *HALVES]
    yield from plain(
        each("setp.", [*ORDERS, "lo", "ls", "hi", "hs"]), BITS + INTEGERS, 2, gives="p|q"
    )
    yield from plain(
        each("setp.", FLOAT_ORDERS, FTZ), ["f32", "f64", "f16x2", "bf16x2"], 2, gives="p|q"
    )
    yield from plain(each("setp.", FLOAT_ORDERS, FTZ), ["f16", "bf16"], 2, gives="p")
    joined = each("setp.lt", [".and", ".or", ".xor"])
    yield from plain(joined, ["s32", "f32", "f16x2"], 2, "!pred_0", gives="p|q")
    for kind in ["u32", "s32", "u16", "f32", *HALVES]:
        names = each(["set.lt", "set.neu.ftz"], f".{kind}")
        yield from plain(names, ["s16", "u64", *floats], 2, gives=result(kind))
        yield from plain([f"set.ge.xor.{kind}"], ["f32", "f16x2"], 2, "pred_0", gives=result(kind))
    yield from plain(["selp"], [*BITS, "f32", "f64"], 2, "pred_0")
    for name, kind, sign in product(["slct", "slct.ftz"], BITS, ["s32", "f32"]):
        yield f"{name}.{kind}.{sign} {result(kind)}, {kind}_1, {kind}_2, {source(sign, 0)}"
    yield from each(["and", "or", "xor"], ".pred p, pred_0, pred_1")
    yield from [
        "not.pred p, pred_0",
        "mov.pred p, pred_0",
        "mov.f32 d32, 0.1",
        "mov.f64 d64, -1e-3",
    ]
    yield from ["mov.b32 d32, {b16_0, b16_1}", "mov.b64 d64, {b32_0, b32_1}"]
    yield from ["mov.b64 d64, {b16_0, b16_1, b16_2, b16_3}", "mov.b64 {d32, e32}, b64_0"]
    yield from ["mov.b32 {_, d16}, b32_0", "mov.b64 {_, d16, e16, _}, b64_0"]
    yield "{ .reg .b128 w; mov.b128 w, {b64_0, b64_1}; mov.b128 {e64, d64}, w; }"


def conversion():
    integers, floats = ["u8", "s8", *INTEGERS], ["f16", "bf16", "f32", "f64"]

    def convert(modes, targets, kinds, count=1):
        for target in targets:
            yield from plain(each("cvt", modes, f".{target}"), kinds, count, gives=result(target))

    yield from convert(SAT, integers, integers)
    yield from convert(each(ROUNDINGS, "i", FTZ), integers, floats)
    yield from convert([*ROUNDINGS, ".rn.sat", ".rz.ftz"], floats, integers)
    yield from convert(each(["", *ROUNDINGS, *each(ROUNDINGS, "i")], FTZ, SAT), floats, floats)
    modes = each([".rn", ".rz", ".rna"], ["", ".relu"], ["", ".satfinite"])
    yield from convert(modes, ["f16", "bf16", "tf32"], ["f32"])
    yield from convert(modes, ["f16x2", "bf16x2", "e4m3x2", "e5m2x2"], ["f32"], 2)
    yield from convert(modes, ["e4m3x2", "e5m2x2"], ["f16x2"])
    yield from each("cvt.rn", ["", ".relu"], ".f16x2", [".e4m3x2", ".e5m2x2"], " d32, b16_0")
    yield from each("cvt.pack.sat", [".u16", ".s16"], ".s32 d32, b32_0, b32_1")
    yield from each(
        "cvt.pack.sat.", ["u", "s"], ["8", "4", "2"], ".s32.b32 d32, b32_0, b32_1, b32_2"
    )
    yield from each(["cvt.s8.s32", "cvt.u8.s32", "cvt.s16.s8"], [" d32", " d64"], ", b32_0")
    yield "cvt.u16.s16 d32, b64_0"


def video():
    signs = [".u32.u32.u32", ".s32.s32.s32", ".s32.u32.s32", ".u32.s32.u32"]
    names = each(["vadd", "vsub", "vabsdiff", "vmin", "vmax"], signs, SAT)
    names += each(["vshl", "vshr"], [".u32.u32.u32", ".s32.s32.u32"], SAT, [".clamp", ".wrap"])
    names += each("vset", [".u32.u32", ".s32.u32"], [".lt", ".ge", ".ne"])
    tails = [
        " d32, b32_0, b32_1",
        " d32, b32_0.b1, b32_1.h1",
        ".add d32, b32_0.h0, b32_1.b3, b32_2",
    ]
    yield from each(names, tails)
    yield from each(
        ["vadd", "vabsdiff"], signs[:2], [".min", ".max"], " d32, b32_0.h1, b32_1.b0, b32_2"
    )
    yield from each("vsub", signs[:2], [" d32.h1", " d32.b2"], ", b32_0.b0, b32_1.h0, b32_2")
    tails = [" d32, b32_0.h0, b32_1.h1, b32_2", " d32, -b32_0.b1, b32_1.h0, b32_2"]
    yield from each("vmad", signs, ["", ".po"], SAT, ["", ".shr7", ".shr15"], tails)
    names = each(
        ["vadd", "vsub", "vavrg", "vabsdiff", "vmin", "vmax"], "N", signs[:3], ["", ".sat", ".add"]
    )
    names += each("vsetN", [".u32.u32", ".s32.s32"], [".lt", ".eq"], ["", ".add"])
    for name in names:
        yield from (f"{name.replace('N', n)} d32, b32_0, b32_1, b32_2" for n in "24")
    yield from each("vadd2.s32.u32.s32", ["", ".add"], " d32.h1, b32_0.h02, b32_1.h31, b32_2")
    yield from each("vmax4.u32.s32.u32", ["", ".add"], " d32.b20, b32_0.b7130, b32_1.b0246, b32_2")


def memory():
    for place, space in (("own", "global"), ("near", "shared")):
        for kind, width in product(["u8", "s8", "u16", "s16", "s32", "b64"], [16, 32, 64]):
            yield f"st.{space}.b64 [{place}], b64_0; ld.{space}.{kind} d{width}, [{place}]"
        yield (
            f"st.{space}.v4.b16 [{place}], {{b16_0, b16_1, b16_2, b16_3}}; "
            f"st.{space}.u8 [{place}+1], b32_0; ld.{space}.v2.s16 {{d32, e32}}, [{place}]"
        )
        operations = [
            "add",
            "min",
            "max",
            "and",
            "or",
            "xor",
            "inc",
            "dec",
            "exch",
            "cas",
            "add.noftz",
        ]
        for name, kind in product(operations, [*BITS, *INTEGERS[2:], "f32", "f64", *HALVES]):
            bits, swapped = TYPE_BITS[kind], f", {source(kind, 2)}" * (name == "cas")
            start = f"st.{space}.b{bits} [{place}], {source(kind, 0)}; "
            rest = f"[{place}], {source(kind, 1)}{swapped}; ld.{space}.b{bits} e{bits}, [{place}]"
            yield f"{start}atom.{space}.{name}.{kind} d{bits}, {rest}"
            yield f"{start}red.relaxed.cta.{space}.{name}.{kind} {rest}"
    for name, kind in product(["add", "add.noftz", "min.noftz", "max.noftz"], ["f32", *HALVES]):
        bits = TYPE_BITS[kind]
        yield (
            f"st.global.v2.b{bits} [own], {{{kind}_0, {kind}_2}}; "
            f"red.global.{name}.v2.{kind} [own], {{{kind}_1, {kind}_3}}; "
            f"ld.global.v2.b{bits} {{d{bits}, e{bits}}}, [own]"
        )
    for swap in ("exch.b128 w, [own], v", "cas.b128 w, [own], w, v"):
        yield (
            "{ .reg .b128 v, w; st.global.v2.b64 [own], {b64_0, b64_0}; mov.b128 w, {b64_1, "
            "b64_0}; "
            f"mov.b128 v, {{b64_2, b64_3}}; atom.global.{swap}; ld.global.v2.b64 {{d64, "
            f"e64}}, [own]; }}"
        )
    for size, limit in product([4, 8, 16], ["", ", t0", ", pred_0"]):
        yield (
            f"st.global.v2.b64 [own], {{b64_0, b64_1}}; st.shared.v2.b64 [near], {{b64_2, b64_3}}; "
            f"rem.u32 t0, count_2, {size + 1}; membar.gl; cp.async.ca.shared.global [near], "
            f"[own], {size}{limit}; "
            "cp.async.wait_all; ld.shared.v2.b64 {d64, e64}, [near]"
        )


def warp():
    # Whole warps, and halves that each name only themselves.
    for mask in ("-1", "half"):
        for mode, clamp in product(
            ["up", "down", "bfly", "idx"], ["31", "0", "0x100f", "0x1800", "b32_2"]
        ):
            if mask == "-1" or (clamp == "0x100f" and mode in ("down", "idx")):
                yield f"shfl.sync.{mode}.b32 d32|p, b32_0, count_1, {clamp}, {mask}"
        yield from each(
            "vote.sync", [".all", ".any", ".uni"], ".pred p, ", ["", "!"], f"pred_0, {mask}"
        )
        yield f"vote.sync.ballot.b32 d32, pred_1, {mask}"
        yield from plain(["match.any.sync"], BITS[1:], 1, mask, gives="d32")
        yield from plain(["match.all.sync"], BITS[1:], 1, mask, gives="d32|p")
        names = each("redux.sync.", ["add", "min", "max", "and", "or", "xor"])
        yield from plain(names, ["u32", "s32", "b32"], 1, mask)
    yield from ["elect.sync d32|p, -1", "bar.warp.sync -1; activemask.b32 d32"]
    yield from ["bar.red.popc.u32 d32, 0, pred_1", "barrier.red.popc.u32 d32, 1, 256, !pred_0"]
    yield from each("bar.red", [".and", ".or"], ".pred p, 0, pred_0")
    registers = each(
        ["tid", "ntid", "ctaid", "nctaid", "clusterid", "cluster_nctaid"], [".x", ".y", ".z"]
    )
    registers += ["laneid", *each("lanemask_", ["eq", "lt", "le", "gt", "ge"]), "dynamic_smem_size"]
    yield from each("mov.u32 d32, %", [*registers, "cluster_ctarank", "cluster_nctarank"])
    for space, other in product(["global", "shared"], ["global", "shared", "local", "const"]):
        address = "own" if space == "global" else "near"
        yield f"cvta.{space}.u64 e64, {address}; isspacep.{other} p, e64; mov.b64 e64, 0"


def matrix():
    def fragment(kind, first, count):
        return "{" + ", ".join(f"{kind}_{n}" for n in range(first, first + count)) + "}"

    def results(count):
        temporaries = "{" + ", ".join(f"t{n}" for n in range(count)) + "}"
        return temporaries, "mov.b64 d64, {t0, t1}" + "; mov.b64 e64, {t2, t3}" * (count > 2)

    floats = [
        ("f16", "f16x2", 8),
        ("f16", "f16x2", 16),
        ("bf16", "bf16x2", 8),
        ("bf16", "bf16x2", 16),
    ]
    for (kind, data, depth), total in product(
        [*floats, ("tf32", "f32", 4), ("tf32", "f32", 8)], ["f32", "f16"]
    ):
        steps, count = depth * TYPE_BITS[kind] // 128, 4 if total == "f32" else 2
        sums, (d, keep) = fragment("f32" if total == "f32" else "f16x2", 6, count), results(count)
        factors = f"{fragment(data, 0, 2 * steps)}, {fragment(data, 4, steps)}"
        yield (
            f"mma.sync.aligned.m16n8k{depth}.row.col.{total}.{kind}.{kind}.{total} {d}, "
            f"{factors}, {sums}; {keep}"
        )
    for rows, depth, bits, clamp in product([8, 16], [16, 32, 64], [8, 4], ["", ".satfinite"]):
        steps, (d, keep) = depth * bits // 128, results(rows // 4)
        factors = f"{fragment('b32', 0, rows // 8 * steps)}, {fragment('b32', 4, steps)}"
        for a, b in ("ss", "us") if steps in (1, 2) else ():
            name = f"mma.sync.aligned.m{rows}n8k{depth}.row.col{clamp}.s32.{a}{bits}.{b}{bits}.s32"
            yield f"{name} {d}, {factors}, {fragment('b32', 6, rows // 4)}; {keep}"
    yield (
        "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {d64, e64}, {f64_0}, {f64_1}, {f64_2, "
        "f64_3}"
    )
    for depth, kept in product([4, 8], ["d64, e64, x, y", "x, y, d64, e64"]):
        factors = f"{fragment('f64', 0, depth // 2)}, {fragment('f64', 4, depth // 4)}"
        name = f"mma.sync.aligned.m16n8k{depth}.row.col.f64.f64.f64.f64"
        yield f"{{ .reg .b64 x, y; {name} {{{kept}}}, {factors}, {fragment('f64', 6, 4)}; }}"
    fill, wait = f"st.shared.v4.b32 [near], {fragment('b32', 0, 4)}", "bar.warp.sync -1"
    for count, order in product([1, 2, 4], ["", ".trans"]):
        shape, (d, keep) = f"sync.aligned.m8n8.x{count}{order}.shared.b16", results(count)
        yield f"mov.b32 t1, 0; {fill}; {wait}; ldmatrix.{shape} {d}, [near]; {wait}; {keep}"
        stored = f"stmatrix.{shape} [near], {fragment('b32', 4, count)}"
        yield f"{fill}; {wait}; {stored}; {wait}; ld.shared.v2.b64 {{d64, e64}}, [near]"
    yield "movmatrix.sync.aligned.m8n8.trans.b16 d32, b32_0"


FAMILIES = {
    family.__name__: list(dict.fromkeys(family()))
    for family in (integer, floating, selection, conversion, video, memory, warp, matrix)
}
