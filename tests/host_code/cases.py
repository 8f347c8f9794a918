"""Right bodies of a host function, and the edits that each make one wrong.

nvcc takes seconds for any source, so all of them, right and wrong, go into one.
"""

from typing import NamedTuple

import numpy as np

import refcheck
from tests.cuda_cpp.case import Fault
from tests.support import normal

PRELUDE = """#include <cuda_runtime.h>
#include <cooperative_groups.h>
#include <atomic>
#include <cassert>
#include <mutex>
#include <thread>
#include <cstdlib>
#include <cstring>
#include <vector>
#define INDEX int i = blockIdx.x * blockDim.x + threadIdx.x
const int n = 500, bytes = n * sizeof(float);
__constant__ float factor;
__device__ float table[n];
__device__ int tickets;
__managed__ float gain;
__global__ void twice(const float* x, float* y) { INDEX; if (i < n) y[i] = 2 * x[i]; }
__global__ void scale(const float* x, float* y) { INDEX; if (i < n) y[i] = factor * x[i]; }
__global__ void by_managed(const float* x, float* y) { INDEX; if (i < n) y[i] = gain * x[i]; }
__global__ void from_table(float* y) { INDEX; if (i < n) y[i] = 4 * table[i]; }
__global__ void add_up(const float* x, float* total) { INDEX; if (i < n) atomicAdd(total, x[i]); }
__global__ void centre(const float* x, const float* total, float* y) {
  INDEX;
  if (i < n) y[i] = x[i] - *total / n;
}
__global__ void staged(const float* x, float* y) {
  extern __shared__ float stage[];
  INDEX;
  if (i < n) stage[threadIdx.x] = 4 * x[i], y[i] = stage[threadIdx.x];
}
__global__ void __launch_bounds__(128) bounded(const float* x, float* y) {
  INDEX;
  if (i < n) y[i] = 4 * x[i];
}
__global__ void mirrored(const float* x, float* middle, float* y) {
  INDEX;
  if (i < n) middle[n - 1 - i] = 2 * x[n - 1 - i];
  cooperative_groups::this_grid().sync();
  if (i < n) y[i] = 2 * middle[i];
}
__global__ void by_cluster_size(const float* x, float* y) {
  INDEX;
  if (i < n) y[i] = cooperative_groups::this_cluster().num_blocks() * x[i];
}
__global__ void dependent(const float* x, float* y) {
  INDEX;
  if (threadIdx.x == 0) cudaGridDependencySynchronize();
  __syncthreads();
  if (i < n) y[i] = 2 * x[i];
}
__global__ void gated(volatile int* go, const float* x, float* y) {
  INDEX;
  if (threadIdx.x == 0) { while (!*go) {} __threadfence_system(); }
  __syncthreads();
  if (i < n) y[i] = 4 * x[i];
}
struct alignas(16) Padded { float value; bool is_set; double gain; };
__global__ void pack(const float* x, Padded* all, bool has_gain) {
  INDEX;
  if (i < n) all[i].value = x[i], all[i].is_set = true;
  if (i < n && has_gain) all[i].gain = 4;
}
__global__ void unpack(const Padded* all, Padded* copies, float* y) {
  INDEX;
  if (i < n) { Padded own = copies[i] = all[i]; y[i] = own.is_set * own.gain * own.value; }
}
__global__ void by_ticket(const float* x, float* y) {
  if (int i = atomicAdd(&tickets, 1); i < n) y[i] = 4 * x[i];
}
float* scratch() { float* p; cudaMalloc(&p, bytes); return p; }
cudaStream_t stream(int kind = 0) { cudaStream_t s; cudaStreamCreateWithFlags(&s, kind); return s; }
cudaEvent_t event() { cudaEvent_t e; cudaEventCreate(&e); return e; }
// What is added to a source must do without such names.
#define T float
#define I 1
#define R 2
"""


class Case(NamedTuple):
    name: str
    body: str
    faults: tuple[Fault, ...] = ()
    reference: object = lambda x: 4 * x


