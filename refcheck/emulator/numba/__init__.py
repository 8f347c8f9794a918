"""Numba CUDA on the emulator: its kernels, and the host code around them."""
