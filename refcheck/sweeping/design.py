"""Choose a sweep's cases: a greedy covering design over the traits of its sizes.

Each trait of a size, each pair of traits of two sizes, each triple of the main traits and each
order of two sizes has a weight. The next case is the one that shows the most weight, and what it
shows then loses most of its own. The seed picks the pools and breaks ties.
"""

import itertools
import random
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from refcheck.arrays.view import Array
from refcheck.sweeping.space import Point, SizeAxis, Space

TILES = (4, 8, 16, 32, 64, 128, 256, 512, 1024)
OTHER_TILES = (3, 5, 7, 10, 12, 24, 48, 96, 100, 192, 1000)
WARP = 32
# Just under, at and just over.
_SIDES = (-1, 0, 1)
_WITNESSES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)
_LONGEST_WHOLE_POOL, _MOST_CHOICES, _CHOICE_CLASSES = 160, 512, 16

# How much a trait matters, and which values of the pool have it.
Trait = tuple[float, Array]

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


def is_prime(n: int) -> bool:
    """Miller and Rabin's test, which these witnesses make exact below 2**64."""
    if n < 2 or any(n % witness == 0 for witness in _WITNESSES):
        return n in _WITNESSES
    twos = ((n - 1) & (1 - n)).bit_length() - 1
    odd = (n - 1) >> twos
    return all(
        pow(witness, odd, n) == 1 or any(pow(witness, odd << i, n) == n - 1 for i in range(twos))
        for witness in _WITNESSES
    )


def _prime_up_to(n: int) -> int:
    return next((m for m in range(n, 1, -1) if is_prime(m)), 2)


def _powers(high: int) -> list[int]:
    return [2**exponent for exponent in range(1, max(high, 1).bit_length() + 1)]


def _places(axis: SizeAxis, values: Iterable[int]) -> set[int]:
    return {place for place in map(axis.place_from, values) if 0 <= place < len(axis)}


