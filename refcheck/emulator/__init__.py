"""Runs unmodified PTX and Numba CUDA kernels on the CPU, as compiled code, and finds their faults.

Importing this package loads neither Numba nor LLVM.
"""

import atexit

from refcheck.emulator.current import hosting_session, is_hosting
from refcheck.emulator.numba.arrays import host_array_of, simulated_array
from refcheck.emulator.session import Session
from refcheck.emulator.unserved import advise_at_exit

__all__ = ["Session", "host_array_of", "hosting_session", "is_hosting", "simulated_array"]

atexit.register(advise_at_exit)
