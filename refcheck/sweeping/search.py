"""Run a sweep's cases until one fails, and shrink that one.

Results count in the order in which their cases were asked for, and those that an executor ran
ahead are dropped. So the outcome is the same with any executor, or none.
"""

import contextlib
import importlib.util
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

from refcheck.coverage import Coverage, add_coverage
from refcheck.errors import UnsupportedError, UsageError
from refcheck.report.data import Report
from refcheck.sweeping.cases import CaseRequest, CaseResult, FailureMode, Recipe
from refcheck.sweeping.design import OTHER_TILES, TILES, WARP, Design, plain_edges
from refcheck.sweeping.pool import Pool
from refcheck.sweeping.space import Point, moved

_DELAY_SECONDS = 1.0

# "other" is a failure in another way than the first.
Mark = Literal["passed", "failed", "other", "skipped", "error"]
# How many cases may be skipped for each one that was asked for, and at least.
_SKIPS_FOR_A_CASE, _LEAST_SKIPS = 30, 1000
_MOST_WARNINGS = 20
_FIGURES = re.compile(r"(?<![\w\[])\d[\d,.e+-]*")

# An axis with up to this many smaller values has all of them tried; a longer one, both ends.
_LONGEST_SCAN, _LOWEST, _NEAREST = 1024, 256, 128
# The smallest cases of all are tried too, in case several sizes must change together.
_SMALLEST_RUNS, _SMALLEST_LOOKED_AT = 128, 4096
_FIRST_TRADED = 8
_PERIODS = sorted({1, 2, *TILES, *OTHER_TILES, *(2**n for n in range(11, 21))}, reverse=True)


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Progress:
    """A bar. With `wanted` None, long work has one in a terminal or a notebook, not in a log."""

    def __init__(self, wanted: bool | None) -> None:
        is_watched = _in_notebook() or getattr(sys.stderr, "isatty", bool)()
        self._is_shown = is_watched if wanted is None else wanted
        self._delay = 0 if wanted else _DELAY_SECONDS
        self._bar: Any = None

    def start(self, title: str, total: int | None = None) -> None:
        self.close()
        if not self._is_shown:
            return
        # `tqdm.auto` would warn in a notebook that has no widgets, where a bar of text will do.
        has_widgets = _in_notebook() and importlib.util.find_spec("ipywidgets")
        bar = importlib.import_module("tqdm.notebook" if has_widgets else "tqdm").tqdm
        self._bar = bar(desc=title, total=total, unit=" cases", leave=False, delay=self._delay)

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


class Stopped(Exception):
    """No more cases can be run. The argument completes "Shrinking stopped, since ..."."""


@dataclass
class RepeatedWarning:
    """A warning, where it came first, and in how many cases."""

    text: str
    point: Point
    count: int = 0


