"""Run a kernel, or the launches of host code, on the emulator."""

import contextlib
from typing import Any

import numpy as np

from refcheck import emulator
from refcheck.backends.base import LocalBackend, Outcome
from refcheck.backends.poison import SECOND, FillPatterns, poison_allocators
from refcheck.backends.redzones import Buffer
from refcheck.gpu.numba_target import Launch
from refcheck.kernels.base import Inputs, Pausable

_UNFINISHED = ("compile", "launch", "crash", "timeout")


class _TimedSession(emulator.Session):
    """Compiles for each launch with the clock stopped."""

    def __init__(self, clock: Pausable) -> None:
        super().__init__()
        self._clock = clock

    def launch(self, launch: Launch, args: Inputs) -> None:
        self._clock.pause()
        # The launch meets the same error, and makes a finding of it.
        with contextlib.suppress(Exception):
            from refcheck.emulator.arguments import LaunchArguments
            from refcheck.emulator.compiler.program import program_for

            program_for(launch.dispatcher, LaunchArguments(launch.dispatcher, args).types)
        self._clock.resume()
        super().launch(launch, args)


class EmulatorBackend(LocalBackend):
    is_emulated = True
    _has_run = False

    def execute(self, buffers: dict[int, Buffer], fill: FillPatterns) -> tuple[Outcome, Any]:
        job = self.job
        session = emulator.Session() if self.clock is None else _TimedSession(self.clock)
        session.is_repeat, session.is_reordered, self._has_run = self._has_run, fill == SECOND, True
        for number, buffer in buffers.items():
            written = job.arguments.arrays[number].has_values
            session.track(job.names[number], job.view(number, buffer).numpy(), written=written)
        inputs, kwargs = self.bind(buffers)
        with job.kernel.emulated(session) as launch, self.timed(inputs, kwargs):
            poison_allocators(job.result_sizes, set(), fill)
            returned, failure = self.attempt(launch, inputs, kwargs)
        tracked = bool(session.launches) or not job.kernel.has_host_code
        findings = [*session.findings, *filter(None, [failure])]
        outcome = Outcome(
            "cpu",
            "on the emulator" if tracked else "on the CPU",
            outputs=None if any(finding.kind in _UNFINISHED for finding in findings) else {},
            findings=findings,
            warnings=list(session.warnings),
            tracked=tracked,
            kernels=session.kernels,
            is_deterministic=not (job.kernel.has_host_code or session.depends_on_order),
            depends_on_order=session.depends_on_order,
        )
        return outcome, returned


def warm_up() -> None:
    """Load Numba's front end and compile the runtime, which every kernel would wait for."""
    with emulator.Session().hosting():
        from numba import cuda

        cuda.jit(lambda x: None)[1, 1](np.zeros(1))
