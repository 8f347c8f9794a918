// PyTorch's CUDA headers name these types. A true header, if one is installed, is found first.
#pragma once
typedef struct cusolverDnContext* cusolverDnHandle_t;
