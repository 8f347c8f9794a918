"""Kernels that run one `wgmma`, `wmma` or float8 `mma`, in each type, shape and layout."""

import itertools
import math
from functools import partial

import ml_dtypes
import numpy as np

import refcheck
from tests.instructions.harness import mixed

TYPES = {"f16": "f2", "bf16": ml_dtypes.bfloat16, "tf32": "f4", "f32": "f4", "f64": "f8"}
TYPES |= {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
TYPES |= {"s8": "i1", "u8": "u1", "s32": "i4"}


def powers(count, kind):
    """Of every eight rows, one is tiny, one huge and one subnormal."""
    if kind[0] in "su":
        return np.zeros(count, int)
    info = ml_dtypes.finfo(TYPES[kind])
    tiny, huge = max(info.minexp + 1, -68), min(info.maxexp - 4, 62)
    return np.resize([0, 0, tiny, 0, huge, 0, info.minexp - 1, 0], count)


def matrix(shape, kind, seed, power):
    """Sizes differ enough for terms to be cut. Every eighth row may hold an infinity or a NaN."""
    noise = mixed(np.arange(math.prod(shape), dtype=np.uint64) + np.uint64(seed << 32))
    noise, more = noise.reshape(shape), mixed(noise).reshape(shape).astype(int) % 2**32
    if kind[0] in "su":
        return noise.astype(TYPES[kind])
    info = ml_dtypes.finfo(TYPES[kind])
    values = noise.view(np.int64) * 2.0**-61 * 2.0 ** (power - more % 16 // 2 * (more >> 4 & 1))
    values = values.clip(-float(info.max), float(info.max)) * (more // 32 % 10 > 0)
    is_special = (np.arange(shape[0])[:, None] % 8 == 7) & (more // 512 % (2 * shape[1]) == 0)
    specials = np.array([np.inf, -np.inf, np.nan])[more % 3]
    return np.where(is_special, specials, values).astype(TYPES[kind])


def factors(shape, left, right, result):
    """For `a @ b.T + c`. An element of `c` is about as large as the products that join it."""
    m, n, k = shape
    rows, columns = powers(m, left)[:, None], powers(n, right)[:, None]
    a, b = matrix((m, k), left, 1, rows), matrix((n, k), right, 2, columns)
    return a, b, matrix((m, n), result, 3, rows + columns.T)


def launched(source, threads, *arrays):
    """The bits of a result that is like the last array: on a GPU, or inside `simulate()`."""
    data = [np.ascontiguousarray(array).view("u1").ravel() for array in arrays]
    result = np.zeros(arrays[-1].shape, f"u{arrays[-1].itemsize}")
    refcheck.cuda_module(source)["k"][1, threads](*data, result)
    return result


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


def wgmma(kinds, span=128, transposes=(0, 0), in_registers=False, sign=1):
    (result, left, right), columns = kinds.split("."), 64
    depth = 32 // np.dtype(TYPES[left]).itemsize
    a, b, c = factors((64, columns, depth), left, right, result)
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
    return launched(source, 128, a, a_bytes, b_bytes, c)


def float8_mma(kinds):
    a, b, c = factors((16, 8, 32), *kinds.split("."), "f32")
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
    return launched(source, 32, a, b, c)


def wmma(shape, kinds, is_flipped):
    (m, n, k), (result, kind) = shape, kinds.split(".")
    a, b, c = factors(shape, kind, kind, result)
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
    d = launched(source, 32, *(x.T if is_flipped else x for x in (a, b, c)))
    d = d.reshape(m, n) if is_flipped else d.reshape(n, m).T
    # As in other float64 forms, a NaN's payload is not defined.
    return np.where(np.isnan(d.view("f8")), np.uint64(0x7FF8 << 48), d) if kind == "f64" else d


_WGMMA = [
    *("f32.f16.f16", "f16.f16.f16", "f32.bf16.bf16", "f32.tf32.tf32", "s32.s8.s8", "s32.u8.s8"),
    *("f32.e4m3.e4m3", "f32.e5m2.e5m2", "f32.e5m2.e4m3", "f16.e4m3.e5m2", "f16.e4m3.e4m3"),
]
_WMMA = [
    *itertools.product([(16, 16, 16), (32, 8, 16), (8, 32, 16)], ["f32.f16", "f16.f16", "s32.s8"]),
    *[((8, 32, 16), "f32.bf16"), ((16, 16, 16), "f32.bf16"), ((16, 16, 8), "f32.tf32")],
    ((8, 8, 4), "f64.f64"),
]
PRODUCTS = {
    **{f"wgmma.{kinds}": partial(wgmma, kinds) for kinds in _WGMMA},
    **{
        f"wgmma.{kinds} from registers": partial(wgmma, kinds, in_registers=True)
        for kinds in _WGMMA
    },
    **{
        f"wgmma in spans of {span}, transposes {transposes}": partial(
            wgmma, "f32.f16.f16", span, transposes
        )
        for span in (16, 32, 64, 128)
        for transposes in ((0, 0), (0, 1), (1, 0))
    },
    "wgmma with a negated factor": partial(wgmma, "f32.bf16.bf16", sign=-1),
    **{f"mma.{kinds}": partial(float8_mma, kinds) for kinds in ("e4m3.e4m3", "e5m2.e4m3")},
    **{
        f"wmma.{kinds} {shape}{' flipped' * is_flipped}": partial(wmma, shape, kinds, is_flipped)
        for shape, kinds in _WMMA
        for is_flipped in (False, True)
    },
}