class Search:
    def __init__(
        self, recipe: Recipe, pool: Pool[CaseRequest, CaseResult], progress: Progress
    ) -> None:
        self.recipe, self.space = recipe, recipe.space
        self.pool, self._progress = pool, progress
        self.marks: dict[Point, Mark] = {}
        # Of the drawn cases, up to the first failure.
        self.ran = self.compared = self.skipped = self.overflowed = self.new_kernels = 0
        self.warnings: dict[str, RepeatedWarning] = {}
        self.not_checked: dict[str, None] = {}
        self.devices: Counter[tuple[str, str]] = Counter()
        self.coverage: Coverage = {}
        self.last_pass: Report | None = None
        self.first_failed_at: Point | None = None
        # The smallest failure so far.
        self._failure: tuple[Point, CaseResult] | None = None
        self.mode: FailureMode | None = None
        # Of the cases after the first failure.
        self.later_runs = self.most_later_runs = 0
        self.first_error: UsageError | None = None

    @property
    def failed_at(self) -> Point | None:
        return self._failure and self._failure[0]

    @property
    def failure(self) -> CaseResult | None:
        return self._failure and self._failure[1]

    def explore(self, cases: int) -> None:
        """Run drawn cases until one fails. Others are drawn in place of those skipped."""
        design = Design(self.space, self.recipe.seed)
        most_skipped = max(_SKIPS_FOR_A_CASE * cases, _LEAST_SKIPS)
        while self.ran < cases and self.skipped < most_skipped:
            points = design.draw(cases - self.ran, self.marks)
            if not points:
                return
            with self._running(map(CaseRequest, points)) as results:
                for request, result in results:
                    self._note_drawn(request.point, result)
                    if self._failure:
                        return
            if self.ran < cases:
                skipped = {point for point in points if self.marks[point] == "skipped"}
                design.learn(set(points) - skipped, skipped)

    def _running(
        self, requests: Iterable[CaseRequest]
    ) -> AbstractContextManager[Iterator[tuple[CaseRequest, CaseResult]]]:
        return contextlib.closing(self.pool.results(requests))

    def _note_drawn(self, point: Point, result: CaseResult) -> None:
        if result.error is not None:
            # A later case may have reached the worker first, and ruined its GPU.
            faults = [pair for pair in self.pool.results_ahead() if pair[1].ruined]
            if not faults:
                raise result.error
            point, result = faults[0][0].point, faults[0][1]
        self.marks[point] = result.status
        if result.report is None:
            self.skipped += 1
            self.overflowed += result.overflowed
            return
        self.ran += 1
        self._progress.advance()
        add_coverage(self.coverage, result.report.coverage)
        if result.status == "failed":
            self.first_failed_at, self.mode = point, result.modes[0]
            self._failure = point, result
            return
        report = self.last_pass = result.report
        self.compared += any(output.checked for output in report.outputs)
        self.new_kernels += result.has_new_kernel
        self.devices[report.device, report.ran_on] += 1
        self.not_checked |= dict.fromkeys(report.not_checked)
        for key, text in {_FIGURES.sub("", text): text for text in report.warnings}.items():
            if key in self.warnings or len(self.warnings) < _MOST_WARNINGS:
                self.warnings.setdefault(key, RepeatedWarning(text, point)).count += 1

    def find_same(self, points: Iterable[Point], most_runs: int | None = None) -> bool:
        """Try these until one fails as the first failure did, and keep that as the smallest."""
        last = None if most_runs is None else self.later_runs + most_runs
        requests = (CaseRequest(point, True, self.mode) for point in self._untried(points))
        with self._running(requests) as results:
            for request, result in results:
                if self._note_later(request.point, result) == "failed":
                    self._failure = request.point, result
                self._require_more(result)
                if self.failed_at == request.point:
                    return True
                if self.later_runs == last:
                    break
        return False

    def probe(self, points: Iterable[Point]) -> None:
        """Only mark these."""
        with self._running(CaseRequest(point, False) for point in self._untried(points)) as results:
            for request, result in results:
                self._note_later(request.point, result)
                self._require_more(result)

    def _untried(self, points: Iterable[Point]) -> Iterator[Point]:
        asked = set()
        for point in points:
            if point not in self.marks and point not in asked:
                asked.add(point)
                yield point

    def _note_later(self, point: Point, result: CaseResult) -> Mark:
        mark: Mark = result.status
        if mark == "failed" and self.mode not in result.modes:
            mark = "other"
        self.marks[point] = mark
        if mark != "skipped":
            self.later_runs += 1
            self._progress.advance()
        # A mistake at other sizes must not cost the failure that was found.
        self.first_error = self.first_error or result.error
        return mark

    def _require_more(self, result: CaseResult) -> None:
        _require_unruined(result)
        if isinstance(result.error, UnsupportedError):
            raise Stopped("a case could not run")
        skips = len(self.marks) - self.ran - self.skipped - self.later_runs
        if (
            self.later_runs >= self.most_later_runs
            or skips > _SKIPS_FOR_A_CASE * self.most_later_runs
        ):
            raise Stopped("it reached its limit; shrink= sets that")


def _require_unruined(result: CaseResult) -> None:
    if result.ruined:
        raise Stopped(
            "a fault has ruined the CUDA context; start Python again, and give isolate=True"
        )


