"""Compare one output with the bound that noisy runs give it, under one precision."""

import math
from dataclasses import replace

import numpy as np

from refcheck.arrays.transfer import fetch, to_numpy
from refcheck.arrays.view import View
from refcheck.precision import BFLOAT16, FLOAT32, FLOAT64, Precision, format_of, narrowest
from refcheck.strategies.pair import Pair, Verdict
from refcheck.strategies.tolerance import Tolerance
from refcheck.tolerance.bias import Sample, find_bias
from refcheck.tolerance.envelope import FEWEST_POOLED, Bound, Jumps
from refcheck.tolerance.series import Series
from refcheck.tolerance.study import RUNS, Study, stages
from refcheck.tracing import arrays
from refcheck.tracing.operations import SUMS, Kind
from refcheck.wording import count_of

EXACT = Tolerance(equal_nan=True, round_expected=True)
# After eight runs, the rest seldom widen a bound by this factor.
_FAR = 3.0
# The first run is drawn again so many times, while less than this share of elements fail.
_REDRAWS, _FEW = 2, 1 / 1024


def values_at(view: View, flat: np.ndarray) -> np.ndarray:
    """The elements at flat indices, on the host in 64 bits."""
    return np.asarray(arrays.wide(fetch(view, flat)))


def storing(pair: Pair) -> Tolerance:
    """Rounding to the output's type, and no more: the next value is not allowed."""
    if (output := format_of(pair.dtype)) is None:
        return Tolerance(equal_nan=True)
    # A reference may have rounded its result to less.
    held = narrowest(output, format_of(pair.expected_view.dtype))
    rtol = held.roundoff / (1 + held.roundoff)
    return Tolerance(rtol=rtol, atol=held.roundoff * held.smallest_normal, equal_nan=True)


