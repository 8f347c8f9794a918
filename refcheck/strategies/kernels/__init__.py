"""The comparison kernels: one fused scan of two arrays, on the device where they live."""

import math
from dataclasses import dataclass

import numpy as np

from refcheck.arrays.transfer import on_device
from refcheck.arrays.view import View
from refcheck.dtypes import part_type
from refcheck.strategies.kernels import cpu, gpu
from refcheck.strategies.kernels.operands import ROW, Operands, Rule, plan_walk


@dataclass(slots=True)
class ScanResult:
    """What a scan found. The indices are flat, in C order."""

    checked: int = 0
    mismatches: int = 0
    first_index: int | None = None
    worst_index: int | None = None
    max_abs_error: float = 0.0
    max_rel_error: float = 0.0
    rmse: float = 0.0
    # The largest error as a multiple of what was allowed, and the largest finite magnitude in
    # either array. A scan that is `plain` may leave both out.
    max_ratio: float = 0.0
    peak: float = 0.0
    saw_finite: bool = False
    zeros_pass: bool = True


def _summary(row: bytes, size: int, scale: float) -> ScanResult:
    mismatches, skipped, max_error, max_relative, max_ratio, peak, *rest = ROW.unpack(row)
    saw_finite, zero_fails, _, squares, first, worst = rest
    checked = size - skipped
    return ScanResult(
        checked=checked,
        mismatches=mismatches,
        first_index=first if mismatches else None,
        worst_index=worst if mismatches else None,
        max_abs_error=max_error,
        max_rel_error=max_relative,
        rmse=math.sqrt(squares / checked) / scale if max_error > 0 else max_error,
        max_ratio=max_ratio,
        peak=peak,
        saw_finite=bool(saw_finite),
        zeros_pass=not zero_fails,
    )


def _gpu_can_load(view: View) -> bool:
    aligned = math.gcd(view.address, *view.strides) % part_type(view.dtype).itemsize == 0
    return aligned and (view.device is None or view.dtype.isnative)


def _is_small(views: list[View]) -> bool:
    """Then a copy to the host costs far less than building the GPU's kernels."""
    return cpu.is_for_numpy(views[0].size) and all(
        cpu.is_for_numpy(view.span().size // view.dtype.itemsize) for view in views
    )


def _on_one_device(operands: Operands) -> Operands:
    actual, expected = operands[:2]
    device = expected.device if actual.device is None else actual.device
    present = list(filter(None, operands))
    if device is not None and (_is_small(present) or not all(map(_gpu_can_load, present))):
        device = None
    if {view.device for view in present} == {device}:
        return operands
    return Operands._make(view and on_device(view, device) for view in operands)


def _scan(operands: Operands, rule: Rule, plain: bool) -> ScanResult:
    walk, device = plan_walk(operands, rule, plain), operands.actual.device
    row = (
        cpu.scan(operands, walk, rule) if device is None else gpu.scan(operands, walk, rule, device)
    )
    return _summary(row, walk.size, rule.scale)


def scan(operands: Operands, rule: Rule, *, plain: bool = True) -> ScanResult:
    """Apply a rule to every element. A large scan runs on the GPU that holds either array."""
    if 0 in operands.actual.shape:
        return ScanResult()
    operands = _on_one_device(operands)
    summary = _scan(operands, rule, plain)
    largest = summary.max_abs_error
    # The squares of such errors underflow or overflow. Only float64 data can have them.
    if (0 < largest < 2.0**-400 or largest > 2.0**400) and np.float64 in (
        part_type(operands.actual.dtype),
        part_type(operands.expected.dtype),
    ):
        scaled = rule._replace(scale=2.0**600 if largest < 1 else 2.0**-600)
        summary.rmse = _scan(operands, scaled, plain).rmse
    return summary
