"""Choose the runner for a job."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from refcheck import emulator
from refcheck.cuda_target import launch_of
from refcheck.memory.guard import InvalidRegion, paged_sides
from refcheck.run.job import Job
from refcheck.run.local import LocalRunner
from refcheck.run.outcome import Runner
from refcheck.run.paged import PagedRunner
from refcheck.run.target import choose_target


@contextlib.contextmanager
def runner_for(job: Job, *, isolate: bool, timeout: float | None) -> Iterator[Runner]:
    on_emulator = choose_target(job.kernel, job.arguments, job.device).on_emulator
    if on_emulator and launch_of(job.kernel) and paged_sides(job.guard):
        # The emulator checks every index itself, and pages would add nothing.
        job = replace(job, guard=InvalidRegion())
    if not (isolate or timeout or paged_sides(job.guard)):
        yield LocalRunner(job)
        return

    from refcheck.run.isolation.remote import RemoteRunner

    if on_emulator and emulator.is_hosting():
        job = replace(job, device="cpu")
    with RemoteRunner(job, timeout) as remote:
        yield PagedRunner(remote, job) if paged_sides(job.guard) else remote