class Comparison:
    """`runs` is the most that the bound may take."""

    def __init__(self, pair: Pair, study: Study, precision: Precision, runs: int) -> None:
        self.pair, self.study, self.precision, self.runs = pair, study, precision, runs
        self._output, self._storing = format_of(pair.dtype), storing(pair)
        # That of the reference's result: the pair may hold a part of it.
        self._shape = tuple(study.expected[pair.position].shape)
        self._sampled: tuple[Bound, Sample] | None = None

    def by_stages(self, most: int = RUNS) -> tuple[Verdict, Bound] | None:
        """Stop at the first bound that passes, or once more runs plainly cannot help."""
        spent, failing, found = self.pair.run.spent, math.inf, None
        for stage in [stage for stage in stages(self.runs) if stage <= most]:
            bound = self.study.bound(self.precision, self.pair.position, stage, self.runs)
            if bound is None:
                return None
            spent[self.precision] = max(spent.get(self.precision, 0), stage)
            found = (verdict := self._against(bound, stage)), bound
            if stage == 1 and most == RUNS and (passing := self._on_other_draws(verdict)):
                return passing
            if verdict.passed or (stage >= 8 and self._is_hopeless(verdict, bound, failing)):
                break
            failing = verdict.mismatches
        return found

    def _on_other_draws(self, verdict: Verdict) -> tuple[Verdict, Bound] | None:
        """A pass, if the first run only happened to leave a few rows of a large product unmoved."""
        pair, study, size = self.pair, self.study, math.prod(self._shape)
        if size < FEWEST_POOLED or pair.position not in self.series.products or study.unseen:
            return None
        for draws in range(1, _REDRAWS + 1):
            if not 0 < verdict.mismatches < _FEW * size:
                break
            bound = study.redrawn(self.precision, pair.position, draws, self.runs)
            key = self.precision, "redrawn"
            pair.run.spent[key] = max(pair.run.spent.get(key, 0), draws)
            if (verdict := self._against(bound, 1)).passed:
                return verdict, bound
        return None

    def _is_hopeless(self, verdict: Verdict, bound: Bound, failing: float) -> bool:
        """Whether errors are far out, and either common or no fewer than at the last stage."""
        # A gradient's steps move whole rows, and the next run may cross one more.
        has_steps = self.study.is_gradient and bound.jumps is not None
        if has_steps or verdict.mismatches <= RUNS or (verdict.worst_ratio or math.inf) < _FAR:
            return False
        return verdict.mismatches > 0.9 * failing or self.sample(bound).share_beyond(_FAR) > 0.02

    @property
    def series(self) -> Series:
        return self.study.series[self.precision, self.runs]

    def _against(self, bound: Bound, stage: int) -> Verdict:
        pair = self.pair
        may_tie = pair.is_whole and pair.where is None and not pair.run.is_between_runs
        for ties in self.series.ties.get(pair.position, ()) if may_tie and stage > 1 else ():
            if not ties.is_refuted:
                return self._tied(ties.accepts(pair.actual))
        verdict, others = self._within(bound), self.series.alternatives.get(pair.position)
        if verdict.passed or not (others and may_tie) or self.bias(bound):
            return verdict
        # A row must follow one choice among ties, or each element of a one-hot could be zero.
        actual = arrays.wide(pair.actual)
        allowed = arrays.to_host(self._with_residues(bound)).reshape(pair.shape)
        passing = np.zeros(pair.shape, bool)
        # The others have noise of their own.
        for other, factor in ((self.study.expected[pair.position], 1), *((y, 2) for y in others)):
            wanted = arrays.to_host(arrays.wide(other)).reshape(pair.shape)
            is_close = np.isclose(actual, wanted, self._storing.rtol, factor * allowed, True)
            passing |= is_close.all(-1, keepdims=True) if actual.ndim > 1 else is_close
        note = "the result rests on a choice among ties: if any will do, return the indices alone"
        return self._tied(passing) if passing.all() else replace(verdict, notes=(note,))

    def _tied(self, passing: np.ndarray) -> Verdict:
        verdict = self.pair.accept(passing.reshape(self.pair.shape))
        note = ("some elements follow another of the tied indices",) * (verdict.max_abs_error > 0)
        return replace(verdict, notes=note if verdict.passed else (), zeros_pass=False)

    def _within(self, bound: Bound) -> Verdict:
        pair, output = self.pair, self._output
        allowed, count = self._with_range(self._with_residues(bound)), 0
        if output and not (bound.deviations.any() or allowed.any()):
            exact = pair.measure(EXACT)
            if not exact.passed:
                return replace(exact, notes=("compared exactly: the reference rounds nothing",))
        if pair.run.is_between_runs:
            allowed = 2 * allowed
        elif bound.jumps is not None and not self.study.is_gradient:
            # A gradient may also lie between its two sides, as where ties share it.
            allowed, count = self._across(bound.jumps, arrays.to_host(allowed).copy())
        verdict = self.measure(pair, allowed)
        verdict = replace(
            verdict,
            notes=(f"{count_of(count, 'element')} on the other side of a step",) * (count > 0),
            worst_ratio=verdict.worst_ratio if output else None,
        )
        if verdict.passed and not pair.run.is_between_runs and (reason := self.bias(bound)):
            return replace(verdict, passed=False, reason=reason)
        return verdict

    def measure(self, pair: Pair, allowed: arrays.Array) -> Verdict:
        if arrays.is_tensor(allowed) and allowed.is_cuda:
            arrays.namespace(allowed).cuda.current_stream(allowed.device).synchronize()
        return pair.measure(self._storing, pair.select(allowed.reshape(self._shape)))

    def _with_residues(self, bound: Bound) -> arrays.Array:
        """A backward pass derived by hand may get its small gradients from terms that cancel."""
        allowed = bound.allowed
        if not (self.study.is_gradient and self.study.kinds & SUMS):
            return allowed
        sizes = abs((sample := self.sample(bound)).expected)
        mean = sizes.sum() / (len(sizes) or 1)
        common = mean * arrays.typical_size((sample.noise / sizes)[sizes >= mean])
        # In 16 bits, that much could hide a lost row of small values, so only zeros get it all,
        # and the gradients of a recurrence, which a kernel takes from running sums.
        held = narrowest(self.precision.coarsest, self.precision.accumulator, FLOAT32)
        least = common * (1 if self.study.is_recurrence else FLOAT32.roundoff / held.roundoff)
        return arrays.namespace(allowed).where(allowed > 0, allowed.clip(min=least), common)

    def _with_range(self, allowed: arrays.Array) -> arrays.Array:
        """Eight-bit types may saturate, and results below the normal range be flushed to zero."""
        output, expected = self._output, self.study.expected[self.pair.position].reshape(-1)
        if output is None:
            return allowed
        xp = arrays.namespace(allowed)
        if output.bits < BFLOAT16.bits:
            beyond = abs(arrays.wide(expected)) - output.largest * (1 - output.roundoff / 2)
            allowed = xp.maximum(allowed, arrays.finite_or_zero(beyond))
        flushed = self.precision.arithmetic.smallest_normal / BFLOAT16.roundoff
        # Where all results are that small, they are the point of the check.
        if float(allowed.min()) < flushed and (abs(arrays.sample(expected)) > flushed).any():
            allowed = xp.where(allowed > 0, allowed.clip(min=flushed), allowed)
        return allowed

    def _places(self, flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these elements of the result the pair compares, and their flat indices there."""
        pair, which = self.pair, np.arange(len(flat))
        if not pair.is_whole:
            numbers = np.full(math.prod(self._shape), -1)
            numbers[flat] = which
            numbers = to_numpy(pair.select(numbers.reshape(self._shape))).reshape(-1)
            (flat,) = np.nonzero(numbers >= 0)
            which = numbers[flat]
        counted = slice(None) if pair.where is None else values_at(pair.where, flat) != 0
        return which[counted], flat[counted]

    def _across(self, jumps: Jumps, allowed: np.ndarray) -> tuple[np.ndarray, int]:
        """An element at a step may take either side, but nothing between them."""
        which, places = self._places(jumps.flat)
        low, high, width = jumps.low[which], jumps.high[which], jumps.width[which]
        expected = values_at(self.pair.expected_view, places)
        error = values_at(self.pair.actual_view, places) - expected
        slack = width + self._storing.rtol * abs(expected + error)
        is_near = np.minimum(abs(error - low), abs(error - high)) <= slack
        is_between = ~is_near & (low < error) & (error < high)
        # Rounded terms can cancel exactly, as noisy ones do not, and the sign of that is zero.
        asks = is_between.any() and self.series.runs >= min(8, self.runs)
        if asks and (on_edges := self.study.on_edges(self.series, self.pair.position)) is not None:
            third = arrays.take(on_edges, jumps.flat[which]) - expected
            is_near |= is_between & (abs(error - third) <= slack)
        if self._output is None:
            is_near &= (low <= error) & (error <= high)
        allowed[jumps.flat[which[~is_near]]] = np.minimum(width, abs(error) / 2)[~is_near]
        return allowed, int(np.count_nonzero(is_near & (abs(error) > slack * bool(self._output))))

    def sample(self, bound: Bound) -> Sample:
        if self._sampled is None or self._sampled[0] is not bound:
            self._sampled = bound, self._sample(bound)
        return self._sampled[1]

    def _sample(self, bound: Bound) -> Sample:
        which, places = self._places(bound.sampled)
        actual = values_at(self.pair.actual_view, places)
        expected = values_at(self.pair.expected_view, places)
        runs = bound.deviations.take(which, 1)
        noise = abs(runs).max(0, initial=0) * bound.margin
        allowed = noise + self._storing.rtol * abs(expected) + self._storing.atol
        sample = Sample(places, actual, expected, runs, noise, allowed)
        return sample.where(np.isfinite(actual - expected))

    def on_own_types(self, bound: Bound) -> Verdict | None:
        """A pass, if widening changed the problem, as it changes finfo or a default eps."""
        pair, output, sample = self.pair, self._output, self.sample(bound)
        wrong = sample.where(abs(sample.actual - sample.expected) > sample.allowed)
        if not (output and pair.is_whole):
            return None
        # In 16 bits, or where it underflows, a reference that rounds may be as bad as the kernel.
        is_wide = output.bits >= FLOAT32.bits or (abs(wrong.expected) == FLOAT64.largest).all()
        is_trusted = is_wide and len(wrong.places) and wrong.actual.all()
        if not (is_trusted or self.study.kinds == {Kind.MOVE}):
            return None
        own = self.study.own_result(pair.position, pair.run.switches)
        if own is None or not arrays.is_floating(own) or arrays.format_in(own).bits < output.bits:
            return None
        if tuple(own.shape) != self._shape or not math.isfinite(abs(own).max()):
            return None
        note = "compared with the reference on the inputs' own types, on which its result depends"
        other = replace(pair, expected_view=pair.select(own))
        verdict = self.measure(other, bound.allowed) if is_trusted else other.measure(EXACT)
        return replace(verdict, notes=(note,)) if verdict.passed else None

    def bias(self, bound: Bound) -> str:
        if self._output is None:
            return ""
        pair, storage, sample = self.pair, self.precision.storage, self.sample(bound)
        # Elements at a step, or past the output's range, would drown the others.
        sample = sample.where(abs(sample.actual - sample.expected) < sample.allowed)
        stored = arrays.wide(sample.expected.astype(pair.dtype))
        before = values_at(pair.before, sample.places) if pair.before and pair.is_whole else None
        steady = storage.roundoff / 2 if storage.bits < FLOAT32.bits else math.inf
        return find_bias(sample, stored, before, self._output, steady)
