"""Errors that are each allowed, but together are no noise."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from refcheck.precision import Format

# Deviations of the noise that storing the output adds to an average.
_TAIL = 5.0


@dataclass(frozen=True)
class Sample:
    """Some finite elements of an output, on the host."""

    # Their flat indices in the pair.
    places: np.ndarray
    actual: np.ndarray
    expected: np.ndarray
    # A row for each noisy run: its deviations.
    runs: np.ndarray
    # The bound that they give, and that with the output's own rounding added.
    noise: np.ndarray
    allowed: np.ndarray

    def scale_error(self) -> float:
        """The share of the expected values that best fits the errors."""
        weights = self.expected / self.allowed
        errors, sizes = (self.actual - self.expected) / self.allowed, abs(weights)
        return float(_dot(errors, weights.conj()).real / _dot(sizes, sizes))

    def share_beyond(self, factor: float) -> float:
        """Of the elements, those whose error is above that multiple of their bound."""
        beyond = abs(self.actual - self.expected) > factor * self.allowed
        return float(beyond.mean()) if len(beyond) else 0.0

    def where(self, kept: np.ndarray) -> "Sample":
        if kept.all():
            return self
        at = np.flatnonzero(kept)
        return Sample(*(values.take(at, -1) for values in vars(self).values()))


def _dot(rows: np.ndarray, vector: np.ndarray) -> Any:
    """Without BLAS, whose threads take longer to wake."""
    return np.einsum("...i,i", rows, vector)


def find_bias(
    sample: Sample, stored: np.ndarray, before: np.ndarray | None, output: Format, steady: float
) -> str:
    """Say how the errors lean, if they do so by more than those of any noisy run.

    `stored` is what is expected, in the output's type, and `before` what an `inout` held.
    Intrinsics and constants err the same way everywhere, by up to `steady` of each value.
    """
    actual, expected, allowed = sample.actual, sample.expected, sample.allowed
    leeway = np.fmin(sample.noise / 2, abs(expected) * steady)
    # Many small elements may share an error that the few large ones do not have.
    is_large = abs(expected) * len(expected) ** 0.5 >= np.linalg.norm(expected)
    directions = [("values", expected), ("offset", allowed), ("large values", expected * is_large)]
    if before is not None:
        directions.insert(0, ("update", expected - before))
    # A least-squares fit, in which each element counts by the inverse of its bound.
    errors = np.vstack([actual - expected, stored - expected, sample.runs]) / allowed
    leeway, squares = leeway / allowed, abs(expected / allowed) ** 2
    for name, direction in directions:
        weights = direction / allowed
        sizes = abs(weights)
        total = _dot(sizes, sizes)
        found, own, *others = _dot(errors, weights.conj()).real / total
        fits = np.abs(others)
        # The noise is exaggerated, so its luckiest run is further out than real rounding gets.
        limit = min(fits.max(initial=0), math.sqrt(3 * np.sum(fits**2) / max(len(fits), 1)))
        limit += _dot(sizes, leeway) / total
        limit += _TAIL * output.roundoff / 2 * np.sqrt(_dot(sizes * sizes, squares)) / total
        if not (found < min(own, 0) - limit or found > max(own, 0) + limit):
            continue
        if name == "update":
            done = "none" if np.all(actual == before) else f"{1 + found:.0%}"
            how = f"they make {done} of the change that is due"
        elif name != "offset":
            how = f"the {name} are {abs(found):.2%} too {'large' if found > 0 else 'small'}"
            how = how if abs(found) > 1e-4 else f"the {name} are scaled by 1 {found:+.1e}"
        else:
            how = f"the values are off by {np.mean(actual - expected):+.3g} on average"
        return f"each error could be rounding, but not all of them together: {how}"
    return ""
