// PyTorch's CUDA headers name these types. A true header, if one is installed, is found first.
#pragma once
enum cusolverStatus_t { CUSOLVER_STATUS_SUCCESS };