class Shrinker:
    """From a failed case to the smallest that fails in the same way.

    Failing need not be monotonic, so no search can skip a size and be sure. Quick searches get
    close, and then the smaller sizes are tried from the bottom up. Those mostly pass, which is the
    cheap outcome when a failure costs a worker process or a timeout.
    """

    def __init__(self, search: Search) -> None:
        self._search, self._space = search, search.space

    @property
    def _best(self) -> Point:
        assert self._search.failed_at is not None
        return self._search.failed_at

    def shrink(self) -> None:
        """After any gain the quicker searches go again, since the next ones then cost less."""
        assert self._search.failure is not None
        _require_unruined(self._search.failure)
        quick = (self._to_edges, self._together, self._by_periods, self._trade)
        while True:
            before = self._best
            for stage in (*quick, self._scan, self._smallest):
                stage()
                if self._best != before:
                    break
            else:
                return

    @property
    def scanned_all(self) -> bool:
        """Whether every smaller value of each size was tried, with the others as they are."""
        return max(self._best) <= _LONGEST_SCAN

    def _try(self, points: Iterable[Point]) -> bool:
        limit = self._space.rank(self._best)
        return self._search.find_same(p for p in points if self._space.rank(p) < limit)

    def _along(self, number: int, places: Iterable[int]) -> bool:
        best = self._best
        return self._try(moved(best, {number: place}) for place in places if place >= 0)

    def _to_edges(self) -> None:
        # From the last, so that a layout or values that do not matter are the first to go.
        for number, axis in reversed(list(enumerate(self._space.axes))):
            if not axis.is_range:
                self._along(number, range(min(self._best[number], _LONGEST_SCAN)))
        for number in self._space.ranges:
            self._along(number, plain_edges(self._space.axes[number]))

    def _together(self) -> None:
        """Move sizes that are tied, as by m == n, m == n + 1 or m == 2 * n, in step."""
        ranges, axes = self._space.ranges, self._space.axes
        groups = [*itertools.combinations(ranges, 2), *[tuple(ranges)] * (len(ranges) > 2)]
        for group in groups:
            least = min(group, key=lambda n: self._best[n])
            self._try(self._in_step(group, least, plain_edges(axes[least])))

    def _in_step(self, group: tuple[int, ...], lead: int, places: Iterable[int]) -> Iterator[Point]:
        best, axes = self._best, self._space.axes
        sizes = self._space.values_at(best)
        for place in places:
            if place >= best[lead]:
                return
            new, old = axes[lead].values[place], sizes[lead]
            moves = [{n: sizes[n] - old + new for n in group}]
            if old > 0 and all(sizes[n] % old == 0 for n in group):
                moves.append({n: sizes[n] // old * new for n in group})
            for move in moves:
                found = {n: axes[n].place_from(size) for n, size in move.items()}
                if all(0 <= at < len(axes[n]) for n, at in found.items()):
                    yield moved(best, found)

    def _by_periods(self) -> None:
        """Among sizes a period apart, a bug such as n % 32 == 1 and n > 5000 is monotonic."""
        for number in self._space.ranges:
            for period in _PERIODS:
                start = self._best[number]
                if not self._along(number, [start - period]):
                    continue
                failing, passing = 1, start // period + 1
                while passing - failing > 1:
                    middle = (failing + passing) // 2
                    if self._along(number, [start - middle * period]):
                        failing = middle
                    else:
                        passing = middle

    def _trade(self) -> None:
        """Let one size grow as another falls, for a bug in their product or their sum."""
        for falling, growing in itertools.permutations(self._space.ranges, 2):
            self._try(self._trades(falling, growing))

    def _trades(self, falling: int, growing: int) -> Iterator[Point]:
        best, axes = self._best, self._space.axes
        sizes = self._space.values_at(best)
        old, other = sizes[falling], sizes[growing]
        for place in sorted({*range(_FIRST_TRADED), *plain_edges(axes[falling])}):
            if place >= best[falling]:
                return
            if (new := axes[falling].values[place]) < 1:
                continue
            most = min((old * other - 1) // new, axes[growing].values[-1])
            for size in (other + old - new, most, most - (most - other) % WARP):
                if best[growing] < (at := axes[growing].place_from(size)) < len(axes[growing]):
                    yield moved(best, {falling: place, growing: at})

    def _scan(self) -> None:
        for number in self._space.ranges:
            self._along(number, _below(self._best[number]))
        sizes = self._space.values_at(self._best)
        for pair in itertools.combinations(self._space.ranges, 2):
            small, large = sorted(sizes[n] for n in pair)
            if large - small <= 1 or (small > 0 and large % small == 0):
                lead = min(pair, key=lambda n: sizes[n])
                if self._try(self._in_step(pair, lead, _below(self._best[lead]))):
                    return

    def _smallest(self) -> None:
        space, search = self._space, self._search
        if len(space.ranges) < 2 and space.total == max(map(len, space.axes)):
            return
        limit = space.rank(self._best)
        # The layout and the values stay, since under others it would be another bug.
        along = range(len(space.axes) - 2)
        ascending = space.ascending(moved(self._best, dict.fromkeys(along, 0)), along)
        smaller = itertools.takewhile(lambda point: space.rank(point) < limit, ascending)
        search.find_same(itertools.islice(smaller, _SMALLEST_LOOKED_AT), _SMALLEST_RUNS)


def _below(place: int) -> Iterable[int]:
    if place <= _LONGEST_SCAN:
        return range(place)
    return [*range(_LOWEST), *range(place - _NEAREST, place)]
