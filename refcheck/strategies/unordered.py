"""A strategy applied after sorting."""

from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from refcheck.arrays.transfer import to_numpy
from refcheck.arrays.view import Array, View
from refcheck.dtypes import is_from_ml_dtypes, widened
from refcheck.errors import UsageError
from refcheck.strategies.pair import Pair
from refcheck.strategies.protocol import Strategy, Verdict, require_strategy, verdict_of


def _order(values: Array, axis: int, where: View | None) -> Array:
    """Ascending, with NaN last, and after that whatever lies outside the mask."""
    if is_from_ml_dtypes(values.dtype):
        # NumPy's sort misplaces NaN in these types.
        with np.errstate(invalid="ignore"):
            values = values.astype(widened(values.dtype) if values.itemsize > 1 else np.float32)
    if where is None:
        return np.argsort(values, axis)
    return np.lexsort((values, ~to_numpy(where)), axis)


@dataclass(frozen=True)
class Unordered:
    """Passes when `strategy` does once both arrays are sorted along `axis`."""

    strategy: Strategy
    axis: int = -1

    def __post_init__(self) -> None:
        require_strategy(self.strategy, "Unordered's strategy")
        if not isinstance(self.axis, Integral):
            raise UsageError(f"axis={self.axis!r} must be a whole number")

    def judge(self, pair: Pair) -> Verdict:
        rank = len(pair.shape)
        if not -max(rank, 1) <= self.axis < max(rank, 1):
            raise UsageError(f"Unordered's axis={self.axis} is not an axis of shape {pair.shape}")
        if not rank:
            return verdict_of(self.strategy, pair)

        def arranged(view: View, order: Array) -> View:
            return View.of(np.take_along_axis(to_numpy(view), order, self.axis))

        actual_order = _order(pair.actual, self.axis, pair.where)
        expected_order = _order(pair.expected, self.axis, pair.where)
        in_order = replace(
            pair,
            actual_view=arranged(View.of(pair.actual), actual_order),
            expected_view=arranged(View.of(pair.expected), expected_order),
            where=pair.where and arranged(pair.where, expected_order),
            draw=lambda whole: arranged(pair.draw(whole), expected_order),
            is_sorted=True,
        )
        verdict = verdict_of(self.strategy, in_order)
        return replace(verdict, notes=(*verdict.notes, "indices are of the sorted arrays"))
