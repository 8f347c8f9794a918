"""Run a kernel in this process."""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from refcheck import emulator
from refcheck.arrays.libraries import lacked_gradients
from refcheck.arrays.reading import NUMBA, NUMPY, label, leaves, values_of
from refcheck.arrays.view import View
from refcheck.cuda_target import is_missing_driver_error, launch_of, watching_launches
from refcheck.dtypes import bits_type
from refcheck.errors import UnsupportedError, UsageError
from refcheck.findings import Finding
from refcheck.gpu import driver
from refcheck.memory.buffers import Buffer, Placement
from refcheck.memory.damage import find_damage
from refcheck.memory.patterns import Fill
from refcheck.memory.recycled import poison_recycled
from refcheck.plan.expectation import private_copy
from refcheck.plan.names import require_fit
from refcheck.precision import TRITON_DOT, Switch, framework_switches
from refcheck.run.failures import device_fault, raised
from refcheck.run.job import Job
from refcheck.run.outcome import Outcome
from refcheck.run.target import choose_target, takes_device_arrays
from refcheck.triton_kernels import triton_function, watching_tf32

_ON_EMULATOR = "on the emulator"


class LocalRunner:
    """`clock` is entered for as long as the kernel itself is at work."""

    def __init__(
        self, job: Job, clock: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        self._job, self._clock = job, clock
        self._launch = launch_of(job.kernel)
        self._on_emulator, self._devices = choose_target(job.kernel, job.arguments, job.device)
        self._placement = Placement(job.arguments, self._devices, job.guard)
        # Tensors come detached, unless the kernel turns out to use autograd.
        self._with_gradients = False

    def run(self, fill: Fill) -> Outcome:
        job = self._job
        buffers = self._placement.fresh(fill)
        if self._on_emulator:
            outcome, returned = self._call_on_emulator(buffers, fill)
        else:
            outcome, returned = self._call_natively(buffers, fill)
        if outcome.outputs is None:
            if self._with_gradients or not any(
                lacked_gradients(f.message) for f in outcome.findings
            ):
                return outcome
            self._with_gradients = True
            return self.run(fill)
        found = {(finding.kind, finding.argument) for finding in outcome.findings}
        damage = find_damage(self._placement, buffers, job.names)
        outcome.findings += [f for f in damage if (f.kind, f.argument) not in found]
        if job.arguments.outputs:
            views = {n: view for buffer in buffers for n, view in buffer.members.items()}
            outcome.outputs.update({n: views[n] for n in job.arguments.outputs})
        else:
            for path, leaf in _returned(returned).items():
                outcome.outputs[path] = private_copy(values_of(leaf, label("result", path)))
        return outcome

    def _switches(self) -> tuple[Switch, ...]:
        job = self._job
        if takes_device_arrays(job.kernel) or triton_function(job.kernel):
            return ()
        places = {(a.library.name, a.view.device is not None) for a in job.arguments.arrays}
        return tuple(switch for place in sorted(places) for switch in framework_switches(*place))

    def _views(self, buffers: list[Buffer]) -> dict[int, tuple[View, View]]:
        """Each array as the kernel sees it, and the memory around it."""
        views = {}
        for buffer in buffers:
            for number, view in buffer.members.items():
                as_bits = self._job.arguments.arrays[number].as_bits
                seen = view.as_type(bits_type(view.dtype)) if as_bits else view
                views[number] = seen, buffer.memory
        return views

    def _wrapped(self, buffers: list[Buffer]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        job, views = self._job, self._views(buffers)

        def wrap(number: int) -> Any:
            library = job.arguments.arrays[number].library
            if takes_device_arrays(job.kernel):
                library = NUMPY if self._launch and self._on_emulator else NUMBA
            array = library.wrap(*views[number])
            needs_gradient = self._with_gradients and job.arguments.arrays[number].requires_grad
            return array.requires_grad_() if needs_gradient else array

        return job.arguments.filled(wrap)

    def _call_on_emulator(self, buffers: list[Buffer], fill: Fill) -> tuple[Outcome, Any]:
        job, session = self._job, emulator.Session()
        for number, (view, _) in self._views(buffers).items():
            written = job.arguments.arrays[number].has_values
            session.track(job.names[number], view.numpy(), written=written)
        inputs, kwargs = self._wrapped(buffers)
        returned = failure = None
        if self._launch is None:
            with session.hosting(), self._clock():
                poison_recycled(job.result_sizes, set(), fill)
                returned, failure = _attempt(job, inputs, kwargs)
        elif not self._launch.is_skipped:
            with self._clock():
                session.launch(self._launch, inputs)
        tracked = bool(self._launch or session.launches)
        outcome = Outcome("cpu", _ON_EMULATOR if tracked else "on the CPU", tracked=tracked)
        outcome.kernels = session.kernels
        outcome.switches = self._switches()
        outcome.is_deterministic = self._launch is not None
        outcome.findings, outcome.warnings = list(session.findings), list(session.warnings)
        if failure is not None:
            outcome.findings.append(failure.finding)
        if not any(f.kind in ("compile", "launch", "crash", "timeout") for f in outcome.findings):
            outcome.outputs = {}
        return outcome, returned

    def _call_natively(self, buffers: list[Buffer], fill: Fill) -> tuple[Outcome, Any]:
        job = self._job
        inputs, kwargs = self._wrapped(buffers)
        held = {device for device in self._devices if device is not None}
        was_ruined = _wait_for(held | {driver.device_in_use()})
        if job.result_sizes:
            poison_recycled(job.result_sizes, set() if was_ruined else held, fill)
            _wait_for({*held})
        had_target = "numba.cuda" in sys.modules
        with self._clock(), watching_launches() as launches, watching_tf32() as tf32_dots:
            returned, failure = _attempt(job, inputs, kwargs)
            current = driver.device_in_use()
            fault = None if was_ruined else _wait_for(held | {current})

        # A context that was ruined before is no fault of this kernel's, if it needs one at all.
        if was_ruined and (held or launches or (failure and "CUDA" in failure.finding.message)):
            raise was_ruined
        if failure and failure.lacked_driver and not had_target and not held:
            # The wrapper imports Numba's CUDA target itself, so only now can that be hosted.
            self._on_emulator = True
            return self._call_on_emulator(buffers, fill)

        if current is not None and (launches or (not had_target and "numba.cuda" in sys.modules)):
            held.add(current)
        ran_on = f"on the GPU ({driver.name_of_device(min(held))})" if held else "on the CPU"
        outcome = Outcome("cuda" if held else "cpu", ran_on, faulted=fault is not None)
        outcome.kernels = {launch.full_name for launch in launches if launch}
        outcome.switches = (*self._switches(), *(TRITON_DOT if tf32_dots() else ()))
        if fault is not None:
            outcome.findings.append(device_fault(fault))
        elif failure is not None:
            outcome.findings.append(failure.finding)
        else:
            outcome.outputs = {}
        return outcome, returned


def _wait_for(devices: set[int | None]) -> driver.DriverError | None:
    try:
        for device in devices:
            if device is not None:
                driver.context(device).synchronize()
    except driver.DriverError as fault:
        return fault
    return None


class _Failure(NamedTuple):
    """Not the exception itself, whose traceback would keep every buffer alive."""

    finding: Finding
    lacked_driver: bool


def _attempt(
    job: Job, inputs: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, _Failure | None]:
    try:
        return job.kernel(*inputs, **kwargs), None
    except UnsupportedError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, TypeError):
            # A decorator may add arguments, so what it wraps is asked only after a failure.
            require_fit(inspect.unwrap(job.kernel), job.arguments)
        return None, _Failure(raised(error, job.kernel), is_missing_driver_error(error))


def _returned(result: Any) -> dict[Any, Any]:
    found = leaves(result)
    if not found:
        raise UsageError(
            "the kernel returned nothing and inputs mark no output; "
            "mark what it writes with refcheck.out(shape, dtype) or refcheck.inout(array)"
        )
    return found
