"""Models of a fault that predict the kernel's values: constant, scaled or offset."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from refcheck.arrays.view import Array
from refcheck.report.diagnosis.statistics import ErrorStatistics, Values
from refcheck.report.records import HintKind

FEWEST = 3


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
    if len(values) < FEWEST:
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
    if len(values) < FEWEST or stats.output.dtype == "bool":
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
