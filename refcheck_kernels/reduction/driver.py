"""`refcheck reducecalculation` and its two typed forms, with the flags of MIOpenDriver."""

import argparse
import inspect
import math
import statistics
from functools import cache, partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import refcheck
from refcheck_kernels import driving
from refcheck_kernels.driving.options import (
    add_rule_arguments,
    chosen_rule,
    require_signature,
    whole_number,
)
from refcheck_kernels.driving.recording import Recording
from refcheck_kernels.reduction.launcher import reduce
from refcheck_kernels.reduction.operands import result_shape
from refcheck_kernels.storage import VALUE_TYPES

_TYPES = {
    "reducecalculation": "float32",
    "reducecalculationfp16": "float16",
    "reducecalculationbfp16": "bfloat16",
}
_OPERATIONS = {1: "prod", 2: "sum"}
_TITLE = "Forward Reduce Calculation"
# Of the portable kernel on the emulator, with the second run of a check counted in.
_ELEMENTS_A_SECOND = 6e6
# For each element of the input and of the result. Auto may study the reference.
_HOST_BYTES, _DEVICE_BYTES = {"original": 32, "auto": 64}, 16
_MOST_AXES = 32


class Workspace(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(short: str, long: str, default: Any, text: str, **settings: Any) -> None:
        text = f"{text} (default: {default})"
        parser.add_argument(short, long, default=default, help=text, **settings)

    switch: dict[str, Any] = {"type": int, "choices": (0, 1)}
    add("-X", "--input", "256x4x8732", "the shape", metavar="SHAPE")
    add("-R", "--DimToReduce", 1, "the axis", type=int, metavar="AXIS")
    add("-O", "--ReduceCalculationOp", 2, "1 product, 2 sum", type=int, choices=tuple(_OPERATIONS))
    add("-N", "--NanPropagation", 0, "1 counts NaN as 0, and puts some in the input", **switch)
    add("-F", "--forw", 1, "forward only; there is no backward", type=int, choices=(1,))
    add("-i", "--iter", 10, "timed runs", type=whole_number(1), metavar="N")
    add("-V", "--verify", 1, "check the result", **switch)
    add("-t", "--time", 0, "print the mean kernel time, without the first run", **switch)
    add("-w", "--wall", 0, "with -t 1, print the mean wall time of all runs too", **switch)
    add_rule_arguments(
        parser, "original", "original is MIOpen's RMS rule; auto bounds each element's error"
    )
    parser.add_argument("--seed", type=whole_number(0), default=0, help="of the input (default: 0)")
    driving.add_common_arguments(parser)


def _shape_and_axis(options: argparse.Namespace) -> tuple[tuple[int, ...], int]:
    shape, axis = driving.parse_shape(options.input, "--input"), options.DimToReduce
    if len(shape) > _MOST_AXES:
        raise refcheck.UsageError(f"--input has {len(shape)} axes, and the most is {_MOST_AXES}")
    if not -len(shape) <= axis < len(shape):
        raise refcheck.UsageError(
            f"--DimToReduce {axis} is not an axis of {options.input}; "
            f"give -R from 0 to {len(shape) - 1}"
        )
    return shape, axis % len(shape)


def _workspace(kernel: Any, shape: tuple[int, ...], dtype: np.dtype, axis: int) -> Workspace | None:
    """What the kernel asks for through its attribute `workspace`, if it has one."""
    owner = inspect.unwrap(kernel, stop=lambda function: hasattr(function, "workspace"))
    if not hasattr(owner, "workspace"):
        return None
    try:
        sizes, element = owner.workspace(shape, dtype, axis)
        # Judged as the mark will be, but before anything is allocated.
        refcheck.scratch(sizes, element)
        return Workspace(tuple(map(int, np.atleast_1d(sizes))), np.dtype(element))
    except Exception as error:
        raise refcheck.UsageError(
            "the kernel's workspace(shape, dtype, axis) must return a shape and a type: "
            f"{type(error).__name__}: {error}"
        ) from error


def uniform_input(
    shape: tuple[int, ...], dtype: np.dtype, axis: int, *, seed: int, with_nans: bool
) -> np.ndarray:
    rng = np.random.default_rng(seed)
    x = rng.random(shape, np.float32)
    if dtype != x.dtype:
        # Rounding would carry the largest values up to 1.
        x = np.minimum(x, 1 - float(ml_dtypes.finfo(dtype).epsneg), out=x).astype(dtype)
    if with_nans:
        # Without any, a kernel could ignore the flag. With many, every product would be 0.
        count = max(x.size // shape[axis] // 4, 1)
        x.reshape(-1)[rng.integers(x.size, size=count)] = np.nan
    return x


def _relative_rms(report: refcheck.Report, recorded: Recording) -> float:
    assert recorded.actual is not None and recorded.expected is not None
    with np.errstate(all="ignore"):
        expected = recorded.expected.astype(recorded.actual.dtype)
        peak = max(float(np.abs(values).max()) for values in (recorded.actual, expected))
    rmse = report.outputs[0].rmse
    return rmse / peak if peak and math.isfinite(rmse) else rmse


def _tolerance(rule: refcheck.Strategy) -> float:
    """Under Auto, the error is the worst element's, as a multiple of its own bound."""
    return rule.threshold if isinstance(rule, refcheck.RMS) else 1


def _print_verdict(
    options: argparse.Namespace,
    report: refcheck.Report,
    recorded: Recording,
    rule: refcheck.Strategy,
) -> None:
    is_original = options.rule == "original"
    tolerance = _tolerance(rule)
    error = math.inf
    if recorded.actual is not None:
        measured = _relative_rms(report, recorded) if is_original else report.outputs[0].worst_ratio
        # After a race or a stray write, no small error may stand in a line that says E > T.
        if measured is not None and (report or not measured <= tolerance):
            error = measured
    if report:
        print(f"{_TITLE} Verifies OK on CPU reference ({error:g} < {tolerance:g})")
    else:
        print(f"{_TITLE} FAILED: {error:g} > {tolerance:g}")
    print(report, flush=True)


def _print_times(options: argparse.Namespace, kernel: Any, problem: refcheck.Problem) -> None:
    times = driving.time_kernel(kernel, problem, warmups=1, runs=options.iter)
    if options.wall:
        print(f"Wall-clock Time {_TITLE} Elapsed: {statistics.fmean(times.wall_ms):f} ms")
    mean = statistics.fmean(times.device_ms[1:] or times.device_ms)
    print(f"GPU Kernel Time {_TITLE} Elapsed: {mean:f} ms")
    for warning in times.warnings:
        print(warning)


def _run_unverified(
    options: argparse.Namespace, kernel: Any, inputs: list[Any], reduced: tuple[int, ...]
) -> None:
    """The runs of `--iter`, as for a profiler. Only a kernel that does not finish fails."""
    nothing = refcheck.Strided(refcheck.Exact(), 0)
    report = refcheck.check(
        kernel,
        np.broadcast_to(0.0, reduced),
        inputs,
        strategy=nothing,
        device=options.device.replace("both", "cuda"),
        runs=options.iter,
    )
    if any(finding.kind in ("compile", "launch", "crash") for finding in report.findings):
        raise refcheck.ValidationError(report)


def _run(dtype_name: str, options: argparse.Namespace) -> int:
    dtype = np.dtype(VALUE_TYPES[dtype_name])
    shape, axis = _shape_and_axis(options)
    rule = chosen_rule(options, refcheck.presets.miopen(dtype))
    kernel = driving.chosen_kernel(options, reduce)
    workspace = _workspace(kernel, shape, dtype, axis)
    require_signature(kernel, "x, y, axis, op, nan_to_zero" + ", workspace" * bool(workspace))
    reduced = result_shape(shape, axis)
    elements = math.prod(shape) + math.prod(reduced)
    spare = math.prod(workspace.shape) * workspace.dtype.itemsize if workspace else 0
    host_bytes = _HOST_BYTES[options.rule] * elements
    driving.require_memory(options, host_bytes, _DEVICE_BYTES * elements + 2 * spare)

    nan_to_zero = bool(options.NanPropagation)
    x = uniform_input(shape, dtype, axis, seed=options.seed, with_nans=nan_to_zero)

    scalars = axis, _OPERATIONS[options.ReduceCalculationOp], nan_to_zero
    inputs = [x, refcheck.out(reduced, dtype), *scalars]
    inputs += [refcheck.scratch(*workspace)] if workspace else []
    name, on_gpu, recorded = (
        f"{dtype_name} {options.input}",
        driving.on_gpu(options),
        Recording(rule),
    )

    @cache
    def problem() -> refcheck.Problem:
        reference = refcheck.references.reduce
        return refcheck.prepare(reference, inputs, strategy=recorded, device=options.device)

    reports = {}
    if options.verify:
        what = f"the reduction of {options.input}"
        with driving.announcing(options, x.size, _ELEMENTS_A_SECOND, what):
            reports[name] = problem().check(kernel)
        _print_verdict(options, reports[name], recorded, rule)
    elif not on_gpu:
        print("not verified: -V 0, so the emulator ran nothing")
    else:
        print("not verified: -V 0" + ", except that only a right kernel is timed" * options.time)

    try:
        if options.time and not all(reports.values()):
            print("not timed: the kernel is wrong")
        elif options.time and not on_gpu:
            print("not timed: no GPU" if options.device == "auto" else "not timed: --device cpu")
        elif options.time:
            _print_times(options, kernel, problem())
        elif on_gpu and not options.verify:
            _run_unverified(options, kernel, inputs, reduced)
    except refcheck.ValidationError as error:
        reports[name] = error.report
        print(f"{_TITLE} FAILED: inf > {_tolerance(rule):g}\n{error.report}")
    passed = all(reports.values())
    driving.write_reports(options, reports, passed=passed and bool(reports))
    return 0 if passed else 1


commands = tuple(
    refcheck.Command(
        name=name,
        summary=f"check a {dtype} sum or product along one axis, with MIOpenDriver's flags",
        add_arguments=_add_arguments,
        run=partial(_run, dtype),
    )
    for name, dtype in _TYPES.items()
)
