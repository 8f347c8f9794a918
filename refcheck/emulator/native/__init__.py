"""A small subset of Python that compiles straight to LLVM IR; the runtime is written in it.

`njit` would take many seconds to compile the runtime. This takes a few hundredths.
"""
