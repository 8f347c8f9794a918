"""An output and its expected values, as a strategy gets them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from refcheck.arrays.reading import values_of
from refcheck.arrays.transfer import constant, gather, to_numpy
from refcheck.arrays.view import Array, View
from refcheck.dtypes import DType, kind_of
from refcheck.errors import UsageError
from refcheck.strategies.evidence import Evidence
from refcheck.strategies.kernels import ScanResult, scan
from refcheck.strategies.kernels.operands import Operands
from refcheck.strategies.protocol import Element, Verdict
from refcheck.strategies.source import Run, Source
from refcheck.strategies.tolerance import Tolerance

Index = tuple[int, ...]
# Passes every finite pair, so that only the figures are left.
ANY_FINITE = Tolerance(atol=math.inf)


def _same(value: Any) -> Any:
    return value


def _number(view: View, index: Index) -> Any:
    element = to_numpy(view.element(index))
    python_type = {"bool": bool, "integer": int, "complex": complex}.get(kind_of(view.dtype) or "")
    return (python_type or float)(element[()])


@dataclass(frozen=True, eq=False)
class Pair:
    """`actual`, `expected`, `shape`, `dtype` and `accept` are for every strategy.

    The rest serves refcheck's own, which leave the data on its device.
    """

    actual_view: View
    expected_view: View
    where: View | None = None
    # The reference, if there is one to study, and which of its outputs this is.
    source: Source | None = None
    position: int = 0
    run: Run = field(default_factory=Run)
    # What an `inout` held before the kernel ran.
    before: View | None = None
    # For a pair drawn from another: how to draw likewise from any array of the whole output's
    # shape, and the index that one of its elements had there.
    draw: Callable[[View], View] = _same
    original_index: Callable[[Index], Index] = _same
    is_sorted: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.actual_view.shape

    @property
    def dtype(self) -> DType:
        """The type of the output."""
        return self.actual_view.dtype

    @property
    def is_whole(self) -> bool:
        """False for a sample, or for sorted values."""
        return self.draw is _same

    @cached_property
    def actual(self) -> Array:
        """The output, as a read-only NumPy array. It is zero outside an `out`'s mask."""
        return self._on_host(self.actual_view)

    @cached_property
    def expected(self) -> Array:
        """The expected values, likewise."""
        return self._on_host(self.expected_view)

    def accept(self, passing: Any, reason: str = "") -> Verdict:
        """The verdict in which just the elements that are True in `passing` are right."""
        passing = np.asarray(passing)
        if passing.dtype != bool or passing.shape != self.shape:
            raise UsageError(
                f"accept takes a bool array of shape {self.shape}, "
                f"not {passing.dtype} of shape {passing.shape}"
            )
        failing = ~passing if self.where is None else ~passing & to_numpy(self.where)
        count = int(np.count_nonzero(failing))
        first = self.original_index(self._index(int(failing.argmax()))) if count else None
        evidence = Evidence(self, rejected=View.of(np.asarray(failing))) if count else None
        return self.with_figures(
            Verdict(not count, reason, mismatches=count, first_mismatch=first, evidence=evidence)
        )

    def with_figures(self, verdict: Verdict) -> Verdict:
        """A verdict reached some other way, with the errors measured."""
        summary = self.scan(replace(ANY_FINITE, equal_nan=verdict.passed))
        return replace(
            verdict,
            checked=summary.checked,
            max_abs_error=summary.max_abs_error,
            max_rel_error=summary.max_rel_error,
            rmse=summary.rmse,
            saw_finite=summary.saw_finite,
        )

    def select(self, whole: Any) -> View:
        """The part of an array, of the whole output's shape, that lines up with this pair."""
        return self.draw(whole if isinstance(whole, View) else values_of(whole, "the bound"))

    def scan(
        self, tolerance: Tolerance, bound: View | None = None, *, plain: bool = True
    ) -> ScanResult:
        operands = Operands(self.actual_view, self.expected_view, bound, self.where)
        return scan(operands, tolerance.rule(self.dtype, self.expected_view.dtype), plain=plain)

    def measure(self, tolerance: Tolerance, bound: Any = None) -> Verdict:
        """One fused pass. `bound`, a real array of this pair's shape, adds to what is allowed."""
        if bound is not None and not isinstance(bound, View):
            bound = values_of(bound, "the bound")
        if bound is not None and bound.shape != self.shape:
            raise ValueError(f"the bound has shape {bound.shape}, and the pair {self.shape}")
        return self.verdict(self.scan(tolerance, bound), tolerance, bound)

    def verdict(
        self, summary: ScanResult, tolerance: Tolerance, bound: View | None = None
    ) -> Verdict:
        first = worst = None
        if summary.first_index is not None and summary.worst_index is not None:
            first = self.original_index(self._index(summary.first_index))
            worst = self._element(self._index(summary.worst_index), tolerance, bound)
        return Verdict(
            passed=not summary.mismatches,
            checked=summary.checked,
            mismatches=summary.mismatches,
            first_mismatch=first,
            worst=worst,
            max_abs_error=summary.max_abs_error,
            max_rel_error=summary.max_rel_error,
            rmse=summary.rmse,
            worst_ratio=None if bound is None else summary.max_ratio,
            saw_finite=summary.saw_finite,
            zeros_pass=summary.zeros_pass,
            evidence=Evidence(self, tolerance, bound) if summary.mismatches else None,
        )

    def take(self, flat: Array) -> "Pair":
        """The elements at these flat indices, which ascend in C order."""
        indices = np.unravel_index(flat, self.shape)
        return replace(
            self,
            actual_view=gather(self.actual_view, indices),
            expected_view=gather(self.expected_view, indices),
            where=self.where and gather(self.where, indices),
            draw=lambda whole: gather(self.draw(whole), indices),
            original_index=lambda index: self.original_index(self._index(int(flat[index[0]]))),
        )

    def with_zeros(self) -> "Pair":
        return self.with_constant(np.zeros((), self.dtype))

    def with_constant(self, item: Array) -> "Pair":
        return replace(self, actual_view=constant(item, self.shape, self.actual_view.device))

    def _index(self, flat: int) -> Index:
        return tuple(map(int, np.unravel_index(flat, self.shape)))

    def _element(self, index: Index, tolerance: Tolerance, bound: View | None) -> Element:
        actual, expected = _number(self.actual_view, index), _number(self.expected_view, index)
        allowed = tolerance.allowed(actual, expected)
        if allowed is not None and bound is not None:
            allowed += _number(bound, index)
        return Element(self.original_index(index), actual, expected, allowed)

    def _on_host(self, view: View) -> Array:
        array = to_numpy(view)
        if self.where is not None:
            array = array.copy()
            array[~to_numpy(self.where)] = np.zeros((), array.dtype)
        array.flags.writeable = False
        return array
