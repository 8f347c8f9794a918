"""The study of one output of a reference: lazy measurements, and the bounds that they give."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from refcheck.strategies.auto import bound as model
from refcheck.strategies.auto.bound import Evidence
from refcheck.strategies.auto.cancellation import measure_cancellation
from refcheck.strategies.auto.centring import measure_centring
from refcheck.strategies.auto.glance import Glance, take_glance
from refcheck.strategies.auto.jumps import Jumps, find_jumps
from refcheck.strategies.auto.library import Array, is_inexact, share
from refcheck.strategies.auto.own_run import OwnRun, run_in_single_precision
from refcheck.strategies.auto.precision import (
    FLOAT32,
    FLOAT64,
    Format,
    Precision,
    format_named,
    narrowest,
)
from refcheck.strategies.auto.probe import Probe, Refused
from refcheck.strategies.auto.site import Site, Unprobeable, find_site
from refcheck.strategies.auto.slopes import Slopes, measure_grouped_slope, measure_slopes
from refcheck.strategies.auto.terms import count_terms
from refcheck.strategies.auto.waves import measure_waves
from refcheck.strategies.auto.zeros import measure_cancelled_sums

_Result = TypeVar("_Result")

_LONGEST_FORMULA = 3  # terms; more than these make a sum
_LONGEST_GUESSED_CHAIN = 4096  # integers show no slope, so their sums cannot be counted


@dataclass(frozen=True)
class Obstacle:
    """Why a reference could not be studied."""

    reason: str
    unrepeatable: bool = False


class Study:
    """Each measurement is made when a verdict first depends on it, and only once."""

    def __init__(self, probe: Probe, narrow_inputs: bool) -> None:
        self.probe, self._narrow_inputs = probe, narrow_inputs
        self.obstacle: Obstacle | None = None
        # What the measurements so far have shown.
        self.reference_format = FLOAT64
        self.has_sums = True
        self._bounds: dict[Precision, list[Array]] = {}
        self._jumps: dict[Precision, Jumps | None] = {}

    @cached_property
    def size(self) -> Array:
        return abs(self.probe.library.finite_or_zero(self.probe.expected))

    def bounds(self, precision: Precision) -> Iterator[Array]:
        """Ever dearer bounds, each at least the one before. The last is the full bound."""
        stages: tuple[Callable[[], Evidence | None], ...] = (
            lambda: self._glanced(self._glance),
            lambda: self._glanced(self._second_glance),
            lambda: self._sloped,
            lambda: self._counted,
            lambda: self._grouped if precision.intermediate else self._complete,
        )
        known = self._bounds.setdefault(precision, [])
        previous = None
        for number, stage in enumerate(stages):
            if number == len(known):
                known.append(self._widened(previous, stage, precision))
            if known[number] is not previous:
                previous = known[number]
                yield previous

    def full_bound(self, precision: Precision) -> Array:
        """The last of `bounds`, without keeping it."""
        wanted = precision in self._bounds
        *_, bound = self.bounds(precision)
        if not wanted:
            del self._bounds[precision]
        return bound

    def jumps(self, precision: Precision) -> Jumps | None:
        if precision not in self._jumps:
            self._jumps[precision] = self._attempt(lambda: self._find_jumps(precision))
        return self._jumps[precision]

    def blind_rule(self, precision: Precision) -> model.FlatRule:
        return model.blind(self.probe.library.sample(self.size), precision, self._result_format)

    def _widened(
        self, previous: Array | None, stage: Callable[[], Evidence | None], precision: Precision
    ) -> Array | None:
        evidence = self._attempt(stage)
        if evidence:
            bound = model.derive(evidence, precision)
        elif self.obstacle:
            rule = self.blind_rule(precision)
            bound = self.size * rule.rtol + rule.atol
        else:
            return previous
        return bound if previous is None else self.probe.library.xp.maximum(bound, previous)

    def _attempt(self, measure: Callable[[], _Result]) -> _Result | None:
        if self.obstacle:
            return None
        try:
            return measure()
        except _Unrepeatable as error:
            self.obstacle = Obstacle(str(error), unrepeatable=True)
        except Unprobeable as error:
            self.obstacle = Obstacle(str(error))
        except Refused as error:
            self.obstacle = Obstacle(f"the reference refuses slightly changed inputs ({error})")
        return None

    @property
    def _result_format(self) -> Format:
        name = self.probe.result_type
        return format_named(name) if is_inexact(name) else FLOAT64

    @cached_property
    def _glance(self) -> Glance | None:
        return take_glance(self.probe, self.size)

    @cached_property
    def _second_glance(self) -> Glance | None:
        """Among millions of sums, a few cancel in the first glance's run too."""
        first = self._glance
        again = first and first.has_doubts and take_glance(self.probe, self.size, seed=1)
        return replace(first, total=again.total) if first and again else None

    def _glanced(self, glance: Glance | None) -> Evidence | None:
        if glance is None:
            return None
        total = glance.total
        return Evidence(self.size, total, self.size, total, glance.terms, glance.in_product)

    @cached_property
    def _site(self) -> Site:
        self._require_repeatable()
        return find_site(self.probe)

    @cached_property
    def _own_run(self) -> OwnRun | None:
        run = run_in_single_precision(self.probe)
        if run and self.has_sums and self.probe.library.may_use_tf32:
            # Its errors may be those of TF32, which must not excuse the kernel's.
            return replace(run, answer=None, error=run.error * 0, median_error=0.0)
        return run

    @cached_property
    def _slopes(self) -> Slopes:
        return measure_slopes(self._site, self.size)

    @cached_property
    def _sloped(self) -> Evidence:
        slopes, xp = self._slopes, self.probe.library.xp
        # On a domain's edge the slope is unbounded, but the stored input is exactly there.
        ordinary = xp.where(slopes.on_edge, self.size, slopes.ordinary)
        reference = self.reference_format = self._site.reference_format
        return Evidence(self.size, slopes.total, ordinary, slopes.running, reference=reference)

    @cached_property
    def _counted(self) -> Evidence:
        terms = count_terms(self._site, self._slopes.running, self._narrow_inputs)
        self.has_sums = terms.longest_run > _LONGEST_FORMULA
        return replace(self._sloped, chain=terms.count, in_product=terms.in_product, terms=terms)

    @cached_property
    def _complete(self) -> Evidence:
        evidence, xp = self._counted, self.probe.library.xp
        hidden = measure_cancellation(self._site, self._own_run, evidence.total, evidence.chain)
        if (centred := measure_centring(self._site)) is not None:
            total, ordinary = (xp.maximum(x, centred) for x in (evidence.total, evidence.ordinary))
            evidence = replace(evidence, total=total, ordinary=ordinary)
        cancelled = measure_cancelled_sums(self._site, evidence.total) if self.has_sums else None
        if cancelled is not None:
            total, running = (xp.maximum(x, cancelled) for x in (evidence.total, evidence.running))
            evidence = replace(evidence, total=total, running=running)
        waves, may_flush = measure_waves(self._site), self._underflow_is_incidental()
        return replace(evidence, hidden=hidden, waves=waves, may_flush=may_flush)

    @cached_property
    def _grouped(self) -> Evidence:
        evidence, xp = self._complete, self.probe.library.xp
        grouped = measure_grouped_slope(self._site, self._slopes.weights)
        # The cap keeps out a probe that crossed a jump, and the elements on an edge.
        grouped = xp.minimum(grouped, 4 * evidence.ordinary)
        return replace(evidence, ordinary=xp.maximum(evidence.ordinary, grouped))

    def _underflow_is_incidental(self) -> bool:
        """True of a softmax's far tail. False when subnormal numbers are what is being tested."""
        least = FLOAT32.smallest_normal
        inputs = (abs(operand.wide()) for operand in self.probe.operands if operand.is_floating)
        has_subnormals = any(bool(((size > 0) & (size < least)).any()) for size in inputs)
        return not has_subnormals and float(self.size.max()) * FLOAT32.roundoff > least

    def _require_repeatable(self) -> None:
        probe = self.probe
        again = probe.at({})
        allowed: Array = 0.0
        if is_inexact(probe.result_type):  # atomic additions may reorder; that is only rounding
            formats = [format_named(op.type_name) for op in probe.operands if op.is_floating]
            roundoff = narrowest(self._result_format, *formats).roundoff
            allowed = min(2**12 * roundoff, 2.0**-5) * (self.size + self.size.mean())
        differs = probe.library.xp.isfinite(probe.expected) & ~(
            abs(again - probe.expected) <= allowed
        )
        if bool(differs.any()):
            raise _Unrepeatable(
                "the reference is not repeatable: a second call on the same inputs changed "
                f"{100 * share(differs):.3g}% of this output"
            )

    def _find_jumps(self, precision: Precision) -> Jumps | None:
        floating = [operand for operand in self.probe.operands if operand.is_floating]
        if precision.output is None:
            self._require_repeatable()
            longest = max((max(op.shape, default=1) for op in floating), default=1)
            chain = float(min(longest, _LONGEST_GUESSED_CHAIN))
        else:
            assert self._counted.terms
            floating = [operand for operand in floating if operand in self._site.point]
            chain = self._counted.terms.longest_run
        if not floating:
            return None
        passed = narrowest(*(format_named(operand.type_name) for operand in floating))
        finest = 4 * precision.arithmetic.roundoff
        finest = max(
            finest, passed.roundoff, precision.declared.roundoff if precision.declared else 0
        )
        summed = math.sqrt(chain) / 2 * precision.accumulator.roundoff
        if precision.output is None:
            return find_jumps(
                self.probe, self._own_run, dict.fromkeys(floating, finest + summed), finest, None
            )
        kept = 0.8 * precision.intermediate.roundoff if precision.intermediate else 0.0
        weights = self._slopes.weights
        amplitudes = {op: finest + weights[op] * (summed + kept) for op in floating}
        fixed = self._slopes.on_edge if kept else None
        return find_jumps(
            self.probe, self._own_run, amplitudes, finest, self.full_bound(precision), fixed
        )


class _Unrepeatable(Exception):
    pass
