// PyTorch's CUDA headers name these types. A true header, if one is installed, is found first.
#pragma once
typedef struct cusparseContext* cusparseHandle_t;
enum cusparseStatus_t { CUSPARSE_STATUS_SUCCESS };
