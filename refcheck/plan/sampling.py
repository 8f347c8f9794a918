"""Ask a reference for just the elements that `Strided` will compare."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refcheck.arrays.transfer import constant, to_numpy
from refcheck.arrays.view import Array, View
from refcheck.dtypes import is_inexact
from refcheck.errors import UsageError
from refcheck.plan.arguments import Arguments
from refcheck.plan.expectation import Expectation, expect
from refcheck.strategies.rules import SampledSource, Strided

KEYWORD = "sample_at"


def _takes_samples(reference: Any) -> bool:
    try:
        return KEYWORD in inspect.signature(reference, follow_wrapped=False).parameters
    except (TypeError, ValueError):
        return False


def _wanted(reference: Any, arguments: Arguments, strategy: Any) -> Array | None:
    """The samples' flat indices; None if the whole result is needed."""
    if isinstance(strategy, Mapping | tuple | list) and len(strategy) == 1:
        (strategy,) = strategy.values() if isinstance(strategy, Mapping) else strategy
    # Only a marked output has a layout to sample before any kernel has run.
    if isinstance(strategy, Strided) and len(arguments.outputs) == 1 and _takes_samples(reference):
        output = arguments.arrays[arguments.outputs[0]].view
        return strategy.indices_in(output) if output.shape else None
    return None


def _scattered(samples: View, flat: Array, shape: tuple[int, ...]) -> View:
    """The samples in their places, with NaN, or an integer 0, for what was not computed."""
    blank = np.array(np.nan if is_inexact(samples.dtype) else 0).astype(samples.dtype)
    if not flat.size:
        return constant(blank, shape, None)
    whole = np.full(shape, blank)
    whole.reshape(-1)[flat] = to_numpy(samples)
    return View.of(whole)


def expect_for(
    strategy: Any, reference: Any, arguments: Arguments, *, widen: bool, as_numpy: bool
) -> Expectation:
    """`expect`, but no more of it than `strategy` will look at."""
    flat = _wanted(reference, arguments, strategy)
    if flat is None:
        return expect(reference, arguments, widen=widen, as_numpy=as_numpy)
    shape = arguments.arrays[arguments.outputs[0]].view.shape

    def at_samples(*given: Any) -> Any:
        return reference(*given, **{KEYWORD: np.unravel_index(flat, shape)})

    sampled = expect(at_samples, arguments, widen=widen, as_numpy=as_numpy)
    ((path, samples),) = sampled.values.items()
    if samples.shape != flat.shape:
        raise UsageError(
            f"the reference returned shape {samples.shape} for {flat.size} samples; "
            f"given {KEYWORD}, it must return just result[{KEYWORD}]"
        )

    source = SampledSource(**vars(sampled.source))
    return replace(sampled, values={path: _scattered(samples, flat, shape)}, source=source)
