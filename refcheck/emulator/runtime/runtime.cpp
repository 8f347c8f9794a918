// CUDA's runtime interface, for one H100. Its limits come as macros.
#include <cuda.h>
#include <cuda_profiler_api.h>
#include <cuda_runtime_api.h>

#include <map>
#include <vector>

#include "channel.h"

// Whether the program was built with `--default-stream per-thread`.
extern "C" const bool refcheck_has_thread_streams;
// Of heap.cpp, which a library lacks.
extern "C" __attribute__((weak)) size_t refcheck_room_at(const void*);

namespace {

// A kernel or a variable. `unit` is the key of the source that has it.
struct Symbol {
  const char *unit, *name;
  size_t size;
  void** managed;
};

// Registration starts before this file's constructors run, and use goes on after its destructors.
std::map<const void*, Symbol>& symbols() {
  static auto* known = new std::map<const void*, Symbol>;
  return *known;
}

Symbol symbol_at(const void* address) {
  auto found = symbols().find(address);
  return found == symbols().end() ? Symbol{} : found->second;
}

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local std::vector<Configuration> configurations;
thread_local cudaError_t last_error;

cudaError_t failed(cudaError_t error) { return last_error = error; }

struct Answer {
  cudaError_t error;
  uint64_t value;
  operator cudaError_t() const { return error; }
  template <class T>
  cudaError_t into(T* place) const {
    if (!place) return failed(cudaErrorInvalidValue);
    if (!error) *place = (T)value;
    return error;
  }
};

Answer request(const char* caller, const char* name, std::initializer_list<Word> words) {
  Reply reply = ask(caller, name, words);
  if (reply.verb == ABANDON && !std::uncaught_exceptions())
    throw std::runtime_error("the emulator stopped this call");
  if (reply.words[0]) last_error = (cudaError_t)reply.words[0];
  return {(cudaError_t)reply.words[0], reply.words[1]};
}

#define ASK(name, ...) request(__func__, name, {__VA_ARGS__})

template <class T, class U>
cudaError_t give(T* place, U value) {
  return Answer{cudaSuccess, (uint64_t)value}.into(place);
}

cudaError_t check_device(int device) { return device ? failed(cudaErrorInvalidDevice) : cudaSuccess; }

cudaStream_t resolved(cudaStream_t stream) {
  static thread_local cudaStream_t own;
  if (stream != cudaStreamPerThread && (stream || !refcheck_has_thread_streams)) return stream;
  if (!own) ASK("create_stream", 0).into(&own);
  return own;
}

enum Memory { DEVICE, PINNED, MANAGED };
enum Timing { BLOCKING, ASYNCHRONOUS };

cudaError_t copy(const char* caller, void* to, size_t to_pitch, const void* from, size_t from_pitch,
                 size_t width, size_t height, cudaMemcpyKind kind, Timing timing,
                 cudaStream_t stream = 0) {
  auto room_at = [](const void* p) { return refcheck_room_at ? refcheck_room_at(p) : SIZE_MAX; };
  return request(caller, "copy",
                 {to, to_pitch, from, from_pitch, width, height, kind, timing, resolved(stream),
                  room_at(to), room_at(from)});
}

cudaError_t copy(const char* caller, void* to, const void* from, size_t size, cudaMemcpyKind kind,
                 Timing timing, cudaStream_t stream = 0) {
  return copy(caller, to, size, from, size, size, 1, kind, timing, stream);
}

char* slice(const cudaPitchedPtr& pitched, const cudaPos& at, size_t z) {
  return (char*)pitched.ptr + ((at.z + z) * pitched.ysize + at.y) * pitched.pitch + at.x;
}

cudaError_t copy(const char* caller, const cudaMemcpy3DParms& p, Timing timing,
                 cudaStream_t stream = 0) {
  for (size_t z = 0; z < p.extent.depth; z++)
    if (auto error = copy(caller, slice(p.dstPtr, p.dstPos, z), p.dstPtr.pitch,
                          slice(p.srcPtr, p.srcPos, z), p.srcPtr.pitch, p.extent.width,
                          p.extent.height, p.kind, timing, stream))
      return error;
  return cudaSuccess;
}

cudaError_t fill(const char* caller, void* to, size_t pitch, unsigned value, size_t width,
                 size_t height, cudaStream_t stream, size_t element_bytes = 1) {
  return request(caller, "fill", {to, pitch, width, height, value, element_bytes, resolved(stream)});
}

Answer variable_at(const char* caller, const void* address) {
  Symbol found = symbol_at(address);
  for (auto& [place, other] : symbols())
    if (other.managed && *other.managed == address) found = other;
  return request(caller, "variable", {found.unit, found.name, found.managed != nullptr});
}

cudaError_t copy_symbol(const char* caller, bool is_target, const void* symbol, const void* other,
                        size_t size, size_t offset, cudaMemcpyKind kind, Timing timing,
                        cudaStream_t stream = 0) {
  char* own;
  if (auto error = variable_at(caller, symbol).into(&own)) return error;
  return is_target ? copy(caller, own + offset, other, size, kind, timing, stream)
                   : copy(caller, (void*)other, own + offset, size, kind, timing, stream);
}

cudaError_t launch(const char* caller, const void* function, Configuration c, void** arguments,
                   bool is_cooperative = false, dim3 cluster = dim3(0, 0, 0),
                   bool is_dependent = false) {
  Symbol kernel = symbol_at(function);
  // The kernel may print too.
  fflush(stdout);
  return request(caller, "launch",
                 {kernel.unit, kernel.name, arguments, resolved(c.stream), is_cooperative,
                  c.shared_bytes, c.grid.x, c.grid.y, c.grid.z, c.block.x, c.block.y, c.block.z,
                  cluster.x, cluster.y, cluster.z, is_dependent});
}

cudaError_t launch(const char* caller, const cudaKernelNodeParams& p, cudaStream_t stream) {
  return launch(caller, p.func, {p.gridDim, p.blockDim, p.sharedMemBytes, stream}, p.kernelParams);
}

enum KernelAttribute { REGISTERS, MOST_THREADS, STATIC_BYTES, MOST_DYNAMIC_BYTES };

Answer attribute_of(const char* caller, const void* function, KernelAttribute which) {
  Symbol kernel = symbol_at(function);
  return request(caller, "kernel_attribute", {kernel.unit, kernel.name, which});
}

dim3 cluster_of(const cudaLaunchConfig_t& config) {
  for (auto* each = config.attrs; each < config.attrs + config.numAttrs; each++)
    if (each->id == cudaLaunchAttributeClusterDimension)
      return {each->val.clusterDim.x, each->val.clusterDim.y, each->val.clusterDim.z};
  return {0, 0, 0};
}

// A node is what `work` puts on a stream that captures into the graph.
template <class Work>
cudaError_t add_node(const char* caller, cudaGraphNode_t* node, cudaGraph_t graph,
                     const cudaGraphNode_t* after, size_t count, Work work) {
  cudaStream_t stream;
  if (auto error = request(caller, "begin_node", {graph, after, count}).into(&stream)) return error;
  cudaError_t error = work(stream);
  request(caller, "end_node", {stream}).into(node);
  return error;
}

cudaError_t set_node(const char* caller, void* graph, cudaGraphNode_t node,
                     const cudaKernelNodeParams& p) {
  cudaGraph_t scratch;
  cudaGraphNode_t made;
  request(caller, "create_graph", {}).into(&scratch);
  auto work = [&](cudaStream_t stream) { return launch(caller, p, stream); };
  if (auto error = add_node(caller, &made, scratch, nullptr, 0, work)) return error;
  return request(caller, "set_node", {graph, node, made, scratch});
}

#define DEVICE_NAME "NVIDIA H100 (emulated)"
const size_t MEMORY_BYTES = 80ull << 30;

// Each attribute, with its member of `cudaDeviceProp`.
#define PROPERTIES(X)                                                           \
  X(MaxThreadsPerBlock, maxThreadsPerBlock, MAX_THREADS)                        \
  X(MaxBlockDimX, maxThreadsDim[0], MAX_THREADS)                                \
  X(MaxBlockDimY, maxThreadsDim[1], MAX_THREADS)                                \
  X(MaxBlockDimZ, maxThreadsDim[2], 64)                                         \
  X(MaxGridDimX, maxGridSize[0], INT32_MAX)                                     \
  X(MaxGridDimY, maxGridSize[1], 65535)                                         \
  X(MaxGridDimZ, maxGridSize[2], 65535)                                         \
  X(MaxSharedMemoryPerBlock, sharedMemPerBlock, PORTABLE_SHARED_BYTES)          \
  X(MaxSharedMemoryPerBlockOptin, sharedMemPerBlockOptin, MAX_SHARED_BYTES)     \
  X(MaxSharedMemoryPerMultiprocessor, sharedMemPerMultiprocessor, MAX_SHARED_BYTES + 1024) \
  X(ReservedSharedMemoryPerBlock, reservedSharedMemPerBlock, 1024)              \
  X(TotalConstantMemory, totalConstMem, MAX_CONSTANT_BYTES)                     \
  X(WarpSize, warpSize, 32)                                                     \
  X(MaxPitch, memPitch, INT32_MAX)                                              \
  X(MaxRegistersPerBlock, regsPerBlock, 65536)                                  \
  X(MaxRegistersPerMultiprocessor, regsPerMultiprocessor, 65536)                \
  X(TextureAlignment, textureAlignment, 512)                                    \
  X(TexturePitchAlignment, texturePitchAlignment, 32)                           \
  X(MultiProcessorCount, multiProcessorCount, MULTIPROCESSORS)                  \
  X(MaxThreadsPerMultiProcessor, maxThreadsPerMultiProcessor, THREADS_PER_MULTIPROCESSOR) \
  X(MaxBlocksPerMultiprocessor, maxBlocksPerMultiProcessor, 32)                 \
  X(ComputeCapabilityMajor, major, 9)                                           \
  X(GlobalMemoryBusWidth, memoryBusWidth, 5120)                                 \
  X(L2CacheSize, l2CacheSize, 50 << 20)                                         \
  X(MaxPersistingL2CacheSize, persistingL2CacheMaxSize, 30 << 20)               \
  X(MaxAccessPolicyWindowSize, accessPolicyMaxWindowSize, (128 << 20) - 4096)   \
  X(AsyncEngineCount, asyncEngineCount, 3)                                      \
  X(CanMapHostMemory, canMapHostMemory, 1)                                      \
  X(ConcurrentKernels, concurrentKernels, 1)                                    \
  X(UnifiedAddressing, unifiedAddressing, 1)                                    \
  X(StreamPrioritiesSupported, streamPrioritiesSupported, 1)                    \
  X(GlobalL1CacheSupported, globalL1CacheSupported, 1)                          \
  X(LocalL1CacheSupported, localL1CacheSupported, 1)                            \
  X(ManagedMemory, managedMemory, 1)                                            \
  X(ConcurrentManagedAccess, concurrentManagedAccess, 1)                        \
  X(ComputePreemptionSupported, computePreemptionSupported, 1)                  \
  X(CooperativeLaunch, cooperativeLaunch, 1)                                    \
  X(ClusterLaunch, clusterLaunch, 1)                                            \
  X(HostRegisterSupported, hostRegisterSupported, 1)                            \
  X(MemoryPoolsSupported, memoryPoolsSupported, 1)

size_t device_limits[] = {1024, 8 << 20, 8 << 20, 2, 2048, 64, 0};
unsigned device_flags;

}  // namespace

