"""What a strategy is, the pair of arrays that it gets, and the verdict that it returns."""

import math
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from refcheck.arrays.reading import Path, values_of
from refcheck.arrays.transfer import constant, fetch, gather, to_numpy
from refcheck.arrays.view import Array, View, dense_strides
from refcheck.dtypes import DType, kind_of
from refcheck.errors import UsageError
from refcheck.precision import Format, Switch
from refcheck.strategies.kernels import ScanResult, scan
from refcheck.strategies.kernels.operands import Operands
from refcheck.strategies.tolerance import Tolerance

# Calls a reference with its arguments, in some way of its own.
Tracer = Callable[[Callable[..., Any], tuple[Any, ...]], Any]


@dataclass(frozen=True, eq=False)
class Source:
    """The reference behind an expected result."""

    # `arguments(widen)` makes fresh, private copies of what the reference takes, as tensors
    # on their device or as NumPy arrays. With False they keep the types that the kernel sees.
    # Arrays may be nested in tuples, lists and dicts.
    arguments: Callable[[bool], tuple[Any, ...]]
    # `call(arguments, tracer, widen)` runs the reference, and returns one array for each output.
    # It raises UsageError if the reference raises.
    call: Callable[[tuple[Any, ...], Tracer | None, bool], list[Any]]
    # What that gave the first time. Not to be changed.
    results: list[Any]
    widen: bool
    # The layouts of the arrays that the kernel reads, a module's weights among them.
    given: list[View]
    # Lasts as long as the problem, so that what is derived serves every kernel.
    memo: dict[Any, Any] = field(default_factory=dict)
    # If the results are gradients: where among the arguments the arrays are that they are for.
    differentiated: Collection[Path] = ()
    # And the source of the results that they are the gradients of.
    forward: "Source | None" = None


@dataclass(frozen=True, eq=False)
class Run:
    """What the outputs of one kernel have in common."""

    dtypes: tuple[DType, ...] = ()
    # Whether the caller gave those types, and not the kernel.
    is_marked: bool = True
    switches: tuple[Switch, ...] = ()
    # Whether the expected values are those of another run of the same kernel.
    is_between_runs: bool = False
    # The calls of the reference that their verdicts rest on, by purpose.
    spent: dict[Hashable, int] = field(default_factory=dict)
    # For gradients: a narrower type than theirs, in which the forward pass may save its values.
    saved: Format | None = None


@dataclass(frozen=True)
class Element:
    """One element of an output. `allowed` is the largest error that would have passed."""

    index: tuple[int, ...]
    actual: Any
    expected: Any
    allowed: float | None


