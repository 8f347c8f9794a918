"""The stand-in CUDA runtime, which host code in C++ is linked against when there is no GPU.

`runtime.cpp` has CUDA's functions, and turns each into a few requests that Python serves.
"""
