"""Build and check one case, in whichever process it is sent to."""

import cmath
import contextlib
import hashlib
import os
import re
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any, Literal, NamedTuple

import numpy as np

from refcheck import harness
from refcheck.cuda_target import is_unconfigured, launch_of, relauncher
from refcheck.dtypes import as_dtype, float_info
from refcheck.errors import UnsupportedError, UsageError
from refcheck.findings import Finding
from refcheck.memory.guard import InvalidRegion, paged_sides
from refcheck.plan.names import function_of
from refcheck.report.data import Output, Report
from refcheck.report.html import body_of
from refcheck.run.failures import is_device_fault
from refcheck.run.isolation.pickling import dumps
from refcheck.run.isolation.surroundings import Surroundings
from refcheck.strategies.rules import TopK
from refcheck.sweeping.reproducer import describe, stable_text
from refcheck.sweeping.space import Point, Space
from refcheck.sweeping.variations import AS_BUILT, Variation
from refcheck.validation import check

_MOST_KEPT = 64

Status = Literal["passed", "failed", "skipped", "error"]
# How a case failed: a finding's kind and argument, and for a crash, its cause.
FailureMode = tuple[str, str | None, str]
# The emulator takes over `numba.cuda` for every thread, so no GPU run may overlap with it.
_on_both = threading.Lock()
# pytest's and unittest's, which would pass over the whole sweep, and any failure that it has found.
_SKIPS = ("Skipped", "XFailed", "SkipTest")


def _digest(dispatcher: Any) -> bytes | None:
    """Of its code, its options, and all that it closes over or names."""
    try:
        pickled = dumps(dispatcher, by_value=False)
    except Exception:
        return None
    # A module is pickled by name, and `build` may have set a constant in it.
    constants = repr(Surroundings.of_this_process().constants).encode(errors="replace")
    return hashlib.sha256(pickled + constants).digest()


class KernelCache:
    """Puts an earlier kernel in the place of a new one that is provably the same.

    A Numba kernel that `build` defines is a new one in each case, and would compile each time.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_digest: dict[bytes, Any] = {}
        self._codes: set[CodeType] = set()
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()

    def reused(self, kernel: Any) -> tuple[Any, bool]:
        """The kernel to run, and whether it is a new variant of an earlier case's Numba kernel."""
        if launch := launch_of(kernel):
            known, is_new = self._known(launch.dispatcher)
            return kernel if known is launch.dispatcher else relauncher(kernel)(known), is_new
        any_new = False
        for cell in getattr(function_of(kernel), "__closure__", None) or ():
            # A cell is empty until its variable is assigned.
            with contextlib.suppress(ValueError):
                if is_unconfigured(cell.cell_contents):
                    cell.cell_contents, is_new = self._known(cell.cell_contents)
                    any_new |= is_new
        return kernel, any_new

    def _known(self, dispatcher: Any) -> tuple[Any, bool]:
        with self._lock:
            if dispatcher in self._seen:
                return dispatcher, False
            # One with a signature is compiled already, and its signature is not in the digest.
            digest = None if dispatcher.overloads else _digest(dispatcher)
            if digest in self._by_digest:
                return self._by_digest[digest], False
            self._seen.add(dispatcher)
            if digest is not None and len(self._by_digest) < _MOST_KEPT:
                self._by_digest[digest] = dispatcher
            code = dispatcher.py_func.__code__
            is_variant = code in self._codes
            if len(self._codes) < _MOST_KEPT:
                self._codes.add(code)
            return dispatcher, is_variant


class CaseRequest(NamedTuple):
    point: Point
    # Whether a failure's report is wanted; and if a mode is given, only for that mode.
    wants_report: bool = True
    mode: FailureMode | None = None


@dataclass(frozen=True)
class CaseResult:
    status: Status
    report: Report | None = None
    # The report as HTML, if its arrays will not be there to draw it from later.
    html: str | None = None
    modes: tuple[FailureMode, ...] = ()
    error: UsageError | None = None
    # Whether the case ruined the CUDA context of the process that ran it.
    ruined: bool = False
    has_new_kernel: bool = False
    # Whether it was skipped since varied values gave an answer that the output cannot hold.
    overflowed: bool = False


def _failure_mode(finding: Finding) -> FailureMode:
    cause = re.split(r":| \(in run", finding.message)[0] if finding.kind == "crash" else ""
    return finding.kind, finding.argument, cause


def rng_for(seed: int, sizes: Mapping[str, Any]) -> "np.random.Generator":
    text = ", ".join(f"{name}={stable_text(sizes[name])}" for name in sorted(sizes))
    digest = hashlib.sha256(f"{seed}: {text}".encode(errors="replace")).digest()
    return np.random.default_rng(int.from_bytes(digest, "little"))


def _bare(output: Output) -> Output:
    bare = replace(output, _views=None, _evidence=None, _unwritten=None)
    vars(bare)["_explanation"] = output._explanation
    return bare


def _without_arrays(report: Report) -> Report:
    return replace(report, outputs=tuple(map(_bare, report.outputs)))


def _holds_inputs(strategy: object) -> bool:
    if isinstance(strategy, Mapping | list | tuple):
        return any(
            map(_holds_inputs, strategy.values() if hasattr(strategy, "values") else strategy)
        )
    return isinstance(strategy, TopK)


