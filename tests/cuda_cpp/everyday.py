"""The kernels that everyone writes. The faults are model-labelled."""

import numpy as np

from refcheck import inout, out
from tests.cuda_cpp.case import Case, Fault
from tests.support import normal


def integers(high, *shape, dtype="int32"):
    return np.random.default_rng([high, *shape]).integers(0, high, shape).astype(dtype)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


CASES = [
    Case(
        "saxpy",
        (2, 128),
        (0.5, normal(1003), normal(1003, seed=1), out(1003, "f4"), 1003),
        lambda a, x, y, n: a * x + y,
        """
__global__ void saxpy(float a, const float* __restrict__ x, const float* y, float* z, size_t n) {
  size_t i = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  if (i + 4 <= n) {
    float4 p = *(const float4*)(x + i), q = *(const float4*)(y + i);
    *(float4*)(z + i) = {a * p.x + q.x, a * p.y + q.y, a * p.z + q.z, a * p.w + q.w};
  } else {
    for (; i < n; i++) z[i] = a * x[i] + y[i];
  }
}""",
        (
            Fault("i + 4 <= n", "i < n", "out-of-bounds-write", "*(float4*)", "z"),
            Fault("+ y[i];", "+ y[i] + z[i] * 0;", "uninitialized-read", argument="z"),
            Fault("(x + i),", "(x + i + (i == 8)),", "crash", argument="x"),
        ),
    ),
    Case(
        "row_sums",
        (5, 96),
        (normal(5, 700), out(5, "f4"), 700),
        lambda x, n: x.sum(1),
        """
__device__ float warp_sum(float v) {
  for (int d = 16; d; d /= 2) v += __shfl_xor_sync(0xffffffff, v, d);
  return v;
}
__global__ void row_sums(const float* x, float* y, int n) {
  __shared__ float part[32];
  int t = threadIdx.x;
  float s = 0;
  for (int i = t; i < n; i += blockDim.x) s += x[blockIdx.x * n + i];
  s = warp_sum(s);
  if (t % 32 == 0) part[t / 32] = s;
  __syncthreads();
  if (t < 32) s = warp_sum(t < blockDim.x / 32 ? part[t] : 0.f);
  if (t == 0) y[blockIdx.x] = s;
}""",
        (
            Fault("__syncthreads();", "__syncwarp();", "race", "part[t / 32]", "part"),
            Fault("t < blockDim.x / 32 ? part[t] : 0.f", "part[t]", "uninitialized-read"),
            Fault("if (t == 0) y", "y", "race", argument="y"),
            Fault("float s = 0;", "float s;", "uninitialized-read", ""),
            Fault("0xffffffff", "0xffff", "barrier"),
            Fault("s = warp_sum(s);", "if (t % 32 < 16) s = warp_sum(s);", "barrier", "__shfl"),
        ),
    ),
    Case(
        "matmul<16>",
        ((3, 3), (16, 16)),
        (normal(40, 50), normal(50, 33), out((40, 33), "f4"), 40, 33, 50),
        lambda a, b, m, n, k: a @ b,
        """
template <int T>
__global__ void matmul(const float* a, const float* b, float* c, int m, int n, int k) {
  __shared__ float as[T][T], bs[T][T];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * T + y, col = blockIdx.x * T + x;
  float total = 0;
  for (int at = 0; at < k; at += T) {
    as[y][x] = row < m && at + x < k ? a[row * k + at + x] : 0;
    bs[y][x] = col < n && at + y < k ? b[(at + y) * n + col] : 0;
    __syncthreads();  // filled
    for (int i = 0; i < T; i++) total += as[y][i] * bs[i][x];
    __syncthreads();  // used
  }
  if (row < m && col < n) c[row * n + col] = total;
}""",
        (
            Fault("__syncthreads();  // used", "", "race", "total +=", "bs"),
            Fault("__syncthreads();  // filled", "", "race", "total +=", "bs"),
            Fault("row < m && at + x < k", "at + x < k", "out-of-bounds-read", argument="a"),
            Fault("as[T][T],", "as[T - 1][T],", "out-of-bounds-write", "as[y][x] =", "as"),
            Fault("row < m && col < n) c", "row < m) c", "race", argument="c"),
        ),
    ),
    Case(
        "histogram",
        (4, 128),
        (integers(256, 5000, dtype="u1"), inout(np.zeros(256, "u4")), 5000),
        lambda x, bins, n: np.bincount(x, minlength=256).astype("u4"),
        """
__global__ void histogram(const unsigned char* x, unsigned* bins, int n) {
  __shared__ unsigned own[256];
  int t = threadIdx.x;
  for (int i = t; i < 256; i += blockDim.x) own[i] = 0;
  __syncthreads();  // cleared
  for (int i = blockIdx.x * blockDim.x + t; i < n; i += gridDim.x * blockDim.x)
    atomicAdd(&own[x[i]], 1);
  __syncthreads();  // counted
  for (int i = t; i < 256; i += blockDim.x) atomicAdd(&bins[i], own[i]);
}""",
        (
            Fault("atomicAdd(&bins[i], own[i])", "bins[i] += own[i]", "race", argument="bins"),
            Fault("atomicAdd(&bins", "atomicAdd_block(&bins", "race", argument="bins"),
            Fault(
                "256; i += blockDim.x) own",
                "128; i += blockDim.x) own",
                "uninitialized-read",
                "&own",
            ),
            Fault("own[x[i]]", "own[(signed char)x[i]]", "out-of-bounds-write", argument="own"),
            Fault("__syncthreads();  // cleared", "", "race", "&own", "own"),
            Fault("__syncthreads();  // counted", "", "race", "&own", "own"),
        ),
    ),
    Case(
        "scan",
        (2, 128, 0, 512),
        (integers(9, 2, 128), out((2, 128), "i4")),
        lambda x: x.cumsum(1).astype("i4"),
        """
__global__ void scan(const int* x, int* y) {
  extern __shared__ int s[];
  int t = threadIdx.x;
  s[t] = x[blockIdx.x * blockDim.x + t];
  for (int d = 1; d < blockDim.x; d *= 2) {
    __syncthreads();
    int v = t >= d ? s[t - d] : 0;
    __syncthreads();  // read
    s[t] += v;
  }
  y[blockIdx.x * blockDim.x + t] = s[t];
}""",
        (
            Fault("__syncthreads();  // read", "", "race", "s[t] +=", "s"),
            Fault(
                "t >= d ? s[t - d] : 0", "s[t - d] * (t >= d)", "out-of-bounds-read", argument="s"
            ),
            Fault("__syncthreads();  // read", "if (t >= d) __syncthreads();", "barrier"),
        ),
    ),
    Case(
        "tree",
        (3, 128),
        (normal(3, 128), out(3, "f4")),
        lambda x: x.sum(1),
        """
__global__ void tree(const float* x, float* y) {
  __shared__ float s[128];
  int t = threadIdx.x;
  s[t] = x[blockIdx.x * 128 + t];
  __syncthreads();
  if (t < 64) s[t] += s[t + 64];
  __syncthreads();
  volatile float* v = s;
  if (t < 32)
    for (int d = 32; d; d /= 2) {
      if (t < d) v[t] += v[t + d];
      __syncwarp();
    }
  if (t == 0) y[blockIdx.x] = v[0];
}""",
        (Fault("__syncwarp();", "", "race", "v[t] +=", "s"),),
    ),
    Case(
        "median",
        (2, 64),
        (normal(128, 5), out(128, "f4")),
        lambda x: np.median(x, 1),
        """
__device__ __noinline__ void insert(float* sorted, int n, float v) {
  for (; n > 0 && sorted[n - 1] > v; n--) sorted[n] = sorted[n - 1];
  sorted[n] = v;
}
__global__ void median(const float* x, float* y) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float given[5], sorted[5];
  for (int j = 0; j < 5; j++) given[j] = x[5 * i + j];
  for (int j = 0; j < 5; j++) insert(sorted, j, given[j]);
  y[i] = sorted[2];
}""",
        (
            Fault("given[5],", "given[4],", "out-of-bounds-write", "given[j] =", "given"),
            Fault("sorted[5];", "sorted[4];", "out-of-bounds-write", "", "sorted"),
            Fault("5; j++) given", "4; j++) given", "uninitialized-read", "j, given[j])", "given"),
        ),
    ),
    Case(
        "half_norm",
        (3, 64),
        (normal(3, 128, dtype="f2"), out((3, 128), "bfloat16")),
        lambda x: x / np.sqrt((x * x).mean(1, keepdims=True)),
        """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
__global__ void half_norm(const half2* x, __nv_bfloat162* y) {
  __shared__ float parts[2];
  int i = blockIdx.x * 64 + threadIdx.x;
  float2 v = __half22float2(x[i]);
  float s = v.x * v.x + v.y * v.y;
  for (int d = 16; d; d /= 2) s += __shfl_down_sync(-1, s, d);
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = s;
  __syncthreads();
  float r = rsqrtf((parts[0] + parts[1]) / 128);
  y[i] = __floats2bfloat162_rn(v.x * r, v.y * r);
}""",
        (Fault("__syncthreads();", "", "race", "rsqrtf", "parts"),),
    ),
    Case(
        "bytes",
        (2, 64),
        (integers(256, 128, dtype="u1"), out(128, "u1")),
        lambda x: x.reshape(2, 64)[:, ::-1].ravel(),
        """
__global__ void bytes(const unsigned char* x, unsigned char* y) {
  __shared__ __align__(4) unsigned char s[64];
  int t = threadIdx.x;
  s[63 - t] = x[blockIdx.x * 64 + t];
  __syncthreads();
  if (t < 16) ((unsigned*)y)[blockIdx.x * 16 + t] = ((unsigned*)s)[t];
}""",
        (
            Fault("__syncthreads();", "__syncwarp();", "race", "s[63 - t]", "s"),
            Fault("s[63 - t]", "s[64 - t]", "out-of-bounds-write", argument="s"),
        ),
    ),
    Case(
        "functions",
        (1, 64),
        (integers(12, 64), out(64, "f8")),
        lambda n: (
            np.array([1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144])[n] * np.where(n % 2, 3.0, 2.0)
            + np.sin(1e9 * n)
            + np.array([0.5, 0.25])[n % 2]
        ),
        """
__constant__ double offsets[2] = {0.5, 0.25};
struct Pair { int a; double b; };
__device__ Pair fibonacci(int n) {
  if (n < 2) return {1, 1.0};
  int kept[2] = {fibonacci(n - 1).a, fibonacci(n - 2).a};
  return {kept[n % 2] + kept[1 - n % 2], 1.0};
}
struct Scale { __device__ virtual double of(double x) const { return 2 * x; } };
struct Triple : Scale { __device__ double of(double x) const override { return 3 * x; } };
__global__ void functions(const int* n, double* y) {
  int own = n[threadIdx.x];
  Scale* scale = own % 2 ? new Triple : new Scale;
  y[threadIdx.x] = scale->of(fibonacci(own).a) + sin(1e9 * own) + offsets[own % 2];
  delete scale;
}""",
        (
            Fault(
                "offsets[own % 2];", "offsets[own % 3];", "out-of-bounds-read", argument="offsets"
            ),
            Fault("if (n < 2)", "if (n == 1)", "crash", ""),
        ),
    ),
    Case(
        "pipelined",
        (1, 64),
        (normal(32, 64, dtype="f2"), normal(8, 64, dtype="f2"), out((32, 8), "f4")),
        lambda a, b: a @ b.T,
        r"""
#include <cuda_fp16.h>
#define AT(x) (unsigned)__cvta_generic_to_shared(&x)
#define COPY(to, from) \
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(AT(to)), "l"(from))
__global__ void pipelined(const half* a, const half* b, float* c) {
  __shared__ alignas(16) half as[2][32][16], bs[2][8][16];
  int t = threadIdx.x, lane = t % 32, row = t / 2, col = t % 2 * 8;
  float d[4] = {};
  for (int k = 0; k <= 4; k++) {
    if (k < 4) COPY(as[k % 2][row][col], a + row * 64 + k * 16 + col);
    if (k < 4 && t < 16) COPY(bs[k % 2][row][col], b + row * 64 + k * 16 + col);
    asm volatile("cp.async.commit_group; cp.async.wait_group 1;" ::: "memory");
    if (k == 0) continue;
    __syncthreads();  // landed
    unsigned p[4], q[2];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
        : "=r"(p[0]), "=r"(p[1]), "=r"(p[2]), "=r"(p[3])
        : "r"(AT(as[1 - k % 2][t / 32 * 16 + lane % 16][lane / 16 * 8])));
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
        : "=r"(q[0]), "=r"(q[1]) : "r"(AT(bs[1 - k % 2][lane % 8][lane / 8 % 2 * 8])));
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(p[0]), "r"(p[1]), "r"(p[2]), "r"(p[3]), "r"(q[0]), "r"(q[1]));
    __syncthreads();  // used
  }
  for (int i = 0; i < 4; i++)
    c[(t / 32 * 16 + lane / 4 + i / 2 * 8) * 8 + t % 4 * 2 + i % 2] = d[i];
}""",
        (
            Fault("wait_group 1", "wait_group 2", "race", "m8n8.x4", "as"),
            Fault("__syncthreads();  // landed", "__syncwarp();", "race", "m8n8.x2", "bs"),
            Fault("__syncthreads();  // used", "", "race", "m8n8.x2", "bs"),
            Fault("if (k < 4) COPY", "COPY", "out-of-bounds-read", argument="a"),
        ),
    ),
]
