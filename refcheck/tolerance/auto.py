"""`Auto`: hold an output to what rounding can explain, and say what else would."""

import cmath
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refcheck.arrays.transfer import to_numpy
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
from refcheck.strategies.pair import Pair, Verdict
from refcheck.strategies.tolerance import Tolerance
from refcheck.tolerance.comparison import EXACT, Comparison, storing, values_at
from refcheck.tolerance.envelope import Bound
from refcheck.tolerance.kinks import on_either_side
from refcheck.tolerance.noise import OPERATION
from refcheck.tolerance.study import RUNS, Study
from refcheck.tracing import arrays
from refcheck.tracing.operations import PRODUCTS, SUMS, Kind

# With no reference to run: the length of the sums that may be behind a result.
_ASSUMED_LENGTH = 2**14
# A bound above this share of the typical element leaves little to check.
_WIDE = 0.25
# Errors below this share of a bound were not made by the precision that it is for.
_FAINTEST = 1 / 256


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

    @np.errstate(all="ignore")
    def judge(self, pair: Pair) -> Verdict:
        if not pair.actual_view.size:
            return pair.measure(EXACT)
        if pair.source is None:
            return self._fixed_rule(pair, "there is no reference to study, only its result")
        study = Study.of(pair.source)
        if reason := self._narrowed(pair, study):
            return Verdict(False, reason, kind="dtype")
        # A declaration can make the bound wide enough to deserve a warning, so work it out.
        if self == Auto() and (exact := _if_exact(pair)):
            return exact
        comparison = self._comparison(pair, study)
        if (found := comparison.by_stages()) is None:
            verdict = self._fixed_rule(pair, study.obstacle)
            remedy = "Give it its random numbers as an input, or seed it inside"
            is_cause = not (verdict.passed or study.is_repeatable)
            return replace(verdict, reason=f"{study.obstacle}. {remedy}") if is_cause else verdict
        verdict = _with_caveats(comparison, found[0])
        if verdict.passed:
            return _with_strength(comparison, verdict, found[1])
        passing = comparison.on_own_types(found[1]) or on_either_side(comparison, found[1])
        if passing := passing or self._with_own_limits(pair, study):
            return passing
        output, worst = format_of(pair.dtype), verdict.worst
        if output and worst and cmath.isinf(worst.actual):
            reason = (
                f"the expected value is beyond the range of {output.name}. Scale the inputs down, "
                "or, if infinity is the intended answer, have the reference round to that type"
            )
            is_beyond = output.largest < abs(worst.expected) < math.inf
            return replace(verdict, reason=reason) if is_beyond else verdict
        if comparison.precision.is_integral:
            return verdict
        return replace(verdict, advice=lambda: self._advice(comparison))

    def _held_to(self, pair: Pair, output: Format | None, size: int = 0) -> Precision:
        study = Study.of(pair.source) if pair.source else None
        inputs = study.formats if study else []
        if study and inputs and not pair.run.is_marked:
            # Returning a wider type than the problem's promises nothing more.
            output = FLOAT32 if output == FLOAT64 and FLOAT64 not in inputs else output
            # A loss is returned in float32, whatever type its terms were worked out in.
            narrow = narrowest(FLOAT32, *(f for f in inputs if f.bits >= BFLOAT16.bits))
            if size == 1 and output == FLOAT32 != narrow and study.has_intermediates():
                output = narrow
        output = output and narrowest(output, pair.run.saved)
        declared = Precision.promised(output, inputs).declaring(self.compute, self.accumulate)
        return declared.under(pair.run.switches)

    def _comparison(self, pair: Pair, study: Study) -> Comparison:
        sizes = list(map(arrays.size, study.expected))
        outputs = (pair.dtype, sizes[pair.position]), *zip(pair.run.dtypes, sizes, strict=False)
        own, *others = (self._held_to(pair, format_of(dtype), size) for dtype, size in outputs)
        # Outputs of different precisions need runs of their own, and share the number.
        return Comparison(pair, study, own, RUNS // len({own, *others}))

    def _with_own_limits(self, pair: Pair, study: Study) -> Verdict | None:
        """A pass, if the reference took a constant from `finfo`, which widening changed."""
        if not (pair.source and study.has_limits and pair.is_whole) or pair.run.is_between_runs:
            return None
        wide = study.expected[pair.position]
        own = study.own_result(pair.position, pair.run.switches)
        if own is None or not arrays.is_floating(own) or own.shape != wide.shape:
            return None
        # A kernel may widen 16-bit inputs first.
        for limits in dict.fromkeys([narrowest(FLOAT32, *study.formats), FLOAT32]):
            if (source := study.with_limits(pair.source, limits)) is None:
                continue
            limited, given = source.results[pair.position], arrays.wide(own)
            # A constant that the reference spells out is the same on any type.
            if (abs(given - limited) < abs(given - wide)).sum() * 2 <= (limited != wide).sum():
                continue
            run = replace(pair.run, spent={})
            other = replace(pair, expected_view=pair.select(limited), source=source, run=run)
            comparison = self._comparison(other, Study.of(source))
            if (found := comparison.by_stages()) and found[0].passed:
                note = (
                    f"compared with the reference under the limits of {limits.name}, as from finfo"
                )
                verdict = replace(found[0], notes=(*found[0].notes, note))
                return _with_strength(comparison, verdict, found[1])
        return None

    def _narrowed(self, pair: Pair, study: Study) -> str:
        """A kernel that picks its own result's type must not pick the precision with it."""
        output, given = format_of(pair.dtype), widest(study.formats)
        if output is None or pair.run.is_marked or output.bits >= given.bits:
            return ""
        if self.compute and format_named(self.compute).bits <= output.bits:
            return ""
        own = study.own_result(pair.position, pair.run.switches)
        promised = arrays.format_in(own) if arrays.is_floating(own) else None
        if promised is None or promised.bits > given.bits:
            # A reference that widens its result, or insists on float64, says nothing of that.
            promised = narrowest(given, *(f for f in study.formats if f.bits >= BFLOAT16.bits))
        if output.bits >= promised.bits:
            return ""
        name = name_of(pair.dtype)
        return (
            f"is {name}, but the problem is posed in {promised.name}; return that type. If "
            f"{name} is meant, cast the reference's result to it, mark the output with "
            f'out(shape, "{name}"), or declare Auto(compute="{output.name}")'
        )

    def _fixed_tolerance(self, pair: Pair) -> Tolerance:
        if (output := format_of(pair.dtype)) is None:
            return EXACT
        held, stored = self._held_to(pair, output), storing(pair)
        summed = narrowest(held.accumulator, held.arithmetic)
        # Nobody sums that many terms in 16 bits.
        length = _ASSUMED_LENGTH if summed.bits >= FLOAT32.bits else _ASSUMED_LENGTH / 64
        shared = 2 * math.sqrt(length) * summed.roundoff + OPERATION * held.coarsest.roundoff
        some = values_at(pair.expected_view, arrays.sample_indices(pair.actual_view.size))
        # The lower quartile ignores sentinels such as -1e20. This is a bell curve's deviation.
        typical = 3 * arrays.typical_size(some, 0.25)
        return replace(
            stored, rtol=shared + 2 * stored.rtol, atol=shared * typical + 2 * stored.atol
        )

    def _fixed_rule(self, pair: Pair, cause: str) -> Verdict:
        if (output := format_of(pair.dtype)) is None:
            return pair.measure(EXACT)
        rule = self._fixed_tolerance(pair)
        summary = pair.scan(rule, plain=False)
        warning = (
            f"Auto fell back to a fixed rule, error <= {rule.atol:.3g} + {rule.rtol:.3g} * "
            f"|expected|, because {cause}"
        )
        verdict = pair.verdict(summary, rule)
        # Errors in the last digit would pass under any rule.
        is_close = verdict.passed and verdict.max_rel_error <= OPERATION * output.roundoff
        warnings = () if is_close and pair.source else (warning,)
        return replace(verdict, worst_ratio=summary.max_ratio, warnings=warnings)

    @np.errstate(all="ignore")
    def _advice(self, failed: Comparison) -> str:
        """The mildest declarations that the kernel can have used, and that pass."""
        pair, study, held = failed.pair, failed.study, failed.precision
        # A kernel with 16-bit inputs or outputs that works in 16 bits does so in that same type.
        names = ["float16", "bfloat16"]
        narrow = {f.name for f in (format_of(pair.dtype), *study.formats) if f} & {*names}
        names = ["float32"] * (held.accumulator == FLOAT64) + sorted(narrow or names, reverse=True)
        computes = [name for name in names if format_named(name).bits < held.storage.bits]
        if (study.kinds & PRODUCTS or study.unseen) and "float16" in computes and not narrow:
            computes.insert(computes.index("float16"), "tf32")
        groups = [[Auto(name, self.accumulate) for name in computes if not self.compute]]
        if study.kinds & {*SUMS, Kind.ADD} or study.unseen:
            groups.append([Auto(self.compute, name) for name in names])
        fits = dict(filter(None, (_mildest(group, pair, study) for group in groups)))
        # A far wider bound passes too, but is not what the kernel uses.
        best = [repr(auto) for auto, fit in fits.items() if 6 * fit > max(fits.values())]
        if not (found := " or ".join(best)):
            return ""
        return (
            f"it would pass under {found}, but a small bug looks the same: declare only a "
            "precision that the kernel really uses"
        )


@np.errstate(all="ignore")
def order_tolerance(pair: Pair) -> Tolerance:
    """For values that may differ as the orders of a long sum do."""
    return Auto()._fixed_tolerance(pair)


def _mildest(declarations: list[Auto], pair: Pair, study: Study) -> tuple[Auto, float] | None:
    """The first that passes within the calls that are left, and how much of its bound is used."""
    for auto in declarations:
        comparison, spent = auto._comparison(pair, study), pair.run.spent
        used = spent.get(comparison.precision, 0)
        left = RUNS + (1 if study.unseen else 3) - sum(spent.values()) + used
        found = comparison.by_stages(min(left, 1)) if used < comparison.runs else None
        # More runs widen a bound a few times at most.
        if found is None or comparison.sample(found[1]).share_beyond(1) > 0.25:
            continue
        found = comparison.by_stages(left)
        if found and found[0].passed and not found[0].zeros_pass:
            sample = comparison.sample(found[1])
            fit = np.mean(abs(sample.actual - sample.expected) / sample.allowed)
            if format_of(pair.dtype) is None or fit > _FAINTEST:
                return auto, float(fit) if format_of(pair.dtype) else 1.0
    return None


def _if_exact(pair: Pair) -> Verdict | None:
    size, output = pair.actual_view.size, format_of(pair.dtype)
    # A GPU scans all in less time than it takes to fetch a few.
    is_on_gpu = pair.actual_view.device is not None
    if is_on_gpu and pair.scan(EXACT).mismatches:
        return None
    few = pair.take(arrays.sample_indices(size)) if size > arrays.SAMPLE else pair
    if not is_on_gpu and few.scan(EXACT).mismatches:
        return None
    # Of values that barely vary, only the bound can say whether a constant would pass too.
    values = arrays.wide(few.actual)
    if output and 0 < values.std() < math.sqrt(output.roundoff) * abs(values.mean()):
        return None
    summary = pair.scan(storing(pair), plain=False)
    if summary.mismatches or (not is_on_gpu and pair.scan(EXACT).mismatches):
        return None
    return replace(
        pair.verdict(summary, storing(pair)),
        notes=("equal to the reference in the output's type",) if output else (),
        worst_ratio=summary.max_ratio if output else None,
        constant_passes=_is_constant(pair),
    )


def _is_constant(pair: Pair) -> bool:
    """Whether the output, which has passed, holds one value."""
    flat = arrays.sample_indices(pair.actual_view.size, RUNS)
    if pair.where is not None:
        flat = np.flatnonzero(to_numpy(pair.where))[:RUNS]
    if len(flat) < 2 or len(set(values_at(pair.actual_view, flat))) > 1:
        return False
    first = pair.actual_view.element(tuple(map(int, np.unravel_index(flat[0], pair.shape))))
    return not replace(pair, expected_view=first.repeated(pair.shape)).scan(EXACT).mismatches


def _with_caveats(comparison: Comparison, verdict: Verdict) -> Verdict:
    """What the bound rests on."""
    pair, study, notes = comparison.pair, comparison.study, list(verdict.notes)
    switches = comparison.series.switches
    if chosen := sorted({f"{switch.format.name} by {switch.name}" for switch in switches}):
        notes.append(f"taken as declared: {', '.join(chosen)}")
    if study.unseen:
        notes.append(f"bound from perturbed inputs; the reference is not traced: {study.unseen}")
    elif (series := comparison.series).failures and not verdict.passed:
        notes.append(
            f"the reference refused {series.failures} of {series.runs} runs with rounding noise, "
            "so the bound may be too narrow; turn off its checks of values"
        )
    output, stored = format_of(pair.dtype), format_of(pair.expected_view.dtype)
    if output and stored and (output == FLOAT64 or verdict.passed):
        working = narrowest(stored, *study.working)
        if working.bits < output.bits and study.kinds - {Kind.MOVE, Kind.CAST}:
            warning = (
                f"the reference works in {working.name}, so it cannot vouch for "
                f"the last digits of a {output.name} output"
            )
            verdict = replace(verdict, warnings=(warning,))
    return replace(verdict, notes=tuple(notes))


def _with_strength(comparison: Comparison, verdict: Verdict, bound: Bound) -> Verdict:
    """Say if a pass shows little."""
    pair, weakness = comparison.pair, ""
    if (output := format_of(pair.dtype)) is None:
        return replace(verdict, constant_passes=_is_constant(pair))
    sample = comparison.sample(bound)
    expected, allowed = sample.expected, sample.allowed
    if comparison.study.is_gradient:
        verdict = replace(verdict, may_be_scaled=abs(sample.scale_error()) > BFLOAT16.roundoff)
    if len(expected) < 2:
        return replace(verdict, constant_passes=False)
    spans = [((part - allowed).max(), (part + allowed).min()) for part in arrays.parts(expected)]
    constant_passes = all(low <= high for low, high in spans)
    if constant_passes and len(bound.sampled) < arrays.size(bound.allowed):
        middle = sum(unit * sum(span) / 2 for unit, span in zip((1, 1j), spans, strict=False))
        flat = pair.with_constant(np.asarray(middle))
        constant_passes = comparison.measure(flat, bound.allowed).passed
    width = arrays.typical_size(sample.noise / abs(expected))
    spread = abs(expected - expected.mean()).mean()
    if width > max(_WIDE, 4 * output.roundoff):
        weakness = (
            f"the bound is so wide that this check means little: rounding alone can move a "
            f"typical element by {width:.2g} times its size; use inputs that cancel less, "
            "shorter sums or wider types"
        )
    elif not constant_passes and 2 * arrays.typical_size(allowed) > spread:
        weakness = (
            "the expected values vary little more than rounding can move them, so this check means "
            "little; use inputs of both signs and a wider spread"
        )
    weaknesses = (weakness,) * bool(weakness)
    return replace(verdict, weaknesses=weaknesses, constant_passes=bool(constant_passes))
