"""Kernels with tensor cores, the copy engine and clusters."""

import numpy as np

from refcheck import inout, out, scratch
from tests.cuda_cpp.case import Case, Fault
from tests.support import normal

TOOLS = r"""
#define PTX(text, ...) asm volatile(text :: __VA_ARGS__ : "memory")
typedef unsigned long long u64;
__device__ __forceinline__ unsigned at(const void* p) { return __cvta_generic_to_shared(p); }
#define WAIT(barrier, parity) asm volatile("{ .reg .pred p; again: " \
  "mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }" \
  :: "r"(at(barrier)), "r"(parity) : "memory")
#define INIT(barrier, count) PTX("mbarrier.init.shared.b64 [%0], %1;", "r"(at(barrier)), "r"(count))
#define EXPECT(barrier, bytes) \
  PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;", "r"(at(barrier)), "r"(bytes))
#define SYNC_CLUSTER PTX("barrier.cluster.arrive; barrier.cluster.wait;")
#define BY_BARRIER ".mbarrier::complete_tx::bytes "
__device__ __forceinline__ unsigned in_block(const void* p, unsigned rank) {
  unsigned mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(at(p)), "r"(rank));
  return mapped;
}
"""

# A producer warp fills a ring, and a warpgroup multiplies. Tiles are in wgmma's own order.
RING = r"""
__global__ void ring(const unsigned short* a, const unsigned short* b, float* c) {
  __shared__ alignas(128) unsigned short as[2][1024], bs[2][128];
  __shared__ u64 full[2], empty[2];
  int t = threadIdx.x;
  if (t < 2) { INIT(&full[t], 1); INIT(&empty[t], 1); }
  __syncthreads();
  if (t == 128) for (int k = 0; k < 6; k++) {
    if (k >= 2) WAIT(&empty[k % 2], (k / 2 - 1) % 2);
    EXPECT(&full[k % 2], 2304);
    PTX("cp.async.bulk.shared::cluster.global" BY_BARRIER "[%0], [%1], 2048, [%2];",  // of a
        "r"(at(as[k % 2])), "l"(a + k * 1024), "r"(at(&full[k % 2])));
    PTX("cp.async.bulk.shared::cluster.global" BY_BARRIER "[%0], [%1], 256, [%2];",  // of b
        "r"(at(bs[k % 2])), "l"(b + k * 128), "r"(at(&full[k % 2])));
  }
  if (t >= 128) return;
  float d[4] = {};
  #define SUMS "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
  auto describe = [](void* p) { return (at(p) & 0x3ffff) >> 4 | 8ull << 16 | 16ull << 32; };
  #pragma unroll 1
  for (int k = 0; k < 6; k++) {
    WAIT(&full[k % 2], k / 2 % 2);
    PTX("wgmma.fence.sync.aligned;");
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, "
      "%4, %5, 1, 1, 1, 0, 0;" : SUMS : "l"(describe(as[k % 2])), "l"(describe(bs[k % 2])));
    PTX("wgmma.commit_group.sync.aligned;");
    asm volatile("wgmma.wait_group.sync.aligned 1;" : SUMS :: "memory");
    if (k && t == 0) PTX("mbarrier.arrive.shared.b64 _, [%0];", "r"(at(&empty[(k - 1) % 2])));
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS :: "memory");
  for (int i = 0; i < 4; i++)
    c[(t / 32 * 16 + t % 32 / 4 + i / 2 * 8) * 8 + t % 4 * 2 + i % 2] = d[i];
}"""


def _ring(a, b):
    a, b = (x.view("f2").astype("f8") for x in (a, b))
    return np.einsum("smhrk,shnk->mrn", a, b).reshape(64, 8).astype("f4")


def _small_halves(*shape):
    return np.round(4 * normal(*shape)).astype("f2").view("u2")


