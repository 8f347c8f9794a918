"""A plain call on arrays in host memory."""

from refcheck.backends.base import Outcome
from refcheck.backends.cuda import CudaBackend
from refcheck.backends.emulator import EmulatorBackend
from refcheck.backends.poison import FillPatterns
from refcheck.errors import NoGpuError


class HostBackend(CudaBackend):
    """The callable may move its data to a GPU itself, so any GPU in use is waited for."""

    _emulator: EmulatorBackend | None = None

    def run(self, fill: FillPatterns) -> Outcome:
        if self._emulator is None:
            try:
                return super().run(fill)
            except NoGpuError:
                if not self.job.kernel.runs_on_emulator:
                    raise
            # It imported Numba's CUDA target or made a module itself: only now is there anything to
            # emulate.
            self._emulator = EmulatorBackend(self.job, self.placement.devices, self.clock)
        return self._emulator.run(fill)
