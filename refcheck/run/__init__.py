"""Run a kernel on guarded memory: on a GPU, on the emulator, or as a plain call."""
