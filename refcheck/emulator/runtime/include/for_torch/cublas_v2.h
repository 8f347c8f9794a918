// PyTorch's CUDA headers name these types of a closed library, which may not be installed.
#pragma once
#if __has_include_next(<cublas_v2.h>)
#include_next <cublas_v2.h>
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
typedef struct cublasContext* cublasHandle_t;
enum cublasStatus_t { CUBLAS_STATUS_SUCCESS };
#endif
