"""The noisy runs of one reference, kept for as long as its problem, and shared by its outputs."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from refcheck.arrays.reading import map_leaves
from refcheck.errors import UsageError
from refcheck.precision import FLOAT32, Format, Precision, Switch, format_of, narrowest, widest
from refcheck.strategies.pair import Source
from refcheck.tolerance import fallback
from refcheck.tolerance.envelope import Bound
from refcheck.tolerance.noise import LONGEST_FORMULA, Noise, Ranking
from refcheck.tolerance.rules import Rounding
from refcheck.tolerance.series import Series
from refcheck.tolerance.ties import Ties
from refcheck.tracing import arrays, sharing_ties, trace
from refcheck.tracing.arrays import Array, is_floating
from refcheck.tracing.operations import STEPS, Kind

RUNS = 24
# A verdict is tried after this many runs.
_STAGES = (1, 3, 8, 16)
_SECONDS_BEFORE_PROGRESS = 3.0
# A decomposed operation may differ in its last bit, and take this share of elements over a step.
_AT_AN_EDGE = 0.01
# For a run with no noise.
_PLAIN = Precision(FLOAT32, FLOAT32, FLOAT32)
# None moves nothing, but has tied maxima share their gradient.
Nudge = Callable[[Array], Array] | None
_NoisyRun = tuple[Noise, list[Array]]


def stages(runs: int) -> list[int]:
    return [*(stage for stage in _STAGES if stage < runs), runs]


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(lambda _, leaf: found.append(leaf), tree)
    return found


def _refilled(tree: tuple[Any, ...], leaves: Iterable[Any]) -> tuple[Any, ...]:
    supply = iter(leaves)
    return tuple(map_leaves(lambda _, __: next(supply), tree))


class Study:
    def __init__(self, source: Source) -> None:
        # Not the source itself, which holds this: a cycle would keep GPU memory until collected.
        self._arguments, self._call, self._widen = source.arguments, source.call, source.widen
        self.expected = source.results
        # Without the incoming gradients, which could pass for filters.
        self._shapes = [view.shape for view in (source.forward or source).given]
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
        self._depth = 0
        self._rankings: list[Ranking] = []
        self._signs: list[Array] = []
        # Whether the reference uses float64's limits, and the format whose own replace them.
        self.has_limits = False
        self._limits: Format | None = None
        self.series: dict[tuple[Precision, int], Series] = {}
        self._own: dict[tuple[Switch, ...], list[Array | None]] = {}
        self.is_gradient = bool(source.differentiated)
        self._differentiated = source.differentiated if source.widen else ()
        self._forward, self._lent = source.forward, dict[Precision, _NoisyRun]()
        self._nudged: dict[Nudge, list[Array] | None] = {}

    @classmethod
    def of(cls, source: Source) -> "Study":
        if cls not in source.memo:
            source.memo[cls] = cls(source)
        study: Study = source.memo[cls]
        return study

    def own_result(self, position: int, switches: tuple[Switch, ...]) -> Array | None:
        """What the reference returns on the caller's own types; None if it refuses them."""
        if switches not in self._own:
            self._own[switches] = [None] * len(self.expected) if self._widen else self.expected
            with contextlib.suppress(UsageError):
                if self._widen:
                    self._own[switches] = self._call(self._arguments(False), None, False)
        return self._own[switches][position]

    def nudged(self, nudge: Nudge, position: int) -> Array | None:
        """A gradient for inputs that were moved a little. None if the results are no gradients."""

        def moved(path: Any, leaf: Any) -> Any:
            is_moved = path in self._differentiated and is_floating(leaf)
            return nudge(leaf) if nudge and is_moved else leaf

        if self._differentiated and nudge not in self._nudged:
            self._nudged[nudge] = None
            with contextlib.suppress(UsageError):
                given = map_leaves(moved, self._arguments(True))
                self._nudged[nudge] = self._call(given, None if nudge else sharing_ties, True)
        results = self._nudged.get(nudge)
        return None if results is None else results[position]

    def on_edges(self, series: Series, position: int) -> Array | None:
        """The result if each `sign` that the runs changed is zero, as when its terms cancel."""
        if series.edges and series.on_edges is None:
            noise = self._noise(_PLAIN, None)
            noise.edges, series.on_edges = series.edges, self.expected
            with contextlib.suppress(UsageError):
                series.on_edges = self._run(self._arguments(self._widen), noise)
        return series.on_edges and series.on_edges[position]

    def with_limits(self, source: Source, limits: Format) -> Source | None:
        """The same reference, as wide, but with `finfo` answered for a narrower format."""
        if limits not in source.memo:
            noise = self._noise(_PLAIN, None)
            noise.limits, source.memo[limits] = limits, None
            with contextlib.suppress(UsageError):
                results = [arrays.copy(y) for y in self._run(self._arguments(self._widen), noise)]
                source.memo[limits] = replace(source, results=results, memo={}, forward=None)
                Study.of(source.memo[limits])._limits = limits
        limited: Source | None = source.memo[limits]
        return limited

    @property
    def is_recurrence(self) -> bool:
        return self._depth > LONGEST_FORMULA

    def has_intermediates(self) -> bool:
        """Whether the reference rounds in more than one class of operation."""
        self._control()
        return len(self.kinds - {Kind.MOVE, Kind.CAST}) > 1

    def bound(self, precision: Precision, position: int, stage: int, runs: int) -> Bound | None:
        """After `stage` of at most `runs` runs. None if there is an obstacle."""
        series = self.series.get((precision, runs)) or self._new_series(precision)
        self.series[precision, runs] = series
        if stage > 1 or not all(map(is_floating, self.expected)):
            self._control()
        if stage not in series.bounds and not self.obstacle:
            self._advance(series, precision, stage)
            series.bounds[stage] = series.current_bounds(RUNS / runs)
        return None if self.obstacle else series.bounds[stage][position]

    def redrawn(self, precision: Precision, position: int, draws: int, runs: int) -> Bound:
        """The first stage's bound, after so many more draws of its run."""
        series = self.series[precision, runs]
        for draw in range(len(series.redrawn), draws):
            self._advance(other := self._new_series(precision), precision, 1, draw + 1)
            earlier = series.redrawn[-1] if draw else series.bounds[1]
            bounds = other.current_bounds(RUNS / runs)
            series.redrawn.append(list(map(Bound.joined, earlier, bounds)))
        return series.redrawn[draws - 1][position]

    def _new_series(self, precision: Precision) -> Series:
        return Series(self.expected, precision, self.is_gradient)

    def _advance(self, series: Series, precision: Precision, stage: int, draw: int = 0) -> None:
        from tqdm import tqdm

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
            try:
                noise, results = self._run_number(precision, number, draw)
            except UsageError as error:
                # Noise may take a reference out of its domain, or change its result's shape.
                series.failures += 1
                if self._is_controlled and series.failures == series.runs > 2:
                    self._fall_back(error)
            else:
                series.add(noise, results, self._signs)

    def _run_number(self, precision: Precision, number: int, draw: int) -> _NoisyRun:
        """The first of a forward pass may have come with that of its gradients."""
        is_first = not (number or draw or self.unseen)
        if is_first and precision in self._lent:
            self._learn_from(self._lent[precision][0])
            return self._lent.pop(precision)
        results = self._noisy(noise := self._noise(precision, number, draw))
        if is_first and self._forward and noise.forward:
            Study.of(self._forward)._borrow(*noise.forward)
        return noise, results

    def _borrow(self, noise: Noise, results: list[Array]) -> None:
        forms = [[(y.shape, y.dtype) for y in each] for each in (results, self.expected)]
        if not self.series and forms[0] == forms[1] and all(map(is_floating, results)):
            self._lent = {noise.precision: (noise, [y.detach() for y in results])}

    def _learn_from(self, noise: Noise) -> None:
        self.kinds |= noise.kinds
        self.working |= noise.working

    def _noise(self, precision: Precision, number: int | None, draw: int = 0) -> Rounding:
        least = narrowest(FLOAT32, *self.formats)
        known = self._shapes, least, self.is_gradient, self._depth
        return Rounding(precision, number, *known, draw=draw, limits=self._limits)

    def _noisy(self, noise: Rounding) -> list[Array]:
        def blurred(array: Array) -> Array:
            return fallback.perturbed(noise, array, self._length, noise.storage)

        def perturbed(_: object, leaf: Any) -> Any:
            if not (self.unseen and is_floating(leaf)):
                return noise.named(leaf)
            return blurred(leaf) if arrays.floating(self.expected) else fallback.nudged(noise, leaf)

        results = self._run(map_leaves(perturbed, self._arguments(self._widen)), noise)
        noise.switches.update(noise.precision.switches if self.unseen else ())
        return arrays.each(blurred, results) if self.unseen else results

    def _run(self, given: tuple[Any, ...], noise: Rounding | None) -> list[Array]:
        def traced(reference: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
            assert noise is not None
            return trace(noise, reference, arguments, [*_leaves(arguments), *self.expected])

        results = self._call(given, traced if noise and self._is_traced else None, self._widen)
        if noise:
            self._learn_from(noise)
            self._depth = noise.depth
        if [y.shape for y in results] != [y.shape for y in self.expected]:
            raise UsageError("its result changed shape")
        return results

    def _control(self) -> None:
        """Find out whether the reference repeats itself, and whether all of it can be traced."""
        if self._is_controlled:
            return
        self._is_controlled, noise = True, self._noise(_PLAIN, None)
        try:
            results = self._run(self._arguments(self._widen), noise)
            if not self._agrees(results, _AT_AN_EDGE * bool(noise.kinds & STEPS)):
                raise UsageError("tracing changes its result")
        except UsageError as error:
            self._fall_back(error)
            return
        self._rankings, self._signs, self.has_limits = noise.rankings, noise.signs, noise.has_limits
        if noise.escaped or self._has_rounded_unseen():
            self._fall_back(None)

    def _fall_back(self, error: UsageError | None) -> None:
        """After an error, stop tracing. Otherwise trace what can be, and perturb inputs too."""
        if self.unseen:
            self.obstacle = f"the reference refuses changed inputs: {error}"
            return
        self.unseen = "it computes outside its array library"
        if error:
            cause = error.__cause__ or error
            self._is_traced, self.unseen = False, str(cause).split("\n")[0] or repr(cause)
            for series in self.series.values():
                series.envelopes, series.bounds = [e.emptied() for e in series.envelopes], {}
                series.redrawn = []
        try:
            self._measure_spread()
        except UsageError as refusal:
            self._fall_back(refusal)

    def _has_rounded_unseen(self) -> bool:
        """Whether a result has more digits than the inputs, though no traced operation rounds."""
        bits = widest(self.formats).bits
        return self.kinds <= {Kind.MOVE, Kind.CAST} and not all(
            arrays.fits(y, bits) for y in self.expected if is_floating(y)
        )

    def _measure_spread(self) -> None:
        given = self._arguments(self._widen)
        leaves = _leaves(given)

        def plain(*values: Any) -> list[Array]:
            private = [arrays.copy(v) if arrays.is_array(v) and v.shape else v for v in values]
            return self._run(_refilled(given, private), None)

        if not self._is_traced and not self._agrees(plain(*leaves)):
            self.is_repeatable = False
            self.obstacle = "the reference is not repeatable: a second call gave another result"
            return
        inputs, results = arrays.floating(leaves), arrays.floating(self.expected)
        is_floating_only = inputs and len(results) == len(self.expected)
        if is_floating_only and all(fallback.is_selection(y, inputs) for y in results):
            self.unseen = ""
            return
        self._length = fallback.spread_of(plain, leaves, self.expected)
        if not self._length and self.kinds <= {Kind.MOVE, Kind.CAST} and results:
            self.obstacle = (
                "the reference gives the same result whatever its inputs"
                if inputs
                else "the reference has no floating input to vary"
            )

    def _agrees(self, results: list[Array], but_for: float = 0.0) -> bool:
        """With the expected values, to half of their digits: sums may take another order.

        `but_for` is the share of the elements that need not.
        """
        for result, expected in zip(results, self.expected, strict=True):
            same = (result == expected) | ((result != result) & (expected != expected))
            if is_floating(expected) and not same.all():
                sizes = abs(arrays.finite_or_zero(arrays.wide(expected)))
                roundoff = narrowest(arrays.format_in(expected), *self.working).roundoff
                limit = roundoff**0.5 * (sizes + sizes.mean()) + roundoff**0.75
                same = same | (abs(result - expected) <= limit)
            if int((~same).sum()) > but_for * arrays.size(expected):
                return False
        return True