@dataclass(frozen=True)
class Verdict:
    """A strategy's decision. Only `passed` is required: refcheck measures what is left out."""

    passed: bool
    # Why it failed, where a count of mismatches does not say.
    reason: str = ""
    # Facts for the report, and things that weaken a pass.
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # The number of elements compared; None if the figures below are still to be measured.
    checked: int | None = None
    mismatches: int = 0
    first_mismatch: tuple[int, ...] | None = None
    worst: Element | None = None
    max_abs_error: float = 0.0
    max_rel_error: float = 0.0
    rmse: float = 0.0
    # The largest error as a multiple of its bound, where each element has one.
    worst_ratio: float | None = None
    saw_finite: bool = True
    # Whether an output of zeros would have passed too; None to have refcheck try that.
    zeros_pass: bool | None = None
    # Likewise for an output of any one value.
    constant_passes: bool | None = None
    # Other reasons why a pass shows little. `validate` issues them as Python warnings.
    weaknesses: tuple[str, ...] = ()
    kind: Literal["mismatch", "dtype"] = "mismatch"
    # More of the reason, which takes work to find, and so waits until every output is judged.
    advice: Callable[[], str] | None = field(default=None, repr=False, compare=False)
    # Of a failure, for explaining it.
    evidence: "Evidence | None" = field(default=None, repr=False, compare=False)
    # Of a pass: whether the values are off by a common factor, which the bound could not refuse.
    may_be_scaled: bool = field(default=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if type(self.passed) is not bool:
            if not isinstance(self.passed, np.bool_):
                raise UsageError(f"Verdict.passed is {type(self.passed).__name__}; give one bool")
            object.__setattr__(self, "passed", bool(self.passed))
        if isinstance(self.notes, str) or isinstance(self.warnings, str):
            raise UsageError("Verdict's notes and warnings are tuples of sentences")


@runtime_checkable
class Strategy(Protocol):
    """Decides whether one output is right."""

    def judge(self, pair: "Pair", /) -> Verdict: ...


def require_strategy(value: object, name: str) -> Strategy:
    if isinstance(value, type) and hasattr(value, "judge"):
        raise UsageError(f"{name} is the class {value.__name__}; call it: {value.__name__}(...)")
    if type(value).__name__ == "InvalidRegion":
        raise UsageError(f"{name} is an InvalidRegion, which compares nothing; give it as guard=")
    if not isinstance(value, Strategy):
        raise UsageError(
            f"{name}={value!r} is not a strategy; give one such as Pointwise(rtol=1e-5), "
            "or any object with a method judge(pair)"
        )
    return value


def verdict_of(strategy: Strategy, pair: "Pair") -> Verdict:
    """Ask a strategy, which may be the user's, and complete its answer."""
    verdict = strategy.judge(pair)
    if not isinstance(verdict, Verdict):
        raise UsageError(
            f"{type(strategy).__name__}.judge returned {type(verdict).__name__}; "
            "return pair.accept(mask) or a refcheck.Verdict"
        )
    return verdict if verdict.checked is not None else pair.with_figures(verdict)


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
        """One fused scan. `bound`, a real array of this pair's shape, adds to what is allowed."""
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
        return replace(
            self,
            actual_view=gather(self.actual_view, flat),
            expected_view=gather(self.expected_view, flat),
            where=self.where and gather(self.where, flat),
            draw=lambda whole: gather(self.draw(whole), flat),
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


class Elements(NamedTuple):
    """Flat arrays on the host. Values are float64, or complex128."""

    actual: Array
    expected: Array
    error: Array
    # None for a strategy that only says which elements are right.
    allowed: Array | None
    wrong: Array
    # False outside an `out`'s mask, where the error is 0.
    counted: Array


def _fetch(view: View, flat: Array | range) -> Array:
    itemsize = view.dtype.itemsize
    if isinstance(flat, range) and view.strides == dense_strides(view.shape, itemsize):
        address = view.address + flat.start * itemsize
        return to_numpy(replace(view, address=address, shape=(len(flat),), strides=(itemsize,)))
    flat = np.arange(flat.start, flat.stop) if isinstance(flat, range) else flat
    return fetch(view, flat)


def _in_64_bits(values: Array) -> Array:
    return values.astype(np.complex128 if kind_of(values.dtype) == "complex" else np.float64)


@dataclass(frozen=True, eq=False)
class Evidence:
    """What a verdict was reached on, for explaining a failure. Nothing here decides one.

    `pair` is what was really compared: under Strided a sample, under Unordered sorted values.
    """

    pair: Pair
    tolerance: Tolerance | None = None
    bound: View | None = None
    # In place of a tolerance: which elements the strategy rejected.
    rejected: View | None = None

    def at(self, flat: Array | range) -> Elements:
        """The elements at flat indices in C order. Only those leave the device."""
        pair = self.pair
        stored = _fetch(pair.actual_view, flat), _fetch(pair.expected_view, flat)
        counted = np.ones(len(flat), bool) if pair.where is None else _fetch(pair.where, flat)
        with np.errstate(all="ignore"):
            actual, expected = map(_in_64_bits, stored)
            same = actual == expected
            if kind_of(stored[0].dtype) == kind_of(stored[1].dtype) == "integer":
                same = stored[0] == stored[1]
            allowed, wrong = self._judged(flat, actual, expected, same)
            error = np.where(same | ~counted, 0, abs(actual - expected))
        return Elements(actual, expected, error, allowed, wrong & counted, counted)

    def element(self, flat: int) -> Element:
        pair = self.pair
        element = pair._element(pair._index(flat), self.tolerance or Tolerance(), self.bound)
        return element if self.tolerance else replace(element, allowed=None)

    def _judged(
        self, flat: Array | range, actual: Array, expected: Array, same: Array
    ) -> tuple[Array | None, Array]:
        rule = self.tolerance
        if rule is None:
            return None, ~same if self.rejected is None else _fetch(self.rejected, flat)
        if rule.equal_nan:
            same |= np.isnan(actual) & np.isnan(expected)
        if rule.rule(self.pair.dtype, self.pair.expected_view.dtype).round_shift:
            expected = _in_64_bits(expected.astype(self.pair.dtype))
            same |= actual == expected
        allowed = rule.atol + rule.rtol * abs(expected)
        if rule.actual_rtol:
            allowed += rule.actual_rtol * abs(actual)
        if self.bound is not None:
            allowed += _fetch(self.bound, flat)
        error = abs(actual - expected)
        within = (error < allowed if rule.strict else error <= allowed) & np.isfinite(error)
        # Integers that differ may be one float64.
        within &= (error > 0) | (allowed > 0)
        return allowed, ~(same | within)
