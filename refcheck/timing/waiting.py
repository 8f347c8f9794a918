"""A kernel that waits: a gate for the work behind it, and a known time to check a clock by."""

import ctypes

from refcheck.gpu import driver
from refcheck.gpu.programs import GpuProgram, loaded

WAIT = GpuProgram("refcheck.timing.probe_kernels", "wait_kernel")


class Waiter:
    def __init__(self, context: driver.PrimaryContext) -> None:
        self._context = context
        with context:
            self._kernel = loaded(WAIT, context)
            if Waiter not in context.resources:
                context.resources[Waiter] = driver.pinned_bytes(16)
        self._flag = ctypes.c_int64.from_buffer(context.resources[Waiter], 0)
        self._elapsed = ctypes.c_int64.from_buffer(context.resources[Waiter], 8)

    def _launch(self, seconds: float, flag: int, elapsed: int) -> None:
        with self._context:
            self._kernel.launch(1, 1, (round(seconds * 1e9), flag, elapsed))

    def spin(self, seconds: float) -> None:
        self._launch(seconds, 0, ctypes.addressof(self._elapsed))

    @property
    def seconds_spun(self) -> float:
        """How long the last `spin` took by the GPU's own timer, once it has ended."""
        return self._elapsed.value / 1e9

    def close_gate(self, at_most_seconds: float) -> None:
        self._flag.value = 0
        self._launch(at_most_seconds, ctypes.addressof(self._flag), 0)

    def open_gate(self) -> None:
        self._flag.value = 1
