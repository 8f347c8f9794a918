"""What a strategy is, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

import numpy as np

from refcheck.errors import UsageError

if TYPE_CHECKING:
    from refcheck.strategies.evidence import Evidence
    from refcheck.strategies.pair import Pair


@dataclass(frozen=True)
class Element:
    """One element of an output. `allowed` is the largest error that would have passed."""

    index: tuple[int, ...]
    actual: Any
    expected: Any
    allowed: float | None


@dataclass(frozen=True)
class Verdict:
    """A strategy's decision. Only `passed` is required: refcheck measures what is left out."""

    passed: bool
    # Why it failed, where a count of mismatches does not say.
    reason: str = ""
    # Facts for the report, and things that weaken a pass.
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # The number of elements compared; None if the figures below are still to be measured.
    checked: int | None = None
    mismatches: int = 0
    first_mismatch: tuple[int, ...] | None = None
    worst: Element | None = None
    max_abs_error: float = 0.0
    max_rel_error: float = 0.0
    rmse: float = 0.0
    # The largest error as a multiple of its bound, where each element has one.
    worst_ratio: float | None = None
    saw_finite: bool = True
    # Whether an output of zeros would have passed too; None to have refcheck try that.
    zeros_pass: bool | None = None
    # Likewise for an output of any one value.
    constant_passes: bool | None = None
    # Other reasons why a pass shows little. `validate` issues them as Python warnings.
    weaknesses: tuple[str, ...] = ()
    kind: Literal["mismatch", "dtype"] = "mismatch"
    # More of the reason, which takes work to find, and so waits until every output is judged.
    advice: Callable[[], str] | None = field(default=None, repr=False, compare=False)
    # Of a failure, for explaining it.
    evidence: "Evidence | None" = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if type(self.passed) is not bool:
            if not isinstance(self.passed, np.bool_):
                raise UsageError(f"Verdict.passed is {type(self.passed).__name__}; give one bool")
            object.__setattr__(self, "passed", bool(self.passed))
        if isinstance(self.notes, str) or isinstance(self.warnings, str):
            raise UsageError("Verdict's notes and warnings are tuples of sentences")


@runtime_checkable
class Strategy(Protocol):
    """Decides whether one output is right."""

    def judge(self, pair: "Pair", /) -> Verdict: ...


def require_strategy(value: object, name: str) -> Strategy:
    if isinstance(value, type) and hasattr(value, "judge"):
        raise UsageError(f"{name} is the class {value.__name__}; call it: {value.__name__}(...)")
    if type(value).__name__ == "InvalidRegion":
        raise UsageError(f"{name} is an InvalidRegion, which compares nothing; give it as guard=")
    if not isinstance(value, Strategy):
        raise UsageError(
            f"{name}={value!r} is not a strategy; give one such as Pointwise(rtol=1e-5), "
            "or any object with a method judge(pair)"
        )
    return value


def verdict_of(strategy: Strategy, pair: "Pair") -> Verdict:
    """Ask a strategy, which may be the user's, and complete its answer."""
    verdict = strategy.judge(pair)
    if not isinstance(verdict, Verdict):
        raise UsageError(
            f"{type(strategy).__name__}.judge returned {type(verdict).__name__}; "
            "return pair.accept(mask) or a refcheck.Verdict"
        )
    return verdict if verdict.checked is not None else pair.with_figures(verdict)
