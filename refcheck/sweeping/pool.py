"""Run work on any `concurrent.futures.Executor`, and hand back the results in order."""

import contextlib
import itertools
import pickle
import threading
import time
import uuid
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, wait
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Generic, Protocol, Self, TypeVar

from refcheck.backends.worker.pickling import dumps
from refcheck.backends.worker.process import WorkerLost, return_worker, take_worker
from refcheck.cores import available_cores
from refcheck.errors import UnsupportedError, UsageError
from refcheck.gpu.numba_target import allowing_small_grids

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_In = TypeVar("_In", contravariant=True)
_Out = TypeVar("_Out", covariant=True)
_TASKS_FOR_A_WORKER = 4
_POLL_SECONDS = 1.0
# Dask waits for ever when its last worker is gone. A nanny restarts one in seconds.
_PATIENCE_SECONDS = 60.0
_loading = threading.Lock()


class Runner(Protocol[_In, _Out]):
    def run(self, item: _In, /, *, isolate: bool, is_remote: bool) -> _Out:
        """`is_remote` says that the result will leave this process."""

    def lost(self, item: _In, reason: str, /) -> _Out:
        """What stands for the result of an item that no worker survives."""


@lru_cache(8)
def _unpickled(pickles: tuple[bytes, ...]) -> Runner:
    """A worker keeps the work, so that its kernels stay compiled from one task to the next."""
    errors = []
    for pickled in pickles:
        try:
            work: Runner = pickle.loads(pickled)
            return work
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}")
    raise UsageError(f"a worker cannot load build ({errors[0]}); install there what it imports")


