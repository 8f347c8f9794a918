"""One kernel on one set of buffers, run again and again."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from refcheck import emulator
from refcheck.arrays.reading import JAX, TORCH, leaves, library_of, map_leaves, resolved
from refcheck.arrays.view import View
from refcheck.backends import choose_backend
from refcheck.backends.base import Job, why_not_on_gpu
from refcheck.backends.cuda import device_fault, wait_for
from refcheck.backends.passes import Passes
from refcheck.backends.poison import FIRST
from refcheck.backends.redzones import Placement, find_corruption
from refcheck.errors import UnsupportedError
from refcheck.findings import Finding
from refcheck.gpu import driver
from refcheck.gpu.numba_target import NumbaLaunch, watching_launches
from refcheck.kernels import needs_gpu
from refcheck.plan.arguments import Arguments
from refcheck.timing import timers
from refcheck.timing.clocks import CallClock, Reading
from refcheck.timing.rescaling import Change, scale
from refcheck.timing.timers import Synchronizer


class RunFailed(Exception):
    def __init__(self, stage: "Stage", finding: Finding) -> None:
        super().__init__(finding.message)
        self.stage, self.finding = stage, finding


class EmulatorHasNoTime(UnsupportedError):
    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "it runs on the emulator, whose time says nothing of a kernel's speed; "
            f"timing needs a GPU, and {why_not_on_gpu()}"
        )


class _NoLaunches(emulator.Session):
    def launch(self, launch: NumbaLaunch, args: tuple[Any, ...]) -> None:
        raise EmulatorHasNoTime

    def run_ptx(self, launch: object, text: str = "") -> NoReturn:
        raise EmulatorHasNoTime


class Stage:
    """Call `prime` first. The kernel gets the same array objects in every run."""

    def __init__(self, job: Job) -> None:
        self.job = job
        choice = choose_backend(job)
        self._is_hosted, devices = choice.is_emulated, choice.devices
        if self._is_hosted and job.kernel.takes_device_arrays:
            raise EmulatorHasNoTime
        self._given = self._loaded = Placement(job.arguments, devices, job.guard)
        self._buffers = self._given.fresh(FIRST)
        self.views = {n: view for buffer in self._buffers for n, view in buffer.members.items()}
        self._buffer_of = {n: buffer for buffer in self._buffers for n in buffer.members}
        self._arrays: dict[int, Any] = {}
        self._with_gradients = False
        self._gpus = {device for device in devices if device is not None}
        self.has_device_arrays = bool(self._gpus)
        self.synchronizer = Synchronizer()
        self.timer = timers.timer_for(min(self._gpus, default=None))
        # The arguments that are handed over: for a baseline, perhaps not all.
        self.passed = job.arguments
        # Of the last run.
        self._passes: Passes | None = None

    def placement_of(self, arguments: Arguments) -> Placement:
        """Other values for the same arrays, on their devices."""
        own = self.job.arguments
        if all(
            new.view is old.view for new, old in zip(arguments.arrays, own.arrays, strict=False)
        ):
            return self._given
        # A module's parameters come last, and stay as they are.
        arguments = replace(own, arrays=[*arguments.arrays, *own.arrays[len(arguments.arrays) :]])
        return Placement(arguments, self._given.devices, self.job.guard)

    def load(self, inputs: Placement | Change | None = None) -> None:
        """Write the inputs, as given or otherwise, and poison all else."""
        self._loaded = inputs if isinstance(inputs, Placement) else self._given
        for number, view in self.views.items():
            if isinstance(inputs, Change) and number in inputs.numbers:
                scale(view, self._given.originals[number], inputs.factor)
            else:
                self._loaded.reset(number, view, FIRST)

    def poison_free_memory(self) -> None:
        """What a kernel allocates for its result may hold an earlier one."""
        if self.job.result_sizes:
            held = self._gpus if self.has_device_arrays else set()
            self.job.poison_allocators(
                [*self.job.result_sizes, *self.job.gradient_sizes], held, FIRST
            )

    def corruption(self) -> list[Finding]:
        """Of the redzones, in any run so far; of the inputs, in the last, which had a placement."""
        findings = find_corruption(self._loaded, self._buffers, self.job.names)
        return self._passes.excused(findings)[0] if self._passes else findings

    def gradients(self) -> dict[str, View]:
        """Copies of those of the last run."""
        return self._passes.gradients()[0] if self._passes else {}

    def prime(self) -> Any:
        """An untimed run on the inputs as given. It shows where the kernel works."""
        self.load()
        try:
            with watching_launches() as launches:
                result, _ = self.run(self.timer.wall_clock())
        except RunFailed as failure:
            if self._with_gradients or not self.job.wants_gradients(failure.__cause__):
                raise
            self._with_gradients = True
            self._arrays.clear()
            return self.prime()
        current = driver.device_in_use()
        if current is not None and launches:
            self._gpus.add(current)
        for leaf in leaves(result).values():
            if library := library_of(leaf):
                device = library.view(resolved(leaf), "the result").device
                self._gpus.update(() if device is None else (device,))
        self.timer = timers.timer_for(min(self._gpus, default=None))
        self._wait()
        return result

    def run(self, clock: CallClock, *, cold: bool = False) -> tuple[Any, Reading]:
        """On what `load` wrote."""
        inputs, kwargs = self.passed.filled(self._array)
        kernel = self.job.kernel
        passes = self._passes = self.job.passes(self._buffer_of)
        if passes is None:
            return self._measure(partial(kernel.given, *inputs, **kwargs), clock, cold)
        forward = partial(passes.forward, kernel.launch, inputs, kwargs)
        result, reading = self._measure(forward, clock, cold)
        # The backward pass may write over what the forward pass returned.
        result = map_leaves(lambda _, y: y.detach().clone() if TORCH.owns(y) else y, result)
        if passes.can_go_back:
            reading = reading.with_backward(self._measure(passes.backward, clock, cold)[1])
        return result, reading

    def _measure(
        self, call: Callable[[], Any], clock: CallClock, cold: bool
    ) -> tuple[Any, Reading]:
        call = self.synchronizer.synchronized(call)
        with _NoLaunches().hosting() if self._is_hosted else contextlib.nullcontext():
            if cold:
                self.timer.flush_cache()
            try:
                result, reading = clock.measure(partial(self._attempt, call))
            except driver.DriverError:
                self._wait()
                raise
        self.synchronizer.note(result)
        return result, reading

    def _attempt(self, call: Any) -> Any:
        try:
            return call()
        except UnsupportedError:
            raise
        except (Exception, SystemExit) as error:
            if needs_gpu(error) and (self._is_hosted or driver.why_no_gpu()):
                raise EmulatorHasNoTime from None
            raise RunFailed(self, self.job.kernel.finding_for(error)) from error

    def _wait(self) -> None:
        if fault := wait_for(self._gpus):
            raise RunFailed(self, device_fault(fault))

    def _array(self, number: int) -> Any:
        if number in self._arrays:
            return self._arrays[number]
        array = self.job.array(number, self._buffer_of[number], self._with_gradients)
        # JAX's array is a copy, and a tensor would sum the gradients of all runs: neither is kept.
        if JAX.owns(array):
            return array.block_until_ready()
        if not getattr(array, "requires_grad", False):
            self._arrays[number] = array
        return array
