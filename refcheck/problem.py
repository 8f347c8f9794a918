"""A reference's work, done once, for any number of kernels."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn
from warnings import warn

from refcheck.arrays.reading import label
from refcheck.cuda_target import launch_of
from refcheck.errors import UsageError, ValidationError, WeakCheckWarning
from refcheck.gpu import driver
from refcheck.harness import announce
from refcheck.judge.both import joined
from refcheck.judge.choice import strategy_for_each
from refcheck.judge.structure import unmatched
from refcheck.judge.trial import Goal, Trial, for_run
from refcheck.memory.patterns import FIRST
from refcheck.options import Settings
from refcheck.plan.arguments import Arguments
from refcheck.plan.names import argument_names, kernel_name, require_fit
from refcheck.plan.sampling import expect_for
from refcheck.report.data import Report
from refcheck.run.choice import runner_for
from refcheck.run.job import Job
from refcheck.run.outcome import Outcome, Runner
from refcheck.run.target import can_move_to_host, require_kernel, require_launchable
from refcheck.timing.benchmarking import Benchmarking
from refcheck.timing.rescaling import GoalsFor, Rescaler
from refcheck.timing.result import Benchmark
from refcheck.timing.rounds import BenchmarkOptions, refuse_options


def require_runnable(kernel: Any, arguments: Arguments) -> None:
    require_kernel(kernel)
    if launch_of(kernel):
        require_launchable(arguments)
    require_fit(kernel, arguments)


def require_pass(report: Report) -> Report:
    """For a function that the user called: its caller's line is the one that a warning shows."""
    __tracebackhide__ = True
    if not report:
        raise ValidationError(report)
    for weakness in report._weaknesses:
        warn(f"{report.kernel} passed, but {weakness}", WeakCheckWarning, stacklevel=3)
    return report


def _pose(reference: Any, settings: Settings, arguments: Arguments) -> GoalsFor:
    return Problem(reference, arguments, settings)._goals


