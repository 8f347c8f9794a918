"""Which sizes pass and which fail, as plain data."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from refcheck.sweeping.search import Mark, Search
from refcheck.sweeping.space import Point, moved
from refcheck.sweeping.spelling import shown

# A warp to each side shows the commonest period.
_REACH = 32
# Each crash or timeout costs a process, so few are sought.
_COSTLY_REACH = 2
_MOST_CHOICES, _MOST_DOTS = 12, 2500


@dataclass(frozen=True)
class Strip:
    """One size changes, and the others are those of the smallest case."""

    name: str
    is_range: bool
    labels: tuple[str, ...]
    # None for a case that was not run.
    marks: tuple[Mark | None, ...]
    # The position of the smallest case.
    smallest: int


@dataclass(frozen=True)
class Scatter:
    """The cases that ran, by one or two of their sizes."""

    names: tuple[str, ...]
    bounds: tuple[tuple[int, int], ...]
    dots: tuple[tuple[tuple[int, ...], Mark], ...]

    def share(self, axis: int, value: int) -> float:
        """How far along its logarithmic axis a value lies."""
        low, high = self.bounds[axis]
        unit = max(low, 1)
        return math.log1p((value - low) / unit) / math.log1p((high - low) / unit)

    def ticks(self, axis: int, gap: float) -> list[int]:
        """The ends, and the powers of two that leave a share of `gap` to each side."""
        low, high = self.bounds[axis]
        ticks = [low]
        for power in (2**n for n in range(62) if low < 2**n < high):
            if self.share(axis, ticks[-1]) + gap <= self.share(axis, power) <= 1 - gap:
                ticks.append(power)
        return [*ticks, high]

    def title(self, place: tuple[int, ...]) -> str:
        return ", ".join(map("{}={}".format, self.names, place))


def _lines(search: Search) -> Iterator[tuple[int, Sequence[int]]]:
    point, way = search.failed_at, search.way
    assert point is not None and way is not None
    is_costly = way[0] == "timeout" or (way[0] == "crash" and "raised" not in way[2])
    for number, axis in enumerate(search.space.axes):
        at, reach = point[number], _REACH if axis.is_range else _MOST_CHOICES // 2
        end = at + 1 + (_COSTLY_REACH if is_costly else reach)
        if not axis.is_range and len(axis) <= _MOST_CHOICES and not is_costly:
            yield number, range(len(axis))
        else:
            yield number, range(max(at - reach, 0), min(end, len(axis)))


def points_around(search: Search) -> list[Point]:
    point = search.failed_at or ()
    return [moved(point, {number: at}) for number, places in _lines(search) for at in places]


def strips_of(search: Search) -> tuple[Strip, ...]:
    point, strips = search.failed_at or (), []
    for number, places in _lines(search):
        axis = search.space.axes[number]
        marks = tuple(search.marks.get(moved(point, {number: at})) for at in places)
        if sum(mark is not None for mark in marks) > 1:
            values = (axis.values[at] for at in places)
            labels = tuple(value if isinstance(value, str) else shown(value) for value in values)
            strips.append(
                Strip(axis.name, axis.is_range, labels, marks, places.index(point[number]))
            )
    return tuple(strips)


def scatter_of(search: Search) -> Scatter | None:
    space, smallest = search.space, search.failed_at
    # A size that could not shrink to its lowest is one that matters.
    numbers = sorted(sorted(space.ranges, key=lambda n: not (smallest and smallest[n]))[:2])
    if not numbers:
        return None
    dots: dict[tuple[int, ...], Mark] = {}
    for point, mark in search.marks.items():
        place = tuple(space.axes[n].values[point[n]] for n in numbers)
        has_room = len(dots) < _MOST_DOTS or mark == "failed"
        if mark in ("passed", "failed", "other") and has_room and dots.get(place) != "failed":
            dots[place] = mark
    axes = [space.axes[n] for n in numbers]
    bounds = tuple((axis.values[0], axis.values[-1]) for axis in axes)
    return Scatter(tuple(axis.name for axis in axes), bounds, tuple(dots.items()))
