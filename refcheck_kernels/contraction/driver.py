"""`refcheck contraction`: check kernels as Tensile's reference validator does."""

import argparse
import math
import statistics
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

import refcheck
from refcheck_kernels import driving
from refcheck_kernels.contraction import flags, launcher, printing
from refcheck_kernels.contraction.cross_check import disagreement
from refcheck_kernels.contraction.kernel import TILE, contract
from refcheck_kernels.contraction.planning import Task, plan_tasks
from refcheck_kernels.contraction.problem import (
    OPERANDS,
    Problem,
    as_stored,
    overflowing_reference,
    reference,
)
from refcheck_kernels.contraction.watching import Watched, WatchedSample, inputs_after_run
from refcheck_kernels.driving.options import chosen_rule, require_signature
from refcheck_kernels.driving.timing import Times

# Measured with the built-in kernel, for both runs of a check.
TERMS_A_SECOND_ON_EMULATOR = 1e7
# Only a kernel that was checked gets a time, even where the flags ask for no comparison.
_SAMPLES_BEFORE_TIMING = 256
_FAILURES = ("FAILED", "FAILED_CONV")


class Result(NamedTuple):
    word: str
    name: str
    report: refcheck.Report
    milliseconds: float | None


def _bundled_kernel(settings: argparse.Namespace) -> Any:
    """float32 sums are exact on the default fills, but fail Tensile's rule on some that cancel."""
    has_fills = any(getattr(settings, f"init_{name}") is not None for name in OPERANDS)
    return contract if has_fills and settings.rule != "auto" else launcher.contract


def _kernels(settings: argparse.Namespace) -> list[tuple[str, Any]]:
    kernels = []
    for name in settings.kernel or [None]:
        kernel = driving.chosen_kernel(argparse.Namespace(kernel=name), _bundled_kernel(settings))
        if hasattr(kernel, "dispatcher"):
            raise refcheck.UsageError(
                f"--kernel {name} is a Numba kernel, which cannot take the spec; name a host "
                "function f(spec, a, b, c, d, alpha, beta) that launches it"
            )
        require_signature(kernel, "spec, a, b, c, d, alpha, beta")
        kernels.append((name or "contraction", kernel))
    return kernels


def _rule(settings: argparse.Namespace, problem: Problem) -> refcheck.Strategy:
    rule = chosen_rule(settings, refcheck.presets.tensile(problem.types.d))
    # Tensile sums in alpha's type, unless it is told to do better.
    in_half = problem.types.alpha == np.float16 and not settings.high_precision_accumulate
    if in_half and isinstance(rule, refcheck.Auto) and not rule.accumulate:
        return refcheck.Auto(rule.compute, "float16")
    return rule


def _crashed(report: refcheck.Report) -> bool:
    return any(finding.kind == "crash" for finding in report.findings)


def _say(word: str, text: str, details: Iterable[str] = ()) -> None:
    print(f"{word:<11} {text}")
    _say_more(details)


def _say_more(lines: Iterable[str]) -> None:
    for line in lines:
        print(f"  {line}")
    sys.stdout.flush()


def _cross_check(task: Task, seed: int) -> bool:
    if task.convolution is None:
        return True
    reason = disagreement(task.convolution, task.problem, seed)
    _say("FAILED_CONV" if reason else "PASSED_CONV", str(task.convolution), filter(None, [reason]))
    return reason is None


