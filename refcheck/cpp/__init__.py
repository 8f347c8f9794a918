"""CUDA C++ and PTX kernels: compiling them, checking their arguments, and launching them.

Importing this package loads no compiler.
"""
