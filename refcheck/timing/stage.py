"""One kernel on one set of buffers, run again and again."""

import contextlib
import sys
from functools import partial
from typing import Any

from refcheck import emulator
from refcheck.arrays.libraries import lacked_gradients
from refcheck.arrays.reading import JAX, NUMBA, leaves, library_of, resolved
from refcheck.cuda_target import Launch, is_missing_driver_error, watching_launches
from refcheck.dtypes import bits_type
from refcheck.errors import UnsupportedError
from refcheck.findings import Finding
from refcheck.gpu import driver
from refcheck.memory.buffers import Placement
from refcheck.memory.damage import find_damage
from refcheck.memory.patterns import FIRST
from refcheck.memory.recycled import poison_recycled
from refcheck.plan.arguments import Arguments
from refcheck.run.failures import device_fault, raised
from refcheck.run.job import Job
from refcheck.run.target import choose_target, takes_device_arrays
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
            f"timing needs a GPU, and {why_on_emulator()}"
        )


def why_on_emulator() -> str:
    return driver.why_no_gpu() or "device='cpu' or simulate() keeps the kernel from this one"


class _NoLaunches(emulator.Session):
    def launch(self, launch: Launch, args: tuple[Any, ...]) -> None:
        raise EmulatorHasNoTime


class Stage:
    """Call `prime` first. The kernel gets the same array objects in every run."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._is_hosted, devices = choose_target(job.kernel, job.arguments, job.device)
        if self._is_hosted and takes_device_arrays(job.kernel):
            raise EmulatorHasNoTime
        self._given = self._loaded = Placement(job.arguments, devices, job.guard)
        self._buffers = self._given.fresh(FIRST)
        self.views = {n: view for buffer in self._buffers for n, view in buffer.members.items()}
        self._memory = {n: buffer.memory for buffer in self._buffers for n in buffer.members}
        self._arrays: dict[int, Any] = {}
        self._with_gradients = False
        self._gpus = {device for device in devices if device is not None}
        self.has_device_arrays = bool(self._gpus)
        self.synchronizer = Synchronizer()
        self.timer = timers.timer_for(min(self._gpus, default=None))
        # The arguments that are handed over: for a baseline, perhaps not all.
        self.passed = job.arguments

    def placement_of(self, arguments: Arguments) -> Placement:
        """Other values for the same arrays, on their devices."""
        if arguments is self.job.arguments:
            return self._given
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
            poison_recycled(self.job.result_sizes, held, FIRST)

    def damage(self) -> list[Finding]:
        """To the guards, in any run so far; to the inputs, in the last, which had a placement."""
        return find_damage(self._loaded, self._buffers, self.job.names)

    def prime(self) -> Any:
        """An untimed run on the inputs as given. It shows where the kernel works."""
        had_target = "numba.cuda" in sys.modules
        self.load()
        try:
            with watching_launches() as launches:
                result, _ = self.run(self.timer.wall_clock())
        except RunFailed as failure:
            if self._with_gradients or not lacked_gradients(failure.finding.message):
                raise
            self._with_gradients = True
            self._arrays.clear()
            return self.prime()
        current = driver.device_in_use()
        if current is not None and (launches or (not had_target and "numba.cuda" in sys.modules)):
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
        call = self.synchronizer.synchronized(partial(self.job.kernel, *inputs, **kwargs))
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
            if is_missing_driver_error(error):
                raise EmulatorHasNoTime from None
            raise RunFailed(self, raised(error, self.job.kernel)) from error

    def _wait(self) -> None:
        try:
            for gpu in self._gpus:
                driver.context(gpu).synchronize()
        except driver.DriverError as fault:
            raise RunFailed(self, device_fault(fault)) from None

    def _array(self, number: int) -> Any:
        if number in self._arrays:
            return self._arrays[number]
        argument, view = self.job.arguments.arrays[number], self.views[number]
        library = NUMBA if takes_device_arrays(self.job.kernel) else argument.library
        seen = view.as_type(bits_type(view.dtype)) if argument.as_bits else view
        array = library.wrap(seen, self._memory[number])
        # JAX's array is a copy, and a tensor would sum the gradients of all runs: neither is kept.
        if library is JAX:
            return array.block_until_ready()
        if self._with_gradients and argument.requires_grad:
            return array.requires_grad_()
        self._arrays[number] = array
        return array