class _Shipment:
    """The work, pickled only if the executor pickles its tasks, and then once."""

    def __init__(self, work: Runner | None, pickles: tuple[bytes, ...] = ()) -> None:
        self._work, self._arrived = work, pickles
        self.error: UsageError | None = None

    @cached_property
    def _pickles(self) -> tuple[bytes, ...]:
        found, errors = [], []
        for by_value in (True, False):
            try:
                found.append(dumps(self._work, by_value=by_value))
            except Exception as error:
                errors.append(error)
        if not found:
            self.error = UsageError(
                f"build, a choice or an option cannot be sent to a worker ({errors[0]}); create "
                "such things inside build"
            )
            raise self.error
        return tuple(dict.fromkeys(found))

    @property
    def has_left(self) -> bool:
        return "_pickles" in vars(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shipment, (None, self._arrived or self._pickles)

    def run(self, item: Any, isolate: bool) -> Any:
        with allowing_small_grids():
            with _loading:
                work = self._work or _unpickled(self._arrived)
            return work.run(item, isolate=isolate, is_remote=self._work is None)


@dataclass(frozen=True)
class _Task:
    shipment: _Shipment
    item: Any
    isolate: bool
    # Dask takes equal tasks for one, and would answer a repeat with the first one's fate.
    token: str


def run_case(task: _Task) -> Any:
    return task.shipment.run(task.item, task.isolate)


def _in_own_worker(task: _Task) -> Any:
    call = pickle.dumps((run_case, task))
    worker = take_worker()
    kind, content = worker.ask("call", call)
    return_worker(worker)
    if kind == "failed":
        raise RuntimeError(f"refcheck's worker failed:\n{content[1]}")
    if kind == "raised":
        raise content
    return content


def _is_death(error: BaseException) -> bool:
    return isinstance(error, BrokenExecutor | WorkerLost) or type(error).__name__ == "KilledWorker"


class Pool(Generic[_Item, _Result]):
    """With no executor, the work runs here.

    Once a worker has died of the work, kernels run isolated, where a crash is a finding. An
    executor that the death has broken gives way to a worker process of refcheck's own.
    `ahead` is the most tasks to have out at a time: by default, a few for each worker.
    """

    def __init__(
        self, executor: Executor | None, work: Runner[_Item, _Result], ahead: int = 0
    ) -> None:
        self._executor, self._work, self._ahead = executor, work, ahead
        self._shipment = _Shipment(work)
        self.has_lost_worker = self.is_broken = False
        # The tasks after the one whose result was given last.
        self._pending: deque[tuple[_Item, Future[_Result]]] = deque()
        self._dropped: list[Future[_Result]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        # A case that still runs on a thread would keep `numba.cuda` on the emulator.
        if kind is not KeyboardInterrupt:
            wait(self._dropped, _PATIENCE_SECONDS)

    def _dask_threads(self) -> int | None:
        client = getattr(self._executor, "_client", None)
        if client is None or not hasattr(client, "nthreads"):
            return None
        try:
            return int(sum(client.nthreads().values()))
        except Exception as error:
            raise UnsupportedError(f"the Dask scheduler does not answer: {error}") from error

    @cached_property
    def _window(self) -> int:
        workers = getattr(self._executor, "_max_workers", None) or self._dask_threads()
        return _TASKS_FOR_A_WORKER * int(workers or available_cores())

    def results(self, items: Iterable[_Item]) -> Generator[tuple[_Item, _Result], None, None]:
        """Each item with its result. Closing the generator cancels what was sent ahead."""
        if self._executor is None:
            yield from ((item, self._shipment.run(item, False)) for item in items)
            return
        waiting, pending = iter(items), self._pending
        try:
            while not self.is_broken:
                for item in itertools.islice(waiting, (self._ahead or self._window) - len(pending)):
                    pending.append((item, self._submit(item)))
                if not pending:
                    return
                item, future = pending.popleft()
                try:
                    result = self._result(future)
                except Exception as error:
                    if not _is_death(error):
                        raise
                    # Any of the tasks that were out may be to blame, so this one goes alone.
                    waiting = itertools.chain([later for later, _ in pending], waiting)
                    self._cancel()
                    self.has_lost_worker, self.is_broken = True, isinstance(error, BrokenExecutor)
                    result = self._run_alone(item)
                yield item, result
            yield from ((item, self._run_alone(item)) for item in waiting)
        finally:
            self._cancel()

    def results_ahead(self) -> list[tuple[_Item, _Result]]:
        """Those of the tasks that were sent ahead, once they have ended."""
        ended = []
        for item, future in self._pending:
            with contextlib.suppress(Exception):
                ended.append((item, self._result(future)))
        return ended

    def _cancel(self) -> None:
        while self._pending:
            future = self._pending.pop()[1]
            if not future.cancel() and not self._shipment.has_left:
                self._dropped = [future, *(other for other in self._dropped if not other.done())]

    def _task(self, item: _Item) -> _Task:
        return _Task(self._shipment, item, self.has_lost_worker, uuid.uuid4().hex)

    def _submit(self, item: _Item) -> Future[_Result]:
        assert self._executor is not None
        try:
            return self._executor.submit(run_case, self._task(item))
        except BrokenExecutor as error:
            failed: Future[_Result] = Future()
            failed.set_exception(error)
            return failed
        except Exception as error:
            refusal = UsageError(f"the executor takes no work ({error}); give one that is running")
            raise self._shipment.error or refusal from error

    def _result(self, future: Future[_Result]) -> _Result:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not future.done() and not wait([future], _POLL_SECONDS).done:
            if self._dask_threads() != 0:
                deadline = time.monotonic() + _PATIENCE_SECONDS
            elif time.monotonic() > deadline:
                raise UnsupportedError(
                    f"the Dask cluster has had no worker for {_PATIENCE_SECONDS:g} s; start one, "
                    "and if a kernel may have killed them, give isolate=True"
                )
        try:
            return future.result()
        except CancelledError as error:
            raise UnsupportedError(
                "the executor cancelled a case, as when it shuts down"
            ) from error

    def _run_alone(self, item: _Item) -> _Result:
        try:
            if self.is_broken:
                return _in_own_worker(self._task(item))
            return self._result(self._submit(item))
        except Exception as error:
            if not _is_death(error):
                raise
        reason = "the worker dies each time, even with the kernel in another process"
        return self._work.lost(item, reason)
