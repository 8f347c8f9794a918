"""The results of a check as plain data: all that a diagnosis or a renderer reads."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from refcheck.arrays.reading import Path
from refcheck.arrays.transfer import to_numpy
from refcheck.arrays.view import Array, View
from refcheck.coverage import Coverage
from refcheck.findings import Cause, CauseKind, Finding
from refcheck.gpu import driver
from refcheck.strategies.pair import Element, Evidence, Run
from refcheck.strategies.rules import Pointwise

Device = Literal["cuda", "cpu", "both"]
HintKind = Literal[
    "edge",
    "periodic",
    "transposed",
    "shifted",
    "scaled",
    "offset",
    "precision",
    "overflow",
    "constant",
]


@dataclass(frozen=True)
class Hint:
    """A likely cause of a mismatch: `message` gives the evidence, `argument` the array."""

    kind: HintKind | CauseKind
    message: str
    argument: str


@dataclass(frozen=True)
class Explanation:
    """What a diagnosis adds to a failed output's figures."""

    hints: tuple[Hint, ...] = ()
    # The worst mismatches after the output's `worst`; of a large output, the worst of a sample.
    next_worst: tuple[Element, ...] = ()
    would_pass: Pointwise | None = None
    # Whether that rule is for a sample or for sorted values, as the strategy's inner one.
    is_inner: bool = False
    # Whether a lower precision may be all that is wrong.
    may_be_rounding: bool = False


def _fetch(view: View) -> Array:
    # A copy, since the problem goes on to judge other kernels by the same expected values.
    with driver.explaining_errors():
        return to_numpy(view).copy(order="K")


@dataclass(frozen=True)
class OutputRecord:
    name: str
    shape: tuple[int, ...]
    dtype: str
    strategy: str
    passed: bool
    size: int
    checked: int
    mismatches: int
    max_abs_error: float
    max_rel_error: float
    rmse: float
    first_mismatch: tuple[int, ...] | None
    worst: Element | None
    worst_ratio: float | None
    notes: tuple[str, ...]
    _views: tuple[View, View] | None = field(default=None, repr=False, compare=False)
    # Of a failure whose values were compared; and True for each element that was never written.
    _evidence: Evidence | None = field(default=None, repr=False, compare=False)
    _unwritten: Array | None = field(default=None, repr=False, compare=False)
    _may_be_scaled: bool = field(default=False, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        # An address means nothing in another process.
        fetched: dict[str, Any] = {"_explanation": self._explanation}
        # If the GPU has faulted since, the copy does without the arrays.
        with contextlib.suppress(Exception):
            fetched |= {"actual": self.actual, "expected": self.expected}
        return vars(self) | fetched | {"_views": None, "_evidence": None}

    @cached_property
    def _explanation(self) -> Explanation:
        return Explanation()

    @property
    def would_pass(self) -> Pointwise | None:
        """A rule under which this failed output passes, if there is one."""
        return self._explanation.would_pass

    @cached_property
    def actual(self) -> Array | None:
        """A copy of a failed output, fetched from its device when first asked for."""
        return None if self._views is None else _fetch(self._views[0])

    @cached_property
    def expected(self) -> Array | None:
        return None if self._views is None else _fetch(self._views[1])


@dataclass(frozen=True, repr=False)
class ReportRecord:
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]
    outputs: tuple[OutputRecord, ...]
    device: Device
    # The kernel's name; None for a comparison of arrays.
    kernel: str | None = None
    # Such as "on the emulator".
    ran_on: str = ""
    # The checks that this device or these options leave out.
    not_checked: tuple[str, ...] = ()
    # Empty unless the emulator ran.
    coverage: Coverage = field(default_factory=dict, compare=False)
    _causes: tuple[Cause, ...] = field(default=(), compare=False)
    # Those of the warnings which say that a pass shows little.
    _weaknesses: tuple[str, ...] = field(default=(), compare=False)
    # For judging later runs of the same kernel alike.
    _run: Run = field(default_factory=Run, compare=False)
    # The outputs that the backward pass ran from.
    _graphed: tuple[Path, ...] = field(default=(), compare=False)

    @property
    def passed(self) -> bool:
        return not self.findings

    @cached_property
    def hints(self) -> tuple[Hint, ...]:
        """Likely causes of a mismatch, best first; worked out when first asked for."""
        return tuple(self._hints_of(self.outputs))

    def _hints_of(self, outputs: Iterable[OutputRecord]) -> Iterator[Hint]:
        """What the emulator saw comes first, since it is no guess."""
        yield from (Hint(*cause) for cause in self._causes if not self.passed)
        yield from (hint for output in outputs for hint in output._explanation.hints)

    def __bool__(self) -> bool:
        return self.passed
