"""Changes to the floating inputs, from the gentlest to the strongest."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from refcheck.arrays.transfer import gather, to_numpy
from refcheck.arrays.view import View
from refcheck.dtypes import part_type, widened
from refcheck.plan.arguments import Arguments, privatise
from refcheck.timing.scaling import can_scale, scale

Group = tuple[int, ...]
_SAMPLE = 4096
_GOLDEN_STEP = (math.sqrt(5) - 1) / 2


class Change(NamedTuple):
    factor: float
    # The arrays that are multiplied, in their groups that share memory.
    groups: tuple[Group, ...]

    @property
    def numbers(self) -> list[int]:
        return [number for group in self.groups for number in group]

    def described(self, names: Sequence[str]) -> str:
        arrays = ", ".join(names[number] for number in sorted(self.numbers))
        return f"{arrays} rescaled by {Fraction(self.factor)}"

    def applied_to(self, arguments: Arguments) -> Arguments:
        arrays = list(arguments.arrays)
        for group in self.groups:
            privatise(arrays, list(group))
        for number in self.numbers:
            scale(arrays[number].view, arguments.arrays[number].view, self.factor)
        return replace(arguments, arrays=arrays)


def _floating_groups(arguments: Arguments) -> tuple[Group, ...]:
    arrays = arguments.arrays
    return tuple(
        tuple(group)
        for group in arguments.groups
        if all(arrays[number].has_values and not arrays[number].as_bits for number in group)
        and can_scale([arrays[number].view for number in group])
    )


def _looks_whole(view: View) -> bool:
    if view.size > _SAMPLE:
        flat = np.random.default_rng(0).integers(view.size, size=_SAMPLE)
        view = gather(view, np.unravel_index(flat, view.shape))
    with np.errstate(all="ignore"):
        values = to_numpy(view).astype(widened(view.dtype))
        return bool(np.all((np.rint(values) == values) | np.isnan(values)))


def _step(arguments: Arguments, groups: Sequence[Group]) -> float:
    """A change that is slight, yet many times the rounding of the narrowest type."""
    widths = [part_type(arguments.arrays[group[0]].view.dtype).itemsize for group in groups]
    return 1 / 16 if min(widths) > 2 else 1 / 8


def candidates(arguments: Arguments, *, exact: bool, integer_outputs: bool) -> list[Change]:
    """In the order to try them. A power of two, which `exact` asks for, rounds nothing anew."""
    floating = _floating_groups(arguments)
    if not floating:
        return []
    # Whole numbers among others are likely masks, labels or counts, which have no other scale.
    fractional = tuple(
        group for group in floating if not _looks_whole(arguments.arrays[group[0]].view)
    )
    groups = fractional or floating
    if integer_outputs and not fractional:
        factors = [2.0, 0.5]
    elif exact or integer_outputs or not fractional:
        factors = [0.5, 2.0]
    else:
        step = _step(arguments, groups)
        factors = [1 - step, 1 + step]
    changes = [Change(factor, groups) for factor in factors]
    # For what no common scale moves: an order, a normalised value, a quotient. A change of sign
    # comes late, since it unsorts what was sorted and spoils probabilities.
    changes += [Change(0.5, groups[:1])] if len(groups) > 1 else []
    changes += [Change(-1.0, groups[:1]), Change(0.5, groups[:1]), Change(0.5, floating)]
    return list(dict.fromkeys(changes))


def slight_changes(arguments: Arguments, like: Change) -> Iterator[Change]:
    """Without end, each unlike all before it, and unlike those of any other benchmark."""
    step = _step(arguments, like.groups) * (1 if like.factor > 1 else -1)
    place = random.SystemRandom().random()
    while True:
        place = (place + _GOLDEN_STEP) % 1
        yield Change(1 + step * (1 + 6 * place) / 8, like.groups)
