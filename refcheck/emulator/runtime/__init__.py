"""The simulated GPU: its scheduler and its checks, in the subset of `native`.

The functions here run only as machine code. `library` compiles them, once in a process.
"""
