"""Judge a kernel and the reference on one problem, and word the verdicts."""

import argparse
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

import refcheck
from refcheck_kernels.attention.golden import StoredResult, shape_text
from refcheck_kernels.attention.portable import multiply_adds
from refcheck_kernels.driving import announcing
from refcheck_kernels.driving.recording import Recording

# Of the portable kernel on the emulator, with the second run of a check counted in.
_MULTIPLY_ADDS_A_SECOND = 1.2e7
# The original's rule divides by abs(want) plus this.
_FLOOR = 1e-6
# "0.5" is more likely an exact value than a rounded one.
_FEWEST_DECIMALS = 2
# A result is a mean of values; float32 arithmetic leaves it within this share of the largest.
_FLOAT32_NOISE = 2.0**-20

Checks = Iterator[tuple[str, refcheck.Report]]


def rule_for_stored(qkv: np.ndarray, stored: StoredResult) -> refcheck.Pointwise:
    """The original's rule, plus what float32 and the printed digits leave uncertain in a file."""
    rule, values = refcheck.presets.local_attention(), qkv[:, :, 2]
    slack = _FLOAT32_NOISE * float(np.abs(values).max(where=np.isfinite(values), initial=0))
    if stored.decimals is not None:
        slack += 10.0 ** -max(stored.decimals, _FEWEST_DECIMALS)
    return refcheck.Pointwise(rtol=rule.rtol, atol=float(f"{rule.atol + slack:.3g}"))


def _figures(report: refcheck.Report, actual: np.ndarray, expected: np.ndarray) -> Iterator[str]:
    """What the original verifier reports."""
    (output,) = report.outputs
    with np.errstate(all="ignore"):
        errors = np.abs(actual - expected) / (np.abs(expected) + _FLOOR)
    largest = errors.max(where=actual != expected, initial=0)
    yield (
        f"{output.mismatches:,} of {output.checked:,} mismatches "
        f"({100 * output.mismatches / output.checked:.3g}%), "
        f"largest relative error {largest:.3g}, RMSE {output.rmse:.3g}"
    )
    if (index := output.first_mismatch) is not None:
        yield (
            f"first mismatch at [b, t, head, column] = {list(index)}: "
            f"got {actual[index]:.9g}, want {expected[index]:.9g}"
        )


def _show(title: str, report: refcheck.Report, recorded: Recording, *, is_run: bool) -> None:
    place = f" {report.ran_on}" if is_run else ""
    lines: list[str] = []
    if recorded.actual is not None and recorded.expected is not None:
        lines += _figures(report, recorded.actual, recorded.expected)
    if is_run and not report:
        # The first line only repeats the verdict.
        lines += textwrap.dedent(str(report).partition("\n")[2]).splitlines()
    else:
        lines += [f"warning: {warning}" for warning in report.warnings]
    print(f"  {'PASSED' if report else 'FAILED'} {title}{place}, by {recorded!r}")
    print(textwrap.indent("\n".join(lines), "    "), flush=True)


def _compare(title: str, actual: np.ndarray, expected: np.ndarray, rule: Any) -> Checks:
    recorded = Recording(rule)
    report = refcheck.compare(actual, expected, recorded)
    _show(title, report, recorded, is_run=False)
    yield title, report


def _run(
    options: argparse.Namespace, kernel: Any, qkv: np.ndarray, reference: Any, rule: Recording
) -> refcheck.Report:
    batch, length, _, heads, head_size = qkv.shape
    shape = batch, length, heads, head_size
    inputs = [
        refcheck.inout(qkv, compared=False) if options.allow_overwrite else qkv,
        refcheck.out(shape, "float32"),
        options.window,
    ]
    if options.workspace:
        inputs.append(refcheck.scratch((3, batch, heads, length, head_size), "float32"))
    work = multiply_adds(shape, options.window)
    with announcing(options, work, _MULTIPLY_ADDS_A_SECOND, f"attention of {shape_text(shape)}"):
        return refcheck.check(kernel, reference, inputs, strategy=rule, device=options.device)


def check_problem(
    options: argparse.Namespace,
    kernel: Any,
    rule: refcheck.Strategy,
    qkv: np.ndarray,
    stored: StoredResult | None,
) -> Checks:
    """Print each verdict as it comes, and yield it with its title."""
    is_original = options.rule == "original"
    title, reference = "the kernel against the reference", refcheck.references.local_attention
    if stored is not None:
        file_rule = rule if is_original else rule_for_stored(qkv, stored)
        with np.errstate(all="ignore"):
            result = reference(qkv, options.window).astype(np.float32)
        yield from _compare("the reference against the file", result, stored.values, file_rule)

    recorded = Recording(rule)
    with np.errstate(all="ignore"):
        if is_original and stored is not None:
            title = "the kernel against the file"
            report = _run(options, kernel, qkv, stored.values, recorded)
        else:
            report = _run(options, kernel, qkv, reference, recorded)
    _show(title, report, recorded, is_run=True)
    if any(finding.kind == "input-modified" for finding in report.findings):
        print("    if the kernel may overwrite qkv, give --allow-overwrite")
    yield title, report

    if not is_original and stored is not None and recorded.actual is not None:
        title = "the kernel against the file"
        yield from _compare(title, recorded.actual, stored.values, file_rule)