extern "C" {

// What nvcc's own code calls.

void __cudaRegisterFunction(void** unit, const char* host, char*, const char* name) {
  symbols()[host] = {(const char*)unit, name};
}
void __cudaRegisterVar(void** unit, char* host, char*, const char* name, int, size_t size) {
  symbols()[host] = {(const char*)unit, name, size};
}
void __cudaRegisterManagedVar(void** unit, void** host, char*, const char* name, int, size_t size) {
  symbols()[host] = {(const char*)unit, name, size, host};
}
char __cudaInitModule(void**) {
  for (auto& [place, each] : symbols())
    if (each.managed && !*each.managed) variable_at(__func__, place).into(each.managed);
  return 1;
}
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  configurations.push_back({grid, block, shared, stream});
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void* stream) {
  if (configurations.empty()) return failed(cudaErrorMissingConfiguration);
  Configuration c = configurations.back();
  configurations.pop_back();
  *grid = c.grid, *block = c.block, *shared = c.shared_bytes, *(cudaStream_t*)stream = c.stream;
  return cudaSuccess;
}
cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* function) {
  return give(kernel, function);
}
cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared, cudaStream_t stream) {
  return launch(__func__, kernel, {grid, block, shared, stream}, arguments);
}

// What the code that is generated for each program calls.

