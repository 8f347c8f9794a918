// PyTorch's CUDA headers name these types of a closed library, which may not be installed.
#pragma once
#if __has_include_next(<cusolverDn.h>)
#include_next <cusolverDn.h>
#else
typedef struct cusolverDnContext* cusolverDnHandle_t;
#endif
