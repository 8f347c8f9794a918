"""From a `@cuda.jit` function to the engine's form.

Numba's own CUDA front end types and lowers the kernel, so typing and compile errors are the
GPU's. Its LLVM IR is rewritten to keep what only the front end knows, and LLVM makes PTX of that.
There `.loc 0 n 0` names the place `n` of the layout, a volatile access is one of the user's, and
instructions that start with `refcheck.` are the emulator's own.
"""