long refcheck_unsupported(const char* name) { return ASK("unsupported", name).error; }
bool refcheck_is_kernel(const void* function) { return symbol_at(function).unit; }
cudaStream_t refcheck_current_stream() { return (cudaStream_t)ASK("current_stream").value; }
void refcheck_set_current_stream(cudaStream_t stream) { ASK("set_current_stream", stream); }

// Errors.

cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}
static const char* error_text(int error, bool is_name) {
  static thread_local std::map<int, char[256]> texts[2];
  char* text = texts[is_name][error];
  if (!*text) ASK("error_text", error, is_name, text, 255);
  return text;
}
const char* cudaGetErrorName(cudaError_t error) { return error_text(error, true); }
const char* cudaGetErrorString(cudaError_t error) { return error_text(error, false); }

// The device.

cudaError_t cudaGetDeviceCount(int* count) { return give(count, 1); }
cudaError_t cudaGetDevice(int* device) { return give(device, 0); }
cudaError_t cudaChooseDevice(int* device, const cudaDeviceProp*) { return give(device, 0); }
cudaError_t cudaSetDevice(int device) { return check_device(device); }
cudaError_t cudaInitDevice(int device, unsigned, unsigned) { return check_device(device); }
cudaError_t cudaSetDeviceFlags(unsigned flags) { return give(&device_flags, flags); }
cudaError_t cudaGetDeviceFlags(unsigned* flags) { return give(flags, device_flags); }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, 0); }
cudaError_t cudaDeviceSynchronize() { return ASK("synchronize"); }
cudaError_t cudaDeviceReset() { return ASK("reset"); }
cudaError_t cudaDeviceSetLimit(cudaLimit limit, size_t value) {
  if (limit > cudaLimitPersistingL2CacheSize) return failed(cudaErrorUnsupportedLimit);
  if (limit == cudaLimitMallocHeapSize) ASK("set_heap_size", value);
  return give(device_limits + limit, value);
}
cudaError_t cudaDeviceGetLimit(size_t* value, cudaLimit limit) {
  if (limit > cudaLimitPersistingL2CacheSize) return failed(cudaErrorUnsupportedLimit);
  return give(value, device_limits[limit]);
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {DEVICE_NAME};
  properties->totalGlobalMem = MEMORY_BYTES;
#define SET(attribute, member, value) properties->member = value;
  PROPERTIES(SET)
  return check_device(device);
}
cudaError_t cudaDeviceGetAttribute(int* result, cudaDeviceAttr attribute, int device) {
  if (auto error = check_device(device)) return error;
  switch (attribute) {
#define CASE(attribute, member, value) case cudaDevAttr##attribute: return give(result, value);
    PROPERTIES(CASE)
    CASE(ClockRate, , 1980000)
    CASE(MemoryClockRate, , 2619000)
    CASE(GpuOverlap, , 1)
    CASE(SingleToDoublePrecisionPerfRatio, , 2)
    default: return give(result, 0);
  }
}

