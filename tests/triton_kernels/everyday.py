"""The kernels that everyone writes. The faults are model-labelled."""

import torch
from torch.nn import functional

from tests.triton_kernels.case import Case, Fault, normal

MATMUL = """
@triton.autotune([triton.Config({"B": b}, num_stages=3) for b in (32, 64)], key=["K"])
@triton.jit
def kernel(a, b, c, M, N, K, B: tl.constexpr):
    k = tl.arange(0, B)
    m, n = tl.program_id(0) * B + k[:, None], tl.program_id(1) * B + k[None]
    total = tl.zeros((B, B), tl.float32)
    for at in range(0, K, B):
        p = tl.load(a + m * K + at + k[None], (m < M) & (at + k[None] < K), 0.0)
        q = tl.load(b + (at + k[:, None]) * N + n, (n < N) & (at + k[:, None] < K), 0.0)
        total = tl.dot(p, q, total)
    tl.store(c + m * N + n, total, (m < M) & (n < N))

def matmul(a, b):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty(M, N)
    kernel[lambda meta: (triton.cdiv(M, meta["B"]), triton.cdiv(N, meta["B"]))](a, b, c, M, N, K)
    return c
"""


def matmul(dtype, *faults):
    inputs = normal(80, 208, dtype=dtype), normal(208, 112, dtype=dtype)
    return Case(f"matmul {dtype}", inputs, torch.matmul, MATMUL, faults)