CASES = [
    Case(
        "a sum in scratch memory",
        """
  float* total;
  cudaMalloc(&total, sizeof(float));
  cudaMemset(total, 0, 4);
  add_up<<<(n + 255) / 256, 256>>>(x, total);
  centre<<<(n + 127) / 128, 128>>>(x, total, y);
  cudaFree(total);""",
        (
            Fault("cudaMemset(total, 0, 4);", "", "uninitialized-read", "void add_up"),
            Fault("0, 4);", "0, 1);", "uninitialized-read", "void add_up"),
            Fault("sizeof(float))", "1)", "out-of-bounds-write", "cudaMemset"),
            Fault("128, 128>>>", "128, 2048>>>", "launch"),
            Fault("(n + 127) / 128", "n / 1024", "launch"),
            Fault(
                "  centre<<<", "  cudaFree(total); centre<<<", "out-of-bounds-read", "*total / n"
            ),
            Fault("(n + 127) / 128", "n / 128", "unwritten", ""),
            Fault("cudaFree(total);", "cudaFree(total), cudaFree(total);", "crash"),
            Fault("cudaFree(total);", "cudaFreeHost(total);", "crash"),
            Fault("cudaMemset(total, 0, 4);", "*total = 0;", "crash"),
            Fault("cudaMemset(total, 0, 4);", "cudaMemset(&total, 0, 4);", "launch"),
        ),
        lambda x: x - x.mean(),
    ),
    Case(
        "two streams and an event",
        """
  float two = 2, *middle = scratch();
  cudaMemcpyToSymbol(factor, &two, sizeof two);
  cudaStream_t first = stream(), second = stream();
  cudaEvent_t ready = event();
  scale<<<4, 128, 0, first>>>(x, middle);
  cudaEventRecord(ready, first);
  cudaStreamWaitEvent(second, ready);
  scale<<<4, 128, 0, second>>>(middle, y);
  cudaDeviceSynchronize();
  cudaFree(middle);""",
        (
            Fault("cudaStreamWaitEvent(second, ready);", "", "race", "(middle, y)"),
            Fault("(ready, first)", "(ready, second)", "race", "(x, middle)"),
            Fault("(second, ready)", "(first, ready)", "race", "(middle, y)"),
            Fault("cudaEventRecord(ready, first);", "", "race", "(middle, y)"),
            Fault(
                "(second, ready);",
                "(second, ready), cudaStreamDestroy(second);",
                "launch",
                "(middle, y)",
            ),
            Fault("(factor, &two", "(&two, &two", "launch"),
            Fault("sizeof two", "8", "out-of-bounds-write"),
        ),
    ),
    Case(
        "the default stream orders blocking ones",
        """
  float* middle = scratch();
  cudaStream_t own = stream();
  cudaMemset(middle, 0, bytes);
  twice<<<4, 128, 0, own>>>(x, middle);
  twice<<<4, 128>>>(middle, y);""",
        (
            Fault("stream();", "stream(cudaStreamNonBlocking);", "race", "cudaMemset"),
            Fault("128>>>(middle", "128, 0, stream()>>>(middle", "race"),
        ),
    ),
    Case(
        "a side stream that joins the caller's",
        """
  cudaStream_t side = stream(cudaStreamNonBlocking);
  cudaEvent_t forked = event(), done = event();
  cudaEventRecord(forked), cudaStreamWaitEvent(side, forked);
  bounded<<<4, 128, 0, side>>>(x, y);
  cudaEventRecord(done, side), cudaStreamWaitEvent(0, done);""",
        (Fault("cudaStreamWaitEvent(0, done)", "cudaStreamDestroy(side)", "race", "bounded<<<"),),
    ),
    Case(
        "a counter that each call resets",
        """
  int zero = 0;
  cudaMemcpyToSymbol(tickets, &zero, sizeof zero);
  by_ticket<<<4, 128>>>(x, y);""",
        (Fault("cudaMemcpyToSymbol(tickets, &zero, sizeof zero);", "", "nondeterministic", ""),),
    ),
    Case(
        "through pageable memory",
        """
  std::vector<float> host(n);
  cudaMemcpy(host.data(), x, bytes, cudaMemcpyDeviceToHost);
  for (float& each : host) each *= 4;
  cudaMemcpy(y, host.data(), bytes, cudaMemcpyHostToDevice);""",
        (
            Fault("cudaMemcpyDeviceToHost", "cudaMemcpyHostToDevice", "launch"),
            Fault("(y, host.data(), bytes", "(y, host.data(), n", "unwritten", ""),
            Fault("(y, host.data(), bytes", "(y + 1, host.data(), bytes", "out-of-bounds-write"),
            Fault("host(n)", "host(n - 1)", "out-of-bounds-write", "(host.data(), x"),
            Fault("(y, host.data()", "(y, host.data() + 1", "out-of-bounds-read"),
            Fault("x, bytes", "x + 1, bytes", "out-of-bounds-read"),
            Fault("x, bytes", "scratch(), bytes", "uninitialized-read"),
            Fault(
                "each *= 4;",
                "each *= 4; twice<<<4, 128>>>(host.data(), y);",
                "out-of-bounds-read",
                "void twice",
            ),
            Fault("each *= 4;", "each = host.at(n);", "crash"),
            Fault("each *= 4;", "assert(each > 100);", "crash"),
            Fault("each *= 4;", "exit(each > 100);", "crash"),
        ),
    ),
    Case(
        "through pinned memory",
        """
  float* host;
  cudaMallocHost(&host, bytes);
  cudaStream_t own = stream();
  cudaMemcpyAsync(host, x, bytes, cudaMemcpyDeviceToHost, own);
  cudaStreamSynchronize(own);
  for (int i = 0; i < n; i++) host[i] *= 4;
  cudaMemcpyAsync(y, host, bytes, cudaMemcpyHostToDevice, own);
  cudaDeviceSynchronize();
  host[7] = 0;
  cudaFreeHost(host);""",
        (
            Fault("cudaStreamSynchronize(own);", "", "race", "host[i] *= 4"),
            Fault("Synchronize(own)", "Synchronize(stream())", "race", "host[i] *= 4"),
            Fault("cudaDeviceSynchronize();", "", "race", "host[7]"),
            Fault("host[7] = 0;", "cudaFreeHost(host), host[7] = 0;", "crash"),
        ),
    ),
    Case(
        "polling a stream",
        """
  float* host;
  cudaMallocHost(&host, bytes);
  cudaStream_t own = stream();
  twice<<<4, 128, 0, own>>>(x, host);
  while (cudaStreamQuery(own) == cudaErrorNotReady) continue;
  for (int i = 0; i < n; i++) host[i] *= 2;
  cudaMemcpy(y, host, bytes, cudaMemcpyDefault);
  cudaFreeHost(host);""",
        (Fault("while (cudaStreamQuery", "for (int n : {1}) if (cudaStreamQuery", "race", "*= 2"),),
    ),
    Case(
        "timing with events",
        """
  float *both, milliseconds;
  cudaMallocManaged(&both, bytes);
  cudaEvent_t start = event(), end = event();
  cudaEventRecord(start);
  twice<<<4, 128>>>(x, both);
  cudaEventRecord(end);
  cudaEventSynchronize(end);
  cudaEventElapsedTime(&milliseconds, start, end);
  for (int i = 0; i < n; i++) both[i] *= 2;
  cudaMemcpy(y, both, bytes, cudaMemcpyDefault);""",
        (
            Fault("cudaEventSynchronize(end);", "", "race", "*= 2"),
            Fault("Synchronize(end);", "Synchronize(start);", "race", "*= 2"),
        ),
    ),
    Case(
        "a result that goes to the host",
        """
  float *middle = scratch(), host[n];
  twice<<<(n + 127) / 128, 128>>>(x, middle);
  cudaMemcpy(host, middle, bytes, cudaMemcpyDeviceToHost);
  cudaMemcpy(middle, host, bytes, cudaMemcpyHostToDevice);
  twice<<<4, 128>>>(middle, y);""",
        (
            Fault("(n + 127) / 128", "n / 128", "uninitialized-read", "(host, middle"),
            Fault("host, bytes, cudaMemcpyHostTo", "middle + 1, 64, cudaMemcpyDeviceTo", "race"),
        ),
    ),
    Case(
        "managed memory",
        """
  float* both;
  cudaMallocManaged(&both, bytes);
  gain = 2;
  by_managed<<<4, 128>>>(x, both);
  cudaDeviceSynchronize();
  for (int i = 0; i < n; i++) both[i] *= 2;
  cudaMemcpy(y, both, bytes, cudaMemcpyDefault);
  cudaFree(both);""",
        (
            Fault("cudaDeviceSynchronize();", "", "race", "both[i] *= 2"),
            Fault("&both, bytes", "&both, bytes - 4", "out-of-bounds-write", "void by_managed"),
        ),
    ),
    Case(
        "registered memory",
        """
  alignas(4096) static float host[1024];
  cudaHostRegister(host, sizeof host, 0);
  cudaMemcpyAsync(host, x, bytes, cudaMemcpyDeviceToHost);
  cudaStreamSynchronize(0);
  for (float& each : host) each *= 4;
  cudaMemcpy(y, host, bytes, cudaMemcpyHostToDevice);
  cudaHostUnregister(host);""",
        (Fault("cudaStreamSynchronize(0);", "", "race", "each *= 4"),),
    ),
    Case(
        "a variable on the device",
        """
  cudaMemcpyToSymbol(table, x, bytes, 0, cudaMemcpyDeviceToDevice);
  from_table<<<4, 128>>>(y);""",
        (Fault("bytes, 0,", "bytes, 4,", "out-of-bounds-write"),),
    ),
    Case(
        "pitched rows",
        """
  float *rows, *middle = scratch();
  size_t pitch;
  cudaMallocPitch(&rows, &pitch, 200, 10);
  twice<<<4, 128>>>(x, y);
  cudaMemcpy2D(rows, pitch, y, 200, 200, 10, cudaMemcpyDeviceToDevice);
  cudaMemcpy2D(middle, 200, rows, pitch, 200, 10, cudaMemcpyDeviceToDevice);
  twice<<<4, 128>>>(middle, y);""",
        (
            Fault("rows, pitch, 200,", "rows, 200, 200,", "uninitialized-read", "void twice"),
            Fault("(middle, 200,", "(middle, pitch,", "out-of-bounds-write"),
        ),
    ),
    Case(
        "memory in stream order",
        """
  float* middle;
  cudaStream_t own = stream();
  cudaMallocAsync(&middle, bytes, own);
  twice<<<4, 128, 0, own>>>(x, middle);
  twice<<<4, 128, 0, own>>>(middle, y);
  cudaFreeAsync(middle, own);""",
        (
            Fault("(middle, own)", "(middle, stream())", "race"),
            Fault("bytes, own)", "bytes, stream())", "race"),
        ),
    ),
    Case(
        "a captured graph with a fork",
        """
  float* middle = scratch();
  cudaStream_t own = stream(), side = stream();
  cudaEvent_t forked = event(), joined = event();
  cudaGraph_t graph;
  cudaGraphExec_t ready;
  cudaStreamBeginCapture(own, cudaStreamCaptureModeGlobal);
  cudaEventRecord(forked, own), cudaStreamWaitEvent(side, forked);
  twice<<<4, 128, 0, side>>>(x, middle);
  cudaEventRecord(joined, side);
  cudaStreamWaitEvent(own, joined); twice<<<4, 128, 0, own>>>(middle, y);
  cudaStreamEndCapture(own, &graph);
  cudaGraphInstantiate(&ready, graph, 0);
  cudaGraphLaunch(ready, own);""",
        (
            Fault(
                "cudaStreamWaitEvent(own, joined); twice<<<4, 128, 0, own>>>(middle, y);",
                "twice<<<4, 128, 0, own>>>(middle, y); cudaStreamWaitEvent(own, joined);",
                "race",
            ),
            Fault("cudaStreamWaitEvent(own, joined);", "", "launch", "cudaStreamEndCapture"),
            Fault("(joined, side);", "(joined, side), cudaStreamSynchronize(own);", "launch"),
            Fault("cudaGraphLaunch(ready, own);", "", "unwritten", ""),
            Fault("(joined, side);", "(joined, side), scratch();", "launch", "float* scratch"),
        ),
    ),
    Case(
        "a graph's memory, freed between its launches",
        """
  float* middle;
  cudaStream_t own = stream();
  cudaGraph_t graph;
  cudaGraphExec_t ready;
  cudaStreamBeginCapture(own, cudaStreamCaptureModeGlobal);
  cudaMallocAsync(&middle, bytes, own);
  twice<<<4, 128, 0, own>>>(x, middle);
  cudaStreamEndCapture(own, &graph);
  cudaGraphInstantiate(&ready, graph, 0);
  for (int round = 0; round < 2; round++) {
    cudaGraphLaunch(ready, own);
    twice<<<4, 128, 0, own>>>(middle, y);
    cudaFreeAsync(middle, own);
  }""",
        (
            Fault(
                "  cudaStreamEndCapture",
                "  cudaFreeAsync(middle, own), cudaStreamEndCapture",
                "out-of-bounds-read",
                "void twice",
            ),
        ),
    ),
    Case(
        "opting into shared memory",
        """
  cudaFuncSetAttribute(staged, cudaFuncAttributeMaxDynamicSharedMemorySize, 60000);
  staged<<<4, 128, 60000>>>(x, y);""",
        (
            Fault("Size, 60000", "Size, 50000", "launch", "staged<<<"),
            Fault("128, 60000", "128, 128", "out-of-bounds-write", "stage[threadIdx.x] ="),
        ),
    ),
    Case(
        "a cooperative launch",
        """
  float* middle = scratch();
  void* arguments[] = {&x, &middle, &y};
  cudaLaunchCooperativeKernel((void*)mirrored, 4, 128, arguments);""",
        (
            Fault("LaunchCooperativeKernel", "LaunchKernel", "launch"),
            Fault("mirrored, 4", "mirrored, 40000", "launch"),
        ),
    ),
    Case(
        "a launch of clusters",
        """
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {4, 1, 1};
  cudaLaunchConfig_t config{16, 32, 0, 0, &cluster, 1};
  cudaLaunchKernelEx(&config, by_cluster_size, x, y);""",
        (
            Fault("config{16", "config{18", "launch", "cudaLaunchKernelEx"),
            Fault("{4, 1, 1}", "{16, 1, 1}", "launch", "cudaLaunchKernelEx"),
        ),
    ),
    Case(
        "a programmatic dependent launch",
        """
  float* middle = scratch();
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{4, 128, 0, 0, &early, 1};
  twice<<<4, 128>>>(x, middle);
  cudaLaunchKernelEx(&config, dependent, middle, y);""",
        (Fault("&config, dependent", "&config, twice", "race", "void twice"),),
    ),
    Case(
        "a host callback between two copies",
        """
  float* host;
  cudaMallocHost(&host, bytes);
  cudaStream_t own = stream();
  auto work = [](void* data) { for (int i = 0; i < n; i++) ((float*)data)[i] *= 4; };
  cudaMemcpyAsync(host, x, bytes, cudaMemcpyDeviceToHost, own);
  cudaLaunchHostFunc(own, work, host);
  cudaMemcpyAsync(y, host, bytes, cudaMemcpyHostToDevice, own);""",
        (Fault("Func(own", "Func(stream()", "race", "auto work"),),
    ),
    Case(
        "a host callback that tells the host",
        """
  float* host;
  cudaMallocHost(&host, bytes);
  cudaStream_t own = stream();
  static std::atomic<bool> is_done;
  is_done = false;
  cudaMemcpyAsync(host, x, bytes, cudaMemcpyDeviceToHost, own);
  cudaLaunchHostFunc(own, [](void*) { is_done = true; }, nullptr);
  while (!is_done) {}
  for (int i = 0; i < n; i++) host[i] *= 4;
  cudaMemcpy(y, host, bytes, cudaMemcpyHostToDevice);""",
        (Fault("while (!is_done) {}", "", "race", "host[i] *= 4"),),
    ),
    Case(
        "a callback between two launches",
        """
  float *middle = scratch(), *spare = scratch();
  cudaStream_t own = stream();
  twice<<<4, 128, 0, own>>>(x, middle);
  cudaLaunchHostFunc(own, [](void*) {}, nullptr);
  cudaMemsetAsync(spare, 0, bytes, own);
  twice<<<4, 128, 0, own>>>(x, spare);
  cudaStreamSynchronize(own);
  twice<<<4, 128, 0, stream()>>>(middle, y);
  cudaDeviceSynchronize();""",
        (Fault("cudaStreamSynchronize(own);", "", "race", "(middle, y)"),),
    ),
    Case(
        "a callback that fills managed memory for a launch",
        """
  float *host, *middle = scratch();
  cudaMallocManaged(&host, bytes);
  twice<<<4, 128>>>(x, host);
  auto work = [](void* data) { for (int i = 0; i < n; i++) ((float*)data)[i] /= 2; };
  cudaLaunchHostFunc(0, work, host);
  twice<<<4, 128>>>(host, middle);
  twice<<<4, 128>>>(middle, y);""",
    ),
    Case(
        "a callback that shares a mutex with the launcher",
        """
  static std::mutex guard;
  cudaLaunchHostFunc(0, [](void*) { std::lock_guard<std::mutex> held(guard); }, nullptr);
  int* go = (int*)scratch();
  std::lock_guard<std::mutex> held(guard);
  cudaMemset(go, 1, 4);
  gated<<<4, 128>>>(go, x, y);""",
    ),
    Case(
        "a flag that another host thread sets",
        """
  int* go;
  float* host;
  cudaMallocHost(&go, 4), cudaMallocHost(&host, bytes), *go = 0;
  std::vector<float> values(n);
  cudaMemcpy(values.data(), x, bytes, cudaMemcpyDeviceToHost);
  gated<<<4, 128, 0, stream()>>>(go, host, y);
  std::thread other([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
    int device;
    cudaGetDevice(&device);
    memcpy(host, values.data(), bytes), __atomic_store_n(go, 1, __ATOMIC_RELEASE);
  });
  cudaDeviceSynchronize();
  other.join();""",
        (Fault("(go, 1,", "(go, 0,", "barrier", "while (!*go)"),),
    ),
    Case(
        "a stream for each host thread",
        """
  float* middle = scratch();
  std::thread([&] {
    twice<<<4, 128, 0, cudaStreamPerThread>>>(x, middle);
    cudaStreamSynchronize(cudaStreamPerThread);
  }).join();
  twice<<<4, 128, 0, cudaStreamPerThread>>>(middle, y);""",
        (Fault("cudaStreamSynchronize(cudaStreamPerThread);", "", "race", "(middle, y)"),),
    ),
    Case(
        "structs with padding",
        """
  Padded *all, *copies;
  cudaMalloc(&all, n * sizeof *all), cudaMalloc(&copies, n * sizeof *all);
  pack<<<4, 128>>>(x, all, true);
  unpack<<<4, 128>>>(all, copies, y);""",
        (Fault("true", "false", "uninitialized-read", "Padded own"),),
    ),
    Case(
        "launch bounds and device queries",
        """
  cudaDeviceProp device;
  cudaGetDeviceProperties(&device, 0);
  bounded<<<device.multiProcessorCount, 4 * device.warpSize>>>(x, y);""",
        (Fault("4 * device.warpSize", "device.maxThreadsPerBlock", "launch"),),
    ),
]


