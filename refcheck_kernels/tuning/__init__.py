"""What the tuned kernels share. Only `hardware` and `peers` import without numba-cuda."""