CASES = [
    Case(
        "gelu",
        (normal(1000, dtype=torch.bfloat16),),
        lambda x: functional.gelu(x, approximate="tanh"),
        """
from triton.language.extra import libdevice

@triton.jit
def kernel(x, y, n, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    v = tl.load(x + i, mask=i < n).to(tl.float32)
    v = 0.5 * v * (1 + libdevice.tanh(0.7978845608 * (v + 0.044715 * v * v * v)))
    tl.store(y + i, v, i < n)

def gelu(x):
    assert x.is_cuda and x.device.type == "cuda"
    y = torch.empty(x.shape, dtype=x.dtype, device="cuda")
    kernel[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), 256)
    return y
""",
        (
            Fault("x + i, mask=i < n", "x + i", "out-of-bounds-read"),
            Fault("v, i < n", "v, i <= n", "out-of-bounds-write", argument="y"),
            Fault("triton.cdiv(x.numel(), 256)", "x.numel() // 256", "unwritten", ""),
            Fault("arange(0, B)", "arange(0, B - 1)", "compile"),
        ),
    ),
    Case(
        "softmax",
        (normal(5, 100)[:, :70],),
        lambda x: x.softmax(1),
        """
@triton.jit
def kernel(x, y, stride, rows, n, B: tl.constexpr):
    i = tl.arange(0, B)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=2):
        v = tl.load(x + row * stride + i, i < n, other=-float("inf"))
        e = tl.exp(v - tl.max(v))
        tl.store(y + row * n + i, e / tl.sum(e), i < n)

def softmax(x):
    rows, n = x.shape
    y = x.new_empty(rows, n)
    programs = min(2, torch.cuda.get_device_properties(x.device).multi_processor_count)
    kernel[(programs,)](x, y, x.stride(0), rows, n, triton.next_power_of_2(n))
    return y
""",
        (
            Fault("x.stride(0)", "n", "out-of-bounds-read", "tl.load"),
            Fault('-float("inf")', "0.0", "mismatch", ""),
        ),
    ),
    # Its tensor is smaller than the program, so several threads hold each element.
    Case(
        "scale_in_place",
        (normal(3, 16),),
        lambda x: 2 * x + 1,
        """
@triton.jit
def kernel(x, N: tl.constexpr):
    at = x + tl.program_id(0) * N + tl.arange(0, N)
    tl.store(at, 2 * tl.load(at) + 1)

def scale_in_place(x):
    kernel[(len(x),)](x := x.clone(), x.shape[1])
    return x
""",
        (Fault("0) * N +", "0) * (N - 1) +", "race", "tl.store", "x"),),
    ),
    Case(
        "increment_in_place",
        (normal(4),),
        lambda x: x + 1,
        """
@triton.jit(noinline=True)
def increment(at):
    tl.store(at, tl.load(at) + 1)

@triton.jit
def kernel(x):
    increment(x + tl.program_id(0))

def increment_in_place(x):
    kernel[(len(x),)](x := x.clone())
    return x
""",
        (Fault("tl.program_id(0)", "tl.program_id(0) // 2", "race", "tl.store"),),
    ),
    # Both blocks of a program load the element.
    Case(
        "negate_in_place",
        (normal(4),),
        torch.neg,
        """
@triton.jit
def kernel(x):
    at = x + tl.program_id(0) + tl.arange(0, 1)
    tl.store(at, -tl.load(at))

def negate_in_place(x):
    kernel[(len(x),)](x := x.clone(), num_ctas=2)
    return x
""",
    ),
    # Every thread loads and branches, but only one stores.
    Case(
        "clamp_in_place",
        (normal(8),),
        torch.relu,
        """
@triton.jit
def kernel(x, y):
    at = tl.program_id(0)
    v = tl.load(x + at)
    if v < 0:
        tl.store(x + at, 0.0)

def clamp_in_place(x):
    kernel[(len(x),)](x := x.clone(), x.new_zeros(8, 128))
    return x
""",
        (Fault("at, 0.0)", "at, 0.0); tl.store(y + 128 * at + tl.arange(0, 128), 1.0)", "race"),),
    ),
    # The loop's counter starts as a copy of a register that later depends on every lane.
    Case(
        "shift_by_argmax",
        (normal(2, 7),),
        lambda x: x - x.argmax(1, keepdim=True),
        """
@triton.jit
def kernel(x, n):
    x += tl.program_id(0) * n
    top, place = -float("inf"), 0
    for at in range(0, n, 4):
        i = at + tl.arange(0, 4)
        v = tl.load(x + i, i < n, -float("inf"))
        place = tl.where(tl.max(v) > top, tl.min(tl.where(v == tl.max(v), i, n)), place)
        top = tl.maximum(top, tl.max(v))
    for at in range(0, n, 4):
        i = at + tl.arange(0, 4)
        tl.store(x + i, tl.load(x + i, i < n) - place, i < n)

def shift_by_argmax(x):
    kernel[(len(x),)](x := x.clone(), x.shape[1])
    return x
""",
    ),
    # A fused multiply-add leaves each holder of a sum with other last bits, and all store it.
    Case(
        "row_products",
        (normal(64, 15), normal(64, 15, seed=1)),
        lambda a, b: (a * b).sum(1),
        """
@triton.jit
def kernel(a, b, y, n):
    row, i = tl.arange(0, 64), tl.arange(0, 16)[None]
    at = n * row[:, None] + i
    tl.store(y + row, tl.sum(tl.load(a + at, i < n, 0.0) * tl.load(b + at, i < n, 0.0), 1))

def row_products(a, b):
    kernel[(1,)](a, b, y := a.new_empty(64), a.shape[1])
    return y
""",
    ),
    Case(
        "two_passes",
        (normal(6, 64),),
        lambda x: x.sum(),
        """
@triton.jit
def kernel(x, y, n, B: tl.constexpr):
    i = tl.arange(0, B)
    tl.store(y + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) * n + i, i < n, 0.0)))

def two_passes(x):
    parts, total = torch.empty(8, device=x.device), x.new_empty(())
    kernel[(len(x),)](x, parts, 64, 64)
    kernel[(1,)](parts, total, len(x), 64)
    return total
""",
        (Fault("total, len(x)", "total, 8", "uninitialized-read", "tl.store"),),
    ),
    Case(
        "reciprocals",
        (normal(256),),
        lambda x: 1 / x,
        """
@triton.jit
def kernel(x, y):
    i = tl.arange(0, 256)
    v = tl.inline_asm_elementwise(
        "rcp.rn.f32 $0, $2; rcp.rn.f32 $1, $3;", "=r,=r,r,r", [tl.load(x + i)], tl.float32, True, 2
    )
    tl.store(y + i, v)

def reciprocals(x):
    kernel[(1,)](x, y := torch.empty_like(x))
    return y
""",
        (Fault("$1, $3", "$1, $2", "mismatch", ""),),
    ),
    matmul(
        torch.float16,
        Fault("(m < M) & (at", "(at", "out-of-bounds-read"),
        Fault("(m < M) & (n < N))", "m < M)", "race", argument="c"),
    ),
    matmul(torch.bfloat16),
    # tl.dot's default is TF32.
    matmul(torch.float32),
]
