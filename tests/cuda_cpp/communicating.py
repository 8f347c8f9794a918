"""Kernels that hand data over by flags, locks and barriers. The faults are model-labelled."""

import numpy as np

from refcheck import inout, out, scratch
from tests.cuda_cpp.case import Case, Fault
from tests.cuda_cpp.everyday import integers
from tests.support import normal


def zeros(count):
    return inout(np.zeros(count, "i4"), compared=False)


CASES = [
    Case(
        "last_block",
        (6, 64),
        (normal(384), scratch(6, "f4"), out(1, "f4")),
        lambda x: x.sum(keepdims=True),
        """
__device__ unsigned count;
__global__ void last_block(const float* x, volatile float* parts, float* y) {
  __shared__ bool is_last;
  if (threadIdx.x == 0) {
    float s = 0;
    for (int i = 0; i < 64; i++) s += x[blockIdx.x * 64 + i];
    parts[blockIdx.x] = s;
    __threadfence();
    is_last = atomicInc(&count, gridDim.x) == gridDim.x - 1;
  }
  __syncthreads();
  if (is_last && threadIdx.x == 33) {
    float s = 0;
    for (int i = 0; i < gridDim.x; i++) s += parts[i];
    *y = s;
    count = 0;
  }
}""",
        (
            Fault("__threadfence();", "", "race", "s += parts", "parts"),
            Fault("__threadfence();", "__threadfence_block();", "race", "s += parts", "parts"),
            Fault("== gridDim.x - 1", "== gridDim.x - 2", "race", "s += parts", "parts"),
        ),
    ),
    Case(
        "locked",
        (3, 64),
        (integers(9, 192), zeros(1), inout(np.zeros(1, "i4"))),
        lambda x, lock, total: x.sum(keepdims=True, dtype="i4"),
        """
__global__ void locked(const int* x, int* lock, int* total) {
  while (atomicCAS(lock, 0, 1)) {}
  __threadfence();  // acquire
  *total += x[blockIdx.x * blockDim.x + threadIdx.x];
  __threadfence();  // release
  atomicExch(lock, 0);
}""",
        (
            Fault("__threadfence();  // acquire", "", "race", "*total +=", "total"),
            Fault("__threadfence();  // release", "", "race", "*total +=", "total"),
            Fault("atomicExch(lock, 0);", "*lock = 0;", "race", argument="lock"),
            Fault(
                "atomicExch(lock, 0);", "if (blockIdx.x) atomicExch(lock, 0);", "barrier", "while"
            ),
        ),
    ),
    Case(
        "chained",
        (40, 32),
        (integers(9, 40), zeros(40), out(40, "i4")),
        lambda x, flags: x.cumsum(dtype="i4"),
        """
__global__ void chained(const int* x, volatile int* flags, int* y) {
  int b = blockIdx.x;
  if (threadIdx.x) return;
  if (b) while (!flags[b - 1]) __nanosleep(20);
  __threadfence();  // acquire
  y[b] = x[b] + (b ? y[b - 1] : 0);
  __threadfence();  // release
  flags[b] = 1;
}""",
        (
            Fault("__threadfence();  // acquire", "", "race", "y[b] =", "y"),
            Fault("__threadfence();  // release", "", "race", "y[b] =", "y"),
            Fault("!flags[b - 1]", "!flags[b]", "barrier"),
            Fault("volatile int* flags", "int* flags", "race", "flags[b] =", "flags"),
        ),
    ),
    Case(
        "maximum",
        (4, 64),
        (normal(256), inout(np.float32([-9]))),
        lambda x, top: x.max(keepdims=True),
        """
__global__ void maximum(const float* x, float* top) {
  float own = x[blockIdx.x * blockDim.x + threadIdx.x];
  int old = *(int*)top, assumed;
  do {
    assumed = old;
    old = atomicCAS((int*)top, assumed, __float_as_int(fmaxf(own, __int_as_float(assumed))));
  } while (old != assumed);
}""",
        (Fault("old = atomicCAS((int*)top, assumed,", "old = assumed; *(int*)top = (", "race"),),
    ),
    Case(
        "compact",
        (2, 64),
        (integers(2, 128), zeros(1), scratch(128, "i4"), inout(np.zeros(1, "i4"))),
        lambda x, count, total: np.flatnonzero(x).sum(keepdims=True, dtype="i4"),
        """
__global__ void compact(const int* x, int* count, int* kept, int* total) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, lane = threadIdx.x % 32, first = 0;
  unsigned keeps = __ballot_sync(-1, x[i]);
  if (!x[i]) return;
  if (lane == __ffs(keeps) - 1) first = atomicAdd(count, __popc(keeps));
  int slot = __shfl_sync(keeps, first, __ffs(keeps) - 1) + __popc(keeps & (1u << lane) - 1);
  kept[slot] = i;
  atomicAdd(total, kept[slot]);
}""",
        (Fault("(1u << lane) - 1", "(1u << lane) - 2", "race", "kept[slot] =", "kept"),),
    ),
    Case(
        "producer",
        (2, 96),
        (normal(2, 4, 32), out((2, 64), "f4")),
        lambda x: np.tile(x.sum(1)[:, ::-1], 2),
        r"""
#define BAR(what, id) asm volatile("bar." #what " " #id ", 96;" ::: "memory")
__global__ void producer(const float* x, float* y) {
  __shared__ float slot[32];
  int t = threadIdx.x;
  float s = 0;
  for (int k = 0; k < 4; k++)
    if (t >= 64) {
      slot[t - 64] = x[(blockIdx.x * 4 + k) * 32 + t - 64];
      BAR(arrive, 1);
      BAR(sync, 2);
    } else {
      BAR(sync, 1);
      s += slot[31 - t % 32];
      BAR(arrive, 2);
    }
  if (t < 64) y[blockIdx.x * 64 + t] = s;
}""",
        (
            Fault(
                "s += slot[31 - t % 32];\n      BAR(arrive, 2);",
                "BAR(arrive, 2);\n      s += slot[31 - t % 32];",
                "race",
                "s += slot",
                "slot",
            ),
            Fault("BAR(arrive, 1);", "", "barrier", "BAR(sync, 1)"),
        ),
    ),
    Case(
        "third_reader",
        (1, 96),
        (normal(32), out(96, "f4")),
        lambda x: np.tile(x, 3),
        r"""
__global__ void third_reader(const float* x, float* y) {
  __shared__ float slot[32];
  int t = threadIdx.x;
  if (t < 32) slot[t] = x[t];
  __syncthreads();
  y[t] = slot[t % 32];
  asm volatile("bar.sync 1, 96;" ::: "memory");
  if (t >= 64) ((volatile float*)slot)[t - 64] = 0;
}""",
        (
            Fault(
                'asm volatile("bar.sync 1, 96;"',
                'if (t / 32 != 1) asm volatile("bar.sync 1, 64;"',
                "race",
                "y[t] =",
                "slot",
            ),
        ),
    ),
    Case(
        "total",
        (6, 64),
        (normal(384), scratch(6, "f4"), out(1, "f4")),
        lambda x: x.sum(keepdims=True),
        """
#include <cuda/atomic>
__device__ unsigned done;
__global__ void total(const float* x, float* parts, float* y) {
  if (threadIdx.x) return;
  float s = 0;
  for (int i = 0; i < 64; i++) s += x[blockIdx.x * 64 + i];
  parts[blockIdx.x] = s;
  cuda::atomic_ref<unsigned, cuda::thread_scope_device> count(done);
  if (count.fetch_add(1, cuda::memory_order_acq_rel) == gridDim.x - 1) {
    for (int i = s = 0; i < gridDim.x; i++) s += parts[i];
    *y = s;
  }
}""",
        (
            Fault("order_acq_rel", "order_release", "race", "s += parts", "parts"),
            Fault("order_acq_rel", "order_acquire", "race", "s += parts", "parts"),
            Fault("scope_device", "scope_block", "race", "fetch_add", "done"),
        ),
        is_heavy=True,
    ),
    Case(
        "split_barrier",
        (2, 64),
        (normal(2, 3, 64), out((2, 64), "f4")),
        lambda x: x.sum(1)[:, ::-1],
        """
#include <cuda/barrier>
__global__ void split_barrier(const float* x, float* y) {
  __shared__ float tile[64];
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  int t = threadIdx.x;
  if (t == 0) init(&barrier, 64);
  __syncthreads();
  float s = 0;
  for (int k = 0; k < 3; k++) {
    cuda::memcpy_async(&tile[t], x + (blockIdx.x * 3 + k) * 64 + t, sizeof(float), barrier);
    barrier.arrive_and_wait();  // filled
    s += tile[63 - t];
    barrier.wait(barrier.arrive());
  }
  y[blockIdx.x * 64 + t] = s;
}""",
        (
            Fault(
                "barrier.arrive_and_wait();  // filled",
                "__syncthreads();",
                "race",
                "s += tile",
                "tile",
            ),
            Fault("barrier.wait(barrier.arrive());", "", "race", "s += tile", "tile"),
            Fault("__syncthreads();", "", "race", "init(", "barrier"),
        ),
        is_heavy=True,
    ),
    Case(
        "groups",
        (4, 64),
        (integers(9, 256), scratch(16, "i4"), out(256, "i4")),
        lambda x: (x.reshape(16, 16).cumsum(1) + x.sum()).astype("i4").ravel(),
        """
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
namespace cg = cooperative_groups;
__global__ void groups(const int* x, int* parts, int* y) {
  auto grid = cg::this_grid();
  auto tile = cg::tiled_partition<16>(cg::this_thread_block());
  int i = grid.thread_rank(), sum = cg::reduce(tile, x[i], cg::plus<int>());
  if (tile.thread_rank() == 0) parts[i / 16] = sum;
  grid.sync();
  int total = 0;
  for (int j = 0; j < 16; j++) total += parts[j];
  y[i] = total + cg::inclusive_scan(tile, x[i]);
}""",
        (
            Fault("grid.sync();", "__syncthreads();", "race", "total +=", "parts"),
            Fault("grid.sync();", "if (blockIdx.x) grid.sync();", "barrier"),
        ),
        is_heavy=True,
    ),
    Case(
        "sorted_sums",
        (2, 64),
        (integers(1000, 2, 250), out((2, 250), "i4")),
        lambda x: np.sort(x, 1).cumsum(1, dtype="i4"),
        """
#include <cub/block/block_load.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
using Load = cub::BlockLoad<int, 64, 4, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
using Sort = cub::BlockRadixSort<int, 64, 4>;
using Scan = cub::BlockScan<int, 64>;
__global__ void sorted_sums(const int* x, int* y) {
  __shared__ union { Load::TempStorage load; Sort::TempStorage sort; Scan::TempStorage scan; } work;
  int items[4];
  Load(work.load).Load(x + blockIdx.x * 250, items, 250, 1000);
  __syncthreads();  // loaded
  Sort(work.sort).Sort(items);
  __syncthreads();  // sorted
  Scan(work.scan).InclusiveSum(items, items);
  cub::StoreDirectBlocked(threadIdx.x, y + blockIdx.x * 250, items, 250);
}""",
        (
            Fault("__syncthreads();  // loaded", "", "race", "Sort(work", "work"),
            Fault("items, 250);", "items);", "out-of-bounds-write", argument="y"),
        ),
        is_heavy=True,
    ),
]
