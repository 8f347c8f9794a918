"""Tensor descriptors and Gluon. The faults are model-labelled."""

import torch

from tests.triton_kernels.case import Case, Fault, in_triton_3_6, normal

HALVES = normal(72, 136, dtype=torch.float16), normal(136, 80, dtype=torch.float16)

CASES = [
    Case(
        "host_descriptors",
        HALVES,
        torch.matmul,
        """
from triton.tools.tensor_descriptor import TensorDescriptor

@triton.jit
def kernel(a, b, c, K):
    m, n = 64 * tl.program_id(0), 64 * tl.program_id(1)
    total = tl.zeros((64, 64), tl.float32)
    for k in range(0, K, 64):
        total = tl.dot(a.load([m, k]), b.load([k, n]), total)
    c.store([m, n], total.to(tl.float16))

def host_descriptors(a, b):
    c = a.new_empty(len(a), b.shape[1])
    kernel[(2, 2)](*(TensorDescriptor.from_tensor(x, [64, 64]) for x in (a, b, c)), len(b))
    return c
""",
        (Fault("64 * tl.program_id(0)", "32 * tl.program_id(0)", "race", "c.store"),),
    ),
    Case(
        "device_descriptors",
        (normal(40, 48),),
        lambda x: 2 * x,
        """
@triton.jit
def kernel(x, y, M, N):
    source = tl.make_tensor_descriptor(x, [M, N], [N, 1], [32, 32])
    target = tl.make_tensor_descriptor(y, [M, N], [N, 1], [32, 32])
    m, n = 32 * tl.program_id(0), 32 * tl.program_id(1)
    target.store([m, n], 2 * source.load([m, n]))

def device_descriptors(x):
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    kernel[(2, 2)](x, y := torch.empty_like(x), *x.shape)
    triton.set_allocator(triton.runtime._allocation.NullAllocator())
    return y
""",
        (
            Fault("x, [M, N]", "x, [N, N]", "out-of-bounds-read", "source.load"),
            Fault("y, [M, N]", "y, [N, N]", "out-of-bounds-write", "target.store"),
        ),
    ),
    # Four threads hold each maximum. All put it in the shared memory that the product read.
    Case(
        "row_maxima",
        (normal(64, 64, dtype=torch.float16), normal(64, 64, dtype=torch.float16, seed=1)),
        lambda a, b: (a @ b).amax(1),
        """
@triton.jit
def kernel(a, b, y):
    i = tl.arange(0, 64)
    at = 64 * i[:, None] + i[None]
    tl.store(y + i, tl.max(tl.dot(tl.load(a + at), tl.load(b + at)), 1))

def row_maxima(a, b):
    kernel[(1,)](a, b, y := a.new_empty(64))
    return y
""",
    ),
    # The next round loads A into registers that a product of this round may still be reading.
    Case(
        "scaled_product",
        (normal(64, 256, dtype=torch.float16), normal(256, 64, dtype=torch.float16)),
        lambda a, b: 2 * a @ b,
        """
@triton.jit
def kernel(a, b, c, K):
    i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for k in range(0, K, 64):
        p = tl.load(a + K * i[:, None] + k + i[None])
        total = tl.dot(p + p, tl.load(b + 64 * (k + i[:, None]) + i[None]), total)
    tl.store(c + 64 * i[:, None] + i[None], total)

def scaled_product(a, b):
    kernel[(1,)](a, b, c := a.new_empty(64, 64), len(b))
    return c
""",
    ),
    Case(
        "warp_specialized",
        (normal(128),),
        lambda x: x + 1,
        """
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

@gluon.jit
def consume(y, tile, full):
    mbarrier.wait(full, 0)
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    gl.store(y + gl.arange(0, 128, layout), tile.load(layout) + 1)

@gluon.jit
def produce(x, tile, full):
    tile.store(gl.load(x + gl.arange(0, 128, gl.BlockedLayout([4], [32], [1], [0]))))
    mbarrier.arrive(full, count=1)

@gluon.jit
def kernel(x, y):
    tile = gl.allocate_shared_memory(gl.float32, [128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=1)
    gl.warp_specialize([(consume, (y, tile, full)), (produce, (x, tile, full))], [1], [24])

def warp_specialized(x):
    kernel[(1,)](x, y := torch.empty_like(x))
    return y
""",
        (Fault("mbarrier.wait(full, 0)", "pass", "race", "tile.load"),),
    ),
    Case(
        "gluon_product",
        (normal(64, 128, dtype=torch.float16), normal(128, 64, dtype=torch.float16)),
        torch.matmul,
        """
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

@gluon.jit
def kernel(a, b, c, K):
    sums: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    i = gl.arange(0, 64, gl.SliceLayout(1, sums))[:, None]
    j = gl.arange(0, 64, gl.SliceLayout(0, sums))[None, :]
    tiles = gl.allocate_shared_memory(gl.float16, [2, 64, 64], gl.NVMMASharedLayout(128, 16, 2))
    total = gl.zeros((64, 64), gl.float32, sums)
    for k in range(0, K, 64):
        p = gl.convert_layout(gl.load(a + K * i + k + j), gl.DotOperandLayout(0, sums, 2))
        q = tiles.index(k // 64)
        q.store(gl.load(b + 64 * (k + i) + j))
        hopper.fence_async_shared()
        total = hopper.warpgroup_mma(p, q, total, is_async=True)
        total = hopper.warpgroup_mma_wait(0, deps=(total,))
    gl.store(c + 64 * i + j, total.to(gl.float16))

def gluon_product(a, b):
    kernel[(1,)](a, b, c := a.new_empty(64, 64), len(b))
    return c
""",
        (Fault("mma_wait(0", "mma_wait(1", "race", "gl.store(c"),),
    ),
    Case(
        "gluon_copy",
        (normal(64, 32),),
        lambda x: x + 1,
        """
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
store = getattr(tma, "async_store", tma.async_copy_shared_to_global)

@gluon.jit
def kernel(x, y):
    row = 32 * gl.program_id(0)
    tile = gl.allocate_shared_memory(gl.float32, [32, 32], x.layout)
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=1)
    mbarrier.expect(full, 4096)
    load(x, [row, 0], full, tile)
    mbarrier.wait(full, 0)
    tile.store(tile.load(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])) + 1)
    fence_async_shared()
    store(y, [row, 0], tile)
    tma.store_wait(0)

def gluon_copy(x):
    layout, y = gl.NVMMASharedLayout.get_default_for([32, 32], gl.float32), torch.empty_like(x)
    kernel[(2,)](*(TensorDescriptor.from_tensor(each, [32, 32], layout) for each in (x, y)))
    return y
""",
        (
            Fault("mbarrier.wait(full, 0)", "pass", "race", "tile.store"),
            *in_triton_3_6(Fault("    fence_async_shared()", "    pass", "race", "tile.store")),
            Fault("full, 4096", "full, 8192", "barrier", "mbarrier.wait"),
        ),
    ),
]
