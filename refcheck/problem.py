"""The options of a check, and the reference's work, done once for any number of kernels."""

import difflib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, NoReturn, TypeVar, get_args
from warnings import warn

from typing_extensions import TypedDict

from refcheck.arrays.torch_modules import (
    module_of,
    unequal_parameters,
    with_held_module,
    with_own_module,
)
from refcheck.backends.base import Job
from refcheck.backends.redzones import InvalidRegion
from refcheck.backward import Expect
from refcheck.check import check_on_both, check_on_one
from refcheck.errors import UsageError, ValidationError, WeakCheckWarning
from refcheck.gpu import driver
from refcheck.gpu.recycling import recycling
from refcheck.harness import announce
from refcheck.kernels import adapt
from refcheck.kernels.base import Kernel
from refcheck.plan.arguments import Arguments
from refcheck.plan.expectation import (
    ExpectedOutput,
    Strategies,
    expect,
    expected_outputs,
    require_strategies,
)
from refcheck.plan.gradients import Gradients, split_strategies
from refcheck.report.data import Report
from refcheck.timing.benchmarking import Benchmarking
from refcheck.timing.rescaling import Rescaler
from refcheck.timing.result import Benchmark
from refcheck.timing.rounds import BenchmarkOptions, refuse_options

DeviceChoice = Literal["auto", "cuda", "cpu", "both"]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Options(TypedDict, total=False):
    kwargs: Mapping[str, Any] | None
    strategy: Strategies
    guard: InvalidRegion | None
    device: DeviceChoice
    widen: bool
    to_numpy: bool
    isolate: bool
    timeout: float | None
    runs: int
    gradients: bool | None


@dataclass(frozen=True)
class Settings:
    kwargs: Mapping[str, Any] | None = None
    strategy: Strategies = None
    guard: InvalidRegion = field(default_factory=InvalidRegion)
    device: DeviceChoice = "auto"
    widen: bool = True
    to_numpy: bool = False
    isolate: bool = False
    timeout: float | None = None
    runs: int = 2
    gradients: bool | None = None


def with_options(function: _Function) -> _Function:
    """Spell `**options` out in the function's signature, for help() and for completion."""
    signature = inspect.signature(function)
    keyword = inspect.Parameter.KEYWORD_ONLY
    defaults = vars(Settings()) | {"guard": None}
    options = [inspect.Parameter(name, keyword, default=value) for name, value in defaults.items()]
    parameters = [*list(signature.parameters.values())[:-1], *options]
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    return function


def _unknown(name: str) -> UsageError:
    known = list(Options.__annotations__)
    if name in ("rtol", "atol", "equal_nan"):
        remedy = f"give strategy=refcheck.Pointwise({name}=...)"
    elif near := difflib.get_close_matches(name, known, 1):
        remedy = f"did you mean {near[0]}?"
    else:
        remedy = f"the options are {', '.join(known)}; the kernel's own go in kwargs={{...}}"
    return UsageError(f"{name} is not an option; {remedy}")


def settings_from(options: Mapping[str, Any]) -> Settings:
    for name in options:
        if name not in Options.__annotations__:
            raise _unknown(name)
    settings = Settings(**{name: value for name, value in options.items() if value is not None})
    require_strategies(settings.strategy)
    if not isinstance(settings.guard, InvalidRegion):
        raise UsageError(
            f"guard={settings.guard!r} must be an InvalidRegion, such as InvalidRegion('off')"
        )
    if settings.device not in get_args(DeviceChoice):
        choices = ", ".join(map(repr, get_args(DeviceChoice)))
        raise UsageError(f"device={settings.device!r} must be one of {choices}")
    if settings.device in ("cuda", "both"):
        driver.require_gpu(f"device={settings.device!r}")
    timeout = settings.timeout
    if timeout is not None and not (isinstance(timeout, Real) and timeout > 0):
        raise UsageError(f"timeout={timeout!r} must be a number of seconds, more than 0")
    if not isinstance(settings.runs, Integral) or settings.runs < 1:
        raise UsageError(f"runs={settings.runs!r} must be a whole number, 1 or more")
    if not isinstance(settings.gradients, bool | None):
        raise UsageError(
            f"gradients={settings.gradients!r} must be True or False; to choose inputs, leave it "
            "out and set their requires_grad"
        )
    return settings


def require_pass(report: Report) -> Report:
    """For a function that the user called: its caller's line is the one that a warning shows."""
    __tracebackhide__ = True
    if not report:
        raise ValidationError(report)
    for weakness in report._weaknesses:
        warn(f"{report.kernel} passed, but {weakness}", WeakCheckWarning, stacklevel=3)
    return report


def _pose(reference: Any, settings: Settings, arguments: Arguments) -> Expect:
    return Problem(reference, arguments, settings)._expected


