// PyTorch's CPU build lacks this file, which its CUDA headers include.
#pragma once
#define C10_CUDA_BUILD_SHARED_LIBS
