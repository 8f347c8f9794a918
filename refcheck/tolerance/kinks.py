"""Where an input lies on a kink or ties with another, a gradient may be that of either side."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import chain

import numpy as np

from refcheck.precision import FLOAT32, format_of
from refcheck.strategies.pair import Verdict
from refcheck.tolerance.comparison import Comparison
from refcheck.tolerance.envelope import Bound
from refcheck.tolerance.study import Nudge
from refcheck.tracing import arrays
from refcheck.tracing.arrays import Array
from refcheck.tracing.operations import Kind
from refcheck.wording import count_of

# Far below any kernel's rounding, and far above that of the reference.
_NUDGE = FLOAT32.roundoff / 64


def _by(share: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: x + share(x) * (abs(x) * _NUDGE + FLOAT32.smallest_normal**2)


_UP, _DOWN = _by(lambda x: 1), _by(lambda x: -1)
_FIRST = _by(lambda x: -arrays.positions(x) / arrays.size(x))
_LAST = _by(lambda x: arrays.positions(x) / arrays.size(x))


def on_either_side(comparison: Comparison, bound: Bound) -> Verdict | None:
    """A pass, if each element is right for one side, and all ties are settled in one way."""
    pair, study, output = comparison.pair, comparison.study, format_of(comparison.pair.dtype)
    if not (output and pair.is_whole and pair.where is None) or pair.run.is_between_runs:
        return None
    if study.nudged(_UP, pair.position) is None or comparison.bias(bound):
        return None
    sample = comparison.sample(bound)
    # The bound of an element that is zero says nothing of its other side.
    relative = 2 * arrays.typical_size(sample.allowed / abs(sample.expected))
    relative = max(relative, 2 * output.roundoff)

    def host(array: Array) -> np.ndarray:
        return arrays.to_host(arrays.wide(array)).reshape(pair.shape)

    @cache
    def side(nudge: Nudge) -> np.ndarray:
        found = study.nudged(nudge, pair.position)
        return expected if found is None else host(found)

    def matching(nudge: Nudge) -> np.ndarray:
        """The elements that are right for inputs so nudged."""
        is_moved = ~is_lone & (abs(side(nudge) - expected) > allowed)
        # Shares are added up, and may cancel.
        slack = allowed + (0 if nudge else relative * arrays.typical_size(expected))
        return np.where(is_moved, np.isclose(actual, side(nudge), relative, slack), is_right)

    actual, expected = host(pair.actual), host(study.expected[pair.position])
    allowed = host(bound.allowed) + output.roundoff * (abs(expected) + output.smallest_normal)
    is_right = np.isclose(actual, expected, 0, allowed, equal_nan=True)
    # A value that is singled out, as by `x != 0`, is no kink: its two sides agree.
    is_lone = (abs(side(_UP) - expected) > allowed) & (abs(side(_UP) - side(_DOWN)) <= allowed)
    # Equal inputs stay equal under these two, so they break no tie.
    at_kinks = (matching(_UP) | matching(_DOWN)) & ~is_right
    selects = study.kinds & {Kind.RANKING, Kind.POOLING}
    ways: list[Nudge] = [_FIRST, _LAST, None] if selects else [_FIRST, _LAST]
    for passing in chain([is_right], map(matching, ways)):
        if (passing | at_kinks).all() and not is_right.all():
            count = count_of(int((~is_right).sum()), "element")
            verdict = pair.accept(np.ones(pair.shape, bool))
            note = f"{count} on another side of a kink"
            return replace(verdict, notes=(note,), zeros_pass=not actual.any())
    return None
