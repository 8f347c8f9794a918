// The C++ front end without its modules, optimisers and data loaders.
#pragma once
#include <torch/cuda.h>
#include <torch/types.h>
#include <torch/version.h>
