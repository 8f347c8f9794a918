"""Right values in the wrong places: an output that is transposed or shifted."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from refcheck.arrays.view import Array
from refcheck.report.diagnosis.models import (
    FEWEST,
    Fit,
    Slack,
    error_left,
    spares_the_rest,
)
from refcheck.report.diagnosis.places import nouns
from refcheck.report.diagnosis.statistics import ErrorStatistics, Values
from refcheck.wording import count_of

Shape = tuple[int, ...]
# From flat indices of the output to those of the expected values that they would hold.
IndexMap = Callable[[Array], Array]

_REACH, _LOOKUPS, _PROBES = 2**15, 2**18, 48


def _probes(values: Values, count: int = _PROBES) -> Values:
    return values[np.random.default_rng(0).permutation(len(values))[:count]]


def _orders(shape: Shape) -> Iterator[tuple[int, ...]]:
    """Orders of the axes, plain swaps first."""
    axes = [axis for axis, extent in enumerate(shape) if extent > 1][-8:]
    identity = list(range(len(shape)))
    for first, second in itertools.combinations(axes, 2):
        order = list(identity)
        order[first], order[second] = second, first
        yield tuple(order)
    others = itertools.permutations(axes) if len(axes) <= 4 else [tuple(axes[::-1])]
    for moved in others:
        if sum(a != b for a, b in zip(axes, moved, strict=True)) > 2:
            yield tuple(dict(zip(axes, moved, strict=True)).get(axis, axis) for axis in identity)


def _transposition(shape: Shape, order: tuple[int, ...]) -> IndexMap:
    """For `expected.reshape(shape).transpose(order)`, in C order."""

    def origin(flat: Array) -> Array:
        indices = np.unravel_index(flat, [shape[axis] for axis in order])
        return np.ravel_multi_index([indices[at] for at in np.argsort(order)], shape)

    return origin


def _transpositions(shape: Shape) -> Iterator[tuple[IndexMap, str]]:
    for order in _orders(shape):
        moved = [axis for axis, other in enumerate(order) if axis != other]
        words = f"with axes {moved[0]} and {moved[1]} swapped"
        if len(moved) > 2:
            words = f"with their axes in the order {order}"
        elif len(shape) == 2:
            words = "transposed"
        turned = tuple(shape[axis] for axis in order)
        if turned == shape:
            yield _transposition(shape, order), words
            continue
        yield _transposition(shape, order), f"{words}, to {turned}, then read as {shape}"
        before = tuple(shape[axis] for axis in np.argsort(order))
        yield _transposition(before, order), f"read as {before}, then {words}"


def transposed(stats: ErrorStatistics) -> Fit | None:
    wrong, right, noise = stats.wrong, stats.right, Slack.of(stats)
    probes = _probes(wrong)
    for origin, words in _transpositions(stats.output.shape):
        if noise.matches(probes, stats.expected_at(origin(probes.flat))).mean() < 0.85:
            continue
        predicted = stats.expected_at(origin(wrong.flat))
        explained = float(noise.matches(wrong, predicted).mean())
        left = error_left(wrong, predicted)
        # Two swapped elements are all that a 2 by 2 matrix can show.
        is_telling = noise.is_telling(wrong, predicted) or stats.output.size == 4
        is_plain = explained >= 0.97 and left <= 0.25 and is_telling
        if is_plain and spares_the_rest(
            stats, ~noise.matches(right, stats.expected_at(origin(right.flat)))
        ):
            message = (
                f"the output is the expected values {words}; check the index order and strides"
            )
            return Fit("transposed", message, explained, left)
    return None


def _sources(flat: Array, shape: Shape, steps: Shape, mode: str) -> tuple[Array, Array]:
    """Where each value came from, and whether that is within the array without wrapping."""
    moved = [index - step for index, step in zip(np.unravel_index(flat, shape), steps, strict=True)]
    inside = np.logical_and.reduce([(i >= 0) & (i < n) for i, n in zip(moved, shape, strict=True)])
    return np.ravel_multi_index(moved, shape, mode="clip" if mode == "clip" else "wrap"), inside


def _likely_steps(stats: ErrorStatistics, noise: Slack, shape: Shape, axis: int) -> list[int]:
    """Look for a few wrong values along their own lines of the expected ones."""
    extent, stride = shape[axis], math.prod(shape[axis + 1 :])
    reach = min(extent // 2, _REACH if len(stats.seen) < stats.output.size else 4 * _REACH)
    steps = np.arange(-reach, reach + 1)
    steps = steps[np.argsort(abs(steps), kind="stable")][1:]
    wrong = stats.wrong
    telling = wrong[np.isfinite(wrong.actual) & (wrong.actual != 0)]
    count = int(np.clip(_LOOKUPS // len(steps), 4, _PROBES))
    probes = _probes(telling if len(telling) else wrong, count)
    index = (probes.flat // stride % extent)[:, None]
    lines = stats.expected_at(probes.flat[:, None] + ((index - steps) % extent - index) * stride)
    distance = np.nan_to_num(abs(lines - probes.actual[:, None]), nan=np.inf)
    slack = noise.floor + noise.relative * abs(probes.actual) + probes.allowed + 1e-300
    misfit = np.fmin(distance / slack[:, None], 1).mean(0)
    best = np.argsort(misfit, kind="stable")[:2]
    found = [int(steps[at]) for at in best if misfit[at] < 0.8]
    # A long shift that does not wrap looks like a short one the other way.
    return found + [step - extent * (1 if step > 0 else -1) for step in found[:1]]


def _shifts(stats: ErrorStatistics, noise: Slack) -> Iterator[tuple[Shape, Shape]]:
    whole = stats.output.shape
    axes = [axis for axis, extent in enumerate(whole) if extent > 1]
    for axis in axes:
        for step in _likely_steps(stats, noise, whole, axis):
            yield whole, tuple(step * (other == axis) for other in range(len(whole)))
    if len(axes) < 2:
        return
    flat = (stats.output.size,)
    for step in _likely_steps(stats, noise, flat, 0):
        yield flat, (step,)
        # A move along several axes is, for most elements, one move in memory.
        steps = []
        for extent in whole[::-1]:
            steps.append((step + extent // 2) % extent - extent // 2)
            step = (step - steps[-1]) // extent
        yield whole, tuple(steps[::-1])
    for pair in itertools.combinations(axes[-3:], 2):
        for moves in itertools.product((-1, 1), repeat=2):
            by_axis = dict(zip(pair, moves, strict=True))
            yield whole, tuple(by_axis.get(axis, 0) for axis in range(len(whole)))


def _describe(shape: Shape, steps: Shape, *, is_flat: bool) -> str:
    parts = []
    for axis, step in enumerate(steps):
        if step:
            noun = nouns(shape, axis)[0] if len(shape) <= 2 else "place"
            where = " in C order" if is_flat else f" along axis {axis}" * (len(shape) > 1)
            parts.append(f"{count_of(abs(step), noun)} {'later' if step > 0 else 'earlier'}{where}")
    return " and ".join(parts)


def _shift(stats: ErrorStatistics, noise: Slack, shape: Shape, steps: Shape) -> Fit | None:
    wrong, right = stats.wrong, stats.right
    sources, inside = _sources(wrong.flat, shape, steps, "wrap")
    predicted = stats.expected_at(sources)
    matches = noise.matches(wrong, predicted)
    wraps = not inside.all() and bool(matches[~inside].mean() >= 0.97)
    moved = inside | wraps
    if moved.sum() < max(FEWEST, 0.3 * len(wrong)) or matches[moved].mean() < 0.97:
        return None
    left = error_left(wrong[moved], predicted[moved])
    if left > 0.25 or not noise.is_telling(wrong[moved], predicted[moved]):
        return None
    sources, is_compared = _sources(right.flat, shape, steps, "wrap")
    if not spares_the_rest(stats, is_compared & ~noise.matches(right, stats.expected_at(sources))):
        return None
    # The places that the move leaves empty tell it from an offset on a ramp.
    clamped = stats.expected_at(_sources(wrong.flat, shape, steps, "clip")[0])
    filled = (wrong.actual == 0) | np.isnan(wrong.actual) | noise.matches(wrong, clamped)
    explained = float(np.where(moved, matches, filled).mean())
    words = _describe(shape, steps, is_flat=shape != stats.output.shape)
    message = f"the output is the expected values moved {words}{', wrapping around' * wraps}"
    return Fit("shifted", f"{message}; check the index arithmetic", explained, left)


def shifted(stats: ErrorStatistics) -> Fit | None:
    noise = Slack.of(stats)
    shifts = dict.fromkeys(_shifts(stats, noise))
    fits = (_shift(stats, noise, shape, steps) for shape, steps in shifts if any(steps))
    return max(filter(None, fits), key=lambda fit: (fit.explained, -fit.left), default=None)