class Problem:
    """What `prepare` returns. It holds its own copies of the inputs and the expected results."""

    def __init__(self, reference: Any, arguments: Arguments, settings: Settings) -> None:
        self._arguments, self._settings = arguments, settings
        self._expectation = expect_for(
            settings.strategy,
            reference,
            arguments,
            widen=settings.widen,
            as_numpy=settings.to_numpy,
        )
        pose = partial(_pose, reference, settings) if callable(reference) else None
        self._rescaler = Rescaler(arguments, pose)

    def check(self, kernel: Any) -> Report:
        """Run a kernel on fresh buffers, and return the report whatever it does."""
        require_runnable(kernel, self._arguments)
        with driver.explaining_errors():
            if self._settings.device == "both":
                return announce(self._check_on_both(kernel))
            return announce(self._check_on(kernel, self._settings.device)[0])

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
        report = require_pass(self.check(kernel))
        names = argument_names(kernel, self._arguments)
        device = "cuda" if self._settings.device == "both" else self._settings.device
        job = self._job(kernel, names, device)
        with driver.explaining_errors():
            return Benchmarking(job, report, self._goals(names), self._rescaler, request).run()

    def _job(self, kernel: Any, names: list[str], device: str) -> Job:
        guard = self._settings.guard
        return Job(kernel, self._arguments, names, guard, device, self._result_sizes())

    def _runner(self, kernel: Any, names: list[str], device: str) -> AbstractContextManager[Runner]:
        settings, job = self._settings, self._job(kernel, names, device)
        return runner_for(job, isolate=settings.isolate, timeout=settings.timeout)

    def _result_sizes(self) -> list[int]:
        if self._arguments.outputs:
            return []
        # The result's type is not known yet. It is likely an input's, or the expected one.
        widths = {4, *(array.view.dtype.itemsize for array in self._arguments.arrays)}
        return sorted(
            {
                view.size * width
                for view in self._expectation.values.values()
                for width in (*widths, view.dtype.itemsize)
                if view.size
            }
        )

    def _check_on_both(self, kernel: Any) -> Report:
        if not can_move_to_host(kernel, self._arguments):
            report, _ = self._check_on(kernel, "cuda")
            warning = "device='both', but only Numba kernels run on the emulator"
            return replace(report, warnings=(*report.warnings, warning))
        # The emulator goes first: after a fault, inputs on the GPU cannot be read.
        with self._runner(kernel, argument_names(kernel, self._arguments), "cpu") as runner:
            tracked = runner.run(FIRST)
        return joined(*self._check_on(kernel, "cuda"), tracked, self._not_checked(tracked))

    def _check_on(self, kernel: Any, device: str) -> tuple[Report, Outcome]:
        """The report, and the run that it judges."""
        arguments = self._arguments
        names = argument_names(kernel, arguments)
        goals = self._goals(names)
        with self._runner(kernel, names, device) as runner:
            trial = Trial(runner, arguments, names)
            first = trial.first
            if first.outputs is not None:
                if not arguments.outputs:
                    trial.findings += self._unmatched(first)
                trial.judge(goals, self._settings.runs)
        warnings = first.warnings + [w for judged in trial.judged for w in judged.warnings]
        if device == "cuda" and first.device != "cuda" and first.outputs is not None:
            warnings.append(
                "device='cuda', but no array was on a GPU and no Numba kernel ran there"
            )
        report = Report(
            findings=tuple(trial.findings),
            warnings=tuple(warnings),
            outputs=tuple(judged.output for judged in trial.judged),
            device=first.device,
            kernel=kernel_name(kernel),
            ran_on=first.ran_on,
            not_checked=self._not_checked(first),
            _weaknesses=tuple(w for judged in trial.judged for w in judged.weaknesses),
            _run=for_run(goals, first)[0].run,
        )
        return report, first

    def _goals(self, names: list[str]) -> list[Goal]:
        arguments, expectation = self._arguments, self._expectation
        paths, marked = list(expectation.values), arguments.outputs
        keys: list[Any] = [path[-1] if path else None for path in paths]
        if marked:
            marked_names = [names[number] for number in marked]
            # A dict whose keys are the parameters' names needs no order.
            if set(keys) == set(marked_names):
                paths = [paths[keys.index(name)] for name in marked_names]
            keys = marked_names
        goals = []
        for i, strategy in enumerate(strategy_for_each(self._settings.strategy, keys)):
            array = arguments.arrays[marked[i]] if marked else None
            goal = Goal(
                key=marked[i] if marked else paths[i],
                name=keys[i] if marked else label("result", paths[i]),
                expected=expectation.values[paths[i]],
                where=array.where if array else None,
                strategy=strategy,
                source=expectation.source,
                position=list(expectation.values).index(paths[i]),
                is_marked=bool(marked),
                is_poisoned=array is not None and array.role == "out",
                before=array.view if array and array.role == "inout" else None,
            )
            goals.append(goal)
        return goals

    def _unmatched(self, outcome: Outcome) -> list[Any]:
        returned: Any = outcome.outputs
        wanted = self._expectation.values
        if len(returned) > len(wanted):
            raise UsageError(
                f"the kernel returned {len(returned)} values and the reference {len(wanted)}; "
                "it must give one for each"
            )
        return unmatched("result", returned, wanted)

    def _not_checked(self, outcome: Outcome) -> tuple[str, ...]:
        if outcome.outputs is None:
            return ("values and memory, since the kernel did not finish",)
        skipped = []
        if not outcome.tracked:
            reads = "" if self._settings.guard.mode == "pages" else " and stray reads"
            skipped.append(f"races{reads} that leave the result right")
            if self._settings.guard.mode == "off":
                skipped.append("stray writes, since the guard is off")
        if not self._arguments.outputs:
            skipped.append("poison and guards of the result, which the kernel allocates itself")
        return tuple(skipped)
