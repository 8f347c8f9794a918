"""Run a kernel, or the launches of host code, on the emulator."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from refcheck import emulator
from refcheck.arrays.reading import TORCH, label, leaves
from refcheck.arrays.view import Array
from refcheck.backends.base import LocalBackend, Outcome, OutputKey
from refcheck.backends.poison import SECOND, FillPatterns
from refcheck.backends.redzones import Buffer
from refcheck.emulator import streams
from refcheck.findings import Cause
from refcheck.gpu.numba_target import NumbaLaunch
from refcheck.kernels.base import Inputs, Pausable
from refcheck.kernels.callable import Launcher
from refcheck.kernels.gpu_code import named_by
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

    def run_ptx(self, launch: Any, text: str = "") -> Any:
        from refcheck.emulator.engine.library import optimised_runtime

        with self.compiling():
            optimised_runtime()
        return super().run_ptx(launch, text)

    def _prepared(self, launch: NumbaLaunch, args: Inputs) -> Any:
        with self.compiling():
            return super()._prepared(launch, args)


def _unwritten(
    returned: Mapping[Any, Any], session: emulator.Session
) -> Iterator[tuple[OutputKey, Array]]:
    for path, leaf in returned.items():
        if TORCH.owns(leaf):
            from refcheck.emulator.pytorch.storages import unwritten_in

            if (blank := unwritten_in(leaf, session.memory)) is not None:
                yield path, blank


def _memory_of(returned: Any) -> Iterator[tuple[str, np.ndarray]]:
    for path, leaf in leaves(returned).items():
        if (array := emulator.host_array_of(leaf)) is not None:
            yield label("result", path), array
        elif TORCH.owns(leaf):
            from refcheck.emulator.pytorch import storages

            if storages.storage_of(leaf) is not None:
                yield label("result", path), storages.view_of(leaf)


def _handed_over(values: Iterable[Any]) -> Iterator[streams.Stream | streams.StreamEvent]:
    """The streams and events that the caller gives, and so can wait for."""
    for value in values:
        if isinstance(value, list | tuple | dict):
            yield from _handed_over(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, partial):
            yield from _handed_over([value.func, value.args, value.keywords])
        elif isinstance(value, Launcher):
            yield from _handed_over([value.function])
        elif isinstance(value, FunctionType) and value.__name__ == "<lambda>":
            # Like a partial, it is the caller's way to bind an argument.
            yield from filter(None, map(streams.waitable, named_by(value)))
        elif waitable := streams.waitable(value):
            yield waitable


class EmulatorBackend(LocalBackend):
    is_emulated = True
    _has_run = _keeps_state = False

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
        own_stream = streams.current_stream()
        with job.kernel.emulated(session) as launch:
            if self._keeps_state:
                # Each run has a new process, so this shows what one call leaves for the next.
                with session.restoring_arguments():
                    self.attempt(launch, inputs, kwargs)
            with self.timed(inputs, kwargs):
                job.poison_allocators(job.result_sizes, set(), fill)
                returned, failure = self.attempt(launch, inputs, kwargs)
            if session.order.has_non_blocking_streams and not (failure or session.findings):
                waits = own_stream, streams.current_stream(), streams.DEFAULT_STREAM
                given = _handed_over([job.kernel.given, inputs, kwargs])
                session.note_return((*waits, *given), dict(_memory_of(returned)))
            self._keeps_state |= session.keeps_state and not job.kernel.has_host_code
        tracked = bool(session.launches) or not job.kernel.has_host_code
        findings = list(session.findings)
        # A crash in an extension is both noted and raised.
        if failure and failure not in findings:
            findings.append(failure)
        has_finished = not (session.was_abandoned or any(f.kind in _UNFINISHED for f in findings))
        # Host code may have read an input itself, or copied it.
        unread = session.unread(may_be_all=not job.kernel.has_host_code) if has_finished else ()
        may_vary = job.kernel.has_host_code or session.depends_on_order
        gradients = self._run.passes.returned() if self._run and self._run.passes else {}
        outcome = Outcome(
            "cpu",
            "on the emulator" if tracked else "on the CPU",
            outputs={} if has_finished else None,
            findings=findings,
            warnings=list(session.warnings),
            unwritten=dict(_unwritten({**leaves(returned), **gradients}, session)),
            tracked=tracked,
            configurations=session.triton.choices,
            configured=tuple(session.triton.chosen),
            kernels=session.kernels,
            switches=TRITON_DOT if session.triton.has_tf32_dot else (),
            is_deterministic=not (may_vary or self._keeps_state),
            depends_on_order=session.depends_on_order,
            coverage=session.coverage,
            causes=[*session.causes, *(Cause("unread", text, name) for name, text in unread)],
        )
        return outcome, returned


def warm_up() -> None:
    """Load Numba's front end and compile the runtime, which every kernel would wait for."""
    from refcheck.emulator.engine.library import optimised_runtime

    optimised_runtime()
    with emulator.Session().hosting():
        from numba import cuda

        cuda.jit(lambda x: None)[1, 1](np.zeros(1))
