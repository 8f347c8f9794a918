"""Run a kernel against a reference."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from typing_extensions import Unpack

from refcheck import emulator, harness
from refcheck.gpu import driver
from refcheck.options import Options, Settings, settings_from, with_options
from refcheck.plan.arguments import Arguments, plan_arguments
from refcheck.problem import Problem, require_pass, require_runnable
from refcheck.report.data import Report
from refcheck.run.target import can_move_to_host, takes_device_arrays


def _with_default_device(settings: Settings, kernel: Any, arguments: Arguments) -> Settings:
    """Apply the test runner's choice to a call that leaves the device open."""
    runner = harness.current()
    if settings.device != "auto" or emulator.is_hosting():
        return settings
    if runner.gpu_required_by and (runner.device != "auto" or takes_device_arrays(kernel)):
        driver.require_gpu(runner.gpu_required_by)
    if runner.device == "cpu" and not can_move_to_host(kernel, arguments):
        return settings
    return replace(settings, device=runner.device)


@with_options
def prepare(reference: Any, inputs: Sequence[Any], **options: Unpack[Options]) -> Problem:
    """Do the reference's work once, for many kernels. The options are those of `validate`."""
    settings = settings_from(options)
    with driver.explaining_errors():
        arguments = plan_arguments(inputs, settings.kwargs)
        return Problem(reference, arguments, _with_default_device(settings, None, arguments))


@with_options
def check(kernel: Any, reference: Any, inputs: Sequence[Any], **options: Unpack[Options]) -> Report:
    """`validate`, returning the report whatever the kernel does."""
    settings = settings_from(options)
    with driver.explaining_errors():
        arguments = plan_arguments(inputs, settings.kwargs)
        # Before the reference, which may be slow, or fail for the same mistake less clearly.
        require_runnable(kernel, arguments)
        settings = _with_default_device(settings, kernel, arguments)
        return Problem(reference, arguments, settings).check(kernel)


@with_options
def validate(
    kernel: Any, reference: Any, inputs: Sequence[Any], **options: Unpack[Options]
) -> Report:
    """Run a kernel on guarded copies of its inputs, and compare its outputs with a reference's.

    Returns the report on a pass, and raises ValidationError on a failure. A mistake in the call
    raises UsageError. A pass that shows little issues a WeakCheckWarning.

    Args:
        kernel: A configured Numba kernel, `k[grid, block]` or `k.forall(n)`, or any callable.
        reference: Takes the inputs that are not `out` or `scratch`, and returns a value for each
            `out` and `inout`, or else what the kernel returns. Arrays are a stored result.
        inputs: The kernel's arguments. Arrays are read-only unless marked with `out`, `inout`
            or `scratch`.
        kwargs: Keyword arguments for the kernel alone.
        strategy: What counts as close: one strategy, or one for each output. The default is
            `Auto()`, which allows each element the error that rounding can explain.
        guard: An `InvalidRegion`. The default checks bands around each array.
        device: "cuda", "cpu" for the emulator, "both" for values on the GPU and races and
            bounds on the emulator, or "auto", the default: a GPU if there is one.
        widen: Give the reference its floating arrays in 64 bits. True by default.
        to_numpy: Give the reference NumPy arrays, whatever the inputs are.
        isolate: Run the kernel in a worker process, where a crash is only a finding.
        timeout: Seconds that one run may take, without compiling. It implies `isolate`.
        runs: How often the kernel runs, 2 by default. The first run is the one judged; the
            others, with other poison, must agree with it.
    """
    __tracebackhide__ = True
    return require_pass(check(kernel, reference, inputs, **options))