def _variants():
    for case in CASES:
        yield (case.name, None), case.body
        for fault in case.faults:
            assert fault.old in case.body, fault
            yield (case.name, fault), case.body.replace(fault.old, fault.new, 1)


BODIES = dict(_variants())
_FUNCTIONS = {
    key: f"void body_{n}(const float* x, float* y) {{{body}\n}}\n"
    for n, (key, body) in enumerate(BODIES.items())
}
SOURCE = (
    PRELUDE
    + "".join(_FUNCTIONS.values())
    + "void solve(const float* x, float* y, int which) {\n"
    + "".join(f"  if (which == {n}) body_{n}(x, y);\n" for n in range(len(BODIES)))
    + "}\n"
)


def check(case, fault=None, **options):
    inputs = normal(500), refcheck.out(500, np.float32), list(BODIES).index((case.name, fault))
    # Managed memory can hang a GPU that others share, so only the emulator gets any.
    source = SOURCE.replace("__managed__", "__device__") if options["device"] == "cuda" else SOURCE
    solve = refcheck.cuda_module(source)["solve"]
    return refcheck.check(solve, lambda x, which: case.reference(x), inputs, **options)


def line_of(case, fault):
    """In `SOURCE`, of the text that the finding must name."""
    start, body = SOURCE.index(_FUNCTIONS[case.name, fault]), BODIES[case.name, fault]
    if fault.at and fault.at not in body:
        return PRELUDE[: PRELUDE.index(fault.at)].count("\n") + 1
    offset = body.index(fault.at) if fault.at else case.body.index(fault.old)
    return (SOURCE[:start] + body[:offset]).count("\n") + 1
