// PyTorch's CUDA headers name these types of a closed library, which may not be installed.
#pragma once
#if __has_include_next(<cusolver_common.h>)
#include_next <cusolver_common.h>
#else
enum cusolverStatus_t { CUSOLVER_STATUS_SUCCESS };
#endif