def _is_isolated(options: Mapping[str, Any]) -> bool:
    guard = options.get("guard") or InvalidRegion()
    return bool(options.get("isolate") or options.get("timeout") or paged_sides(guard))


def _answer_overflows(output: Output) -> bool:
    worst = output.worst
    if worst is None or not cmath.isinf(worst.actual):
        return False
    return float(float_info(as_dtype(output.dtype)).max) < abs(worst.expected) < np.inf


def _only_overflows(report: Report) -> bool:
    is_mismatch = all(finding.kind == "mismatch" for finding in report.findings)
    return is_mismatch and all(each.passed or _answer_overflows(each) for each in report.outputs)


def _build_error(error: BaseException) -> UsageError:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    place = f" at {os.path.basename(frames[0].filename)}:{frames[0].lineno}" if frames else ""
    return UsageError(
        f"build raised {type(error).__name__}{place}: {error}; mend it, or return None for sizes "
        "that are not valid"
    )


@dataclass(eq=False)
class Recipe:
    """All that it takes to run any case of a sweep."""

    build: Callable[..., Any]
    space: Space
    seed: int
    options: dict[str, Any]
    # The test runner's choice of device, for workers.
    runner: harness.Harness

    def __post_init__(self) -> None:
        self._kernels = KernelCache()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, (self.build, self.space, self.seed, self.options, self.runner)

    def describe(self, point: Point) -> str:
        return describe(*self.space.case_at(point))

    def lost(self, request: CaseRequest, reason: str) -> CaseResult:
        error = UnsupportedError(
            f"with {self.describe(request.point)}: {reason}; so build or the reference ends it, "
            "or the case needs more memory than there is"
        )
        return CaseResult("error", error=error)

    def run(self, request: CaseRequest, *, isolate: bool, is_remote: bool) -> CaseResult:
        try:
            with harness.installed(self.runner) if is_remote else contextlib.nullcontext():
                return self._run(request, isolate, is_remote)
        except (UsageError, MemoryError) as error:
            kind = UsageError if type(error) is UsageError else UnsupportedError
            named = kind(f"with {self.describe(request.point)}: {str(error) or 'out of memory'}")
            named.__cause__ = error.__cause__ or error
            return CaseResult("error", error=named)
        except BaseException as error:
            if type(error).__name__ not in _SKIPS:
                raise
            return CaseResult("skipped")

    def _built(self, sizes: dict[str, Any]) -> tuple[Any, Any, Any, dict[str, Any]] | None:
        try:
            built = self.build(rng_for(self.seed, sizes), **sizes)
        except (Exception, SystemExit) as error:
            if isinstance(error, UnsupportedError) or type(error).__name__ in _SKIPS:
                raise
            raise _build_error(error) from error
        if built is None:
            return None
        is_sequence = isinstance(built, tuple | list)
        if not is_sequence or len(built) not in (3, 4):
            given = f"{len(built)} values" if is_sequence else type(built).__name__
            raise UsageError(
                f"build returned {given}; return (kernel, reference, inputs), or None to skip"
            )
        own = built[3] if len(built) == 4 else {}
        if not isinstance(own, Mapping):
            raise UsageError(
                f"the fourth value that build returned is {type(own).__name__}; give a dict of "
                "validate's options, and the kernel's arguments in one tuple"
            )
        return built[0], built[1], built[2], self.options | dict(own)

    def _run(self, request: CaseRequest, isolate: bool, is_remote: bool) -> CaseResult:
        sizes, layout, values = self.space.case_at(request.point)
        if (built := self._built(sizes)) is None:
            return CaseResult("skipped")
        kernel, reference, inputs, options = built
        kernel, has_new_kernel = self._kernels.reused(kernel)
        notes = []
        if values != AS_BUILT and (
            not callable(reference) or _holds_inputs(options.get("strategy"))
        ):
            notes.append("values were left as built, since a stored result or TopK depends on them")
            values = AS_BUILT
        if (layout, values) != (AS_BUILT, AS_BUILT) and isinstance(inputs, tuple | list):
            variation = Variation(layout, values, int(rng_for(self.seed, sizes).integers(2**62)))
            inputs, options["kwargs"] = variation.apply(inputs, options.get("kwargs"))
            notes += variation.notes
        if isolate:
            options["isolate"] = True
        is_on_both = "both" in (options.get("device"), self.runner.device)
        with _on_both if is_on_both else contextlib.nullcontext():
            report = check(kernel, reference, inputs, **options)
        report = replace(report, warnings=(*report.warnings, *notes))
        if report.passed:
            return CaseResult("passed", _without_arrays(report), has_new_kernel=has_new_kernel)
        if values != AS_BUILT and _only_overflows(report):
            return CaseResult("skipped", overflowed=True)
        modes = tuple(map(_failure_mode, report.findings))
        ruined = any(map(is_device_fault, report.findings)) and not _is_isolated(options)
        result = CaseResult("failed", modes=modes, ruined=ruined)
        if not request.wants_report or request.mode not in (None, *modes):
            return result
        if is_remote:
            return replace(result, report=_without_arrays(report), html=body_of(report))
        if report.device == "cpu":
            return replace(result, report=report)
        # A later case may fault, and take the GPU's memory with it.
        for output in report.outputs:
            # This fetches the arrays and works out the hints, and keeps both.
            output.__getstate__()
        return replace(result, report=report, html=body_of(report))
