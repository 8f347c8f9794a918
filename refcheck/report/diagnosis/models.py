"""Models of a fault that predict the kernel's values: constant, scaled, offset or moved."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from refcheck.arrays.view import Array
from refcheck.report.diagnosis.places import nouns
from refcheck.report.diagnosis.statistics import ErrorStatistics, Values
from refcheck.report.records import HintKind
from refcheck.wording import count_of

_FEWEST = 3


@dataclass(frozen=True)
class Fit:
    kind: HintKind
    message: str
    # The share of the mismatches that it explains, and of their typical error that it leaves.
    explained: float
    left: float
    # False if it holds only for the mismatches: the rest of the output does not follow it.
    is_everywhere: bool = True


def residuals(values: Values, predicted: Array) -> Array:
    same = (values.actual == predicted) | (np.isnan(values.actual) & np.isnan(predicted))
    return np.where(same, 0, np.nan_to_num(abs(values.actual - predicted), nan=np.inf))


def finite_median(values: Array) -> float:
    finite = values[np.isfinite(values)]
    return float(np.median(finite)) if len(finite) else 0.0


@dataclass(frozen=True)
class Slack:
    """How far from a model's prediction rounding may leave an element."""

    floor: float
    relative: float

    @classmethod
    def of(cls, stats: ErrorStatistics, gain: float = 1.0) -> "Slack":
        if stats.is_integer:
            return cls(0.0, 0.0)
        wrong = stats.wrong
        # A rule may be tighter than the kernel's noise, so allow what is small beside the fault.
        size = finite_median(abs(wrong.actual))
        floor = 0.03 * min(finite_median(wrong.error), size)
        return cls(floor + gain * finite_median(wrong.allowed), 4 * stats.roundoff)

    def matches(self, values: Values, predicted: Array) -> Array:
        slack = self.floor + self.relative * abs(values.actual) + values.allowed
        return residuals(values, predicted) <= np.nan_to_num(slack, nan=0, posinf=0)

    def is_telling(self, values: Values, predicted: Array) -> bool:
        """Whether the matches are more than any order of the same values would give."""
        count = len(values)
        turns = np.unique(np.linspace(1, count - 1, 9).astype(int))
        luck = np.mean([self.matches(values, np.roll(predicted, turn)).mean() for turn in turns])
        return bool(count * math.log(max(luck, 0.01)) < -12)


def error_left(values: Values, predicted: Array) -> float:
    error = finite_median(values.error)
    return float(np.median(residuals(values, predicted))) / error if error else math.inf


def spares_the_rest(stats: ErrorStatistics, contradicted: Array) -> bool:
    """Whether few of the right elements, set against the wrong ones, contradict the model."""
    return not len(contradicted) or contradicted.mean() * stats.right_per_wrong <= 0.02


def constant(stats: ErrorStatistics) -> str | None:
    actual, expected = stats.seen.actual, stats.seen.expected
    value = actual[0]
    if len(actual) < 2 or stats.has_unwritten or not np.isfinite(value) or np.any(actual != value):
        return None
    # Then it is meant to be constant, and only the value is wrong.
    if value and np.all(expected == expected[0]):
        return None
    is_all = len(actual) == stats.output.size
    which = "element" if is_all else "compared element" if stats.is_complete else "sampled element"
    digits = 16 if stats.is_integer else 7
    shown = bool(value) if stats.output.dtype == "bool" else f"{value or 0:.{digits}g}"
    return (
        f"the output is constant: every {which} is {shown}; "
        "check that the kernel reads its inputs and stores its result"
    )


_CONSTANTS = {
    "ln(2)": math.log(2),
    "log2(e)": 1 / math.log(2),
    "ln(10)": math.log(10),
    "log10(e)": 1 / math.log(10),
    "pi": math.pi,
    "1/pi": 1 / math.pi,
    "2*pi": math.tau,
    "1/(2*pi)": 1 / math.tau,
    "pi/180": math.pi / 180,
    "180/pi": 180 / math.pi,
    "sqrt(2/pi)": math.sqrt(2 / math.pi),
    "sqrt(2*pi)": math.sqrt(math.tau),
    "1/sqrt(2*pi)": 1 / math.sqrt(math.tau),
}


def _forms(size: float, shape: tuple[int, ...]) -> Iterator[tuple[str, float]]:
    """Ways to write a factor near `size`, the likeliest first."""
    over = "" if size > 1 else "1/"
    large, power = (size, 1) if size > 1 else (1 / size, -1)
    whole, square = round(large), round(large**2)
    if 1 < whole <= 4096 or (whole > 1 and (whole in shape or whole == math.prod(shape))):
        is_usual = whole > 2 and (square in shape or (square.bit_count() == 1 and square <= 1024))
        root = f"{over}sqrt({whole**2})" if is_usual else ""
        yield " or ".join(filter(None, [f"1/{whole}" * (size < 1), root])), whole**power
    if square in shape or (1 < square <= 4096 and square % 8 == 0) or square in (2, 3):
        yield f"{over}sqrt({square})", math.sqrt(square) ** power
    yield from _CONSTANTS.items()
    if 1 < square <= 1024:
        yield f"{over}sqrt({square})", math.sqrt(square) ** power
    # A count that is off by one, as in a variance.
    for form, ratio in (("{}/{}", large), ("sqrt({}/{})", large**2)):
        if ratio > 1 and 2 < (count := round(ratio / (ratio - 1))) <= 4096:
            top, bottom = (count, count - 1)[::power]
            yield form.format(top, bottom), (top / bottom) ** (1 if ratio == large else 0.5)


