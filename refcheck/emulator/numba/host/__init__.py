"""The host side of `numba.cuda`, with NumPy arrays for device memory."""