# It makes its own tensor maps, and doubles a ragged matrix by way of swizzled boxes.
BOXES = r"""
#define SET(field, value) PTX("tensormap.replace.tile." field ";", "r"(at(made)), value)
__device__ __forceinline__ void describe(void* map, uint4* made, const float* matrix) {
  if (threadIdx.x < 8) made[threadIdx.x] = {};
  __syncwarp();
  if (threadIdx.x == 0) {
    SET("global_address.shared::cta.b1024.b64 [%0], %1", "l"(matrix));
    SET("rank.shared::cta.b1024.b32 [%0], %1", "n"(1));
    SET("box_dim.shared::cta.b1024.b32 [%0], 0, %1", "r"(32));
    SET("box_dim.shared::cta.b1024.b32 [%0], 1, %1", "r"(8));
    SET("global_dim.shared::cta.b1024.b32 [%0], 0, %1", "r"(44));
    SET("global_dim.shared::cta.b1024.b32 [%0], 1, %1", "r"(13));
    SET("global_stride.shared::cta.b1024.b64 [%0], 0, %1", "l"(176ull));
    SET("element_stride.shared::cta.b1024.b32 [%0], 0, %1", "r"(1));
    SET("element_stride.shared::cta.b1024.b32 [%0], 1, %1", "r"(1));
    SET("elemtype.shared::cta.b1024.b32 [%0], %1", "n"(7));
    SET("swizzle_mode.shared::cta.b1024.b32 [%0], %1", "n"(3));
  }
  __syncwarp();
  PTX("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned "
      "[%0], [%1], 128;", "l"(map), "r"(at(made)));
  PTX("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;", "l"(map));
}
__global__ void boxes(const float* x, float* y, unsigned char* maps) {
  __shared__ alignas(1024) float box[8][32];
  __shared__ alignas(128) uint4 made[2][8];
  __shared__ u64 full;
  int t = threadIdx.x, top = blockIdx.x * 8;
  maps += blockIdx.x * 256;
  describe(maps, made[0], x), describe(maps + 128, made[1], y);
  if (t == 0) INIT(&full, 1);
  for (int left = 0; left < 44; left += 32) {
    __syncwarp();
    if (t == 0) {
      EXPECT(&full, 1024);
      PTX("cp.async.bulk.tensor.2d.shared::cluster.global" BY_BARRIER "[%0], [%1, {%2, %3}], [%4];",
          "r"(at(box)), "l"(maps), "r"(left), "r"(top), "r"(at(&full)));
    }
    WAIT(&full, left / 32);
    for (int row = 0; row < 8; row++) box[row][t ^ row * 4] *= left + t;
    PTX("fence.proxy.async;");
    __syncwarp();  // scaled
    if (t == 0) {
      PTX("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];",
          "l"(maps + 128), "r"(left), "r"(top), "r"(at(box)));
      PTX("cp.async.bulk.commit_group;");
      PTX("cp.async.bulk.wait_group.read 0;");
    }
  }
}"""

REDUCING = r"""
__global__ void reducing(const float* x, float* y) {
  __shared__ alignas(16) float own[64];
  own[threadIdx.x] = x[blockIdx.x * 64 + threadIdx.x];
  PTX("fence.proxy.async;");
  __syncthreads();
  if (threadIdx.x == 0) {
    PTX("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], 256;",
        "l"(y), "r"(at(own)));
    PTX("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;");
  }
}"""

# Each block of a cluster fetches a quarter of a row for all.
MULTICAST = r"""
__global__ void __cluster_dims__(2, 2) multicast(const float* x, float* y) {
  __shared__ alignas(16) float row[128];
  __shared__ u64 full;
  unsigned rank, cluster, t = threadIdx.x;
  asm("mov.u32 %0, %cluster_ctarank; mov.u32 %1, %clusterid.x;" : "=r"(rank), "=r"(cluster));
  if (t == 0) { INIT(&full, 1); PTX("fence.mbarrier_init.release.cluster;"); }
  PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;");
  if (t == 0) {
    EXPECT(&full, 512);
    PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1], 128, [%2], %3;", "r"(at(row + rank * 32)), "l"(x + cluster * 128 + rank * 32),
        "r"(at(&full)), "h"((unsigned short)15));
  }
  WAIT(&full, 0);
  y[(blockIdx.y * 4 + blockIdx.x) * 128 + t] = row[t] + rank;
}"""

# Blocks add into the first one's histogram, and send it a number each.
NEIGHBOURS = r"""
__global__ void __cluster_dims__(4) neighbours(const int* x, int* y) {
  __shared__ int counts[32], sent[4];
  __shared__ u64 full;
  int t = threadIdx.x, rank = blockIdx.x % 4;
  counts[t] = 0;
  if (t == 0) { INIT(&full, 1); EXPECT(&full, 16); }
  SYNC_CLUSTER;  // cleared
  PTX("red.relaxed.cluster.shared::cluster.add.s32 [%0], 1;",
      "r"(in_block(&counts[x[blockIdx.x * 32 + t]], 0)));
  if (t == 0) PTX("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];",
                  "r"(in_block(&sent[rank], 0)), "r"(rank * 100), "r"(in_block(&full, 0)));
  SYNC_CLUSTER;  // counted
  if (rank) return;
  WAIT(&full, 0);
  y[blockIdx.x / 4 * 32 + t] = counts[t] + sent[t % 4];
}"""

