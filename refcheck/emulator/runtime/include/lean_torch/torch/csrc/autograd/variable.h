// Without autograd, torch::zeros is at::zeros.
#pragma once
#ifdef REFCHECK_WITH_AUTOGRAD
#include_next <torch/csrc/autograd/variable.h>
#endif
