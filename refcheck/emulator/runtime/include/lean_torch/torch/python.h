// Only a source with bindings needs pybind11.
#pragma once
#ifdef REFCHECK_WITH_PYTHON
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#endif
