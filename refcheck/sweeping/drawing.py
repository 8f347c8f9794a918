"""Choose a sweep's cases: a greedy covering design over the traits of its sizes.

Each trait of a size, each pair of traits of two sizes, each triple of the main traits and each
order of two sizes has a weight. The next case is the one that shows the most weight, and what it
shows then loses most of its own. The seed picks the pools and breaks ties.
"""

import itertools
import random
from collections import Counter
from collections.abc import Collection, Iterator
from functools import reduce

import numpy as np

from refcheck.arrays.view import Array
from refcheck.sweeping.edges import pool_of
from refcheck.sweeping.space import Point, Space

# What is left of a weight once a case has shown it. A bug may need more than we know of, so
# showing it again is worth a little.
_LEFT = 0.02
# Beside a size of 1 or 2 most of a kernel is idle, so that a trait is only half shown.
_LEFT_BESIDE_TINY = 0.6
# By the number of axes. Triples are many, and each is less likely to matter.
_SCALES = {1: 1.0, 2: 1.0, 3: 5.0}
_MOST_AXES_IN_THREES = 6
# For one size under, equal to and over another.
_ORDER_WEIGHTS = (30.0, 70.0, 30.0)
_LEFT_OF_ORDER = 0.4
# After this many cases little weight is left, and plain draws are much quicker.
_MOST_DESIGNED = 300
_STARTS, _MOST_TRIES = 4, 30

# For each axis of the design, a row of its pool.
_Rows = list[int]


def _line(i: int, rows: _Rows) -> tuple[int, ...]:
    return i, *rows[:i], *rows[i + 1 :]


