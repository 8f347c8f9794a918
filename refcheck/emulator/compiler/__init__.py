"""From a `@cuda.jit` function to checked machine code.

Numba's own CUDA front end types and lowers the kernel, so typing and compile errors are the
GPU's. Its LLVM IR is then rewritten for this processor, with a check on every access.
"""
