"""`wgmma`, `wmma` and float8 `mma` give the bits of a model in integers, as a GPU must too."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import refcheck

pytest.importorskip("cuda.bindings.nvrtc")
TYPES = {"f16": "f2", "bf16": ml_dtypes.bfloat16, "tf32": "f4", "f32": "f4", "f64": "f8"}
TYPES |= {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
TYPES |= {"s8": "i1", "u8": "u1", "s32": "i4"}


def random(shape, kind, seed):
    """Sizes differ enough for terms to be cut, and some are subnormal or zero."""
    rng = np.random.default_rng([seed, *shape])
    if kind[0] in "su":
        return rng.integers(-(2**20), 2**20, shape).astype(TYPES[kind])
    values = rng.standard_normal(shape) * 2.0 ** rng.integers(-16, 3, shape)
    return (values * (rng.random(shape) > 0.1)).astype(TYPES[kind])


def exponents(x):
    least = ml_dtypes.finfo(x.dtype).minexp
    return np.where(x == 0, -999, np.maximum(np.frexp(x.astype("f8"))[1] - 1, least))


def block(a, b, c, bits=25):
    """`a @ b.T + c`, with each term cut `bits` below the largest exponent."""
    if c.dtype.kind == "i":
        return (a.astype("i8") @ b.astype("i8").T + c).astype("i4")
    if a.dtype == "f4":
        a, b = ((x.view("u4") >> 13 << 13).view("f4") for x in (a, b))
    top = np.maximum((exponents(a)[:, None] + exponents(b)).max(2), exponents(c))
    step = 2.0 ** (np.maximum(top, -21 if c.dtype == "f2" else -133) - bits)
    terms = np.dstack([a.astype("f8")[:, None] * b.astype("f8"), c.astype("f8")])
    total = (terms / step[..., None]).astype("i8").sum(2) * step
    if c.dtype == "f2":
        return total.astype("f2") + np.float16(0)
    fraction, exponent = np.frexp(total)
    kept = min(bits, 23) + 1
    return np.ldexp(np.trunc(fraction * 2**kept), exponent - kept).astype("f4")


def launched(source, threads, device, *arrays, expected):
    kernel = refcheck.cuda_module(source)["k"][1, threads]
    data = [np.ascontiguousarray(array).view("u1").ravel() for array in arrays]
    wanted = np.ascontiguousarray(expected).view(f"u{expected.itemsize}")
    result = refcheck.out(wanted.shape, wanted.dtype)
    report = refcheck.validate(kernel, lambda *_: wanted, (*data, result), device=device)
    assert not report.warnings


def in_shared_memory(x, span, is_transposed):
    """The bytes of a matrix whose rows are 32 bytes long, and the upper part of its descriptor."""
    if is_transposed:
        lines = x.T.reshape(2, 8, -1, span // 2).transpose(2, 0, 1, 3)
        leading, stride = (128, 256) if span == 16 else (16 * span, 8 * span)
    elif span == 16:
        lines = x.view("u1").reshape(-1, 8, 2, 16).transpose(0, 2, 1, 3)
        leading, stride = 128, 256
    else:
        lines = np.zeros((len(x), span), "u1")
        lines[:, :32], leading, stride = x.view("u1"), 16, 8 * span
    chunks = np.ascontiguousarray(lines).view("u1").reshape(-1, 16)
    places = np.arange(len(chunks))
    mode = {16: 0, 128: 1, 64: 2, 32: 3}[span]
    return chunks[places ^ places // 8 % (span // 16)], mode << 62 | stride << 28 | leading << 12


def operands(first, count):
    return "{" + ", ".join(f"%{first + n}" for n in range(count)) + "}"


def bound(letter, name, count):
    return ", ".join(f'"{letter}"({name}[{n}])' for n in range(count))


def warpgroup_product(device, kinds, span=128, transposes=(0, 0), in_registers=False, sign=1):
    (result, left, right), columns = kinds.split("."), 64
    depth = 32 // np.dtype(TYPES[left]).itemsize
    a, b = random((64, depth), left, 1), random((columns, depth), right, 2)
    c = random((64, columns), result, 3)
    (a_bytes, a_bits), (b_bytes, b_bits) = map(in_shared_memory, (a, b), (span, span), transposes)
    count, pair = (columns // 4, 1) if result == "f16" else (columns // 2, 2)
    literals = [1, *(1, sign) * (result != "s32"), *transposes[in_registers:] * (depth == 16)]
    source = f"""
    typedef unsigned long long u64;
    __device__ u64 start(void* p) {{ return (__cvta_generic_to_shared(p) & 0x3ffff) >> 4; }}
    __global__ void k(const void* a, const void* ta, const void* tb, const void* c, void* d) {{
      __shared__ alignas(1024) uint4 as[{len(a_bytes)}], bs[{len(b_bytes)}];
      int t = threadIdx.x, row = t / 32 * 16 + t % 32 / 4;
      for (int i = t; i < {len(a_bytes)}; i += 128) as[i] = ((const uint4*)ta)[i];
      for (int i = t; i < {len(b_bytes)}; i += 128) bs[i] = ((const uint4*)tb)[i];
      unsigned own[4], sums[{count}];
      #pragma unroll
      for (int i = 0; i < 4; i++)
        own[i] = ((const unsigned*)a)[(row + i % 2 * 8) * 8 + i / 2 * 4 + t % 4];
      auto place = [&](int i) {{
        int line = row + i / {pair} % 2 * 8, piece = i / {2 * pair} * 4 + t % 4;
        return (line * {columns // 2} + piece) * {pair} + i % {pair};
      }};
      #pragma unroll
      for (int i = 0; i < {count}; i++) sums[i] = ((const unsigned*)c)[place(i)];
      asm volatile("fence.proxy.async;" ::: "memory");
      __syncthreads();
      asm volatile("wgmma.fence.sync.aligned;"
        "wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{kinds} {operands(0, count)},"
        "{operands(count + 2, 4) if in_registers else f"%{count}"}, %{count + 1},"
        "{", ".join(map(str, literals))};"
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        : {bound("+r", "sums", count)}
        : "l"(start(as) | {a_bits}ull), "l"(start(bs) | {b_bits}ull), {bound("r", "own", 4)}
        : "memory");
      #pragma unroll
      for (int i = 0; i < {count}; i++) ((unsigned*)d)[place(i)] = sums[i];
    }}"""
    expected = block(a, -b if sign < 0 else b, c, 13 if left[0] == "e" else 25)
    launched(source, 128, device, a, a_bytes, b_bytes, c, expected=expected)


@pytest.mark.parametrize("in_registers", [False, True])
@pytest.mark.parametrize(
    "kinds",
    [
        *("f32.f16.f16", "f16.f16.f16", "f32.bf16.bf16", "f32.tf32.tf32", "s32.s8.s8"),
        *("s32.u8.s8", "f32.e4m3.e4m3", "f32.e5m2.e4m3", "f16.e4m3.e5m2"),
    ],
)
def test_wgmma_in_every_type(kinds, in_registers, device):
    warpgroup_product(device, kinds, in_registers=in_registers)


@pytest.mark.parametrize("transposes", [(0, 0), (0, 1), (1, 0)])
@pytest.mark.parametrize("span", [16, 32, 64, 128])
def test_wgmma_in_every_layout(span, transposes, device):
    warpgroup_product(device, "f32.f16.f16", span, transposes)


def test_wgmma_negates_a_factor(device):
    warpgroup_product(device, "f32.bf16.bf16", sign=-1)


@pytest.mark.parametrize("kinds", ["e4m3.e4m3", "e5m2.e4m3"])
def test_float8_mma_is_two_of_float16_and_an_addition(kinds, device):
    left, right = kinds.split(".")
    a, b, c = random((16, 32), left, 1), random((8, 32), right, 2), random((16, 8), "f32", 3)
    source = f"""
    __global__ void k(void* w, void* x, void* y, void* z) {{
      auto a = (unsigned*)w, b = (unsigned*)x;
      auto c = (float*)y, d = (float*)z;
      int row = threadIdx.x / 4, q = threadIdx.x % 4;
      unsigned p[4], r[2] = {{b[row * 8 + q], b[row * 8 + q + 4]}};
      float s[4];
      for (int i = 0; i < 4; i++) p[i] = a[(row + i % 2 * 8) * 8 + i / 2 * 4 + q];
      for (int i = 0; i < 4; i++) s[i] = c[(row + i / 2 * 8) * 8 + q * 2 + i % 2];
      asm("mma.sync.aligned.m16n8k32.row.col.f32.{kinds}.f32 {operands(0, 4)}, {operands(4, 4)},"
          "{operands(8, 2)}, {operands(0, 4)};"
          : {bound("+f", "s", 4)} : {bound("r", "p", 4)}, {bound("r", "r", 2)});
      for (int i = 0; i < 4; i++) d[(row + i / 2 * 8) * 8 + q * 2 + i % 2] = s[i];
    }}"""
    total = np.zeros_like(c)
    for half in 0, 1:
        terms = np.arange(32) // 2 % 2 == half
        total = block(a[:, terms].astype("f2"), b[:, terms].astype("f2"), total)
    launched(source, 32, device, a, b, c, expected=c + total)


WMMA = [
    *itertools.product([(16, 16, 16), (32, 8, 16), (8, 32, 16)], ["f32.f16", "f16.f16", "s32.s8"]),
    *[((8, 32, 16), "f32.bf16"), ((16, 16, 16), "f32.bf16"), ((16, 16, 8), "f32.tf32")],
    ((8, 8, 4), "f64.f64"),
]


@pytest.mark.parametrize("is_flipped", [False, True])
@pytest.mark.parametrize(("shape", "kinds"), WMMA)
def test_wmma_in_every_shape_and_order(shape, kinds, is_flipped, device):
    (m, n, k), (result, kind) = shape, kinds.split(".")
    a, b, c = random((m, k), kind, 1), random((n, k), kind, 2), random((m, n), result, 3)
    if kind == "f64":
        a, b, c = (np.round(x * 2**10) for x in (a, b, c))
        expected = a @ b.T + c + 0.0
    elif kind == "tf32":
        expected = block(a[:, 4:], b[:, 4:], block(a[:, :4], b[:, :4], c))
    else:
        expected = block(a, b, c)
    along, across = ("col", "row") if is_flipped else ("row", "col")
    counts = [8 if kind == "f16" else x.nbytes // 32 // max(x.itemsize, 4) for x in (a, b)]
    counts.append(c.nbytes // 32 // max(c.itemsize, 4))
    ra, rb, rc = (
        "{" + ", ".join(f"{name}{i}" for i in range(count)) + "}"
        for name, count in zip("abc", counts, strict=True)
    )
    form, types = (
        f"m{m}n{n}k{k}",
        f"{result}.{result}" if kind == "f16" else f"{result}.{kind}.{kind}.{result}",
    )
    source = f"""
    __global__ void k(void* a, void* b, void* c, void* d) {{
      asm volatile("{{ .reg .b{max(8 * a.itemsize, 32)} a<8>, b<8>, c<8>;"
        "wmma.load.a.sync.aligned.{along}.{form}.{kind} {ra}, [%0];"
        "wmma.load.b.sync.aligned.{across}.{form}.{kind} {rb}, [%1], {n if is_flipped else k};"
        "wmma.load.c.sync.aligned.{along}.{form}.{result} {rc}, [%2];"
        "wmma.mma.sync.aligned.{along}.{across}.{form}.{types} {rc}, {ra}, {rb}, {rc};"
        "wmma.store.d.sync.aligned.{across}.{form}.{result} [%3], {rc}; }}"
        :: "l"(a), "l"(b), "l"(c), "l"(d) : "memory");
    }}"""
    inputs = (x.T if is_flipped else x for x in (a, b, c))
    launched(source, 32, device, *inputs, expected=expected if is_flipped else expected.T)