WMMA = r"""
#include <mma.h>
using namespace nvcuda::wmma;
__global__ void tiles(const half* a, const half* b, float* c) {
  __shared__ alignas(32) half own[32][24];
  fragment<matrix_a, 16, 16, 16, half, row_major> p;
  fragment<matrix_b, 16, 16, 16, half, row_major> q;
  fragment<accumulator, 16, 16, 16, float> sum;
  int warp = threadIdx.x / 32;
  fill_fragment(sum, 0);
  for (int k = 0; k < 48; k += 16) {
    for (int i = threadIdx.x; i < 512; i += 64) own[i / 16][i % 16] = a[i / 16 * 48 + k + i % 16];
    __syncthreads();  // copied
    load_matrix_sync(p, own[warp * 16], sizeof own[0] / 2);
    load_matrix_sync(q, b + k * 16, 16);
    mma_sync(sum, p, q, sum);
    __syncthreads();
  }
  store_matrix_sync(c + warp * 256, sum, 16, mem_row_major);
}"""

PRODUCT, FIRST_COPY = "wgmma.mma_async", "// of a"
TENSOR_LOAD, TENSOR_STORE = "tensor.2d.shared", "tensor.2d.global"
LAST_BLOCK = r"""
__device__ unsigned pairs[2], done;
__global__ void __cluster_dims__(2) last_block(const float* x, float* parts, float* y) {
  int b = blockIdx.x;
  parts[b] = x[b];
  PTX("fence.acq_rel.cluster;");
  if (!atomicInc(pairs + b / 2, 1)) return;
  PTX("fence.acquire.cluster;");
  parts[b & 2] += parts[b | 1];
  PTX("fence.release.gpu;");
  if (!atomicInc(&done, 1)) return;
  PTX("fence.acquire.gpu;");
  *y = parts[0] + parts[2];
}"""

SPECIALIZED = r"""
__global__ void __launch_bounds__(384, 1) specialized(const float* x, float* y) {
  if (threadIdx.x < 256) PTX("setmaxnreg.inc.sync.aligned.u32 232;");
  else PTX("setmaxnreg.dec.sync.aligned.u32 40;");
  __syncthreads();
  y[threadIdx.x] = x[threadIdx.x];
}"""