class Problem:
    """What `prepare` returns. It holds its own copies of the inputs and the expected results."""

    def __init__(self, reference: Any, arguments: Arguments, settings: Settings) -> None:
        reference = with_held_module(reference) if settings.gradients else reference
        self._reference, self._arguments, self._settings = reference, arguments, settings
        self._expectation = expect(
            settings.strategy,
            reference,
            arguments,
            widen=settings.widen,
            as_numpy=settings.to_numpy,
        )
        self._gradients = Gradients(
            reference,
            arguments,
            self._expectation,
            settings.gradients,
            widen=settings.widen,
            as_numpy=settings.to_numpy,
        )
        pose = partial(_pose, reference, settings) if callable(reference) else None
        self._rescaler = Rescaler(self._gradients.arguments, pose)

    def check(self, kernel: Any) -> Report:
        """Run a kernel on fresh buffers, and return the report whatever it does."""
        return self._check(self._adapted(kernel))

    def validate(self, kernel: Any) -> Report:
        """`check`, raising ValidationError on a failure."""
        __tracebackhide__ = True
        return require_pass(self.check(kernel))

    def benchmark(
        self,
        kernel: Any,
        *,
        baseline: Any = None,
        baseline_name: str | None = None,
        bytes: float | None = None,
        flops: float | None = None,
        runs: int | None = None,
        warmups: int | None = None,
        cold: bool = True,
        rescale: bool = True,
        **unknown: NoReturn,
    ) -> Benchmark:
        """Validate a kernel, time it, and validate it again on rescaled inputs.

        A wrong kernel raises ValidationError, and a right one that ran on the emulator
        UnsupportedError: neither gets a time.

        Args:
            baseline: A peer, whose runs alternate with the kernel's. It takes the kernel's
                arguments, or those without `out` and `scratch`.
            baseline_name: What to call it.
            bytes: What one call must read and write, for the rate and the share of a copy's.
            flops: The floating-point operations of one call.
            runs: How many to time. By default 5 to 100, as fit in half a second.
            warmups: Untimed runs before those. By default 1 to 10, as fit in a tenth of a second.
            cold: Flush the GPU's L2 cache before each run.
            rescale: False for a kernel that is right only for inputs of the given scale.
                A cached answer then goes unnoticed, and the result warns of that.
        """
        __tracebackhide__ = True
        refuse_options(unknown)
        request = BenchmarkOptions(
            baseline, baseline_name, bytes, flops, runs, warmups, cold, rescale
        )
        adapted = self._adapted(kernel)
        report = require_pass(self._check(adapted))
        job = self._job(adapted).through(report._graphed)
        with driver.explaining_errors():
            return Benchmarking(job, report, self._expected(job), self._rescaler, request).run()

    def _adapted(self, kernel: object) -> Kernel:
        adapted = adapt(kernel)
        adapted.require_fit(self._arguments)
        return adapted

    def _check(self, kernel: Kernel) -> Report:
        job, runs = self._job(kernel), self._settings.runs
        # A mistaken strategy is refused before the kernel runs.
        self._expected(job)
        with driver.explaining_errors(), recycling():
            check = check_on_both if self._settings.device == "both" else check_on_one
            report = check(job, self._expected, runs)
        kinds = {finding.kind for finding in report.findings}
        # After a crash, weights on a GPU may not be readable.
        if "mismatch" in kinds and "crash" not in kinds:
            report = replace(report, warnings=(*report.warnings, *self._other_problems(kernel)))
        not_checked = (*self._gradients.not_checked(kernel.given), *report.not_checked)
        return announce(replace(report, not_checked=not_checked))

    def _job(self, kernel: Kernel) -> Job:
        settings, arguments = self._settings, self._gradients.arguments
        if arguments.backward:
            paths = list(self._expectation.values)
            outputs = self._results(kernel.argument_names(arguments), None)
            marked = {paths[e.position]: e.key for e in outputs if isinstance(e.key, int)}
            given = with_held_module(kernel.given) if settings.gradients else kernel.given
            arguments = self._gradients.arguments_for(given, marked)
            if module_of(given) is not None:
                # Its parameters are pointed at guarded memory, and collect gradients.
                kernel = adapt(with_own_module(given))
        return Job(
            kernel,
            arguments,
            kernel.argument_names(arguments),
            settings.guard,
            "cuda" if settings.device == "both" else settings.device,
            self._result_sizes(),
            settings.isolate,
            settings.timeout,
        )

    def _results(self, names: list[str], strategies: Strategies) -> list[ExpectedOutput]:
        return expected_outputs(self._expectation, self._arguments, strategies, names)

    def _expected(self, job: Job) -> list[ExpectedOutput]:
        forward, backward = self._settings.strategy, None
        if self._gradients.arguments.backward:
            forward, backward = split_strategies(forward, len(self._expectation.values))
        gradients = self._gradients.expected(job.arguments, job.names, backward)
        return [*self._results(job.names, forward), *gradients]

    def _other_problems(self, kernel: Kernel) -> Iterator[str]:
        """The ways in which the reference may have been given another problem than the kernel."""
        arguments = self._arguments
        names = [name for name, value in arguments.kwargs.items() if arguments.is_given(value)]
        if names and self._expectation.source:
            yield (
                f"kwargs go to the kernel alone, so the reference did not get {', '.join(names)}; "
                "if that changes the result, bind it to the reference with functools.partial"
            )
        if names := unequal_parameters(*map(with_held_module, (kernel.given, self._reference))):
            yield (
                f"the kernel's {names[0]} has other values than the reference's; copy the weights "
                "with kernel.load_state_dict(reference.state_dict())"
            )

    def _result_sizes(self) -> list[int]:
        if self._arguments.outputs:
            return []
        # The result's type is not known yet. It is likely an input's, or the expected one.
        widths = {4, *(array.view.dtype.itemsize for array in self._arguments.arrays)}
        return sorted(
            view.size * width
            for view in self._expectation.values.values()
            for width in {*widths, view.dtype.itemsize}
            if view.size
        )