class _Bench:
    """One problem's tensors and expected result, which serve every kernel."""

    def __init__(self, settings: argparse.Namespace, problem: Problem) -> None:
        self._settings, self._problem = settings, problem
        self._operands = problem.operands(settings.seed)
        self._inputs = problem.inputs(self._operands)
        rule = Watched(_rule(settings, problem))
        self._strategy = WatchedSample(rule, settings.num_elements_to_validate)
        self._options = {"guard": settings.bounds_check, "device": settings.device}
        # Tensile's rule rounds the expected values itself. Auto takes them at their word.
        overflowing = partial(overflowing_reference, problem.types.d)
        self._reference = overflowing if settings.rule == "auto" else reference
        self._prepared = self._prepare(self._strategy)

    def _prepare(self, strategy: refcheck.Strategy) -> refcheck.Problem:
        return refcheck.prepare(self._reference, self._inputs, strategy=strategy, **self._options)

    @cached_property
    def _timed(self) -> refcheck.Problem:
        if self._settings.num_elements_to_validate:
            return self._prepared
        rule = _rule(self._settings, self._problem)
        return self._prepare(refcheck.Strided(rule, _SAMPLES_BEFORE_TIMING))

    def run(self, name: str, kernel: Any, is_convolution_right: bool) -> Result:
        settings, problem = self._settings, self._problem
        self._strategy.forget()
        # A sum shorter than a tile costs as much as one that fills it.
        work = max(problem.terms, TILE * math.prod(problem.shape("d")))
        with driving.announcing(settings, work, TERMS_A_SECOND_ON_EMULATOR, str(problem)):
            report = self._prepared.check(kernel)
        times = None
        if report and is_convolution_right and settings.num_benchmarks and driving.on_gpu(settings):
            counts = settings.num_warmups, settings.num_benchmarks
            try:
                times = driving.time_kernel(kernel, self._timed, *counts)
            except refcheck.ValidationError as error:
                report = error.report
        if _crashed(report):
            # After a fault, nothing can be read back from the GPU.
            self._strategy.forget()
        word = "FAILED" if not report else "PASSED" if report.outputs[0].checked else "NO_CHECK"
        word = word if is_convolution_right else "FAILED_CONV"
        title = f"{problem}, kernel {name}"
        _say(word, f"{title}, {report.ran_on}", self._details(report))
        _say_more(self._tensors(kernel, report))
        milliseconds = None if word in _FAILURES else self._say_time(times)
        return Result(word, title, report, milliseconds)

    def _details(self, report: refcheck.Report) -> Iterator[str]:
        settings = self._settings
        if not report:
            yield from printing.failure_lines(report, settings.print_max)
        elif (output := report.outputs[0]).checked:
            yield (
                f"{output.checked:,} of {output.size:,} elements compared by {output.strategy}, "
                f"max abs error {output.max_abs_error:.3g}"
            )
            yield from (f"warning: {warning}" for warning in report.warnings)
        yield from printing.element_lines(
            self._strategy.strategy, settings.print_valids, settings.print_max
        )

    def _tensors(self, kernel: Any, report: refcheck.Report) -> Iterator[str]:
        wanted = [n for n in (*"abcd", "ref") if getattr(self._settings, f"print_tensor_{n}")]
        if not wanted:
            return
        operands = self._operands
        yield f"alpha = {operands['alpha']}, beta = {operands['beta']}"
        tensors = {name: operands[name] for name in "abc"}
        if any(finding.kind == "input-modified" for finding in report.findings):
            tensors |= inputs_after_run(kernel, self._inputs, **self._options)
        if self._strategy.outputs:
            tensors["d"] = self._strategy.outputs[0].actual
        if "ref" in wanted:
            exact = reference(self._problem.spec, *operands.values())
            tensors["ref"] = as_stored(exact, self._problem.types.d)
        titles = {name: name.capitalize() for name in wanted}
        if self._problem.c_equal_d and {"c", "d"} & set(wanted):
            titles = {("d" if name == "c" else name): title for name, title in titles.items()}
            titles["d"] = "C = D"
        for name, title in titles.items():
            if name in tensors:
                yield from printing.tensor_lines(title, tensors[name])
            else:
                yield f"{title} is unknown, since the kernel did not finish"

    def _say_time(self, times: Times | None) -> float | None:
        settings, problem = self._settings, self._problem
        if not settings.num_benchmarks:
            return None
        if times is None:
            _say_more(["not timed, since that needs a GPU"])
            return None
        median = statistics.median(times.device_ms)
        operations = problem.terms * (8 if problem.types.d.kind == "c" else 2)
        rate = f", {operations / median / 1e6:,.1f} GFLOP/s" if median else ""
        _say_more([f"{median:.4f} ms{rate}, the median of {settings.num_benchmarks} runs"])
        _say_more(times.warnings)
        return median


def run(options: argparse.Namespace) -> int:
    settings = flags.settings_of(options)
    tasks, kernels = plan_tasks(settings), _kernels(settings)
    results: list[Result] = []
    try:
        for task in tasks:
            is_convolution_right = _cross_check(task, settings.seed)
            bench = _Bench(settings, task.problem)
            for name, kernel in kernels:
                results.append(bench.run(name, kernel, is_convolution_right))
            # Its memory is needed for the next.
            del bench
    except refcheck.UsageError as error:
        # A fault ruins the GPU for this process. That is the kernel's failure, and not the user's.
        if not any(_crashed(result.report) for result in results):
            raise
        print(f"refcheck: stopped after a crash: {error}", file=sys.stderr)

    passed = not any(result.word in _FAILURES for result in results)
    driving.write_reports(
        settings,
        [(result.name, result.report) for result in results],
        passed=passed,
        verdicts=[result.word for result in results],
        milliseconds=[result.milliseconds for result in results],
    )
    return 0 if passed else 1


command = refcheck.Command(
    name="contraction",
    summary="check a tensor contraction, with the flags of Tensile's reference validator",
    add_arguments=flags.add_arguments,
    run=run,
)
