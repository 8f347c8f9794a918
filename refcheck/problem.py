"""A reference's work, done once, for any number of kernels."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from refcheck.arrays.trees import label
from refcheck.cuda_target import launch_of
from refcheck.errors import UsageError, ValidationError
from refcheck.gpu import driver
from refcheck.harness import announce
from refcheck.judge.both import joined
from refcheck.judge.choice import strategy_for_each
from refcheck.judge.structure import unmatched
from refcheck.judge.trial import Goal, Trial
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


def require_runnable(kernel: Any, arguments: Arguments) -> None:
    require_kernel(kernel)
    if launch_of(kernel):
        require_launchable(arguments)
    require_fit(kernel, arguments)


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

    def check(self, kernel: Any) -> Report:
        """Run a kernel on fresh buffers, and return the report whatever it does."""
        require_runnable(kernel, self._arguments)
        with driver.explaining_errors():
            if self._settings.device == "both":
                return announce(self._check_on_both(kernel))
            return announce(self._check_on(kernel, self._settings.device))

    def validate(self, kernel: Any) -> Report:
        """`check`, raising ValidationError on a failure."""
        __tracebackhide__ = True
        report = self.check(kernel)
        if not report:
            raise ValidationError(report)
        return report

    def _runner(self, kernel: Any, names: list[str], device: str) -> AbstractContextManager[Runner]:
        settings = self._settings
        job = Job(kernel, self._arguments, names, settings.guard, device, self._result_sizes())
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
            report = self._check_on(kernel, "cuda")
            warning = "device='both', but only Numba kernels run on the CPU executor"
            return replace(report, warnings=(*report.warnings, warning))
        # The executor goes first: after a fault, inputs on the GPU cannot be read.
        with self._runner(kernel, argument_names(kernel, self._arguments), "cpu") as runner:
            tracked = runner.run(FIRST)
        return joined(self._check_on(kernel, "cuda"), tracked, self._not_checked(tracked))

    def _check_on(self, kernel: Any, device: str) -> Report:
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
        return Report(
            findings=tuple(trial.findings),
            warnings=tuple(warnings),
            outputs=tuple(judged.output for judged in trial.judged),
            device=first.device,
            kernel=kernel_name(kernel),
            ran_on=first.ran_on,
            not_checked=self._not_checked(first),
        )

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
