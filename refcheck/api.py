"""The entry points: check a kernel, compare arrays, or run any code on the emulator."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from typing_extensions import Unpack

from refcheck import emulator, harness
from refcheck.arrays.reading import is_plain, label, leaves, looks_like_array, values_of
from refcheck.backends import can_leave_gpu
from refcheck.errors import UsageError, ValidationError
from refcheck.gpu import driver
from refcheck.gpu.recycling import recycling
from refcheck.judge import judge_values, unmatched
from refcheck.kernels import adapt
from refcheck.kernels.base import Kernel
from refcheck.plan.arguments import Arguments, plan_arguments
from refcheck.plan.expectation import Strategies, require_strategies, strategy_for_each
from refcheck.problem import Options, Problem, Settings, require_pass, settings_from, with_options
from refcheck.report.data import Report
from refcheck.report.records import Device
from refcheck.strategies.pair import Pair
from refcheck.strategies.rules import Pointwise, default_for


def _with_default_device(
    settings: Settings, kernel: Kernel | None, arguments: Arguments
) -> Settings:
    """Apply the test runner's choice to a call that leaves the device open."""
    runner = harness.current()
    if settings.device != "auto" or emulator.is_hosting():
        return settings
    if runner.gpu_required_by and (
        runner.device != "auto" or (kernel and kernel.takes_device_arrays)
    ):
        driver.require_gpu(runner.gpu_required_by)
    if runner.device == "cpu" and not can_leave_gpu(kernel, arguments):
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
    with driver.explaining_errors(), recycling():
        arguments = plan_arguments(inputs, settings.kwargs)
        # Before the reference, which may be slow, or fail for the same mistake less clearly.
        adapted = adapt(kernel)
        adapted.require_fit(arguments)
        settings = _with_default_device(settings, adapted, arguments)
        return Problem(reference, arguments, settings)._check(adapted)


@with_options
def validate(
    kernel: Any, reference: Any, inputs: Sequence[Any], **options: Unpack[Options]
) -> Report:
    """Run a kernel on guarded copies of its inputs, and compare its outputs with a reference's.

    Returns the report on a pass, and raises ValidationError on a failure. A mistake in the call
    raises UsageError. A pass that shows little issues a WeakCheckWarning.

    Args:
        kernel: A configured CUDA C++ or Numba kernel, `k[grid, block]`, or any callable.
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
        gradients: By default, those of the tensors that require one are checked against the
            reference's own. True checks those of every floating input and of a module's trainable
            parameters, and False none.
    """
    __tracebackhide__ = True
    return require_pass(check(kernel, reference, inputs, **options))


def _like(other: Any, value: Any) -> Any:
    """A tuple of numbers is several outputs, unless it stands against one array."""
    is_one = isinstance(value, tuple) and is_plain(value)
    return list(value) if is_one and (looks_like_array(other) or isinstance(other, list)) else value


def _number(tolerance: Any) -> Any:
    """A tolerance that was computed from an array is often an array with no axes."""
    if tolerance is None:
        return 0
    return tolerance.item() if getattr(tolerance, "shape", None) == () else tolerance


def _compare(actual: Any, expected: Any, strategy: Strategies, equal_nan: bool) -> Report:
    require_strategies(strategy)
    actuals, expecteds = leaves(_like(expected, actual)), leaves(_like(actual, expected))
    for name, found in (("actual", actuals), ("expected", expecteds)):
        if not found:
            raise UsageError(f"{name} holds no array, so there is nothing to compare")
    findings = unmatched("actual", actuals, expecteds)
    strategies = strategy_for_each(strategy, [path[-1] if path else None for path in expecteds])
    outputs, warnings, device = [], [], None
    for (path, wanted), chosen in zip(expecteds.items(), strategies, strict=True):
        if path not in actuals:
            continue
        name, got = label("actual", path), actuals[path]
        pair = Pair(values_of(got, name), values_of(wanted, label("expected", path), expected=True))
        if chosen is None:
            chosen = default_for(pair.dtype)
            chosen = replace(chosen, equal_nan=True) if equal_nan else chosen
        # Python's numbers have no type of their own: 0 is as good as 0.0.
        any_kind = not (looks_like_array(got) and looks_like_array(wanted))
        judged = judge_values(name, pair, chosen, any_kind=any_kind)
        outputs.append(judged.output)
        findings += judged.findings
        warnings += judged.warnings
        for view in (pair.expected_view, pair.actual_view):
            device = device if view.device is None else view.device
    ran_on = "on the CPU" if device is None else f"on the GPU ({driver.name_of_device(device)})"
    where: Device = "cpu" if device is None else "cuda"
    return harness.announce(
        Report(tuple(findings), tuple(warnings), tuple(outputs), where, ran_on=ran_on)
    )


def compare(actual: Any, expected: Any, strategy: Strategies = None) -> Report:
    """Compare two arrays, or tuples, lists or dicts of them, where they live.

    Shapes must be equal. The default is PyTorch's tolerance for the type of `actual`, and
    integers are exact.
    """
    with driver.explaining_errors():
        return _compare(actual, expected, strategy, equal_nan=False)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
) -> Report:
    """`compare`, raising ValidationError on a failure. Of rtol and atol, one left out is 0."""
    __tracebackhide__ = True
    strategy = None
    if rtol is not None or atol is not None:
        strategy = Pointwise(rtol=_number(rtol), atol=_number(atol), equal_nan=equal_nan)
    with driver.explaining_errors():
        report = _compare(actual, expected, strategy, equal_nan)
    if not report:
        raise ValidationError(report)
    return report


def _raise_findings(session: emulator.Session) -> None:
    __tracebackhide__ = True
    # Cleared, so that code which catches the error can go on to its next launch.
    findings, session.findings = tuple(session.findings), []
    raise ValidationError(Report(findings, (), (), "cpu", "the kernel", "on the emulator"))


@contextlib.contextmanager
def simulate() -> Iterator[None]:
    """Inside the block, CUDA C++, Triton and Numba kernels and their host calls are emulated.

    A launch with a fault, such as a race, raises ValidationError. The emulator's warnings are
    issued when the block ends.
    """
    session = emulator.Session(_raise_findings)
    try:
        with session.hosting():
            yield
    finally:
        if on_coverage := harness.current().on_coverage:
            on_coverage(session.coverage)
        for message in session.warnings:
            warnings.warn(message, RuntimeWarning, stacklevel=3)