def plain_edges(axis: SizeAxis) -> list[int]:
    """The places of a range's first values, and of those around powers of two and first tiles."""
    low, high = axis.values[0], axis.values[-1]
    middles = [*_powers(high), *(-(-low // tile) * tile for tile in TILES)]
    around = _places(axis, (middle + side for middle in middles for side in _SIDES))
    return sorted(around | set(range(min(4, len(axis)))))


def _anywhere(axis: SizeAxis, rng: random.Random) -> int:
    """A value, as likely to be in one octave as in another half of the time."""
    count = len(axis)
    place = rng.randrange(count) if rng.random() < 0.5 else int(count ** rng.random()) - 1
    return int(axis.values[min(place, count - 1)])


def _pool_of_range(axis: SizeAxis, rng: random.Random, shared: Iterable[int]) -> list[int]:
    low, high = axis.values[0], axis.values[-1]
    middles = [*OTHER_TILES, low + 1, low + 4, low + 7, high - 1, 0]
    for tile in (*TILES, *OTHER_TILES[4:]):
        anchors = [high, high - tile, low + tile, 2 * tile, 3 * tile]
        anchors += [_anywhere(axis, rng) for _ in range(4 if tile in TILES else 1)]
        middles += [anchor // tile * tile for anchor in anchors]
    values = [middle + side for middle in middles for side in _SIDES]
    values += [_anywhere(axis, rng) for _ in range(WARP)]
    values += [start + rest for start in [_anywhere(axis, rng)] for rest in range(WARP)]
    values += map(_prime_up_to, [high, *(_anywhere(axis, rng) for _ in range(8))])
    return sorted(_places(axis, [*values, *shared]) | set(plain_edges(axis)))


class EdgePool(NamedTuple):
    """The places on an axis that a design picks from, and their traits."""

    places: list[int]
    # Those to show at least once, those to show with each such trait of each other axis, and
    # the few to show in every combination over three axes.
    traits: tuple[list[Trait], list[Trait], list[Trait]]
    # Positions in `places`, for the cases in which all sizes do alike: the lowest, the highest,
    # and over, at and under a tile's edge.
    landmarks: list[int]


def _alone(axis: SizeAxis, v: Array) -> Iterator[Trait]:
    low, high = axis.values[0], axis.values[-1]
    for value in (low, high, 0, 1):
        yield 40, v == value
    for value in (low + 1, low + 2, high - 1):
        yield 10, v == value
    for power in _powers(high):
        yield from ((10 if power >= 8 else 3, v == power + side) for side in _SIDES)
        yield 4, (v > power + 1) & (v < power * 3 // 2)
        yield 4, (v >= power * 3 // 2) & (v < 2 * power - 1)
    for side in _SIDES:
        for tile in TILES:
            beside = (v - side) % tile == 0
            # An odd number of tiles is an edge of this tile, and not of the next larger one.
            yield 5, beside & ((v - side) // tile % 2 == 1) & (v > 2 * tile)
            yield 5, beside & (v == v[beside].max(initial=0))
        yield from ((4 if side >= 0 else 2, ((v - side) % t == 0) & (v >= t)) for t in OTHER_TILES)
    for rest in range(WARP):
        yield 6 if rest in (2, WARP - 2) else 2, (v % WARP == rest) & (v > min(WARP, high // 2))
    yield from ((4, (v % 8 == rest) & (v > WARP)) for rest in range(8))
    yield from ((0.5, v == value) for value in v)


def _largest_tile(high: int, most: int) -> int:
    return max((tile for tile in TILES if tile <= most and 2 * tile < high), default=2)


def _in_pairs(axis: SizeAxis, v: Array) -> Iterator[Trait]:
    low, high = axis.values[0], axis.values[-1]
    is_large = v > (low + high) // 2
    yield 3, v == low
    yield 2, v == high
    yield 2, is_large
    yield 0.5, v > high - (high - low) // 8
    yield 1.2, (v > low) & (v < low + 7)
    yield 0.7, (v > low + 1) & (v < WARP - 1)
    yield 0.8, np.array([is_prime(int(value)) for value in v]) & (v > min(WARP, high // 2))
    yield 0.6, (v % 4 == 2) & (v > 2)
    yield 0.6, (v % 8 == 4) & (v > 4)
    yield 0.4, (v % 8 == 0) & (v % WARP != 0)
    yield 0.5, (v & (v - 1) == 0) & (v > 2)
    for side in _SIDES:
        for tile in TILES[:-2]:
            # An edge of a large tile is one of every smaller tile too, and so goes first.
            weight = 2 if tile == _largest_tile(high, 128) else 0.4 if tile >= WARP else 0.2
            yield weight, ((v - side) % tile == 0) & (v > tile - 2)
        yield 0.4, ((v - side) % WARP == 0) & is_large
        yield 0.3, ((v - side) % WARP == 0) & (v > high - (high - low) // 4)


def _in_threes(axis: SizeAxis, v: Array) -> Iterator[Trait]:
    low, high = axis.values[0], axis.values[-1]
    tile = _largest_tile(high, 64)
    yield 1.2, v == low
    yield 0.2, v == high
    yield 0.7, v > (low + high) // 2
    for side in _SIDES:
        yield 1.3 if side >= 0 else 1, ((v - side) % tile == 0) & (v >= tile)


def pool_of(axis: SizeAxis, rng: random.Random, shared: Iterable[int]) -> EdgePool:
    """`shared` are values of other axes, for cases in which two sizes are equal."""
    count = len(axis)
    if not axis.is_range:
        places = sorted(rng.sample(range(count), min(count, _MOST_CHOICES)))
        order, classes = np.arange(len(places)), min(count, _CHOICE_CLASSES)
        members = [order % classes == n for n in range(classes)]
        alone: list[Trait] = [(200, order == n) for n in order]
        traits = alone, [(3.0, has) for has in members], [(1.0, has) for has in members]
        return EdgePool(places, traits, [n % len(places) for n in range(2 + len(_SIDES))])
    is_short = count <= _LONGEST_WHOLE_POOL
    places = list(range(count)) if is_short else _pool_of_range(axis, rng, shared)
    v = np.array([axis.values[place] for place in places], np.int64)
    single, paired, tripled = (
        [trait for trait in level(axis, v) if trait[1].any()]
        for level in (_alone, _in_pairs, _in_threes)
    )
    tile = _largest_tile(axis.values[-1], 128)
    edges = [int(np.argmax(((v - side) % tile == 0) & (v > 1))) for side in reversed(_SIDES)]
    return EdgePool(places, (single, paired, tripled), [0, len(places) - 1, *edges])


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
