"""Errors that are each allowed, but together are no noise."""

import numpy as np

from refcheck.precision import Format

# Deviations of the noise that storing the output adds to an average.
_TAIL = 5.0


def find_bias(
    actual: np.ndarray,
    expected: np.ndarray,
    stored: np.ndarray,
    before: np.ndarray | None,
    allowed: np.ndarray,
    runs: np.ndarray,
    output: Format,
    leeway: np.ndarray,
) -> str:
    """Say how the errors lean, if they do so by more than those of any of the noisy `runs`.

    All arrays hold the same sample of finite elements. `stored` is `expected` in the output's
    type, and `before` what an `inout` held. Errors up to `leeway` may be systematic.
    """
    directions = {"scale": expected, "offset": allowed}
    if before is not None:
        directions = {"update": expected - before, **directions}
    for name, direction in directions.items():
        # A least-squares fit, in which each element counts by the inverse of its bound.
        weights = np.conj(direction / allowed) / allowed
        weights = weights / (weights * direction).sum().real
        found, own = ((weights * (x - expected)).sum().real for x in (actual, stored))
        limit = abs((runs * weights).sum(1).real).max(initial=0) + (abs(weights) * leeway).sum()
        limit += _TAIL * output.roundoff / 2 * np.linalg.norm(weights * expected)
        if not (found < min(own, 0) - limit or found > max(own, 0) + limit):
            continue
        if name == "update":
            done = "none" if np.array_equal(actual, before) else f"{1 + found:.0%}"  # type: ignore[arg-type]
            how = f"they make {done} of the change that is due"
        elif name == "scale":
            how = f"the values are {abs(found):.2%} too {'large' if found > 0 else 'small'}"
            how = how if abs(found) > 1e-4 else f"the values are scaled by 1 {found:+.1e}"
        else:
            how = f"the values are off by {np.mean(actual - expected):+.3g} on average"
        return f"each error could be rounding, but not all of them together: {how}"
    return ""
