// What an extension takes from the CUDA part of PyTorch's libraries, over the stand-in runtime.
#include <c10/core/TensorImpl.h>
#include <c10/cuda/impl/CUDAGuardImpl.h>
#include <torch/version.h>

#include <array>

extern "C" {
long refcheck_unsupported(const char*);
cudaStream_t refcheck_current_stream();
void refcheck_set_current_stream(cudaStream_t);
}

namespace {

// Each method of PyTorch's allocator says that the emulator lacks it.
void* absent_allocator() {
  static std::array<void (*)(), 128> methods;
  static void* object = methods.data();
  methods.fill([] { refcheck_unsupported("c10::cuda::CUDACachingAllocator"); });
  return &object;
}

}  // namespace

namespace c10::cuda {

std::atomic<CUDACachingAllocator::CUDAAllocator*> CUDACachingAllocator::allocator{
    (CUDACachingAllocator::CUDAAllocator*)absent_allocator()};

#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 214
CUDAErrorLogCapture::CUDAErrorLogCapture() noexcept {}
std::string CUDAErrorLogCapture::get_error_log_suffix() noexcept { return ""; }

void c10_cuda_check_implementation(int32_t error, const char*, const char*, uint32_t, bool,
                                   CUDAErrorLogCapture*) {
#else
void c10_cuda_check_implementation(int32_t error, const char*, const char*, uint32_t, bool) {
#endif
  if (error) cudaGetLastError();
  TORCH_CHECK(!error, "CUDA error: ", cudaGetErrorString((cudaError_t)error));
}

DeviceIndex device_count() noexcept { return 1; }
DeviceIndex device_count_ensure_non_zero() { return 1; }
DeviceIndex current_device() { return 0; }
cudaError_t GetDeviceCount(int* count) { return cudaGetDeviceCount(count); }
cudaError_t GetDevice(DeviceIndex* device) { return *device = 0, cudaSuccess; }
cudaError_t SetDevice(DeviceIndex device, bool) { return cudaSetDevice(device); }
cudaError_t MaybeSetDevice(DeviceIndex device) { return cudaSetDevice(device); }
void set_device(DeviceIndex device, bool) { C10_CUDA_CHECK(cudaSetDevice(device)); }
DeviceIndex ExchangeDevice(DeviceIndex device) { return set_device(device, false), 0; }
DeviceIndex MaybeExchangeDevice(DeviceIndex device) { return ExchangeDevice(device); }
void device_synchronize() { C10_CUDA_CHECK(cudaDeviceSynchronize()); }
void warn_or_error_on_sync() {}

// A stream's id is its handle.
CUDAStream getStreamFromExternal(cudaStream_t stream, DeviceIndex) {
  return CUDAStream(Stream(Stream::UNSAFE, Device(kCUDA, 0), (StreamId)stream));
}
cudaStream_t CUDAStream::stream() const { return (cudaStream_t)id(); }
bool CUDAStream::query() const { return !cudaStreamQuery(stream()); }
void CUDAStream::synchronize() const { C10_CUDA_CHECK(cudaStreamSynchronize(stream())); }
CUDAStream getDefaultCUDAStream(DeviceIndex) { return getStreamFromExternal(0, 0); }
CUDAStream getCurrentCUDAStream(DeviceIndex) {
  return getStreamFromExternal(refcheck_current_stream(), 0);
}
void setCurrentCUDAStream(CUDAStream stream) { refcheck_set_current_stream(stream); }
CUDAStream getStreamFromPool(int, DeviceIndex) {
  cudaStream_t stream;
  C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return getStreamFromExternal(stream, 0);
}
CUDAStream getStreamFromPool(bool, DeviceIndex) { return getStreamFromPool(0, 0); }

}  // namespace c10::cuda

namespace at::cuda {

cudaDeviceProp* getDeviceProperties(c10::DeviceIndex) {
  static cudaDeviceProp properties;
  cudaGetDeviceProperties(&properties, 0);
  return &properties;
}
cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }
int warp_size() { return 32; }

}  // namespace at::cuda

namespace torch::cuda {

bool is_available() { return true; }
c10::DeviceIndex device_count() { return 1; }
void synchronize(int64_t) { c10::cuda::device_synchronize(); }

}  // namespace torch::cuda

extern "C" {

// Gives a tensor another storage, and with it that storage's device.
void refcheck_move(c10::TensorImpl* tensor, c10::StorageImpl* storage) {
  bool was_allowed = tensor->allow_tensor_metadata_change();
  tensor->set_allow_tensor_metadata_change(true);
  tensor->set_storage_keep_dtype(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
  tensor->set_allow_tensor_metadata_change(was_allowed);
  tensor->_change_backend_component_keys(storage->device());
}

// PyTorch looks a device's guard up in a table. This returns the one that was there.
const void* refcheck_exchange_guard(bool is_own, const c10::impl::DeviceGuardImplInterface* other) {
  static c10::cuda::impl::CUDAGuardImpl own;
  return c10::impl::device_guard_impl_registry[(int)c10::kCUDA].exchange(is_own ? &own : other);
}
}
