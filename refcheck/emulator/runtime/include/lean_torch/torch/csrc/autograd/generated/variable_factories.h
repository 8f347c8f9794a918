// Without autograd, torch::zeros is at::zeros.
#pragma once
#ifdef REFCHECK_WITH_AUTOGRAD
#include_next <torch/csrc/autograd/generated/variable_factories.h>
#endif
