"""Triton's own compiler makes the PTX; a stand-in driver runs it on the emulator."""
