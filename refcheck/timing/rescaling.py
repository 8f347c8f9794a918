"""Other inputs for the timed runs, on which a right kernel passes and a cached answer fails."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from refcheck.arrays.transfer import gather, on_device, to_numpy, upload_table
from refcheck.arrays.view import Array, View, axis_table, joint_axes
from refcheck.backends.base import Job
from refcheck.backward import Expect
from refcheck.dtypes import (
    DType,
    bits_type,
    float_info,
    is_extended,
    is_inexact,
    part_type,
    widened,
)
from refcheck.errors import UsageError
from refcheck.gpu import driver
from refcheck.gpu.programs import GpuProgram, loaded
from refcheck.plan.arguments import Arguments, privatise
from refcheck.plan.expectation import ExpectedOutput
from refcheck.report.data import Report
from refcheck.strategies.pair import ANY_FINITE, Pair, Verdict, verdict_of
from refcheck.strategies.tolerance import Tolerance
from refcheck.tolerance.auto import Auto

SCALE = GpuProgram("refcheck.timing.probes", "scale_kernel")
_THREADS = 256

Group = tuple[int, ...]
_SAMPLE = 4096
_GOLDEN_STEP = (math.sqrt(5) - 1) / 2

# Runs the reference on these arguments.
Pose = Callable[[Arguments], Expect]
# An error of more than this many times the validated kernel's is no matter of rounding.
BEYOND_ROUNDING = 8


def can_scale(views: Sequence[View]) -> bool:
    """Whether arrays that share memory, or just one, agree on where each floating value is."""
    dtype = views[0].dtype
    if not is_inexact(dtype) or is_extended(dtype):
        return False
    word = part_type(dtype).itemsize
    return all(view.size and view.dtype == dtype and view.word_size >= word for view in views)


def products_table(part: DType, factor: float) -> Array:
    """For the bits of each value of a narrow type, those of its product. NaN stays as it is."""
    bits = np.arange(256**part.itemsize).astype(bits_type(part))
    with np.errstate(all="ignore"):
        values = bits.view(part).astype(np.float32)
        products = (values * np.float32(factor)).astype(part)
    return np.where(np.isnan(values), bits, products.view(bits.dtype))


def scale(target: View, source: View, factor: float) -> None:
    """`source` is other memory, on the same device. The gaps in `target` are left alone."""
    part = part_type(target.dtype)
    to, at = target.as_words(part.itemsize), source.as_words(part.itemsize)
    products = products_table(part, factor) if part.itemsize <= 2 else None
    if target.device is not None:
        _scale_on_gpu(to, at, factor, products, target.device)
    elif products is None:
        with np.errstate(all="ignore"):
            np.multiply(at.as_type(part).numpy(), part.type(factor), out=to.as_type(part).numpy())
    else:
        to.numpy()[...] = products[at.numpy()]


def _scale_on_gpu(to: View, at: View, factor: float, products: Array | None, device: int) -> None:
    axes = joint_axes(to.shape, (to.strides, at.strides))
    count = math.prod(axis.extent for axis in axes)
    uploaded = None if products is None else on_device(View.of(products), device)
    with driver.context(device) as context:
        blocks = min(-(-count // _THREADS), 8 * context.multiprocessors)
        table = upload_table(axis_table(axes), context)
        integers = (to.address, at.address, count, table, len(axes), to.dtype.itemsize)
        lookup = 0 if uploaded is None else uploaded.address
        loaded(SCALE, context).launch(blocks, _THREADS, (*integers, lookup), (factor,))
        driver.wait()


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
        view = gather(view, flat)
    with np.errstate(all="ignore"):
        values = to_numpy(view).astype(widened(view.dtype))
        return bool(np.all((np.rint(values) == values) | np.isnan(values)))


def _step(arguments: Arguments, groups: Sequence[Group]) -> float:
    """A change that is slight, yet many times the rounding of the narrowest type."""
    widths = [part_type(arguments.arrays[group[0]].view.dtype).itemsize for group in groups]
    return 1 / 16 if min(widths) > 2 else 1 / 8


def changes_to_try(arguments: Arguments, *, exact: bool, integer_outputs: bool) -> list[Change]:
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


@dataclass(frozen=True, eq=False)
class Rescaling:
    """The problem that is put to the kernel during and after the timed runs."""

    arguments: Arguments
    # Both are None if these are the inputs as given; `obstacle` then says why.
    goals_for: Expect | None = None
    change: Change | None = None
    obstacle: str = ""
    # A change that the reference took, for the other runs to be like.
    tolerated: Change | None = None
    # The keys of the outputs whose old answer would still pass.
    unmoved: tuple[Any, ...] = ()
    # For a change of sign: one without it, which moves fewer outputs.
    gentler: "Rescaling | None" = None


def is_auto(goal: ExpectedOutput) -> bool:
    return goal.strategy is None or isinstance(goal.strategy, Auto)


def quick_verdict(goal: ExpectedOutput, actual: View) -> Verdict:
    """By the goal's strategy, but with no reference for `Auto` to spend many runs on."""
    return verdict_of(goal.strategy_for(actual), replace(goal.pair(actual), source=None))


