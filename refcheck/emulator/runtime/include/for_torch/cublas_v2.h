// PyTorch's CUDA headers name these types. A true header, if one is installed, is found first.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
typedef struct cublasContext* cublasHandle_t;
enum cublasStatus_t { CUBLAS_STATUS_SUCCESS };
