"""`Auto`: judge an output by what noisy runs of the reference allow."""

import cmath
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from refcheck.arrays.transfer import gather, to_numpy
from refcheck.arrays.view import View
from refcheck.dtypes import name_of
from refcheck.precision import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    Format,
    Precision,
    declared_name,
    format_named,
    format_of,
    narrowest,
    widest,
)
from refcheck.strategies.pair import Pair
from refcheck.strategies.protocol import Verdict
from refcheck.strategies.residuals import looks_like_rounding
from refcheck.strategies.tolerance import Tolerance
from refcheck.tolerance import arrays
from refcheck.tolerance.bias import find_bias
from refcheck.tolerance.envelope import Bound
from refcheck.tolerance.operations import Kind
from refcheck.tolerance.rounding import OPERATION, PARTIAL_SUMS
from refcheck.tolerance.study import RUNS, Study, stages
from refcheck.wording import count_of

_EXACT = Tolerance(equal_nan=True, round_expected=True)
_PRODUCTS = {Kind.MATMUL, Kind.CONVOLUTION, Kind.CONTRACTION}
# With no reference to run: the length of the sums that may be behind a result.
_ASSUMED_LENGTH = 2**14
# A bound above this share of the typical element leaves little to check.
_WIDE = 0.25


@dataclass(frozen=True)
class Auto:
    """Passes when rounding can explain the errors, for this reference, these inputs and types.

    The kernel is held to float32 arithmetic, or float64 if its types are, in any order of work.
    `compute` declares that operands and operations are narrower, as `"tf32"` does, and
    `accumulate` that running sums are, as `"float16"` does.
    """

    compute: Any = None
    accumulate: Any = None

    def __post_init__(self) -> None:
        for option in ("compute", "accumulate"):
            if (value := getattr(self, option)) is not None:
                object.__setattr__(self, option, declared_name(option, value))

    def __repr__(self) -> str:
        given = [f'{option}="{value}"' for option, value in vars(self).items() if value]
        return f"Auto({', '.join(given)})"

    def judge(self, pair: Pair) -> Verdict:
        with np.errstate(all="ignore"):
            return _Judgement(self, pair).verdict()


