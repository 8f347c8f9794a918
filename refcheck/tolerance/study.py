"""The noisy runs of one reference, kept for as long as its problem, and shared by its outputs."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from tqdm import tqdm

from refcheck.arrays.trees import map_leaves
from refcheck.errors import UsageError
from refcheck.precision import FLOAT32, Format, Precision, Switch, format_of, widest
from refcheck.strategies.source import Source
from refcheck.tolerance import arrays
from refcheck.tolerance.arrays import Array, is_floating
from refcheck.tolerance.envelope import Bound, Envelope
from refcheck.tolerance.numpy_tracer import NumPyTracer
from refcheck.tolerance.operations import Kind
from refcheck.tolerance.rounding import Ranking, Rounding, is_selection, spread_of
from refcheck.tolerance.ties import Ties

RUNS = 24
# A verdict is tried after this many runs. Each bound holds the one before it.
_STAGES = (1, 3, 8, 16)
_SECONDS_BEFORE_PROGRESS = 3.0


def stages(runs: int) -> list[int]:
    return [*(stage for stage in _STAGES if stage < runs), runs]


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(lambda _, leaf: found.append(leaf), tree)
    return found


def _refilled(tree: tuple[Any, ...], leaves: Iterable[Any]) -> tuple[Any, ...]:
    supply = iter(leaves)
    return tuple(map_leaves(lambda _, __: next(supply), tree))


class _Series:
    """The runs in one precision."""

    def __init__(self, expected: list[Array]) -> None:
        self.envelopes = [Envelope(result) for result in expected]
        self.bounds: dict[int, list[Bound]] = {}
        self.runs = 0
        self.switches: set[Switch] = set()
        self.ties: dict[int, list[Ties]] = {}


class Study:
    def __init__(self, source: Source) -> None:
        # Not the source itself, which holds this: a cycle would keep GPU memory until collected.
        self._arguments, self._call, self._widen = source.arguments, source.call, source.widen
        self.expected, self._given = source.results, source.given
        self.formats = [found for view in source.given if (found := format_of(view.dtype))]
        self.kinds: set[Kind] = set()
        self.working: set[Format] = set()
        # Why nothing can be learnt from the reference, if that is so.
        self.obstacle = ""
        self.is_repeatable = True
        # Why the fallback is in use, if it is.
        self.unseen = ""
        self._is_traced, self._is_controlled = True, False
        # For the fallback: how many input elements each result depends on.
        self._length = 1.0
        self._rankings: list[Ranking] = []
        self._series: dict[tuple[Precision, int], _Series] = {}
        self._own_formats: dict[tuple[Switch, ...], list[Format | None]] = {}

    @classmethod
    def of(cls, source: Source) -> "Study":
        if cls not in source.memo:
            source.memo[cls] = cls(source)
        study: Study = source.memo[cls]
        return study

    def own_format(self, position: int, switches: tuple[Switch, ...]) -> Format | None:
        """Of what the reference returns on the caller's own types; None if it refuses them."""
        if switches not in self._own_formats:
            results: list[Any] = [None] * len(self.expected)
            with contextlib.suppress(UsageError), np.errstate(all="ignore"):
                results = (
                    self._call(self._arguments(False), None, False)
                    if self._widen
                    else self.expected
                )
            self._own_formats[switches] = [
                arrays.format_in(y) if is_floating(y) else None for y in results
            ]
        return self._own_formats[switches][position]

    def bound(self, precision: Precision, position: int, stage: int, runs: int) -> Bound | None:
        """After `stage` of at most `runs` runs. None if there is an obstacle."""
        series = self._series.setdefault((precision, runs), _Series(self.expected))
        if stage > 1 or not all(map(is_floating, self.expected)):
            self._control()
        if stage not in series.bounds and not self.obstacle:
            self._advance(series, precision, stage)
            # Fewer runs, and more elements, make an unlucky estimate more likely.
            margins = [
                RUNS / runs * (1 + math.log10(arrays.size(y) or 1) / 10) for y in self.expected
            ]
            cap = math.sqrt(max(precision.storage.roundoff, precision.accumulator.roundoff))
            cap = max([cap, *(math.sqrt(switch.format.roundoff) for switch in precision.switches)])
            with np.errstate(all="ignore"):
                series.bounds[stage] = [
                    envelope.bound(margin, cap if is_floating(y) else None)
                    for envelope, margin, y in zip(
                        series.envelopes, margins, self.expected, strict=True
                    )
                ]
        return None if self.obstacle else series.bounds[stage][position]

    def ties(self, precision: Precision, position: int, runs: int) -> list[Ties]:
        found = self._series[precision, runs].ties.get(position, [])
        return [ties for ties in found if not ties.is_refuted]

    def switches(self, precision: Precision, runs: int) -> set[Switch]:
        """Those that govern some operation of the reference."""
        return self._series[precision, runs].switches

    def _advance(self, series: _Series, precision: Precision, stage: int) -> None:
        if not series.runs and self._rankings:
            for position, result in enumerate(self.expected):
                if "int" in arrays.type_name(result):
                    found = Ties.candidates(self._rankings, arrays.to_host(result))
                    series.ties[position] = list(found)
        numbers = tqdm(
            range(series.runs, stage),
            "refcheck: deriving the bound",
            initial=series.runs,
            total=stage,
            unit=" runs",
            leave=False,
            delay=_SECONDS_BEFORE_PROGRESS,
        )
        for number in numbers:
            series.runs = number + 1
            rounding = self._rounding(precision, number)
            # Noise may take a reference out of its domain, or change the shape of its result.
            with contextlib.suppress(UsageError), np.errstate(all="ignore"):
                results = self._noisy(rounding)
                series.switches |= rounding.switches
                for position, (envelope, y) in enumerate(
                    zip(series.envelopes, results, strict=True)
                ):
                    envelope.add(y)
                    for ties in series.ties.get(position, ()):
                        ties.add(rounding.rankings, arrays.to_host(y))

    def _rounding(self, precision: Precision | None, number: int = 0) -> Rounding:
        shapes = [view.shape for view in self._given if len(view.shape) >= 4]
        has_filters = any(
            {shape[:2], shape[1:3], shape[-2:]} & {(3, 3), (5, 5)} for shape in shapes
        )
        is_narrow = any(given.bits < FLOAT32.bits for given in self.formats)
        return Rounding(precision, number, has_filters, is_narrow)

    def _noisy(self, rounding: Rounding) -> list[Array]:
        def perturbed(_: object, leaf: Any) -> Any:
            if type(leaf) is float:
                return rounding.constant(leaf)
            if not (self.unseen and is_floating(leaf)):
                return leaf
            if any(map(is_floating, self.expected)):
                return rounding.blurred(leaf, self._length)
            return rounding.nudged(leaf)

        results = self._run(map_leaves(perturbed, self._arguments(self._widen)), rounding)
        if self.unseen:
            rounding.switches.update(rounding.precision.switches if rounding.precision else ())
            return [
                rounding.blurred(y, self._length, is_operand=False) if is_floating(y) else y
                for y in results
            ]
        return results

    def _run(self, given: tuple[Any, ...], rounding: Rounding | None) -> list[Array]:
        def traced(reference: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
            assert rounding is not None
            leaves = _leaves(arguments)
            if any(type(leaf).__module__.startswith("jax") for leaf in leaves):
                from refcheck.tolerance import jax_tracer

                return jax_tracer.run(rounding, reference, arguments)
            if not any(map(arrays.is_tensor, (*leaves, *self.expected))):
                return NumPyTracer(rounding).run(reference, arguments)
            from refcheck.tolerance.torch_tracer import TorchTracer

            with TorchTracer(rounding).tracing():
                return reference(*arguments)

        results = self._call(given, traced if rounding and self._is_traced else None, self._widen)
        if rounding:
            self.kinds |= rounding.kinds
            self.working |= rounding.working
        if [y.shape for y in results] != [y.shape for y in self.expected]:
            raise UsageError("its result changed shape")
        return results

    def _control(self) -> None:
        """Find out whether the reference repeats itself, and whether all of it can be traced."""
        if self._is_controlled:
            return
        self._is_controlled, rounding = True, self._rounding(None)
        with np.errstate(all="ignore"):
            try:
                if not self._agrees(self._run(self._arguments(self._widen), rounding)):
                    raise UsageError("tracing changes its result")
                self._rankings = rounding.rankings
                self.unseen = "values leave its array library" if rounding.escaped else ""
            except UsageError as error:
                self._is_traced, self.unseen = False, str(error.__cause__ or error).split("\n")[0]
            if self._is_traced and not self.unseen and not self._has_rounded_unseen():
                return
            self.unseen = self.unseen or "it computes outside its array library"
            try:
                self._prepare_fallback()
            except UsageError as error:
                self.obstacle = f"the reference refuses changed inputs: {error}"

    def _has_rounded_unseen(self) -> bool:
        """Whether a result has more digits than the inputs, though no traced operation rounds."""
        bits = widest(self.formats).bits
        return self.kinds <= {Kind.MOVE, Kind.CAST} and not all(
            arrays.fits(y, bits) for y in self.expected if is_floating(y)
        )

    def _prepare_fallback(self) -> None:
        given = self._arguments(self._widen)
        leaves = _leaves(given)

        def plain(*values: Any) -> list[Array]:
            private = [arrays.copy(v) if arrays.is_array(v) and v.shape else v for v in values]
            return self._run(_refilled(given, private), None)

        if not self._is_traced and not self._agrees(plain(*leaves)):
            self.is_repeatable = False
            self.obstacle = "the reference is not repeatable: a second call gave another result"
            return
        inputs, results = (
            list(filter(is_floating, leaves)),
            list(filter(is_floating, self.expected)),
        )
        if results and len(results) == len(self.expected):
            if inputs and all(is_selection(y, inputs) for y in results):
                self.unseen = ""
                return
        self._length = spread_of(plain, leaves, self.expected)
        if not self._length and self.kinds <= {Kind.MOVE, Kind.CAST} and results:
            self.obstacle = (
                "the reference gives the same result whatever its inputs"
                if inputs
                else "the reference has no floating input to vary"
            )

    def _agrees(self, results: list[Array]) -> bool:
        """With the expected values, to half of their digits: sums may take another order."""
        for result, expected in zip(results, self.expected, strict=True):
            if not arrays.size(expected):
                continue
            same = (result == expected) | ((result != result) & (expected != expected))
            if not bool(same.all()):
                if not is_floating(expected):
                    return False
                sizes = abs(arrays.finite_or_zero(arrays.wide(expected)))
                limit = math.sqrt(arrays.format_in(expected).roundoff) * (sizes + sizes.mean())
                if not bool(
                    (same | (abs(result - expected) <= limit + sys.float_info.epsilon**0.75)).all()
                ):
                    return False
        return True
