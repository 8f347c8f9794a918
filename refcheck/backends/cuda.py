"""Run a kernel on a GPU, and wait for it."""

import contextlib
from collections.abc import Iterable
from typing import Any

from refcheck.backends.base import LocalBackend, Outcome
from refcheck.backends.poison import FillPatterns
from refcheck.backends.redzones import Buffer
from refcheck.findings import Finding
from refcheck.gpu import driver, numba_target
from refcheck.kernels import KINDS
from refcheck.kernels.triton import watching_tf32
from refcheck.precision import TRITON_DOT

_FAULTED = "the kernel faulted on the GPU"


def device_fault(error: BaseException) -> Finding:
    return Finding("crash", f"{_FAULTED} with {error}")


def is_device_fault(finding: Finding) -> bool:
    return finding.kind == "crash" and _FAULTED in finding.message


def wait_for(devices: Iterable[int | None]) -> driver.DriverError | None:
    """The fault that ended the work on one of them, if any did."""
    try:
        for device in devices:
            if device is not None:
                driver.context(device).synchronize()
    except driver.DriverError as fault:
        return fault
    return None


class CudaBackend(LocalBackend):
    def run(self, fill: FillPatterns) -> Outcome:
        # Host code, or the making of its device arrays, may be the first to load Numba's target.
        with numba_target.lending_row_stack():
            return super().run(fill)

    def execute(self, buffers: dict[int, Buffer], fill: FillPatterns) -> tuple[Outcome, Any]:
        job = self.job
        inputs, kwargs = self.bind(buffers)
        held = {device for device in self.placement.devices if device is not None}
        was_ruined = wait_for({*held, driver.device_in_use()})
        for kind in KINDS if not was_ruined else ():
            kind.reset_device()
        if sizes := [*job.result_sizes, *job.gradient_sizes]:
            job.poison_allocators(sizes, set() if was_ruined else held, fill)
            wait_for(held)
        # With no array there, only its launches show that host code used a GPU.
        watching: Any = contextlib.nullcontext([])
        if job.lists_kernels or not held:
            watching = numba_target.watching_launches()
        with self.timed(inputs, kwargs), watching as seen, watching_tf32() as has_tf32_dot:
            returned, failure = self.attempt(job.kernel.launch, inputs, kwargs)
            current = driver.device_in_use()
            fault = None if was_ruined else wait_for({*held, current})

        # A context that was ruined before is no fault of this kernel's, if it needs one at all.
        if was_ruined and (held or any(seen) or (failure and "CUDA" in failure.message)):
            raise was_ruined
        if current is not None and seen:
            held.add(current)
        elif not held and any(kind.has_used_device() for kind in KINDS):
            held.add(driver.current_device())
        ran_on = f"on the GPU ({driver.name_of_device(min(held))})" if held else "on the CPU"
        outcome = Outcome("cuda" if held else "cpu", ran_on, faulted=fault is not None)
        outcome.kernels = {launch.full_name for launch in seen if launch}
        outcome.switches = TRITON_DOT if has_tf32_dot() else ()
        if fault is not None:
            outcome.findings.append(device_fault(fault))
        elif failure is not None:
            outcome.findings.append(failure)
        else:
            outcome.outputs = {}
        return outcome, returned
