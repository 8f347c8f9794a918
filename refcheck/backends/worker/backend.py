"""A backend whose runs happen in a worker process."""

import contextlib
import os
import signal
from dataclasses import replace
from typing import Any, NamedTuple

from refcheck.backends.base import BackendChoice, Job, Outcome
from refcheck.backends.passes import in_pass
from refcheck.backends.poison import FillPatterns
from refcheck.backends.worker.pickling import dumps, fingerprint, pack_arguments, unpack
from refcheck.backends.worker.process import WorkerLost, WorkerProcess, return_worker, take_worker
from refcheck.backends.worker.state import ProcessState
from refcheck.errors import UnsupportedError, UsageError
from refcheck.findings import Finding

_MEMORY_FAULTS = (-signal.SIGSEGV, -signal.SIGBUS) if os.name == "posix" else ()
_AUTOGRAD_ENGINE = os.path.join("torch", "autograd", "graph.py")


def _death(exit_code: int) -> str:
    if exit_code >= 0:
        return f"the kernel ended its process, with exit code {exit_code}"
    description = signal.strsignal(-exit_code)
    with contextlib.suppress(ValueError):
        description = f"{signal.Signals(-exit_code).name} ({description})"
    cause = ", as when the machine runs out of memory" if exit_code == -signal.SIGKILL else ""
    return f"the kernel's process died of {description}{cause}"


class _Message(NamedTuple):
    # Equal for the checks that may share a worker.
    key: bytes
    state: ProcessState
    job: bytes


class WorkerBackend:
    """Use it in a `with` block, which keeps the worker for the kernel's next check."""

    def __init__(self, job: Job, choice: BackendChoice) -> None:
        self._job, self._choice, self._timeout = job, choice, job.timeout
        self._worker: WorkerProcess | None = None
        self._message: _Message | None = None

    def __enter__(self) -> "WorkerBackend":
        return self

    def __exit__(self, kind: Any, *rest: object) -> None:
        if self._worker is not None and kind is not None:
            self._worker.kill()
        elif self._worker is not None:
            return_worker(self._worker)

    def run(self, fill: FillPatterns) -> Outcome:
        worker = self._worker = self._worker or self._loaded_worker()
        try:
            kind, content = worker.ask("run", fill, timeout=self._timeout)
        except WorkerLost as lost:
            self._worker = None
            return self._outcome_of(lost)
        if kind == "raised":
            raise content
        if kind == "failed":
            raise RuntimeError(f"refcheck's worker failed:\n{content[1]}")
        outcome, arrays = content
        for key, serialized in arrays.items():
            (outcome.outputs[key],) = unpack(serialized, to_host=True)
        if outcome.faulted:
            # Its CUDA context is ruined.
            worker.kill()
            self._worker = None
        return outcome

    def _load_message(self, by_value: bool) -> _Message:
        job: Any = self._job
        state = ProcessState.of_this_process(by_value=by_value)
        key = fingerprint((job.kernel, state), by_value=by_value)
        packed = replace(job, arguments=pack_arguments(job.arguments))
        return _Message(key, state, dumps(packed, by_value=by_value))

    def _load(self, message: _Message) -> WorkerProcess:
        """Raises UsageError if the kernel cannot be loaded."""
        request = "load", message.state, message.job, self._choice
        while True:
            worker = take_worker(message.key, emulator=self._choice.is_emulated)
            try:
                kind, content = worker.ask(*request, timeout=self._timeout)
            except WorkerLost as lost:
                # An earlier run may have corrupted a worker that has been used before.
                if worker.is_fresh:
                    raise UsageError(f"the worker ended with code {lost.exit_code}") from None
                continue
            if kind == "done":
                return worker
            worker.kill()
            raise content if kind == "raised" else UsageError(content[0])

    def _loaded_worker(self) -> WorkerProcess:
        if self._message is not None:
            return self._load(self._message)
        errors = []
        for by_value in (True, False):
            try:
                self._message = self._load_message(by_value)
                return self._load(self._message)
            except (MemoryError, UnsupportedError):
                raise
            except Exception as error:
                errors.append(error)
        raise UsageError(
            f"the kernel or an input cannot be sent to a worker process ({errors[0]}), which "
            "isolate, timeout and guard pages need; create such things inside the kernel"
        ) from errors[0]

    def _outcome_of(self, lost: WorkerLost) -> Outcome:
        file, line = self._job.kernel.locate(lost.frames)
        if lost.exit_code is None:
            finding = Finding("timeout", f"the kernel did not finish within {self._timeout:g} s")
        else:
            finding = Finding("crash", _death(lost.exit_code))
        findings = [replace(finding, file=file, line=line) if line else finding]
        if self._job.arguments.backward and lost.frames:
            is_backward = any(file.endswith(_AUTOGRAD_ENGINE) for file, _ in lost.frames)
            findings = in_pass("backward" if is_backward else "forward", findings)
        on_gpu = any(device is not None for device in self._choice.devices)
        return Outcome(
            "cuda" if on_gpu else "cpu",
            "on the GPU" if on_gpu else "on the CPU",
            findings=findings,
            faulted=lost.exit_code in _MEMORY_FAULTS,
        )