CASES = [
    Case(
        "ring",
        (1, 160),
        (_small_halves(6, 8, 2, 8, 8), _small_halves(6, 2, 8, 8), out((64, 8), "float32")),
        _ring,
        TOOLS + RING,
        (
            Fault("WAIT(&full[k % 2], k / 2 % 2);", "", "race", PRODUCT, "as"),
            Fault("k / 2 % 2);", "k / 2 % 2 ^ 1);", "race", PRODUCT),
            Fault("if (k >= 2) WAIT", "if (k >= 3) WAIT", "race", FIRST_COPY, "as"),
            Fault("aligned 1;", "aligned 2;", "race", FIRST_COPY, "as"),
            Fault("&empty[(k - 1) % 2]", "&empty[k % 2]", "barrier", "WAIT(&empty"),
            Fault("aligned 0;", "aligned 1;", "race", "= d[i]"),
            Fault('PTX("wgmma.commit_group.sync.aligned;");', "", "race", PRODUCT),
            Fault('PTX("wgmma.fence.sync.aligned;");', "", "race", PRODUCT),
            Fault("2304", "2048", "race", "// of b", "bs"),
            Fault("2304", "2320", "barrier", "WAIT(&full"),
            Fault("INIT(&empty[t], 1)", "INIT(&empty[t], 2)", "barrier", "WAIT(&empty"),
            Fault("if (t >= 128) return", "if (t >= 96) return", "barrier", "aligned 1;"),
            Fault("if (t >= 128) return", "if (t >= 127) return", "barrier", "wgmma.fence"),
            Fault("a + k * 1024", "a + k * 1024 + 4", "crash", FIRST_COPY),
            Fault("b + k * 128", "b + k * 136", "out-of-bounds-read", "// of b", "b"),
            Fault("16ull << 32", "32ull << 32", "out-of-bounds-read", PRODUCT, "as"),
        ),
    ),
    Case(
        "boxes",
        (2, 32),
        (normal(13, 44), out((13, 44), "float32"), scratch(512, "uint8")),
        lambda x: x * np.arange(44, dtype="f4"),
        TOOLS + BOXES,
        (
            Fault('PTX("fence.proxy.async;");', "", "race", TENSOR_STORE, "box"),
            Fault("__syncwarp();  // scaled", "", "race", TENSOR_STORE, "box"),
            Fault("wait_group.read 0", "wait_group.read 1", "race", TENSOR_LOAD, "box"),
            Fault('PTX("fence.proxy.tensormap', "//", "race", TENSOR_LOAD),
            Fault("WAIT(&full, left / 32);", "", "race", TENSOR_LOAD, "box"),
            Fault("1024);", "704);", "barrier", "WAIT(&full, left"),
            Fault('"r"(13)', '"r"(14)', "out-of-bounds-write", TENSOR_STORE, "y"),
            Fault('"r"(8)', '"r"(9)', "out-of-bounds-write", TENSOR_LOAD, "box"),
            Fault('"l"(maps), "r"(left)', '"l"(maps), "r"(left + 1)', "crash", TENSOR_LOAD),
            Fault(
                '128), "r"(left), "r"(top)', '128), "r"(left), "r"(top - 1)', "crash", TENSOR_STORE
            ),
            Fault('"n"(1)', '"n"(0)', "crash", TENSOR_LOAD),
        ),
    ),
    Case(
        "reducing",
        (5, 64),
        (normal(5, 64), inout(np.ones(64, "f4"))),
        lambda x, y: y + x.sum(0),
        TOOLS + REDUCING,
        (
            Fault(
                "reduce.async.bulk.global.shared::cta.bulk_group.add.f32",
                "async.bulk.global.shared::cta.bulk_group",
                "race",
                None,
                "y",
            ),
            Fault(" cp.async.bulk.wait_group.read 0;", "", "race", "cp.reduce", "own"),
            Fault(
                "own[threadIdx.x] =",
                "if (threadIdx.x < 63) own[threadIdx.x] =",
                "uninitialized-read",
                "cp.reduce",
            ),
            Fault("256;", '256;"\n"st.global.f32 [%0], 0f00000000;', "race", None, "y"),
        ),
    ),
    Case(
        "multicast",
        ((4, 2), 128),
        (normal(2, 128), out((2, 2, 2, 128), "float32")),
        lambda x: x[:, None] + np.arange(4, dtype="f4").reshape(2, 1, 2, 1),
        TOOLS + MULTICAST,
        (
            Fault(' PTX("fence.mbarrier_init.release.cluster;");', "", "race", None, "full"),
            Fault(
                'PTX("barrier.cluster.arrive.relaxed; barrier.cluster.wait;");',
                "__syncthreads();",
                "race",
                "multicast::",
            ),
            Fault("short)15", "short)7", "barrier", "WAIT(&full, 0"),
            Fault("short)15", "short)31", "crash", "multicast::"),
            Fault(
                "  WAIT(&full, 0);",
                "  if (rank == 2) return; WAIT(&full, 0);",
                "race",
                "multicast::",
                "row",
            ),
            Fault("arrive.relaxed; barrier.cluster.", "", "barrier"),
        ),
    ),
    Case(
        "neighbours",
        (8, 32),
        (np.arange(256, dtype="i4").reshape(2, 128) ** 2 % 31, out((2, 32), "int32")),
        lambda x: np.int32([np.bincount(row, minlength=32) + np.arange(32) % 4 * 100 for row in x]),
        TOOLS + NEIGHBOURS,
        (
            Fault("SYNC_CLUSTER;  // cleared", "__syncwarp();", "race", "red.relaxed", "counts"),
            Fault("SYNC_CLUSTER;  // counted", "__syncwarp();", "race", "red.relaxed", "counts"),
            Fault("relaxed.cluster.shared", "relaxed.cta.shared", "race", None, "counts"),
            Fault("  WAIT(&full, 0);\n", "\n", "race", "st.async", "sent"),
            Fault("in_block(&full, 0)", "in_block(&full, 1)", "crash", "st.async"),
            Fault("+ t]], 0)", "+ t]], 4)", "crash", "red.relaxed"),
        ),
    ),
    Case(
        "last_block",
        (4, 1),
        (normal(4), scratch(4, "float32"), out(1, "float32")),
        lambda x: x.sum(keepdims=True),
        TOOLS + LAST_BLOCK,
        (
            Fault("fence.acq_rel.cluster", "fence.acq_rel.cta", "race", "+= parts", "parts"),
            Fault("fence.release.gpu", "fence.release.cluster", "race", "*y =", "parts"),
            Fault("fence.acquire.gpu", "fence.acquire.cluster", "race", "*y =", "parts"),
        ),
    ),
    Case(
        "specialized",
        (1, 384),
        (normal(384), out(384, "float32")),
        lambda x: x,
        TOOLS + SPECIALIZED,
        (Fault("u32 232", "u32 240", "barrier"),),
    ),
    Case(
        "tiles",
        (1, 64),
        (normal(32, 48).astype("f2"), normal(48, 16).astype("f2"), out((32, 16), "float32")),
        np.matmul,
        WMMA,
        (
            Fault("__syncthreads();  // copied", "", "race", "load_matrix_sync(p", "own"),
            Fault("own[32][24]", "own[32][20]", "crash", "load_matrix_sync(p", "own"),
            Fault("b + k * 16, 16", "b + k * 16, 24", "out-of-bounds-read", None, "b"),
        ),
        is_heavy=True,
    ),
]
