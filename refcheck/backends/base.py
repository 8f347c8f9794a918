"""What a backend is given and gives back, and what those that run in this process share."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from refcheck import emulator
from refcheck.arrays.reading import Path, label, leaves, values_of
from refcheck.arrays.view import View
from refcheck.backends.poison import FillPatterns
from refcheck.backends.redzones import Buffer, InvalidRegion, Placement, find_corruption
from refcheck.coverage import Coverage
from refcheck.dtypes import bits_type
from refcheck.errors import NoGpuError, UnsupportedError
from refcheck.findings import Cause, Finding
from refcheck.gpu import driver, numba_target
from refcheck.kernels import KINDS, needs_gpu
from refcheck.kernels.base import Inputs, Kernel, Keywords, Pausable, gist_of, modules_of
from refcheck.plan.arguments import Arguments
from refcheck.plan.expectation import private_copy
from refcheck.precision import Switch


@dataclass(frozen=True, eq=False)
class Job:
    kernel: Kernel
    arguments: Arguments
    # One for each array.
    names: list[str]
    guard: InvalidRegion
    # "auto", "cuda" or "cpu".
    device: str
    # The bytes that a result which the kernel allocates itself may take.
    result_sizes: list[int]
    isolate: bool = False
    timeout: float | None = None
    # Whether `Outcome.kernels` is wanted from a GPU too.
    lists_kernels: bool = False

    def array(self, number: int, buffer: Buffer, with_gradients: bool) -> Any:
        """An argument in its buffer, as the kernel gets it."""
        argument = self.arguments.arrays[number]
        array = self.kernel.wrap(argument, self.view(number, buffer), buffer.memory)
        return array.requires_grad_() if with_gradients and argument.requires_grad else array

    def view(self, number: int, buffer: Buffer) -> View:
        view = buffer.members[number]
        as_bits = self.arguments.arrays[number].as_bits
        return view.as_type(bits_type(view.dtype)) if as_bits else view

    def wants_gradients(self, error: BaseException | None) -> bool:
        """Whether autograd itself raised this, on inputs that were detached for the kernel."""
        if error is None or not any(array.requires_grad for array in self.arguments.arrays):
            return False
        return modules_of(error)[-1].startswith("torch.autograd")


@dataclass(eq=False)
class Outcome:
    """The raw results of one run."""

    device: Literal["cuda", "cpu"]
    # Completes "it ran ...".
    ran_on: str
    # A marked output goes by its argument's number, a returned one by its place in the result.
    # None if the kernel did not finish.
    outputs: dict[int | Path, View] | None = None
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Whether the emulator followed the accesses of the kernels.
    tracked: bool = False
    # How many configurations the emulator has for an autotuned kernel, and those of this run.
    configurations: int = 1
    configured: tuple[str, ...] = ()
    # The full names of the Numba kernels that were launched.
    kernels: set[str] = field(default_factory=set)
    # The lower precisions that the caller chose for the libraries that the kernel may have used.
    switches: tuple[Switch, ...] = ()
    # Whether a repeat can show nothing that this run did not.
    is_deterministic: bool = False
    # Whether the emulator ran atomics, which a repeat under the second poison runs in another
    # order.
    depends_on_order: bool = False
    # Whether it ended in a fault of the processor or the GPU. That is then the last finding.
    faulted: bool = False
    coverage: Coverage = field(default_factory=dict)
    causes: list[Cause] = field(default_factory=list)


class Backend(Protocol):
    def run(self, fill: FillPatterns) -> Outcome:
        """Run the job's kernel once, on fresh buffers that hold these patterns."""


def has_gpu() -> bool:
    """Whether `device="auto"` runs a kernel on a GPU."""
    numba_target.finish_loading()
    return not emulator.is_hosting() and driver.why_no_gpu() is None


def why_not_on_gpu() -> str:
    return driver.why_no_gpu() or "device='cpu' or simulate() keeps the kernel from this one"


class Attempt(NamedTuple):
    returned: Any
    # Not the exception itself, whose traceback would keep every buffer alive.
    failure: Finding | None = None