// Hints for caches, for the placing of pages and for profilers change no result.

cudaError_t cudaDeviceSetCacheConfig(cudaFuncCache) { return cudaSuccess; }
cudaError_t cudaDeviceGetCacheConfig(cudaFuncCache* choice) { return give(choice, 0); }
cudaError_t cudaFuncSetCacheConfig(const void*, cudaFuncCache) { return cudaSuccess; }
cudaError_t cudaCtxResetPersistingL2Cache() { return cudaSuccess; }
cudaError_t cudaStreamSetAttribute(cudaStream_t, cudaStreamAttrID, const cudaStreamAttrValue*) {
  return cudaSuccess;
}
cudaError_t cudaStreamAttachMemAsync(cudaStream_t, void*, size_t, unsigned) { return cudaSuccess; }
cudaError_t cudaMemPrefetchAsync(const void*, size_t, cudaMemLocation, unsigned, cudaStream_t) {
  return cudaSuccess;
}
cudaError_t cudaMemAdvise(const void*, size_t, cudaMemoryAdvise, cudaMemLocation) {
  return cudaSuccess;
}
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) { return cudaSuccess; }
cudaError_t cudaDeviceGraphMemTrim(int) { return cudaSuccess; }
cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaProfilerStart() { return cudaSuccess; }
cudaError_t cudaProfilerStop() { return cudaSuccess; }

// Allocation.

