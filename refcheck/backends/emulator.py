"""Run a kernel, or the launches of host code, on the emulator."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from refcheck import emulator
from refcheck.arrays.reading import TORCH, leaves
from refcheck.arrays.view import Array
from refcheck.backends.base import LocalBackend, Outcome, OutputKey
from refcheck.backends.poison import SECOND, FillPatterns, poison_allocators
from refcheck.backends.redzones import Buffer
from refcheck.findings import Cause
from refcheck.gpu.numba_target import Launch
from refcheck.kernels.base import Inputs, Pausable
from refcheck.precision import TRITON_DOT

_UNFINISHED = ("compile", "launch", "crash", "timeout")


@contextlib.contextmanager
def _paused(clock: Pausable) -> Iterator[None]:
    clock.pause()
    try:
        yield
    finally:
        clock.resume()


class _TimedSession(emulator.Session):
    """Compiles for each launch with the clock stopped."""

    def __init__(self, clock: Pausable) -> None:
        super().__init__()
        self.compiling = partial(_paused, clock)

    def _prepared(self, launch: Launch, args: Inputs) -> Any:
        with self.compiling():
            return super()._prepared(launch, args)


def _unwritten(returned: Any, session: emulator.Session) -> Iterator[tuple[OutputKey, Array]]:
    for path, leaf in leaves(returned).items():
        if TORCH.owns(leaf):
            from refcheck.emulator.pytorch.storages import unwritten_in

            if (blank := unwritten_in(leaf, session.memory)) is not None:
                yield path, blank


class EmulatorBackend(LocalBackend):
    is_emulated = True
    _has_run = False

    def execute(self, buffers: dict[int, Buffer], fill: FillPatterns) -> tuple[Outcome, Any]:
        job = self.job
        session = emulator.Session() if self.clock is None else _TimedSession(self.clock)
        session.is_repeat, self._has_run = self._has_run, True
        session.is_reordered = fill._replace(configuration=0) == SECOND
        session.has_second_poison = fill.poison < 0
        session.triton.choice = fill.configuration
        for number, buffer in buffers.items():
            written = job.arguments.arrays[number].has_values
            session.track(job.names[number], job.view(number, buffer).numpy(), written=written)
        for number in buffers.keys() - set(job.arguments.outputs):
            if job.arguments.arrays[number].has_values:
                session.watch_reads(job.names[number], job.view(number, buffers[number]).numpy())
        inputs, kwargs = self.bind(buffers)
        with job.kernel.emulated(session) as launch, self.timed(inputs, kwargs):
            poison_allocators(job.result_sizes, set(), fill)
            returned, failure = self.attempt(launch, inputs, kwargs)
        tracked = bool(session.launches) or not job.kernel.has_host_code
        findings = list(session.findings)
        # A crash in an extension is both noted and raised.
        if failure and failure not in findings:
            findings.append(failure)
        has_finished = not (session.was_abandoned or any(f.kind in _UNFINISHED for f in findings))
        # Host code may have read an input itself, or copied it.
        unread = session.unread(may_be_all=not job.kernel.has_host_code) if has_finished else ()
        outcome = Outcome(
            "cpu",
            "on the emulator" if tracked else "on the CPU",
            outputs={} if has_finished else None,
            findings=findings,
            warnings=list(session.warnings),
            unwritten=dict(_unwritten(returned, session)),
            tracked=tracked,
            configurations=session.triton.choices,
            configured=tuple(session.triton.chosen),
            kernels=session.kernels,
            switches=TRITON_DOT if session.triton.has_tf32_dot else (),
            is_deterministic=not (job.kernel.has_host_code or session.depends_on_order),
            depends_on_order=session.depends_on_order,
            coverage=session.coverage,
            causes=[*session.causes, *(Cause("unread", text, name) for name, text in unread)],
        )
        return outcome, returned


def warm_up() -> None:
    """Load Numba's front end and compile the runtime, which every kernel would wait for."""
    with emulator.Session().hosting():
        from numba import cuda

        cuda.jit(lambda x: None)[1, 1](np.zeros(1))