class Design:
    def __init__(self, space: Space, seed: int) -> None:
        self._space, self._rng = space, random.Random(seed)
        self._numbers = [n for n, axis in enumerate(space.axes) if len(axis) > 1]
        axes = [space.axes[n] for n in self._numbers]
        bounds = [axis.values[end] for axis in axes if axis.is_range for end in (0, -1)]
        self._pools = [pool_of(axis, self._rng, bounds) for axis in axes]
        self._sizes = {
            i: np.array([axis.values[place] for place in self._pools[i].places])
            for i, axis in enumerate(axes)
            if axis.is_range
        }
        # By axis and strength: a row for each place of the pool, a column for each trait.
        self._has = [
            [np.array([has for _, has in traits], float).T for traits in pool.traits]
            for pool in self._pools
        ]
        self._weights = dict(self._first_weights())
        self._orders = {
            pair: np.array(_ORDER_WEIGHTS) for pair in itertools.combinations(self._sizes, 2)
        }
        # How likely each place is to give a valid case, from the cases that were skipped.
        self._promise = [np.ones(len(pool.places)) for pool in self._pools]
        self._valid: set[tuple[int, int]] = set()
        self._designed: dict[Point, _Rows] = {}
        # The rows that designed cases have on a line along one axis.
        self._taken: dict[tuple[int, ...], _Rows] = {}
        self._landmarks = map(list, zip(*(pool.landmarks for pool in self._pools), strict=True))
        self._everything = space.ascending()

    def _first_weights(self) -> Iterator[tuple[tuple[int, ...], Array]]:
        count = len(self._pools)
        for strength in (1, 2, 3) if count <= _MOST_AXES_IN_THREES else (1, 2):
            for group in itertools.combinations(range(count), strength):
                factors = [[w for w, _ in self._pools[i].traits[strength - 1]] for i in group]
                # An axis is in more groups among many axes, and must not count for more.
                scale = _SCALES[strength] / max(count - 2, 1) ** (strength - 1)
                yield group, scale * reduce(np.multiply.outer, map(np.array, factors))

    def draw(self, count: int, tried: Collection[Point]) -> list[Point]:
        """Up to `count` cases that have not been tried, smallest first."""
        if self._space.total - len(tried) <= count:
            return [point for point in self._space.ascending() if point not in tried]
        drawn: set[Point] = set()
        while len(drawn) < count:
            tries = itertools.chain(self._candidates(), self._everything)
            point = next(point for point in tries if point not in drawn and point not in tried)
            drawn.add(point)
            if point in self._designed:
                self._show(self._designed[point], 1)
        return sorted(drawn, key=self._space.rank)

    def learn(self, ran: Collection[Point], skipped: Collection[Point]) -> None:
        """A skipped case showed nothing, and its sizes are less likely to be valid."""
        for point in skipped:
            if point in self._designed:
                self._show(self._designed[point], -0.8)
        self._valid |= {(n, point[n]) for point in ran for n in self._numbers}
        skips = Counter((n, point[n]) for point in skipped for n in self._numbers)
        for n, pool, promise in zip(self._numbers, self._pools, self._promise, strict=True):
            for row, place in enumerate(pool.places):
                fallen = max(promise[row] * 0.5 ** skips[n, place], 0.01)
                promise[row] = 1 if (n, place) in self._valid else fallen

    def _candidates(self) -> Iterator[Point]:
        if len(self._designed) < _MOST_DESIGNED:
            for rows in itertools.chain(self._landmarks, self._climbed()):
                point = self._point(rows)
                if point not in self._designed:
                    self._designed[point] = rows
                    for i, row in enumerate(rows):
                        self._taken.setdefault(_line(i, rows), []).append(row)
                    yield point
        for _ in range(_MOST_TRIES):
            point = self._point(self._random_rows())
            # Some sizes come from anywhere, for the bugs that sit at no known edge.
            yield tuple(
                self._rng.randrange(len(axis)) if self._rng.random() < 0.25 else place
                for axis, place in zip(self._space.axes, point, strict=True)
            )

    def _climbed(self) -> Iterator[_Rows]:
        found = [self._climb(self._random_rows()) for _ in range(_STARTS)]
        yield from (rows for _, rows in sorted(found, reverse=True))

    def _point(self, rows: _Rows) -> Point:
        point = [0] * len(self._space.axes)
        for n, pool, row in zip(self._numbers, self._pools, rows, strict=True):
            point[n] = pool.places[row]
        return tuple(point)

    def _random_rows(self) -> _Rows:
        return [self._rng.choices(range(len(p)), p.tolist())[0] for p in self._promise]

    def _climb(self, rows: _Rows) -> tuple[float, _Rows]:
        """Improve one axis at a time. Gives the worth of the case too."""
        order = self._rng.sample(range(len(rows)), len(rows))
        for i in order * 2:
            gains = self._gains(i, rows) * self._promise[i]
            gains[self._taken.get(_line(i, rows), [])] = 0
            rows[i] = self._rng.choice(np.flatnonzero(gains >= 0.97 * gains.max()).tolist())
        worth = sum(float(self._weights[group][cells].sum()) for group, cells in self._cells(rows))
        worth += sum(weights[self._order(pair, rows)] for pair, weights in self._orders.items())
        return worth, rows

    def _gains(self, i: int, rows: _Rows) -> Array:
        """The weight that each place of one axis would show, with the others as they are."""
        gains = np.zeros(len(self._pools[i].places))
        for group, weights in self._weights.items():
            if i in group:
                level = len(group) - 1
                for position in reversed(range(len(group))):
                    if (j := group[position]) != i:
                        has = self._has[j][level][rows[j]]
                        weights = weights.swapaxes(position, -1) @ has
                gains += self._has[i][level] @ weights
        for (first, second), weights in self._orders.items():
            if i == first:
                gains += weights[1 + np.sign(self._sizes[i] - self._sizes[second][rows[second]])]
            elif i == second:
                gains += weights[1 + np.sign(self._sizes[first][rows[first]] - self._sizes[i])]
        return gains

    def _order(self, pair: tuple[int, int], rows: _Rows) -> int:
        first, second = (self._sizes[i][rows[i]] for i in pair)
        return 1 + int(np.sign(first - second))

    def _cells(self, rows: _Rows) -> Iterator[tuple[tuple[int, ...], tuple[Array, ...]]]:
        shown = [
            [np.flatnonzero(has[row]) for has in levels]
            for levels, row in zip(self._has, rows, strict=True)
        ]
        for group in self._weights:
            yield group, np.ix_(*(shown[i][len(group) - 1] for i in group))

    def _show(self, rows: _Rows, power: float) -> None:
        """Take weight from what a case shows; with a negative power, give it back."""
        tiny = {i for i, sizes in self._sizes.items() if sizes[rows[i]] <= 2 and sizes[-1] > 8}
        for group, cells in self._cells(rows):
            left = _LEFT_BESIDE_TINY if tiny - set(group) else _LEFT
            self._weights[group][cells] *= left**power
        for pair, weights in self._orders.items():
            weights[self._order(pair, rows)] *= _LEFT_OF_ORDER**power