cudaError_t cudaMalloc(void** p, size_t size) { return ASK("allocate", DEVICE, size).into(p); }
cudaError_t cudaMallocHost(void** p, size_t size) { return ASK("allocate", PINNED, size).into(p); }
cudaError_t cudaHostAlloc(void** p, size_t size, unsigned) {
  return ASK("allocate", PINNED, size).into(p);
}
cudaError_t cudaMallocManaged(void** p, size_t size, unsigned) {
  return ASK("allocate", MANAGED, size).into(p);
}
cudaError_t cudaMallocPitch(void** p, size_t* pitch, size_t width, size_t height) {
  *pitch = (width + 511) / 512 * 512;
  return ASK("allocate", DEVICE, *pitch * height).into(p);
}
cudaError_t cudaMalloc3D(cudaPitchedPtr* p, cudaExtent extent) {
  p->xsize = extent.width, p->ysize = extent.height;
  return cudaMallocPitch(&p->ptr, &p->pitch, extent.width, extent.height * extent.depth);
}
cudaError_t cudaMallocAsync(void** p, size_t size, cudaStream_t stream) {
  return ASK("allocate_on_stream", size, resolved(stream)).into(p);
}
cudaError_t cudaMallocFromPoolAsync(void** p, size_t size, cudaMemPool_t, cudaStream_t stream) {
  return cudaMallocAsync(p, size, stream);
}
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int) { return give(pool, 1); }
cudaError_t cudaDeviceGetMemPool(cudaMemPool_t* pool, int) { return give(pool, 1); }
cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps*) { return give(pool, 1); }
cudaError_t cudaMemPoolDestroy(cudaMemPool_t) { return cudaSuccess; }
cudaError_t cudaFree(void* p) { return ASK("free", p, DEVICE); }
cudaError_t cudaFreeHost(void* p) { return ASK("free", p, PINNED); }
cudaError_t cudaFreeAsync(void* p, cudaStream_t stream) {
  return ASK("free_on_stream", p, resolved(stream));
}
cudaError_t cudaHostRegister(void* p, size_t size, unsigned) { return ASK("register", p, size); }
cudaError_t cudaHostUnregister(void* p) { return ASK("unregister", p); }
cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned) {
  return ASK("device_pointer", host).into(device);
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  if (free) *free = MEMORY_BYTES - ASK("bytes_in_use").value;
  if (total) *total = MEMORY_BYTES;
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* p) {
  *attributes = {(cudaMemoryType)ASK("memory_type", p).value};
  if (attributes->type != cudaMemoryTypeDevice) attributes->hostPointer = (void*)p;
  if (attributes->type == cudaMemoryTypeUnregistered) return give(&attributes->device, -2);
  return ASK("device_pointer", p).into(&attributes->devicePointer);
}

