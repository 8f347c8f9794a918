"""What a backend is given and gives back, and what those that run in this process share."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

from refcheck import emulator
from refcheck.arrays.reading import TORCH, Path, label, leaves, values_of
from refcheck.arrays.view import Array, View
from refcheck.backends.allocators import poison_allocators, sizes_for_torch
from refcheck.backends.passes import Launch, Passes, dye, in_pass, refuses_graphs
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
from refcheck.plan.expectation import OutputKey, private_copy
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
    # Whether PyTorch's tensors go to the backend's device, as Numba's arrays do.
    moves_tensors: bool = False
    # Whether it repeats a job that has passed, with another backward pass.
    is_variant: bool = False

    @property
    def gradient_sizes(self) -> list[int]:
        """The bytes of each gradient, which the kernel allocates too."""
        wanted = self.arguments.backward.wanted if self.arguments.backward else ()
        views = [self.arguments.arrays[number].view for number in wanted]
        return sorted(view.size * view.dtype.itemsize for view in views if view.size)

    def poison_allocators(self, sizes: list[int], gpus: set[int], fill: FillPatterns) -> None:
        """With all arrays on a GPU, no right values have been on the host."""
        is_all_there = gpus and all(a.view.device is not None for a in self.arguments.arrays)
        is_torch = bool(is_all_there) and all(a.library is TORCH for a in self.arguments.arrays)
        poison_allocators(
            sizes_for_torch(sizes) if is_torch else sizes,
            gpus if is_all_there else {*gpus, None},
            fill,
            is_repeat=is_torch and self.is_variant,
        )

    def array(self, number: int, buffer: Buffer, with_gradients: bool) -> Any:
        """An argument in its buffer, as the kernel gets it."""
        argument = self.arguments.arrays[number]
        array = self.kernel.wrap(argument, self.view(number, buffer), buffer.memory)
        is_leaf = with_gradients and argument.requires_grad and argument.role == "in"
        return array.requires_grad_() if is_leaf else array

    def through(self, graphed: Collection[Path]) -> "Job":
        """With a backward pass from these outputs alone, or with none."""
        if (backward := self.arguments.backward) is None:
            return self
        incoming = {path: number for path, number in backward.incoming.items() if path in graphed}
        backward = replace(backward, incoming=incoming) if incoming else None
        return replace(self, arguments=replace(self.arguments, backward=backward))

    def passes(self, buffers: Mapping[int, Buffer]) -> Passes | None:
        """None if there is no backward pass to run."""
        if self.arguments.backward is None or self.kernel.takes_device_arrays:
            return None
        views = {number: buffer.members[number] for number, buffer in buffers.items()}
        return Passes(
            self.kernel,
            self.arguments,
            self.names,
            lambda n: self.array(n, buffers[n], False),
            views,
        )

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
    # None if the kernel did not finish.
    outputs: dict[OutputKey, View] | None = None
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Whether the emulator followed the accesses of the kernels.
    tracked: bool = False
    # Of each returned tensor that started empty, the elements that nothing wrote.
    unwritten: dict[OutputKey, Array] = field(default_factory=dict)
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
    # The outputs through which a backward pass can run, by their place in the reference's result.
    graphed: tuple[Path, ...] = ()
    # Whether that pass consists of PyTorch's own steps alone.
    is_built_in: bool = False
    # The gradients that it gave nothing for; `outputs` has zeros for them.
    missing: list[str] = field(default_factory=list)
    # The inputs and incoming gradients whose memory it took for a gradient.
    reused: tuple[str, ...] = ()
    # What it raised to decline an incoming gradient that is not contiguous.
    refusal: str | None = None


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


class _RefusesGraphs(Exception):
    pass


_Inspection = tuple[dict[OutputKey, View], list[Finding]]


@dataclass(eq=False)
class _Run:
    """The state of one run, which may have two passes."""

    fill: FillPatterns
    fresh: list[Buffer]
    buffers: dict[int, Buffer]
    passes: Passes | None
    # The outputs and the findings of the forward pass, once the backward pass has begun.
    forward: _Inspection | None = None


def _new(findings: list[Finding], known: list[Finding]) -> list[Finding]:
    found = {(finding.kind, finding.argument) for finding in known}
    return [f for f in findings if (f.kind, f.argument) not in found]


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
        # Whether it turned out to refuse tensors that require gradients.
        self._refuses_graphs = False
        self._run: _Run | None = None

    def execute(self, buffers: dict[int, Buffer], fill: FillPatterns) -> tuple[Outcome, Any]:
        """The outcome, whose `outputs` are empty if the kernel finished; and what it returned."""
        raise NotImplementedError

    def run(self, fill: FillPatterns) -> Outcome:
        job, fresh = self.job, self.placement.fresh(fill)
        buffers = {number: buffer for buffer in fresh for number in buffer.members}
        passes = None if self._refuses_graphs else job.passes(buffers)
        run = self._run = _Run(fill, fresh, buffers, passes)
        try:
            outcome, returned = self.execute(buffers, fill)
        except _WantsGradients:
            self._with_gradients = True
            return self.run(fill)
        except _RefusesGraphs:
            self._refuses_graphs = True
            return self.run(fill)
        finally:
            self._run = None
        outcome.switches = (*job.kernel.switches(job.arguments), *outcome.switches)
        outcome.graphed = passes.graphed if passes else ()
        if passes and run.forward:
            self._add_backward(outcome, run, passes, *run.forward)
            return outcome
        if outcome.outputs is not None:
            outcome.outputs, found = self._inspect(run, returned)
            outcome.findings += _new(found, outcome.findings)
        if passes and (outcome.graphed or outcome.outputs is None):
            outcome.findings = in_pass("forward", outcome.findings)
        return outcome

    def _inspect(self, run: _Run, returned: Any) -> _Inspection:
        """The outputs of a forward pass that has finished, and the corruption that it left."""
        job = self.job
        findings = find_corruption(self.placement, run.fresh, job.names)
        outputs: dict[OutputKey, View] = {
            n: run.buffers[n].members[n] for n in job.arguments.outputs
        }
        for path, leaf in () if outputs else leaves(returned).items():
            name = label("result", path)
            try:
                outputs[path] = private_copy(values_of(leaf, name))
            except UnsupportedError:
                raise
            except (ValueError, TypeError) as error:
                findings.append(Finding("dtype", f"the kernel's {error}", name))
        return outputs, findings

    def _kept(self, run: _Run, returned: Any, gpus: set[int]) -> _Inspection:
        """That of a forward pass, before a backward pass may write over a marked output."""
        for device in gpus:
            driver.context(device).synchronize()
        outputs, findings = self._inspect(run, returned)
        outputs.update({n: private_copy(outputs[n]) for n in self.job.arguments.outputs})
        return outputs, findings

    def _both_passes(
        self, run: _Run, passes: Passes, launch: Launch, inputs: Inputs, kwargs: Keywords
    ) -> Any:
        returned = passes.forward(launch, inputs, kwargs)
        session = emulator.hosting_session() if self.is_emulated else None
        # After a fault, what the forward pass saved means nothing.
        if not passes.can_go_back or (session and session.findings):
            return returned
        gpus = {device for device in self.placement.devices if device is not None}
        if self.clock:
            self.clock.pause()
        try:
            forward = ({}, []) if passes.repeats_forward else self._kept(run, returned, gpus)
            if not gpus:
                # The copies above have stirred malloc. A GPU's caches are as the run found them.
                self.job.poison_allocators(self.job.gradient_sizes, gpus, run.fill)
        finally:
            if self.clock:
                self.clock.resume()
        run.forward = forward
        if session and run.fill.dyed:
            session.after_launch = partial(dye, run.fill.dyed)
        passes.backward()
        return returned

    def _add_backward(
        self,
        outcome: Outcome,
        run: _Run,
        passes: Passes,
        outputs: dict[OutputKey, View],
        earlier: list[Finding],
    ) -> None:
        later = outcome.findings
        misfits: list[Finding] = []
        if outcome.outputs is not None:
            corruption = find_corruption(self.placement, run.fresh, self.job.names)
            later += _new(corruption, [*earlier, *later])
            gradients, outcome.missing = passes.gradients()
            outputs.update(gradients.items())
            misfits, warnings = passes.misfits()
            outcome.warnings += [*warnings, *passes.overwritten(outputs)]
        findings = [*in_pass("forward", earlier), *in_pass("backward", later), *misfits]
        outcome.findings, reused = passes.excused(findings)
        outcome.warnings += reused.values()
        outcome.reused, outcome.refusal = tuple(reused), passes.refusal
        outcome.is_built_in = passes.is_built_in
        # After a fault, the GPU's copy of the outputs cannot be read.
        outcome.outputs = None if outcome.faulted else outputs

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
        kernel, run = self.job.kernel, self._run
        if run and run.passes:
            launch = partial(self._both_passes, run, run.passes, launch)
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
            is_backward = bool(run and run.forward)
            if run and run.passes and not is_backward and refuses_graphs(error):
                raise _RefusesGraphs from None
            if not (self._with_gradients or is_backward) and self.job.wants_gradients(error):
                raise _WantsGradients from None
            if isinstance(error, TypeError) and not is_backward:
                kernel.require_inner_fit(self.job.arguments)
            return Attempt(None, kernel.finding_for(error))


class BackendChoice(NamedTuple):
    """Where a job runs, and where each of its arrays goes."""

    backend: type[LocalBackend]
    devices: list[int | None]

    @property
    def is_emulated(self) -> bool:
        return self.backend.is_emulated