def _beyond_range(goal: ExpectedOutput, dtype: DType) -> int:
    if is_inexact(dtype):
        largest = float(float_info(dtype).max)
    else:
        largest = float(np.iinfo(dtype).max) if dtype.kind in "iu" else math.inf
    zeros = Pair(goal.expected, goal.expected, goal.where).with_zeros()
    return zeros.scan(Tolerance(atol=largest)).mismatches


def _is_fair(old: ExpectedOutput, new: ExpectedOutput, dtype: DType) -> bool:
    """Whether a kernel that is right about `old` can be expected to pass `new`."""
    if old.expected.shape == new.expected.shape:
        both = Pair(new.expected, old.expected, old.where)
        if both.scan(replace(ANY_FINITE, equal_nan=True)).mismatches:
            return False
        if _beyond_range(new, dtype) > _beyond_range(old, dtype):
            return False
    elif old.is_marked:
        return False
    if is_auto(new):
        return True
    # A strategy may hold something of the old inputs, and then refuses even the best answer.
    return quick_verdict(new, View.of(to_numpy(new.expected).astype(dtype))).passed


def _fails_stale(old: ExpectedOutput, new: ExpectedOutput, stale: View, rounding: float) -> bool:
    if stale.shape != new.expected.shape or stale.shape != old.expected.shape:
        return True
    verdict = quick_verdict(new, stale)
    if verdict.passed:
        return False
    if is_inexact(stale.dtype):
        return not verdict.max_abs_error <= BEYOND_ROUNDING * rounding
    # Auto excuses ties and steps, which a quick verdict counts against the old goal too.
    before = quick_verdict(old, stale)
    return before.passed or verdict.mismatches > before.mismatches


def _unmoved(
    old: list[ExpectedOutput], new: list[ExpectedOutput], stale: Mapping[Any, View], report: Report
) -> tuple[Any, ...]:
    return tuple(
        before.key
        for before, after, output in zip(old, new, report.outputs, strict=True)
        if not _fails_stale(before, after, stale[before.key], output.max_abs_error)
    )


class Rescaler:
    """Chooses once, for all the kernels of a problem: each candidate costs a reference's run."""

    def __init__(self, arguments: Arguments, pose: Pose | None) -> None:
        self._arguments, self._pose = arguments, pose
        self._chosen: Rescaling | None = None

    def choose(
        self, old: list[ExpectedOutput], job: Job, stale: Mapping[Any, View], report: Report
    ) -> Rescaling:
        """The goals, outputs and report are those of a right kernel on the inputs as given."""
        self._chosen = self._chosen or self._search(old, job, stale, report)
        return self._chosen

    def _search(
        self, old: list[ExpectedOutput], job: Job, stale: Mapping[Any, View], report: Report
    ) -> Rescaling:
        as_given = Rescaling(self._arguments)
        if self._pose is None:
            return replace(as_given, obstacle="the expected result is a stored one")
        if not any(output.checked for output in report.outputs):
            return replace(as_given, obstacle="no element is compared")
        changes = changes_to_try(
            self._arguments,
            exact=not all(map(is_auto, old)),
            integer_outputs=not all(is_inexact(view.dtype) for view in stale.values()),
        )
        if not changes:
            return replace(as_given, obstacle="no input is a floating array that can be rescaled")
        tolerated = None
        best: Rescaling | None = None
        for change in changes:
            if tolerated and change.factor > 1:
                # It is only the other direction, for where the first was refused.
                continue
            if best and change.factor > 0:
                # An output that one scale left alone is an order or the like.
                continue
            rescaling = self._attempt(self._pose, change, job, old, stale)
            if rescaling is None or rescaling.goals_for is None:
                continue
            tolerated = tolerated or change
            unmoved = _unmoved(old, rescaling.goals_for(job), stale, report)
            if len(unmoved) < len(best.unmoved if best else old):
                gentler = best if change.factor < 0 else None
                best = replace(rescaling, tolerated=tolerated, unmoved=unmoved, gentler=gentler)
                if not unmoved:
                    break
            # Its memory is needed for the next.
            del rescaling
        if best:
            return best
        if tolerated:
            obstacle = "the answer passes for rescaled inputs too"
        else:
            obstacle = "the reference, the strategy or an output's type refuses rescaled inputs"
        return replace(as_given, obstacle=obstacle, tolerated=tolerated)

    def _attempt(
        self,
        pose: Pose,
        change: Change,
        job: Job,
        old: Sequence[ExpectedOutput],
        stale: Mapping[Any, View],
    ) -> Rescaling | None:
        arguments = change.applied_to(self._arguments)
        try:
            with np.errstate(all="ignore"):
                goals_for = pose(arguments)
                new = goals_for(job)
                is_fair = [goal.key for goal in new] == [goal.key for goal in old] and all(
                    _is_fair(before, after, stale[before.key].dtype)
                    for before, after in zip(old, new, strict=True)
                )
        except UsageError:
            return None
        return Rescaling(arguments, goals_for, change) if is_fair else None