// Copies and fills.

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return copy(__func__, to, from, size, kind, BLOCKING);
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return copy(__func__, to, from, size, kind, ASYNCHRONOUS, stream);
}
cudaError_t cudaMemcpyPeer(void* to, int, const void* from, int, size_t size) {
  return copy(__func__, to, from, size, cudaMemcpyDeviceToDevice, BLOCKING);
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return copy(__func__, to, from, size, cudaMemcpyDeviceToDevice, ASYNCHRONOUS, stream);
}
cudaError_t cudaMemcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                         size_t width, size_t height, cudaMemcpyKind kind) {
  return copy(__func__, to, to_pitch, from, from_pitch, width, height, kind, BLOCKING);
}
cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  return copy(__func__, to, to_pitch, from, from_pitch, width, height, kind, ASYNCHRONOUS, stream);
}
cudaError_t cudaMemcpy3D(const cudaMemcpy3DParms* p) { return copy(__func__, *p, BLOCKING); }
cudaError_t cudaMemcpy3DAsync(const cudaMemcpy3DParms* p, cudaStream_t stream) {
  return copy(__func__, *p, ASYNCHRONOUS, stream);
}
cudaError_t cudaMemcpyToSymbol(const void* symbol, const void* from, size_t size, size_t offset,
                               cudaMemcpyKind kind) {
  return copy_symbol(__func__, true, symbol, from, size, offset, kind, BLOCKING);
}
cudaError_t cudaMemcpyToSymbolAsync(const void* symbol, const void* from, size_t size,
                                    size_t offset, cudaMemcpyKind kind, cudaStream_t stream) {
  return copy_symbol(__func__, true, symbol, from, size, offset, kind, ASYNCHRONOUS, stream);
}
cudaError_t cudaMemcpyFromSymbol(void* to, const void* symbol, size_t size, size_t offset,
                                 cudaMemcpyKind kind) {
  return copy_symbol(__func__, false, symbol, to, size, offset, kind, BLOCKING);
}
cudaError_t cudaMemcpyFromSymbolAsync(void* to, const void* symbol, size_t size, size_t offset,
                                      cudaMemcpyKind kind, cudaStream_t stream) {
  return copy_symbol(__func__, false, symbol, to, size, offset, kind, ASYNCHRONOUS, stream);
}
cudaError_t cudaGetSymbolAddress(void** p, const void* symbol) {
  return variable_at(__func__, symbol).into(p);
}
cudaError_t cudaGetSymbolSize(size_t* size, const void* symbol) {
  cudaError_t error = variable_at(__func__, symbol);
  return error ? error : give(size, symbol_at(symbol).size);
}
cudaError_t cudaMemset(void* to, int value, size_t size) {
  return fill(__func__, to, size, value, size, 1, 0);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  return fill(__func__, to, size, value, size, 1, stream);
}
cudaError_t cudaMemset2D(void* to, size_t pitch, int value, size_t width, size_t height) {
  return fill(__func__, to, pitch, value, width, height, 0);
}
cudaError_t cudaMemset2DAsync(void* to, size_t pitch, int value, size_t width, size_t height,
                              cudaStream_t stream) {
  return fill(__func__, to, pitch, value, width, height, stream);
}
cudaError_t cudaMemset3DAsync(cudaPitchedPtr to, int value, cudaExtent extent, cudaStream_t stream) {
  for (size_t z = 0; z < extent.depth; z++)
    if (auto error = fill("cudaMemset3D", slice(to, {}, z), to.pitch, value, extent.width,
                          extent.height, stream))
      return error;
  return cudaSuccess;
}
cudaError_t cudaMemset3D(cudaPitchedPtr to, int value, cudaExtent extent) {
  return cudaMemset3DAsync(to, value, extent, 0);
}

// Streams and events.

static cudaError_t readiness(Answer is_complete) {
  return is_complete.error || is_complete.value ? is_complete.error : cudaErrorNotReady;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return ASK("create_stream", 0).into(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return ASK("create_stream", flags & cudaStreamNonBlocking).into(stream);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}
cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned* flags) {
  return ASK("is_non_blocking", resolved(stream)).into(flags);
}
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return give(priority, 0); }
cudaError_t cudaStreamGetDevice(cudaStream_t, int* device) { return give(device, 0); }
cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) { return give(id, stream); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return ASK("destroy_stream", stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return ASK("synchronize_stream", resolved(stream));
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return readiness(ASK("query_stream", resolved(stream)));
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return ASK("wait", resolved(stream), event);
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return ASK("call_back", resolved(stream), function, data);
}
cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t function, void* data,
                                  unsigned) {
  return ASK("call_back", resolved(stream), function, stream, cudaSuccess, data);
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return ASK("create_event", true).into(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return ASK("create_event", !(flags & cudaEventDisableTiming)).into(event);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return ASK("destroy_event", event); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return ASK("record", event, resolved(stream));
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return ASK("record", event, resolved(stream));
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return ASK("synchronize_event", event); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return readiness(ASK("query_event", event)); }
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  int64_t nanoseconds;
  cudaError_t error = ASK("elapsed", start, end).into(&nanoseconds);
  if (!error) *milliseconds = nanoseconds / 1e6;
  return error;
}

// Kernels.

