"""Runs unmodified Numba CUDA kernels on the CPU, as compiled code, and finds their faults.

Importing this package loads neither Numba nor LLVM.
"""

from refcheck.emulator.host.arrays import host_array_of, simulated_array
from refcheck.emulator.host.current import is_hosting
from refcheck.emulator.session import Session

__all__ = ["Session", "host_array_of", "is_hosting", "simulated_array"]
