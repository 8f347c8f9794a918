"""The sizes at which kernels break, and the traits of a size that a bug may depend on."""

import random
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from refcheck.arrays.view import Array
from refcheck.sweeping.space import Axis

TILES = (4, 8, 16, 32, 64, 128, 256, 512, 1024)
OTHER_TILES = (3, 5, 7, 10, 12, 24, 48, 96, 100, 192, 1000)
WARP = 32
# Just under, at and just over.
_SIDES = (-1, 0, 1)
_WITNESSES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)
_LONGEST_WHOLE_POOL, _MOST_CHOICES, _CHOICE_CLASSES = 160, 512, 16

# How much a trait matters, and which values of the pool have it.
Trait = tuple[float, Any]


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


def _places(axis: Axis, values: Iterable[int]) -> set[int]:
    return {place for place in map(axis.place_from, values) if 0 <= place < len(axis)}


def plain_edges(axis: Axis) -> list[int]:
    """The places of a range's first values, and of those around powers of two and first tiles."""
    low, high = axis.values[0], axis.values[-1]
    middles = [*_powers(high), *(-(-low // tile) * tile for tile in TILES)]
    around = _places(axis, (middle + side for middle in middles for side in _SIDES))
    return sorted(around | set(range(min(4, len(axis)))))


def _anywhere(axis: Axis, rng: random.Random) -> int:
    """A value, as likely to be in one octave as in another half of the time."""
    count = len(axis)
    place = rng.randrange(count) if rng.random() < 0.5 else int(count ** rng.random()) - 1
    return int(axis.values[min(place, count - 1)])


def _pool_of_range(axis: Axis, rng: random.Random, shared: Iterable[int]) -> list[int]:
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


class Pool(NamedTuple):
    """The places on an axis that a design picks from, and their traits."""

    places: list[int]
    # Those to show at least once, those to show with each such trait of each other axis, and
    # the few to show in every combination over three axes.
    traits: tuple[list[Trait], list[Trait], list[Trait]]
    # Positions in `places`, for the cases in which all sizes do alike: the lowest, the highest,
    # and over, at and under a tile's edge.
    landmarks: list[int]


def _alone(axis: Axis, v: Array) -> Iterator[Trait]:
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


def _in_pairs(axis: Axis, v: Array) -> Iterator[Trait]:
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


def _in_threes(axis: Axis, v: Array) -> Iterator[Trait]:
    low, high = axis.values[0], axis.values[-1]
    tile = _largest_tile(high, 64)
    yield 1.2, v == low
    yield 0.2, v == high
    yield 0.7, v > (low + high) // 2
    for side in _SIDES:
        yield 1.3 if side >= 0 else 1, ((v - side) % tile == 0) & (v >= tile)


def pool_of(axis: Axis, rng: random.Random, shared: Iterable[int]) -> Pool:
    """`shared` are values of other axes, for cases in which two sizes are equal."""
    count = len(axis)
    if not axis.is_range:
        places = sorted(rng.sample(range(count), min(count, _MOST_CHOICES)))
        order, classes = np.arange(len(places)), min(count, _CHOICE_CLASSES)
        members = [order % classes == n for n in range(classes)]
        alone: list[Trait] = [(200, order == n) for n in order]
        traits = alone, [(3.0, has) for has in members], [(1.0, has) for has in members]
        return Pool(places, traits, [n % len(places) for n in range(2 + len(_SIDES))])
    is_short = count <= _LONGEST_WHOLE_POOL
    places = list(range(count)) if is_short else _pool_of_range(axis, rng, shared)
    v = np.array([axis.values[place] for place in places], np.int64)
    single, paired, tripled = (
        [trait for trait in level(axis, v) if trait[1].any()]
        for level in (_alone, _in_pairs, _in_threes)
    )
    tile = _largest_tile(axis.values[-1], 128)
    edges = [int(np.argmax(((v - side) % tile == 0) & (v > 1))) for side in reversed(_SIDES)]
    return Pool(places, (single, paired, tripled), [0, len(places) - 1, *edges])