cudaError_t cudaGetKernel(cudaKernel_t* kernel, const void* function) {
  return give(kernel, function);
}
cudaError_t cudaGetFuncBySymbol(cudaFunction_t* kernel, const void* function) {
  return give(kernel, function);
}
cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t stream) {
  return launch(__func__, function, {grid, block, shared, stream}, arguments);
}
cudaError_t cudaLaunchCooperativeKernel(const void* function, dim3 grid, dim3 block,
                                        void** arguments, size_t shared, cudaStream_t stream) {
  return launch(__func__, function, {grid, block, shared, stream}, arguments, true);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* function,
                                void** arguments) {
  bool is_cooperative = false, is_dependent = false;
  for (auto* each = c->attrs; each < c->attrs + c->numAttrs; each++) {
    is_cooperative |= each->id == cudaLaunchAttributeCooperative && each->val.cooperative;
    is_dependent |= each->id == cudaLaunchAttributeProgrammaticStreamSerialization &&
                    each->val.programmaticStreamSerializationAllowed;
  }
  return launch(__func__, function, {c->gridDim, c->blockDim, c->dynamicSmemBytes, c->stream},
                arguments, is_cooperative, cluster_of(*c), is_dependent);
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->preferredShmemCarveout = -1;
  if (auto error = attribute_of(__func__, function, REGISTERS).into(&attributes->numRegs))
    return error;
  attribute_of(__func__, function, MOST_THREADS).into(&attributes->maxThreadsPerBlock);
  attribute_of(__func__, function, STATIC_BYTES).into(&attributes->sharedSizeBytes);
  return attribute_of(__func__, function, MOST_DYNAMIC_BYTES)
      .into(&attributes->maxDynamicSharedSizeBytes);
}
cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  Symbol kernel = symbol_at(function);
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize)
    return ASK("allow_shared_bytes", kernel.unit, kernel.name, (unsigned)value);
  if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed)
    return ASK("allow_large_clusters", kernel.unit, kernel.name, value);
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* function,
                                                          int threads, size_t shared) {
  Symbol kernel = symbol_at(function);
  return ASK("occupancy", kernel.unit, kernel.name, threads, shared).into(blocks);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* function,
                                                                   int threads, size_t shared,
                                                                   unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared);
}
cudaError_t cudaOccupancyMaxPotentialClusterSize(int* size, const void*, const cudaLaunchConfig_t*) {
  return give(size, 8);
}
cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* function,
                                           const cudaLaunchConfig_t* c) {
  dim3 block = c->blockDim, cluster = cluster_of(*c);
  int blocks, size = cluster.x * cluster.y * cluster.z;
  cudaError_t error = cudaOccupancyMaxActiveBlocksPerMultiprocessor(
      &blocks, function, block.x * block.y * block.z, c->dynamicSmemBytes);
  return error ? error : give(clusters, blocks * (MULTIPROCESSORS / (size ? size : 1)));
}

// Graphs.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return ASK("begin_capture", resolved(stream), mode == cudaStreamCaptureModeGlobal);
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return ASK("end_capture", resolved(stream)).into(graph);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return ASK("is_capturing", resolved(stream)).into(status);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  static thread_local cudaStreamCaptureMode own;
  std::swap(own, *mode);
  auto is_relaxed = [](cudaStreamCaptureMode m) { return m != cudaStreamCaptureModeGlobal; };
  return ASK("exchange_capture_mode", is_relaxed(*mode), is_relaxed(own));
}
cudaError_t cudaGraphCreate(cudaGraph_t* graph, unsigned) { return ASK("create_graph").into(graph); }
cudaError_t cudaGraphClone(cudaGraph_t* clone, cudaGraph_t graph) {
  return ASK("clone_graph", graph).into(clone);
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) {
  return ASK("clone_graph", graph).into(ready);
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long) {
  return ASK("clone_graph", graph).into(ready);
}
cudaError_t cudaGraphExecUpdate(cudaGraphExec_t ready, cudaGraph_t graph,
                                cudaGraphExecUpdateResultInfo* info) {
  cudaError_t error = ASK("update_graph", ready, graph);
  if (info) *info = {error ? cudaGraphExecUpdateErrorTopologyChanged : cudaGraphExecUpdateSuccess};
  return error;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
  fflush(stdout);
  return ASK("launch_graph", ready, resolved(stream));
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return ASK("destroy_graph", graph); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) { return ASK("destroy_graph", ready); }
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return ASK("nodes", graph, nodes, nodes ? *count : 0).into(count);
}

#define NODE cudaGraphNode_t *node, cudaGraph_t graph, const cudaGraphNode_t *after, size_t count
#define ADD(work)                 \
  const char* caller = __func__;  \
  return add_node(caller, node, graph, after, count, [&](cudaStream_t stream) { return work; })

