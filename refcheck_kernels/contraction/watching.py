"""Keep what a strategy saw, since a report holds arrays only for a failure."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import refcheck

# Each question is a pass over some elements. One is nearly always enough.
_MOST_QUESTIONS = 200


@dataclass(frozen=True)
class Watched:
    """A rule that keeps the first pair that it judges, which is the run that counts."""

    rule: refcheck.Strategy
    seen: list[tuple[refcheck.Pair, refcheck.Verdict]] = field(default_factory=list)

    def __repr__(self) -> str:
        return repr(self.rule)

    def judge(self, pair: refcheck.Pair) -> refcheck.Verdict:
        verdict = self.rule.judge(pair)
        if not self.seen:
            self.seen.append((pair, verdict))
        return verdict


@dataclass(frozen=True)
class WatchedSample(refcheck.Strided):
    """Keeps the whole output too. As a `Strided`, it spares the reference all but the samples."""

    strategy: Watched
    outputs: list[refcheck.Pair] = field(default_factory=list)

    def __repr__(self) -> str:
        return repr(self.strategy)

    def judge(self, pair: refcheck.Pair) -> refcheck.Verdict:
        if not self.outputs:
            self.outputs.append(pair)
        return super().judge(pair)

    def forget(self) -> None:
        self.outputs.clear()
        self.strategy.seen.clear()


class Sorted(NamedTuple):
    """Flat indices into a pair. A mismatch that could not be singled out is in neither."""

    matching: np.ndarray
    mismatching: np.ndarray


def _suspicion(pair: refcheck.Pair) -> np.ndarray:
    """Only an order in which to ask: the rule alone decides."""
    with np.errstate(all="ignore"):
        actual, expected = (x.astype(np.complex128).ravel() for x in (pair.actual, pair.expected))
        errors = [
            np.where(a == b, 0, abs(a - b) / (abs(a) + abs(b) + 1))
            for a, b in ((actual.real, expected.real), (actual.imag, expected.imag))
        ]
    return np.nan_to_num(np.maximum(*errors), nan=np.inf)


def sort_elements(rule: refcheck.Strategy, pair: refcheck.Pair, mismatches: int) -> Sorted:
    """A verdict only counts mismatches, so ask the rule about parts until each is of one kind."""
    size = pair.actual.size
    order = np.argsort(-_suspicion(pair)) if 0 < mismatches < size else np.arange(size)
    matches, fails = np.zeros(size, bool), np.zeros(size, bool)
    parts, questions = [(order, mismatches)], 0
    while parts:
        part, count = parts.pop()
        if not 0 < count < len(part):
            (fails if count > 0 else matches)[part] = True
        elif questions < _MOST_QUESTIONS:
            questions += 1
            cut = count if questions == 1 else len(part) // 2
            found = rule.judge(pair.take(np.sort(part[:cut]))).mismatches
            parts += [(part[cut:], count - found), (part[:cut], found)]
    return Sorted(np.flatnonzero(matches), np.flatnonzero(fails))


class _Keeper:
    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def judge(self, pair: refcheck.Pair) -> refcheck.Verdict:
        self.arrays.append(pair.actual)
        return refcheck.Verdict(passed=True, zeros_pass=False, constant_passes=False)


def inputs_after_run(kernel: Any, inputs: tuple[Any, ...], **options: Any) -> dict[str, Any]:
    """A, B and C as a kernel that writes to them leaves them. It takes one more run."""
    spec, a, b, c, *rest = inputs
    # Only an array of numbers can be an output, so packed int8 travels as int32.
    tensors = [x.view(np.int32) if x.dtype.names else x for x in (a, b, c)]

    @refcheck.launcher
    def unpacking(spec: str, *given: Any) -> None:
        restored = (x.view(y.dtype) for x, y in zip(given, (a, b, c), strict=False))
        kernel(spec, *restored, *given[3:])

    keeper = _Keeper()
    marked = (spec, *map(refcheck.inout, tensors), *rest)
    refcheck.check(unpacking, (*tensors, c), marked, strategy=keeper, runs=1, **options)
    return {
        name: x.view(y.dtype) for name, x, y in zip("abc", keeper.arrays, (a, b, c), strict=False)
    }
