"""A model in KernelBench's form, whose extension is built as this module is imported."""

import torch
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>

template <typename T>
__global__ void row_sums(const T* x, T* y, int n, bool has_barrier) {
  __shared__ float part[64];
  float sum = 0;
  for (int i = threadIdx.x; i < n; i += 64) sum += x[blockIdx.x * n + i];
  part[threadIdx.x] = sum;
  if (has_barrier) __syncthreads();
  if (threadIdx.x == 0) {
    for (int i = 1; i < 64; i++) sum += part[i];
    y[blockIdx.x] += sum;
  }
}

torch::Tensor sums(torch::Tensor x, std::string fault) {
  TORCH_CHECK(x.is_cuda() && x.device().type() == torch::kCUDA, "x must be on a GPU");
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  if (fault != "strides") x = x.contiguous();
  auto y = torch::empty({x.size(0)}, x.options());
  if (fault != "no zeros") y.zero_();
  if (fault == "on the host") y = torch::zeros({x.size(0)});
  if (fault == "host read") y.fill_(*x.data_ptr<float>());
  cudaStream_t stream = fault == "default stream" ? 0 : at::cuda::getCurrentCUDAStream().stream();
  int rows = x.size(0) + (fault == "extra row"), threads = fault == "block" ? 2048 : 64;
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "sums", [&] {
    const scalar_t* in = fault == "freed" ? x.clone().data_ptr<scalar_t>() : x.data_ptr<scalar_t>();
    row_sums<<<rows, threads, 0, stream>>>(in, y.data_ptr<scalar_t>(), x.size(1), fault != "race");
  });
  if (fault != "block") C10_CUDA_KERNEL_LAUNCH_CHECK();
  return y.unsqueeze(1);
}

__constant__ float gain;
__global__ void gather(float** rows, float* y) { y[threadIdx.x] = gain * rows[threadIdx.x][1]; }

torch::Tensor seconds(std::vector<torch::Tensor> rows) {
  static float two = 2, **table;
  if (!table) cudaMemcpyToSymbol(gain, &two, 4), cudaMalloc(&table, 32 * sizeof(float*));
  std::vector<float*> pointers;
  for (auto& row : rows) pointers.push_back(row.data_ptr<float>());
  cudaMemcpy(table, pointers.data(), 8 * rows.size(), cudaMemcpyHostToDevice);
  auto y = torch::empty({(long)rows.size()}, torch::kCUDA);
  gather<<<1, rows.size()>>>(table, y.data_ptr<float>());
  return y.cpu().to(torch::kCUDA) + rows[0][0].item<float>();
}

TORCH_LIBRARY(refcheck_tests, m) { m.def("sums(Tensor x, str fault) -> Tensor"); }
TORCH_LIBRARY_IMPL(refcheck_tests, CUDA, m) { m.impl("sums", &sums); }
"""
DECLARATIONS = """torch::Tensor sums(torch::Tensor x, std::string fault);
torch::Tensor seconds(std::vector<torch::Tensor> rows);"""
module = load_inline("row_sums", DECLARATIONS, SOURCE, functions=["sums", "seconds"])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(1, 2, 100))

    def forward(self, x):
        return (x * self.weight).sum(1, keepdim=True)


class ModelNew(Model):
    def __init__(self, fault=""):
        super().__init__()
        self.module, self.fault = module, fault

    def forward(self, x):
        return self.module.sums(x * self.weight, self.fault)
