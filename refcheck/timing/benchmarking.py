"""Time a validated kernel, beside its baseline, and validate it again."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from refcheck.arrays.torch_modules import module_of, with_held_module, with_own_module
from refcheck.backends.base import Job
from refcheck.backends.bitwise import identical
from refcheck.errors import UnsupportedError, ValidationError
from refcheck.harness import announce
from refcheck.kernels import adapt
from refcheck.plan.expectation import ExpectedOutput
from refcheck.report.data import Report
from refcheck.timing.recheck import (
    Outputs,
    Recheck,
    baseline_error,
    failure,
    missing_from,
    outputs_of,
    prime_baseline,
)
from refcheck.timing.rescaling import Change, Rescaler, Rescaling, slight_changes
from refcheck.timing.result import Benchmark, place
from refcheck.timing.rounds import BenchmarkOptions, Candidate, Rounds
from refcheck.timing.stage import EmulatorHasNoTime, RunFailed, Stage


class _NeedsItsSigns(Exception):
    """The kernel worked on negated inputs, and was wrong. Those are no slight change."""


def _are_new(stale: Outputs, *runs: Outputs) -> bool:
    return all(
        key in run and not identical(view, run[key]) for run in runs for key, view in stale.items()
    )


class Benchmarking:
    """`report` is the kernel's pass, on the inputs as given, for which it had these `goals`."""

    def __init__(
        self,
        job: Job,
        report: Report,
        goals: list[ExpectedOutput],
        rescaler: Rescaler,
        request: BenchmarkOptions,
    ) -> None:
        self._job, self._report, self._goals = job, report, goals
        self._rescaler, self._request = rescaler, request
        self._warnings = list(report.warnings)

    def run(self) -> Benchmark:
        __tracebackhide__ = True
        name = self._job.kernel.name
        try:
            return self._run(name, Stage(self._job))
        except EmulatorHasNoTime as error:
            raise EmulatorHasNoTime(f"{name} passed, but is not timed: {error}") from None
        except RunFailed as error:
            if error.stage.job is not self._job:
                raise baseline_error(error) from error.__cause__
            report = failure(self._report, [error.finding], "while it was being timed")
        raise ValidationError(announce(report))

    def _run(self, name: str, stage: Stage) -> Benchmark:
        __tracebackhide__ = True
        # A kernel that caches is shown the inputs as given.
        stale = outputs_of(stage, stage.prime())
        rescaling = self._rescaling(stage, stale)
        try:
            return self._time(Candidate(name, stage), rescaling, stale)
        except _NeedsItsSigns as refusal:
            as_given = Rescaling(self._job.arguments, tolerated=rescaling.tolerated)
            rescaling = rescaling.gentler or replace(as_given, obstacle=str(refusal))
        return self._time(Candidate(name, stage), rescaling, stale)

    def _time(self, kernel: Candidate, rescaling: Rescaling, stale: Outputs) -> Benchmark:
        __tracebackhide__ = True
        stage, change = kernel.stage, rescaling.change
        self._warnings += self._blind_spots(rescaling)
        candidates = [kernel, *self._baseline()]
        judged = stage.placement_of(rescaling.arguments)
        rounds = Rounds(candidates, self._inputs(rescaling), self._request)
        runs = rounds.warm_up()
        rounds.take_wall_times(runs)
        timed = rounds.take_times(runs, judged)

        stage.load(judged)
        stage.poison_free_memory()
        last = outputs_of(stage, stage.run(stage.timer.wall_clock())[0])
        recheck = Recheck(self._report, self._goals, rescaling, self._job)
        for outputs, when in ((last, "after the timed runs"), (timed, "in a timed run")):
            if (failed := recheck.failure_of(outputs, when)) is None:
                continue
            if change and change.factor < 0 and _are_new(stale, last, timed):
                raise _NeedsItsSigns(f"the kernel fails with {change.described(self._job.names)}")
            raise ValidationError(announce(failed))
        if corruption := stage.corruption():
            raise ValidationError(
                announce(failure(self._report, corruption, "after the timed runs"))
            )
        self._warnings += recheck.warnings
        if change and all(identical(view, last[key]) for key, view in stale.items()):
            self._warnings.append(
                "the answer may be a cached one: it stayed the same on rescaled inputs, and the "
                "strategy is wide enough to pass it"
            )
        return self._result(*(candidate.result(self._request) for candidate in candidates))

    def _rescaling(self, stage: Stage, stale: Outputs) -> Rescaling:
        job = self._job
        if wrong := missing_from(stale, self._goals):
            raise RunFailed(stage, wrong[0])
        if self._request.rescale:
            return self._rescaler.choose(self._goals, job, stale, self._report)
        return Rescaling(job.arguments, obstacle="rescale is False")

    def _blind_spots(self, rescaling: Rescaling) -> Iterator[str]:
        if rescaling.change is None:
            yield (
                f"a cached answer would go unnoticed, since {rescaling.obstacle}: the kernel was "
                "validated again on the same inputs, not on rescaled ones"
            )
        elif names := [goal.name for goal in self._goals if goal.key in rescaling.unmoved]:
            yield (
                f"a cached answer would go unnoticed in {', '.join(names)}, where it passes for "
                "the rescaled inputs too"
            )

    def _inputs(self, rescaling: Rescaling) -> Iterator[Change | None]:
        if rescaling.tolerated is None:
            return itertools.repeat(None)
        return slight_changes(self._job.arguments, rescaling.tolerated)

    def _baseline(self) -> list[Candidate]:
        if self._request.baseline is None:
            return []
        given, backward = self._request.baseline, self._job.arguments.backward
        given = with_held_module(given) if backward and backward.is_required else given
        # A module's parameters are pointed at the kernel's, and collect gradients.
        is_trained = backward and module_of(given) is not None
        baseline = adapt(with_own_module(given) if is_trained else given)
        name = self._request.baseline_name or baseline.name
        name = "the baseline" if name == "the kernel" else str(name)
        try:
            stage = Stage(replace(self._job, kernel=baseline))
            self._warnings += prime_baseline(stage, self._goals, self._report)
        except UnsupportedError as error:
            self._warnings.append(f"there is no ratio, since {name} is not timed: {error}")
            return []
        return [Candidate(name, stage)]

    def _result(self, kernel: Benchmark, baseline: Benchmark | None = None) -> Benchmark:
        warnings = [*self._warnings, *kernel.warnings]
        if baseline is not None:
            warnings += baseline.warnings
            if baseline.device != kernel.device:
                warnings.append(
                    f"the ratio is across devices: the baseline ran on {place(baseline)}"
                )
        distinct = tuple(dict.fromkeys(warnings))
        return replace(kernel, baseline=baseline, warnings=distinct, report=self._report)