def _likely_form(factor: complex, uncertainty: float, shape: tuple[int, ...]) -> str:
    size = abs(factor)
    if factor.imag or not 1e-9 < size < 1e9:
        return ""
    if abs(size - 1) <= uncertainty:
        return ": the sign is flipped" * (factor.real < 0)
    # Close to 1, a form must fit the difference from 1.
    uncertainty = min(uncertainty, 1e-3 * abs(size - 1) / size)
    form = next((f for f, value in _forms(size, shape) if abs(value / size - 1) <= uncertainty), "")
    if form and factor.real < 0:
        form = "-" + form.replace(" or ", " or -")
    return form and f", which is {form}"


def _middle(values: Array) -> complex:
    middle = complex(np.median(values.real), np.median(values.imag))
    floor = 1e-4 * abs(middle)
    return complex(*(part * (abs(part) > floor) for part in (middle.real, middle.imag)))


def _text(number: complex, uncertainty: float) -> str:
    digits = int(np.clip(-math.log10(max(uncertainty, 1e-16)), 3, 6))
    # A factor near 1 needs the digits that tell it from 1.
    while digits < 16 and abs(number - 1) > uncertainty and float(f"{abs(number):.{digits}g}") == 1:
        if number.real < 0 or number.imag:
            break
        digits += 1
    if not number.imag and number.real.is_integer() and abs(number) < 1e15:
        return str(int(number.real))
    return f"{number if number.imag else number.real:.{digits}g}"


def _fit(
    stats: ErrorStatistics,
    kind: HintKind,
    model: Callable[[Array], Array],
    noise: Slack,
    words: str,
) -> Fit | None:
    wrong, right = stats.wrong, stats.right
    predicted = model(wrong.expected)
    matches = noise.matches(wrong, predicted)
    explained = float(matches.mean())
    left = error_left(wrong, predicted)
    # Slack may leave a few elements just outside, but none that the model does nothing for.
    is_missed = residuals(wrong, predicted) > np.fmax(wrong.error, finite_median(wrong.error)) / 2
    is_missed = ~matches & (is_missed | ~np.isfinite(wrong.error))
    if explained < 0.95 or left > 0.25 or is_missed.mean() > 0.005:
        return None
    if spares_the_rest(stats, ~noise.matches(right, model(right.expected))):
        return Fit(kind, f"the output is the expected values {words}", explained, left)
    return Fit(kind, f"the mismatches are the expected values {words}", explained, left, False)


def _finite(stats: ErrorStatistics) -> Values:
    wrong = stats.wrong
    return wrong[np.isfinite(wrong.actual) & np.isfinite(wrong.expected)]


def scaled(stats: ErrorStatistics) -> Fit | None:
    values = _finite(stats)
    values = values[values.expected != 0]
    if len(values) < _FEWEST:
        return None
    # Slack matters least in the larger values.
    values = values[abs(values.expected) >= np.sort(abs(values.expected))[(len(values) - 1) // 2]]
    ratios = values.actual / values.expected
    factor = _middle(ratios)
    if not factor or not np.isfinite(factor):
        return None
    scatter = float(np.median(abs(ratios / factor - 1)))
    if not scatter <= 0.2:
        return None
    uncertainty = max(6 * scatter / math.sqrt(len(values)), 2 * stats.roundoff, 1e-12)
    noise = Slack.of(stats, abs(factor))
    if stats.is_integer and not factor.real.is_integer():
        if abs(values.actual).max() < 8:
            return None
        noise, uncertainty = (
            replace(noise, floor=1.5),
            max(uncertainty, 1 / np.median(abs(values.actual))),
        )
    elif abs(factor) < 0.5 and scatter > 0.05:
        # What the rule allows could hide a small output altogether.
        return None
    form = _likely_form(factor, uncertainty, stats.output.shape)
    words = f"times {_text(factor, uncertainty)}{form}"
    gain = factor if factor.imag else factor.real
    return _fit(stats, "scaled", lambda expected: expected * gain, noise, words)


def offset(stats: ErrorStatistics) -> Fit | None:
    values = _finite(stats)
    if len(values) < _FEWEST or stats.output.dtype == "bool":
        return None
    differences = values.actual - values.expected
    step = _middle(differences)
    if not step or not np.isfinite(step) or not np.isfinite(differences).all():
        return None
    # A constant far from the data is the same distance from all of it.
    spread = np.median(abs(values.expected - _middle(values.expected)))
    scatter = float(np.median(abs(differences - step)))
    if scatter > 0.25 * spread + 2 * stats.roundoff * abs(step) * (np.ptp(abs(values.actual)) > 0):
        return None
    blur = max(6 * scatter / math.sqrt(len(values)), stats.roundoff * float(spread))
    uncertainty = max(blur / abs(step), 1e-6)
    is_negative = step.real < 0 and not step.imag
    words = (
        f"minus {_text(-step, uncertainty)}" if is_negative else f"plus {_text(step, uncertainty)}"
    )
    added = step if step.imag else step.real
    return _fit(stats, "offset", lambda expected: expected + added, Slack.of(stats), words)


def scaled_or_offset(stats: ErrorStatistics) -> Fit | None:
    """At most one of the two. On constant data they are the same, and neither is named."""
    if not len(values := _finite(stats)) or np.all(values.expected == values.expected[0]):
        # Zeros are the exception, since no factor moves them.
        return offset(stats) if len(values) and not values.expected[0] else None
    fits = sorted(filter(None, (scaled(stats), offset(stats))), key=lambda fit: fit.left)
    if len(fits) == 2 and fits[1].left <= 1.5 * fits[0].left:
        return None
    return fits[0] if fits else None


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
    if moved.sum() < max(_FEWEST, 0.3 * len(wrong)) or matches[moved].mean() < 0.97:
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
