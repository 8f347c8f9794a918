"""Programs and threads that share memory. The faults are model-labelled."""

import torch

from tests.triton_kernels.case import Case, Fault, in_triton_3_6, normal

CASES = [
    Case(
        "column_sums",
        (normal(7, 128),),
        lambda x: x.sum(0),
        """
@triton.jit
def kernel(x, y, N: tl.constexpr):
    i = tl.arange(0, N)
    v = tl.load(x + tl.program_id(0) * N + i)
    tl.atomic_add(y + i, v)

def column_sums(x):
    y = x.new_zeros(x.shape[1])
    kernel[(len(x),)](x, y, x.shape[1])
    return y
""",
        (
            Fault("tl.atomic_add(y + i, v)", "tl.store(y + i, tl.load(y + i) + v)", "race"),
            Fault("y + i, v)", 'y + i, v, scope="cta")', "race", argument="y"),
            Fault("new_zeros", "new_empty", "uninitialized-read", "tl.atomic_add", "y"),
        ),
    ),
    Case(
        "flip",
        (normal(512),),
        lambda x: x.flip(0),
        """
@triton.jit
def kernel(x, work, y, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(work + i, tl.load(x + i))
    tl.debug_barrier()
    tl.store(y + i, tl.load(work + N - 1 - i))

def flip(x):
    kernel[(1,)](x, torch.zeros_like(x), y := torch.empty_like(x), len(x))
    return y
""",
        (Fault("tl.debug_barrier()", "pass", "race", "tl.load(work", "work"),),
    ),
    Case(
        "locked_sums",
        (normal(5, 256),),
        lambda x: x.sum(0),
        """
@triton.jit
def kernel(x, y, lock, N: tl.constexpr):
    i = tl.arange(0, N)
    v = tl.load(x + tl.program_id(0) * N + i)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(y + i, tl.load(y + i) + v)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)

def locked_sums(x):
    y, lock = x.new_zeros(x.shape[1]), torch.zeros(1, dtype=torch.int32, device="cuda")
    kernel[(len(x),)](x, y, lock, x.shape[1])
    return y
""",
        (
            *in_triton_3_6(Fault("tl.debug_barrier()", "pass", "race", "tl.store", "y")),
            Fault("lock, 0)\n", 'lock, 0, sem="relaxed")\n', "race", "tl.store", "y"),
            Fault("lock, 0)\n", "lock, 1)\n", "barrier", "tl.atomic_cas"),
        ),
    ),
    Case(
        "last_program_sums",
        (normal(8, 64),),
        lambda x: x.sum(),
        """
@triton.jit
def kernel(x, parts, count, y, N: tl.constexpr):
    row = tl.program_id(0)
    tl.store(parts + row, tl.sum(tl.load(x + row * N + tl.arange(0, N))))
    if tl.atomic_add(count, 1) == 7:
        tl.store(y, tl.sum(tl.load(parts + tl.arange(0, 8))))

def last_program_sums(x):
    count, y = x.new_zeros(1, dtype=torch.int32), x.new_empty(())
    kernel[(8,)](x, x.new_empty(8), count, y, x.shape[1])
    return y
""",
        (Fault("tl.atomic_add(count, 1) == 7", "row == 7", "race", "tl.load(parts", "parts"),),
    ),
    Case(
        "chained_sums",
        (normal(5, 64),),
        lambda x: x.sum(1).cumsum(0),
        """
@triton.jit
def kernel(x, y, flags):
    row = tl.program_id(0)
    total = tl.sum(tl.load(x + 64 * row + tl.arange(0, 64)))
    if row > 0:
        while tl.load(flags + row - 1, volatile=True) == 0:
            pass
        total += tl.load(y + row - 1, volatile=True)
    tl.store(y + row, total)
    tl.atomic_xchg(flags + row, 1)

def chained_sums(x):
    kernel[(5,)](x, y := x.new_empty(5), x.new_zeros(5, dtype=torch.int32))
    return y
""",
        (
            Fault("y + row - 1, volatile=True", "y + row - 1", "race", argument="y"),
            Fault("row, 1)", 'row, 1, sem="relaxed")', "race", "total += ", "y"),
        ),
    ),
    Case(
        "scatter",
        (normal(128), torch.arange(128) * 5 % 16),
        lambda x, where: x.new_zeros(16).index_add(0, where, x),
        """
@triton.jit
def kernel(x, where, y):
    i = tl.arange(0, 128)
    at, v = y + tl.load(where + i), tl.load(x + i)
    tl.atomic_add(at, v, sem="relaxed")

def scatter(x, where):
    kernel[(1,)](x, where, y := x.new_zeros(16))
    return y
""",
        (Fault('tl.atomic_add(at, v, sem="relaxed")', "tl.store(at, tl.load(at) + v)", "race"),),
    ),
]
