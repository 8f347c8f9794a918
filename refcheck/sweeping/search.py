"""What a sweep has run and found so far.

Results count in the order in which their cases were asked for, and those that an executor ran
ahead are dropped. So the outcome is the same with any executor, or none.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from refcheck.errors import UnsupportedError, UsageError
from refcheck.report.data import Report
from refcheck.sweeping.cases import Recipe, Request, Result, Way
from refcheck.sweeping.drawing import Design
from refcheck.sweeping.pool import Pool, WorkKillsWorker
from refcheck.sweeping.progress import Progress
from refcheck.sweeping.space import Point

# "other" is a failure in another way than the first.
Mark = Literal["passed", "failed", "other", "skipped", "error"]
# How many cases may be skipped for each one that was asked for, and at least.
_SKIPS_FOR_A_CASE, _LEAST_SKIPS = 30, 1000
_MOST_WARNINGS = 20
_FIGURES = re.compile(r"(?<![\w\[])\d[\d,.e+-]*")


class Stopped(Exception):
    """No more cases can be run. The argument completes "Shrinking stopped, since ..."."""


@dataclass
class Repeated:
    """A warning, where it came first, and in how many cases."""

    text: str
    point: Point
    count: int = 0


class Search:
    def __init__(self, recipe: Recipe, pool: Pool, progress: Progress) -> None:
        self.recipe, self.space = recipe, recipe.space
        self._pool, self._progress = pool, progress
        self.marks: dict[Point, Mark] = {}
        # Of the drawn cases, up to the first failure.
        self.ran = self.compared = self.skipped = self.overflowed = self.new_kernels = 0
        self.warnings: dict[str, Repeated] = {}
        self.not_checked: dict[str, None] = {}
        self.devices: Counter[tuple[str, str]] = Counter()
        self.last_pass: Report | None = None
        self.first_failed_at: Point | None = None
        # The smallest failure so far.
        self._failure: tuple[Point, Result] | None = None
        self.way: Way | None = None
        # Of the cases after the first failure.
        self.later_runs = self.most_later_runs = 0
        self.first_error: UsageError | None = None

    @property
    def failed_at(self) -> Point | None:
        return self._failure and self._failure[0]

    @property
    def failure(self) -> Result | None:
        return self._failure and self._failure[1]

    def explore(self, cases: int) -> None:
        """Run drawn cases until one fails. Others are drawn in place of those skipped."""
        design = Design(self.space, self.recipe.seed)
        most_skipped = max(_SKIPS_FOR_A_CASE * cases, _LEAST_SKIPS)
        while self.ran < cases and self.skipped < most_skipped:
            points = design.draw(cases - self.ran, self.marks)
            if not points:
                return
            with self._running(map(Request, points)) as results:
                for request, result in results:
                    self._note_drawn(request.point, result)
                    if self._failure:
                        return
            if self.ran < cases:
                skipped = {point for point in points if self.marks[point] == "skipped"}
                design.learn(set(points) - skipped, skipped)

    @contextlib.contextmanager
    def _running(self, requests: Iterable[Request]) -> Iterator[Iterator[tuple[Request, Result]]]:
        try:
            with contextlib.closing(self._pool.results(requests)) as results:
                yield results
        except WorkKillsWorker as killed:
            raise UsageError(
                f"with {self.recipe.describe(killed.args[0].point)}: the worker dies each time, "
                "even with the kernel in another process; so build or the reference ends it, or "
                "the case needs more memory than there is"
            ) from killed.__cause__

    def _note_drawn(self, point: Point, result: Result) -> None:
        if result.error is not None:
            # A later case may have reached the worker first, and ruined its GPU.
            faults = [pair for pair in self._pool.results_ahead() if pair[1].ruined]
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
        if result.status == "failed":
            self.first_failed_at, self.way = point, result.ways[0]
            self._failure = point, result
            return
        report = self.last_pass = result.report
        self.compared += any(output.checked for output in report.outputs)
        self.new_kernels += result.has_new_kernel
        self.devices[report.device, report.ran_on] += 1
        self.not_checked |= dict.fromkeys(report.not_checked)
        for key, text in {_FIGURES.sub("", text): text for text in report.warnings}.items():
            if key in self.warnings or len(self.warnings) < _MOST_WARNINGS:
                self.warnings.setdefault(key, Repeated(text, point)).count += 1

    def find_same(self, points: Iterable[Point], most_runs: int | None = None) -> bool:
        """Try these until one fails as the first failure did, and keep that as the smallest."""
        last = None if most_runs is None else self.later_runs + most_runs
        requests = (Request(point, True, self.way) for point in self._untried(points))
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
        with self._running(Request(point, False) for point in self._untried(points)) as results:
            for request, result in results:
                self._note_later(request.point, result)
                self._require_more(result)

    def _untried(self, points: Iterable[Point]) -> Iterator[Point]:
        asked = set()
        for point in points:
            if point not in self.marks and point not in asked:
                asked.add(point)
                yield point

    def _note_later(self, point: Point, result: Result) -> Mark:
        mark: Mark = result.status
        if mark == "failed" and self.way not in result.ways:
            mark = "other"
        self.marks[point] = mark
        if mark != "skipped":
            self.later_runs += 1
            self._progress.advance()
        # A mistake at other sizes must not cost the failure that was found.
        self.first_error = self.first_error or result.error
        return mark

    def _require_more(self, result: Result) -> None:
        require_unruined(result)
        if isinstance(result.error, UnsupportedError):
            raise Stopped("a case could not run")
        skips = len(self.marks) - self.ran - self.skipped - self.later_runs
        if (
            self.later_runs >= self.most_later_runs
            or skips > _SKIPS_FOR_A_CASE * self.most_later_runs
        ):
            raise Stopped("it reached its limit; shrink= sets that")


def require_unruined(result: Result) -> None:
    if result.ruined:
        raise Stopped(
            "a fault has ruined the CUDA context; start Python again, and give isolate=True"
        )
