"""Where a kernel runs. A new place is a `Backend`, and a branch of the two functions here."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from refcheck.arrays.reading import NUMBA
from refcheck.backends.base import Backend, BackendChoice, Job, has_gpu, why_not_on_gpu
from refcheck.backends.cuda import CudaBackend
from refcheck.backends.emulator import EmulatorBackend
from refcheck.backends.guard_pages import GuardPageBackend
from refcheck.backends.host import HostBackend
from refcheck.backends.redzones import InvalidRegion, paged_sides
from refcheck.errors import UnsupportedError, UsageError
from refcheck.gpu import driver
from refcheck.kernels.base import Kernel
from refcheck.plan.arguments import Argument, Arguments, place_of


def _pinned_to_gpu(arguments: Arguments) -> list[Argument]:
    return [a for a in arguments.arrays if a.view.device is not None and a.library is not NUMBA]


def can_leave_gpu(kernel: Kernel | None, arguments: Arguments) -> bool:
    if kernel is not None and kernel.takes_device_arrays:
        return kernel.runs_on_emulator
    return not _pinned_to_gpu(arguments)


def choose_backend(job: Job) -> BackendChoice:
    kernel, device = job.kernel, job.device
    given = [array.view.device for array in job.arguments.arrays]
    emulator = BackendChoice(EmulatorBackend, [None] * len(given))

    def avoids_gpu() -> bool:
        # Asked as late as can be, since it starts the driver.
        return device == "cpu" or (device == "auto" and not has_gpu())

    if kernel.takes_device_arrays or job.moves_tensors:
        if not avoids_gpu():
            return BackendChoice(CudaBackend, [driver.current_device()] * len(given))
        if not kernel.runs_on_emulator:
            raise UnsupportedError(
                f"{kernel.name} is of a kind that the emulator does not run, so it needs a GPU, "
                f"but {why_not_on_gpu()}"
            )
        return emulator
    pinned = _pinned_to_gpu(job.arguments)
    if device == "cpu" and pinned:
        raise UsageError(
            f"device='cpu', but {place_of(pinned[0].path)} is on a GPU, where host code on the "
            "emulator cannot reach it; leave device out, or give arrays on the CPU"
        )
    if not pinned and kernel.runs_on_emulator and avoids_gpu():
        return emulator
    return BackendChoice(HostBackend if all(at is None for at in given) else CudaBackend, given)


@contextlib.contextmanager
def open_backend(job: Job) -> Iterator[Backend]:
    choice = choose_backend(job)
    if choice.is_emulated and not job.kernel.has_host_code and paged_sides(job.guard):
        # The emulator checks every index itself, and pages would add nothing.
        job = replace(job, guard=InvalidRegion())
    isolates = job.isolate or (job.kernel.can_end_process and not choice.is_emulated)
    if not (isolates or job.timeout or paged_sides(job.guard)):
        yield choice.backend(job, choice.devices)
        return

    from refcheck.backends.worker.backend import WorkerBackend

    with WorkerBackend(job, choice) as worker:
        yield GuardPageBackend(worker, job) if paged_sides(job.guard) else worker