class _WantsGradients(Exception):
    pass


class LocalBackend:
    """Runs in this process. A subclass says how, in `execute`.

    `devices` has a GPU's ordinal, or None for the host, for each array. A `clock` comes paused.
    """

    is_emulated = False

    def __init__(self, job: Job, devices: list[int | None], clock: Pausable | None = None) -> None:
        self.job, self.clock = job, clock
        self.placement = Placement(job.arguments, devices, job.guard)
        # Tensors come detached, unless the kernel turns out to use autograd.
        self._with_gradients = False

    def execute(self, buffers: dict[int, Buffer], fill: FillPatterns) -> tuple[Outcome, Any]:
        """The outcome, whose `outputs` are empty if the kernel finished; and what it returned."""
        raise NotImplementedError

    def run(self, fill: FillPatterns) -> Outcome:
        job, fresh = self.job, self.placement.fresh(fill)
        buffers = {number: buffer for buffer in fresh for number in buffer.members}
        try:
            outcome, returned = self.execute(buffers, fill)
        except _WantsGradients:
            self._with_gradients = True
            return self.run(fill)
        outcome.switches = (*job.kernel.switches(job.arguments), *outcome.switches)
        if outcome.outputs is None:
            return outcome
        found = {(finding.kind, finding.argument) for finding in outcome.findings}
        corruption = find_corruption(self.placement, fresh, job.names)
        outcome.findings += [f for f in corruption if (f.kind, f.argument) not in found]
        if job.arguments.outputs:
            outcome.outputs.update({n: buffers[n].members[n] for n in job.arguments.outputs})
            return outcome
        for path, leaf in leaves(returned).items():
            name = label("result", path)
            try:
                outcome.outputs[path] = private_copy(values_of(leaf, name))
            except UnsupportedError:
                raise
            except (ValueError, TypeError) as error:
                outcome.findings.append(Finding("dtype", f"the kernel's {error}", name))
        return outcome

    def bind(self, buffers: dict[int, Buffer]) -> tuple[Inputs, Keywords]:
        job = self.job
        return job.arguments.filled(lambda n: job.array(n, buffers[n], self._with_gradients))

    @contextlib.contextmanager
    def timed(self, inputs: Inputs, kwargs: Keywords) -> Iterator[None]:
        """Compile, then run the clock for the block, less what host code compiles in it."""
        if self.clock is None:
            yield
            return
        # The emulator compiles a Numba kernel its own way, at the launch.
        if self.job.kernel.has_host_code or not self.is_emulated:
            with contextlib.suppress(Exception):
                self.job.kernel.compile(inputs, kwargs)
        with contextlib.ExitStack() as stack:
            for kind in KINDS:
                stack.enter_context(kind.pausing_compiles(self.clock))
            self.clock.resume()
            stack.callback(self.clock.pause)
            yield

    def attempt(
        self, launch: Callable[[Inputs, Keywords], Any], inputs: Inputs, kwargs: Keywords
    ) -> Attempt:
        kernel = self.job.kernel
        try:
            return Attempt(launch(inputs, kwargs))
        except UnsupportedError:
            raise
        except (Exception, SystemExit) as error:
            if self.is_emulated and not kernel.has_host_code:
                # The emulator reports a kernel's faults as findings, so this is not one.
                raise
            if needs_gpu(error) and (self.is_emulated or not has_gpu()):
                raise NoGpuError(
                    f"{kernel.name} makes a call that the emulator does not serve "
                    f"({gist_of(error)}), so it needs a GPU, but {why_not_on_gpu()}"
                ) from error
            if not self._with_gradients and self.job.wants_gradients(error):
                raise _WantsGradients from None
            if isinstance(error, TypeError):
                kernel.require_inner_fit(self.job.arguments)
            return Attempt(None, kernel.finding_for(error))


class BackendChoice(NamedTuple):
    """Where a job runs, and where each of its arrays goes."""

    backend: type[LocalBackend]
    devices: list[int | None]

    @property
    def is_emulated(self) -> bool:
        return self.backend.is_emulated