cudaError_t cudaGraphAddEmptyNode(NODE) { ADD(cudaSuccess); }
cudaError_t cudaGraphAddKernelNode(NODE, const cudaKernelNodeParams* p) {
  ADD(launch(caller, *p, stream));
}
cudaError_t cudaGraphAddMemcpyNode(NODE, const cudaMemcpy3DParms* p) {
  ADD(copy(caller, *p, ASYNCHRONOUS, stream));
}
cudaError_t cudaGraphAddMemcpyNode1D(NODE, void* to, const void* from, size_t size,
                                     cudaMemcpyKind kind) {
  ADD(copy(caller, to, from, size, kind, ASYNCHRONOUS, stream));
}
cudaError_t cudaGraphAddMemsetNode(NODE, const cudaMemsetParams* p) {
  ADD(fill(caller, p->dst, p->pitch, p->value, p->width * p->elementSize, p->height, stream,
           p->elementSize));
}
cudaError_t cudaGraphAddHostNode(NODE, const cudaHostNodeParams* p) {
  ADD(cudaLaunchHostFunc(stream, p->fn, p->userData));
}
cudaError_t cudaGraphAddMemAllocNode(NODE, cudaMemAllocNodeParams* p) {
  ADD(cudaMallocAsync(&p->dptr, p->bytesize, stream));
}
cudaError_t cudaGraphAddMemFreeNode(NODE, void* p) { ADD(cudaFreeAsync(p, stream)); }
cudaError_t cudaGraphAddChildGraphNode(NODE, cudaGraph_t child) {
  ADD(cudaGraphLaunch((cudaGraphExec_t)child, stream));
}
cudaError_t cudaGraphKernelNodeSetParams(cudaGraphNode_t node, const cudaKernelNodeParams* p) {
  return set_node(__func__, nullptr, node, *p);
}
cudaError_t cudaGraphExecKernelNodeSetParams(cudaGraphExec_t ready, cudaGraphNode_t node,
                                             const cudaKernelNodeParams* p) {
  return set_node(__func__, ready, node, *p);
}

// The part of the driver's interface that programs of the runtime's use. Their errors agree.

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return (CUresult)give(version, CUDA_VERSION); }
CUresult cuDeviceGetCount(int* count) { return (CUresult)give(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int number) {
  return (CUresult)(number ? cudaErrorInvalidDevice : give(device, 0));
}
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  snprintf(name, size, "%s", DEVICE_NAME);
  return CUDA_SUCCESS;
}
CUresult cuDeviceTotalMem(size_t* size, CUdevice) { return (CUresult)give(size, MEMORY_BYTES); }
CUresult cuCtxGetDevice(CUdevice* device) { return (CUresult)give(device, 0); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return (CUresult)cudaDeviceGetAttribute(value, (cudaDeviceAttr)attribute, device);
}
CUresult cuGetErrorName(CUresult error, const char** text) {
  return (CUresult)give(text, error_text(error, true));
}
CUresult cuGetErrorString(CUresult error, const char** text) {
  return (CUresult)give(text, error_text(error, false));
}
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* lengths, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* element_strides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  return (CUresult)ASK("encode_tensor_map", map, type, rank, address, lengths, strides, box,
                       element_strides, interleave, swizzle, fill).error;
}
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult* status) {
  if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
#define ENTRY(own) if (!strcmp(name, #own)) return (CUresult)give(function, own);
  ENTRY(cuInit) ENTRY(cuDriverGetVersion) ENTRY(cuDeviceGetCount) ENTRY(cuDeviceGet)
  ENTRY(cuCtxGetDevice) ENTRY(cuDeviceGetAttribute) ENTRY(cuGetErrorName) ENTRY(cuGetErrorString)
  ENTRY(cuTensorMapEncodeTiled) ENTRY(cuGetProcAddress) ENTRY(cuGetProcAddress_v2)
  return (CUresult)ASK("unsupported", name).error;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  auto* same = (CUdriverProcAddressQueryResult*)status;
  return (cudaError_t)cuGetProcAddress(name, function, CUDA_VERSION, 0, same);
}

// libcu++ and CUTLASS open the driver themselves.

void* __real_dlopen(const char*, int);
void* __real_dlsym(void*, const char*);
void* __wrap_dlopen(const char* file, int flags) {
  return file && strstr(file, "libcuda.so") ? &device_flags : __real_dlopen(file, flags);
}
void* __wrap_dlsym(void* library, const char* name) {
  if (library != &device_flags) return __real_dlsym(library, name);
  void* function = nullptr;
  cuGetProcAddress(name, &function, CUDA_VERSION, 0, nullptr);
  return function;
}
}
