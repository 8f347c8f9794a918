"""From a failed case to the smallest that fails in the same way.

Failing need not be monotonic, so no search can skip a size and be sure. Quick searches get close,
and then the smaller sizes are tried from the bottom up. Those mostly pass, which is the cheap
outcome when a failure costs a worker process or a timeout.
"""

import itertools
from collections.abc import Iterable, Iterator

from refcheck.sweeping.edges import OTHER_TILES, TILES, WARP, plain_edges
from refcheck.sweeping.search import Search
from refcheck.sweeping.space import Point, moved

# An axis with up to this many smaller values has all of them tried; a longer one, both ends.
_LONGEST_SCAN, _LOWEST, _NEAREST = 1024, 256, 128
# The smallest cases of all are tried too, in case several sizes must change together.
_SMALLEST_RUNS, _SMALLEST_LOOKED_AT = 128, 4096
_FIRST_TRADED = 8
_PERIODS = sorted({1, 2, *TILES, *OTHER_TILES, *(2**n for n in range(11, 21))}, reverse=True)


class Shrinker:
    def __init__(self, search: Search) -> None:
        self._search, self._space = search, search.space

    @property
    def _best(self) -> Point:
        assert self._search.failed_at is not None
        return self._search.failed_at

    def shrink(self) -> None:
        """After any gain the quicker searches go again, since the next ones then cost less."""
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
