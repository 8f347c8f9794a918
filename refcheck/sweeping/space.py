"""The cases that a sweep may draw: an axis for each size, and a point for each case."""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from refcheck.errors import UsageError

# For each axis, a place among its values.
Point = tuple[int, ...]
_LARGEST_SIZE = 2**61


@dataclass(frozen=True, eq=False)
class SizeAxis:
    name: str
    # Simplest first: an ascending range, or a list of choices.
    values: Sequence[Any]

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_range(self) -> bool:
        return isinstance(self.values, range)

    def place_from(self, value: int) -> int:
        """In a range, the place of the first value that is at least this. It may lie outside."""
        values: Any = self.values
        return int(-((values.start - value) // values.step))


def is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _distinct(choices: list[Any]) -> list[Any]:
    # Equality is no guide to other objects: np.dtype("f4") == "f4", and arrays give no answer.
    kept = {(type(c), c if type(c) in (int, str) else id(c)): c for c in choices}
    return list(kept.values())


def _axis_of(name: object, given: object) -> SizeAxis:
    if not isinstance(name, str):
        raise UsageError(f"sizes has the key {name!r}; each must name a parameter of build")
    place = f"sizes[{name!r}]"
    if isinstance(given, tuple) and len(given) == 2 and all(map(is_whole, given)):
        if given[0] > given[1]:
            raise UsageError(f"{place} is {given}, whose low is over its high; swap them")
        given = range(int(given[0]), int(given[1]) + 1)
    if not isinstance(given, list | range):
        remedy = f"{list(given)!r}" if isinstance(given, tuple) else f"[{given!r}]"
        raise UsageError(
            f"{place} is {given!r}; give (low, high) in whole numbers, or a list of choices, "
            f"such as {remedy}"
        )
    if not given:
        raise UsageError(f"{place} is empty; give at least one choice")
    if isinstance(given, list):
        return SizeAxis(name, _distinct(given))
    if max(abs(given[0]), abs(given[-1])) > _LARGEST_SIZE:
        raise UsageError(f"{place} reaches past 2**61; give a smaller range, or a list")
    return SizeAxis(name, given if given.step > 0 else given[::-1])


def axes_of(sizes: object) -> list[SizeAxis]:
    if not isinstance(sizes, Mapping) or not sizes:
        raise UsageError(
            f"sizes is {sizes!r}; give a dict such as {{'n': (1, 1000), 'dtype': ['float32']}}"
        )
    return [_axis_of(name, given) for name, given in sizes.items()]


def moved(point: Point, places: Mapping[int, int]) -> Point:
    return tuple(places.get(number, place) for number, place in enumerate(point))


class Space:
    """The axes of `sizes`, and after them one of layouts and one of values."""

    def __init__(self, sizes: Sequence[SizeAxis], layouts: list[str], values: list[str]) -> None:
        self.axes = (*sizes, SizeAxis("layout", layouts), SizeAxis("values", values))
        self.ranges = [n for n, axis in enumerate(self.axes) if axis.is_range and len(axis) > 1]
        self.total = math.prod(map(len, self.axes))

    def values_at(self, point: Point) -> list[Any]:
        return [axis.values[place] for axis, place in zip(self.axes, point, strict=True)]

    def case_at(self, point: Point) -> tuple[dict[str, Any], str, str]:
        """The sizes, the layout and the values."""
        *sizes, layout, values = self.values_at(point)
        return {a.name: size for a, size in zip(self.axes, sizes, strict=False)}, layout, values

    def rank(self, point: Point) -> tuple[int, Point]:
        """What "smaller" means: the product of the sizes, and then earlier places."""
        # A range that starts under 1 counts from its start.
        ranges = ((self.axes[n].values, point[n]) for n in self.ranges)
        return math.prod(values[at] + max(1 - values[0], 0) for values, at in ranges), point

    def ascending(self, first: Point | None = None, along: Sequence[int] = ()) -> Iterator[Point]:
        """Every point by rank; or those that `first` leads to, along some axes."""
        along = along or range(len(self.axes))
        waiting = [(self.rank(first or (0,) * len(self.axes)), 0)]
        while waiting:
            (_, point), start = heapq.heappop(waiting)
            yield point
            # Axes are raised in order, so that one path leads to each point.
            for position, number in enumerate(along[start:], start):
                if point[number] + 1 < len(self.axes[number]):
                    following = moved(point, {number: point[number] + 1})
                    heapq.heappush(waiting, (self.rank(following), position))
