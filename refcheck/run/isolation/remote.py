"""A runner whose runs happen in a worker process."""

import contextlib
import os
import signal
from dataclasses import replace
from typing import Any

from refcheck.errors import UsageError
from refcheck.findings import Finding
from refcheck.memory.patterns import Fill
from refcheck.run.failures import source_file
from refcheck.run.isolation.parcels import pack_arguments, unpack
from refcheck.run.isolation.pickling import dumps
from refcheck.run.isolation.process import Worker, WorkerLost, return_worker, take_worker
from refcheck.run.isolation.surroundings import Surroundings
from refcheck.run.job import Job
from refcheck.run.outcome import Outcome
from refcheck.run.target import choose_target

_MEMORY_FAULTS = (-signal.SIGSEGV, -signal.SIGBUS) if os.name == "posix" else ()


def _death(exit_code: int) -> str:
    if exit_code >= 0:
        return f"the kernel ended its process, with exit code {exit_code}"
    description = signal.strsignal(-exit_code)
    with contextlib.suppress(ValueError):
        description = f"{signal.Signals(-exit_code).name} ({description})"
    cause = ", as when the machine runs out of memory" if exit_code == -signal.SIGKILL else ""
    return f"the kernel's process died of {description}{cause}"


class RemoteRunner:
    """Use it in a `with` block, which hands the worker on to the next check."""

    def __init__(self, job: Job, timeout: float | None) -> None:
        self._job, self._timeout = job, timeout
        self._worker: Worker | None = None
        self._message: tuple[Any, ...] | None = None

    def __enter__(self) -> "RemoteRunner":
        return self

    def __exit__(self, kind: Any, *rest: object) -> None:
        if self._worker is not None and kind is not None:
            self._worker.kill()
        elif self._worker is not None:
            return_worker(self._worker)

    def run(self, fill: Fill) -> Outcome:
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
        outcome, parcels = content
        for key, parcel in parcels.items():
            (outcome.outputs[key],) = unpack(parcel, to_host=True)
        if outcome.faulted:
            # Its CUDA context is ruined.
            worker.kill()
            self._worker = None
        return outcome

    def _load_message(self, by_value: bool) -> tuple[Any, ...]:
        job: Any = self._job
        content = dumps(replace(job, arguments=pack_arguments(job.arguments)), by_value=by_value)
        return Surroundings.of_this_process(), content, self._timeout is not None

    def _load(self, message: tuple[Any, ...]) -> Worker:
        """Raises UsageError if the kernel cannot be loaded."""
        while True:
            worker = take_worker()
            try:
                kind, content = worker.ask("load", *message, timeout=self._timeout)
            except WorkerLost as lost:
                # An earlier kernel may have damaged a worker that has been used before.
                if worker.is_fresh:
                    raise UsageError(f"the worker ended with code {lost.exit_code}") from None
                continue
            if kind == "done":
                return worker
            return_worker(worker)
            raise content if kind == "raised" else UsageError(content[0])

    def _loaded_worker(self) -> Worker:
        if self._message is not None:
            return self._load(self._message)
        errors = []
        for by_value in (True, False):
            try:
                self._message = self._load_message(by_value)
                return self._load(self._message)
            except MemoryError:
                raise
            except Exception as error:
                errors.append(error)
        raise UsageError(
            f"the kernel or an input cannot be sent to a worker process ({errors[0]}), which "
            "isolate, timeout and guard pages need; create such things inside the kernel"
        ) from errors[0]

    def _outcome_of(self, lost: WorkerLost) -> Outcome:
        job = self._job
        file = source_file(job.kernel)
        line = next((line for name, line in lost.frames if name == file), None)
        if lost.exit_code is None:
            finding = Finding("timeout", f"the kernel did not finish within {self._timeout:g} s")
        else:
            finding = Finding("crash", _death(lost.exit_code))
        devices = choose_target(job.kernel, job.arguments, job.device).devices
        on_gpu = any(device is not None for device in devices)
        return Outcome(
            "cuda" if on_gpu else "cpu",
            "on the GPU" if on_gpu else "on the CPU",
            findings=[replace(finding, file=file, line=line) if line else finding],
            faulted=lost.exit_code in _MEMORY_FAULTS,
        )