class _Judgement:
    def __init__(self, auto: Auto, pair: Pair) -> None:
        self._auto, self._pair, self._output = auto, pair, format_of(pair.dtype)
        self._study = Study.of(pair.source) if pair.source else None
        self._inputs = self._study.formats if self._study else []
        self._precision = self._held_to(self._output)
        # Outputs of different precisions need runs of their own, and share the number.
        formats = [format_of(dtype) for dtype in pair.run.dtypes]
        self._runs = RUNS // len({self._precision, *map(self._held_to, formats)})

    def _held_to(self, output: Format | None) -> Precision:
        if output == FLOAT64 and self._study and not self._pair.run.is_marked:
            # Returning a wider type than the problem's promises nothing more.
            output = output if FLOAT64 in self._inputs or not self._inputs else FLOAT32
        promised = Precision.promised(output, self._inputs)
        declared = promised.declaring(self._auto.compute, self._auto.accumulate)
        return declared.under(self._pair.run.switches)

    def verdict(self) -> Verdict:
        pair, study, output = self._pair, self._study, self._output
        if not pair.actual_view.size:
            return pair.measure(_EXACT)
        if study is None:
            return self._without_reference("there is no reference to study, only its result")
        if reason := self._narrowed(study):
            return Verdict(False, reason, kind="dtype")
        # A declaration can make the bound wide enough to deserve a warning, so work it out.
        if self._auto == Auto() and (exact := self._if_exact()):
            return exact
        verdict, bound = self._by_stages(study, self._runs)
        if bound is None:
            verdict = self._without_reference(study.obstacle)
            remedy = "Give it its random numbers as an input, or seed it inside"
            is_cause = not (verdict.passed or study.is_repeatable)
            return replace(verdict, reason=f"{study.obstacle}. {remedy}") if is_cause else verdict
        verdict = self._with_caveats(verdict, study, bound)
        if verdict.passed:
            return verdict
        worst = verdict.worst
        if output and worst and cmath.isinf(worst.actual) and abs(worst.expected) > output.largest:
            reason = (
                f"the expected value is beyond the range of {output.name}. Scale the inputs down, "
                "or, if infinity is the intended answer, have the reference round to that type"
            )
            return replace(verdict, reason=reason) if cmath.isfinite(worst.expected) else verdict
        return replace(verdict, advice=lambda: self._advice(study))

    def _narrowed(self, study: Study) -> str:
        """A kernel that picks its own result's type must not pick the precision with it."""
        output, pair = self._output, self._pair
        if output is None or pair.run.is_marked or output.bits >= widest(self._inputs).bits:
            return ""
        if self._auto.compute and format_named(self._auto.compute).bits <= output.bits:
            return ""
        promised = study.own_format(pair.position, pair.run.switches)
        if promised is None or promised.bits > widest(self._inputs).bits:
            # A reference that widens its result, or insists on float64, says nothing of that.
            promised = narrowest(*self._inputs) if self._inputs else FLOAT32
        if output.bits >= promised.bits:
            return ""
        name = name_of(pair.dtype)
        return (
            f"is {name}, but the problem is posed in {promised.name}; return that type. If "
            f"{name} is meant, cast the reference's result to it, mark the output with out(shape, "
            f'"{name}"), or declare Auto(compute="{output.name}")'
        )

    def _if_exact(self) -> Verdict | None:
        pair = self._pair
        few = arrays.sample_indices(pair.actual_view.size)
        if len(few) < pair.actual_view.size and pair.take(few).scan(_EXACT).mismatches:
            return None
        if pair.scan(_EXACT).mismatches:
            return None
        verdict = pair.measure(self._storing)
        if not verdict.passed:
            return None
        note = ("equal to the reference in the output's type",) if self._output else ()
        return replace(verdict, notes=note, constant_passes=self._is_constant())

    def _is_constant(self) -> bool:
        """Whether the output, which has passed, holds one value."""
        pair = self._pair
        flat = arrays.sample_indices(pair.actual_view.size, RUNS)
        if pair.where is not None:
            flat = np.flatnonzero(to_numpy(pair.where))[:RUNS]
        if len(flat) < 2 or len(set(_values(pair.actual_view, flat))) > 1:
            return False
        first = pair.actual_view.element(np.unravel_index(flat[0], pair.shape))
        return not replace(pair, expected_view=first.repeated(pair.shape)).scan(_EXACT).mismatches

    @cached_property
    def _storing(self) -> Tolerance:
        """Rounding to the output's type, and no more: the next value is not allowed."""
        output, stored = self._output, format_of(self._pair.expected_view.dtype)
        if output is None:
            return Tolerance(equal_nan=True)
        # A reference may have rounded its result to less.
        held = narrowest(output, stored)
        rtol = held.roundoff / (1 + held.roundoff)
        return Tolerance(rtol=rtol, atol=held.roundoff * held.smallest_normal, equal_nan=True)

    def _by_stages(self, study: Study, runs: int) -> tuple[Verdict, Bound | None]:
        """Stop at the first bound that passes, or once more runs plainly cannot help."""
        pair, failing = self._pair, math.inf
        verdict, bound = Verdict(False), None
        for stage in [stage for stage in stages(self._runs) if stage <= runs]:
            bound = study.bound(self._precision, pair.position, stage, self._runs)
            if bound is None:
                break
            spent = pair.run.spent
            spent[self._precision] = max(spent.get(self._precision, 0), stage)
            verdict = self._against(study, bound)
            is_far = verdict.mismatches > RUNS and not (verdict.worst_ratio or math.inf) < 4
            if verdict.passed or (stage > 3 and is_far and verdict.mismatches > 0.9 * failing):
                break
            failing = verdict.mismatches
        return verdict, bound

    def _against(self, study: Study, bound: Bound) -> Verdict:
        pair, output = self._pair, self._output
        shape = tuple(study.expected[pair.position].shape)
        if pair.is_whole and pair.where is None and not pair.run.is_between_runs:
            for ties in study.ties(self._precision, pair.position, self._runs):
                verdict = pair.accept(ties.accepts(pair.actual.reshape(shape)).reshape(pair.shape))
                if verdict.passed or bound.runs > 1:
                    count = int(np.count_nonzero(pair.actual != pair.expected)) - verdict.mismatches
                    note = f"{count_of(count, 'index')} of another of the tied elements"
                    return replace(verdict, notes=(note,) * (count > 0), zeros_pass=False)
        allowed = self._with_range(study, bound.allowed)
        if output and not bound.deviations.any() and not allowed.any():
            if not (exact := pair.measure(_EXACT)).passed:
                return replace(
                    exact, notes=("compared exactly, since the reference rounds nothing",)
                )
        notes: tuple[str, ...] = ()
        if pair.run.is_between_runs:
            allowed = 2 * allowed
        elif bound.jumps is not None:
            allowed, count = self._across_jumps(bound, arrays.to_host(allowed).copy(), shape)
            notes = (f"{count_of(count, 'element')} on the other side of a step",) * (count > 0)
        if arrays.is_tensor(allowed) and allowed.is_cuda:
            arrays.namespace(allowed).cuda.current_stream(allowed.device).synchronize()
        verdict = replace(
            pair.measure(self._storing, pair.select(allowed.reshape(shape))), notes=notes
        )
        if output is None:
            return replace(verdict, worst_ratio=None)
        if (
            verdict.passed
            and not pair.run.is_between_runs
            and (reason := self._bias(bound, output, shape))
        ):
            return replace(verdict, passed=False, reason=reason)
        return verdict

    def _with_range(self, study: Study, allowed: arrays.Array) -> arrays.Array:
        """Eight-bit types may saturate, and results below the normal range be flushed to zero."""
        output, expected = self._output, study.expected[self._pair.position].reshape(-1)
        if output is None:
            return allowed
        xp, tiny = arrays.namespace(allowed), self._precision.arithmetic.smallest_normal
        if output.bits < BFLOAT16.bits:
            beyond = abs(arrays.wide(expected)) - output.largest * (1 - output.roundoff / 2)
            allowed = xp.maximum(allowed, arrays.finite_or_zero(beyond))
        sizes = abs(arrays.sample(expected))
        # Where all results are that small, they are the point of the check.
        flushed = tiny / BFLOAT16.roundoff
        if float(allowed.min()) < flushed and (sizes > flushed).any():
            allowed = xp.where(allowed > 0, allowed.clip(min=flushed), allowed)
        return allowed

    def _places(self, flat: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Which of these elements of the result the pair compares, and their flat indices there."""
        pair, which = self._pair, np.arange(len(flat))
        if not pair.is_whole:
            numbers = np.full(math.prod(shape), -1)
            numbers[flat] = which
            numbers = to_numpy(pair.select(numbers.reshape(shape))).reshape(-1)
            (flat,) = np.nonzero(numbers >= 0)
            which = numbers[flat]
        counted = slice(None) if pair.where is None else _values(pair.where, flat) != 0
        return which[counted], flat[counted]

    def _across_jumps(
        self, bound: Bound, allowed: np.ndarray, shape: tuple[int, ...]
    ) -> tuple[np.ndarray, int]:
        """An element at a step may take either side, but nothing between them."""
        pair, jumps = self._pair, bound.jumps
        assert jumps is not None
        which, places = self._places(jumps.flat, shape)
        low, high, width = jumps.low[which], jumps.high[which], jumps.width[which]
        expected = _values(pair.expected_view, places)
        error = _values(pair.actual_view, places) - expected
        slack = width + self._storing.rtol * abs(expected + error)
        is_near = np.minimum(abs(error - low), abs(error - high)) <= slack
        if self._output is None:
            is_near &= (low <= error) & (error <= high)
        allowed[jumps.flat[which[~is_near]]] = np.minimum(width, abs(error) / 2)[~is_near]
        is_other = is_near & (abs(error) > slack) if self._output else is_near & (error != 0)
        is_step = width < (high - low) * math.sqrt(self._precision.storage.roundoff)
        return allowed, int(np.count_nonzero(is_other & (is_step | (self._output is None))))

    def _sample(self, bound: Bound, shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
        """Of the finite elements in the bound's sample: their numbers there, places and values."""
        pair = self._pair
        which, places = self._places(bound.sampled, shape)
        actual, expected = (_values(v, places) for v in (pair.actual_view, pair.expected_view))
        usable = np.isfinite(actual - expected)
        return which[usable], places[usable], actual[usable], expected[usable]

    def _bias(self, bound: Bound, output: Format, shape: tuple[int, ...]) -> str:
        pair, precision = self._pair, self._precision
        which, places, actual, expected = self._sample(bound, shape)
        runs = bound.deviations[:, which] * bound.margin
        noise = abs(runs).max(0, initial=0)
        allowed = noise + self._storing.rtol * abs(expected) + self._storing.atol
        # Elements at a step, or past the output's range, would drown the others.
        usable = (abs(actual - expected) <= allowed) & (allowed > 0)
        before = None
        if pair.before is not None and pair.is_whole:
            before = _values(pair.before, places)[usable]
        # Intrinsics and constants err the same way everywhere.
        leeway = np.minimum(noise / 2, abs(expected) * precision.storage.roundoff / 2)
        if precision.storage.bits >= FLOAT32.bits:
            leeway = noise / 2
        stored = arrays.wide(expected.astype(pair.dtype))
        actual, expected, stored, allowed, leeway = (
            values[usable] for values in (actual, expected, stored, allowed, leeway)
        )
        return find_bias(actual, expected, stored, before, allowed, runs[:, usable], output, leeway)

    def _with_caveats(self, verdict: Verdict, study: Study, bound: Bound) -> Verdict:
        pair, output = self._pair, self._output
        notes, warnings = list(verdict.notes), []
        switches = study.switches(self._precision, self._runs)
        if chosen := sorted({f"{switch.format.name} by {switch.name}" for switch in switches}):
            notes.append(f"taken as declared: {', '.join(chosen)}")
        if study.unseen:
            notes.append(
                f"bound from perturbed inputs, since the reference cannot be traced: {study.unseen}"
            )
        stored = format_of(pair.expected_view.dtype)
        if output and (output == FLOAT64 or verdict.passed) and stored:
            working = narrowest(stored, *study.working)
            if working.bits < output.bits and study.kinds - {Kind.MOVE, Kind.CAST}:
                warnings.append(
                    f"the reference works in {working.name}, so it cannot vouch for "
                    f"the last digits of a {output.name} output"
                )
        verdict = replace(verdict, notes=tuple(notes), warnings=tuple(warnings))
        if not (verdict.passed and output):
            return replace(verdict, constant_passes=self._is_constant() if verdict.passed else None)
        which, _, _, expected = self._sample(bound, tuple(study.expected[pair.position].shape))
        allowed = abs(bound.deviations[:, which]).max(0, initial=0) * bound.margin
        allowed += self._storing.rtol * abs(expected)
        spans = [(part - allowed, part + allowed) for part in arrays.parts(expected)]
        constant_passes = len(which) > 1 and all(low.max() <= high.min() for low, high in spans)
        if constant_passes and len(bound.sampled) < arrays.size(bound.allowed):
            whole = bound.allowed.reshape(tuple(study.expected[pair.position].shape))
            middle = sum(
                u * (lo.max() + hi.min()) / 2 for u, (lo, hi) in zip((1, 1j), spans, strict=False)
            )
            flat = pair.with_constant(np.asarray(middle))
            constant_passes = flat.measure(self._storing, pair.select(whole)).passed
        relative = (allowed / abs(expected))[expected != 0]
        if len(relative) and (width := float(np.median(relative))) > max(
            _WIDE, 4 * output.roundoff
        ):
            warnings.append(
                f"the bound is so wide that this check means little: rounding alone can move a "
                f"typical element by {width:.2g} times its size. Use inputs that cancel less, "
                "shorter sums or wider types"
            )
        return replace(verdict, warnings=tuple(warnings), constant_passes=bool(constant_passes))

    def _without_reference(self, cause: str) -> Verdict:
        pair, precision = self._pair, self._precision
        if self._output is None:
            return pair.measure(_EXACT)
        shared = PARTIAL_SUMS * math.sqrt(_ASSUMED_LENGTH) * precision.arithmetic.roundoff
        shared += 64 * precision.accumulator.roundoff * (precision.accumulator.bits < FLOAT32.bits)
        shared += (OPERATION - 1) * narrowest(
            precision.storage, *(s.format for s in precision.switches)
        ).roundoff
        sizes = abs(_values(pair.expected_view, arrays.sample_indices(pair.actual_view.size)))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        # The lower quartile ignores sentinels such as -1e20. For a bell curve this is its deviation.
        typical = 3 * float(np.quantile(sizes, 0.25)) if len(sizes) else 0.0
        rule = replace(
            self._storing,
            rtol=shared + 2 * self._storing.rtol,
            atol=shared * typical + 2 * self._storing.atol,
        )
        summary = pair.scan(rule, plain=False)
        warning = (
            f"Auto fell back to a fixed rule, error <= {rule.atol:.3g} + {rule.rtol:.3g} * "
            f"|expected|, because {cause}"
        )
        verdict = pair.verdict(summary, rule)
        return replace(verdict, worst_ratio=summary.max_ratio, warnings=(warning,))

    def _advice(self, study: Study) -> str:
        """The mildest declarations that pass, if the errors look like rounding and calls are left."""
        found = []
        for group in self._declarations(study):
            for names in group:
                passing = [auto for auto in names if _Judgement(auto, self._pair)._explains(study)]
                if passing:
                    found += passing
                    break
        if not found:
            return ""
        return (
            f"it would pass under {' or '.join(map(repr, found))}, but a small bug looks the "
            "same: declare only a precision that the kernel really uses"
        )

    def _declarations(self, study: Study) -> list[list[list[Auto]]]:
        """For `compute` and for `accumulate`: those that the kernel can have used, mildest first."""
        auto, storage = self._auto, self._precision.storage
        # A kernel with 16-bit inputs or outputs that works in 16 bits does so in that same type.
        narrow = {f.name for f in (self._output, *self._inputs) if f} & {"float16", "bfloat16"}
        names = [["float32"]] * (self._precision.accumulator == FLOAT64)
        names += [[name] for name in ("float16", "bfloat16") if name in narrow or not narrow]
        compute = [
            [Auto(n, auto.accumulate)] for (n,) in names if format_named(n).bits < storage.bits
        ]
        if (
            (study.kinds & _PRODUCTS or study.unseen)
            and storage.bits >= FLOAT32.bits
            and not narrow
        ):
            compute[len(compute) - 2].insert(0, Auto("tf32", auto.accumulate))
        if not (study.kinds & {*_PRODUCTS, Kind.SUM, Kind.MEAN, Kind.ADD} or study.unseen):
            return [compute]
        return [compute, [[Auto(auto.compute, name)] for (name,) in names]]

    def _explains(self, study: Study) -> bool:
        pair, spent = self._pair, self._pair.run.spent
        left = RUNS + 2 - sum(spent.values()) + spent.get(self._precision, 0)
        if left < 1 or self._precision in spent and spent[self._precision] >= self._runs:
            return False
        _, bound = self._by_stages(study, 1)
        if bound is None:
            return False
        if self._output:
            which, _, actual, expected = self._sample(
                bound, tuple(study.expected[pair.position].shape)
            )
            noise, error = abs(bound.deviations[:, which]).max(0, initial=0), abs(actual - expected)
            noise = noise * bound.margin + self._storing.rtol * abs(expected)
            # More runs widen a bound a few times at most.
            if np.mean(error > noise) > 0.25:
                return False
        verdict, bound = self._by_stages(study, left)
        if not verdict.passed or verdict.zeros_pass or bound is None:
            return False
        if self._output is None:
            return True
        which, _, actual, expected = self._sample(bound, tuple(study.expected[pair.position].shape))
        noise = abs(bound.deviations[:, which]).max(0) + self._storing.rtol * abs(expected)
        usable = noise > 0
        return looks_like_rounding(
            (actual - expected).real[usable], expected.real[usable], noise[usable]
        )


def _values(view: View, flat: np.ndarray) -> np.ndarray:
    """The elements at flat indices, on the host in 64 bits."""
    view = view if view.shape else view.repeated((1,))
    return np.asarray(arrays.wide(to_numpy(gather(view, np.unravel_index(flat, view.shape)))))
