"""Build and check one case, in whichever process it is sent to."""

import cmath
import contextlib
import hashlib
import os
import re
import threading
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from refcheck import harness
from refcheck.api import check
from refcheck.backends.cuda import is_device_fault
from refcheck.backends.redzones import InvalidRegion, paged_sides
from refcheck.dtypes import as_dtype, float_info
from refcheck.errors import UnsupportedError, UsageError
from refcheck.findings import Finding
from refcheck.report.data import Output, Report
from refcheck.report.html import body_of
from refcheck.strategies.rules import TopK
from refcheck.sweeping.kernels import Kernels
from refcheck.sweeping.space import Point, Space
from refcheck.sweeping.spelling import describe, stable_text
from refcheck.sweeping.varying import AS_BUILT, Variation

Status = Literal["passed", "failed", "skipped", "error"]
# How a case failed: a finding's kind and argument, and for a crash, its cause.
Way = tuple[str, str | None, str]
# The emulator takes over `numba.cuda` for every thread, so no GPU run may overlap with it.
_on_both = threading.Lock()
# pytest's and unittest's, which would pass over the whole sweep, and any failure that it has found.
_SKIPS = ("Skipped", "XFailed", "SkipTest")


class Request(NamedTuple):
    point: Point
    # Whether a failure's report is wanted; and if a way is given, only for that way.
    wants_report: bool = True
    way: Way | None = None


@dataclass(frozen=True)
class Result:
    status: Status
    report: Report | None = None
    # The report as HTML, if its arrays will not be there to draw it from later.
    html: str | None = None
    ways: tuple[Way, ...] = ()
    error: UsageError | None = None
    # Whether the case ruined the CUDA context of the process that ran it.
    ruined: bool = False
    has_new_kernel: bool = False
    # Whether it was skipped since varied values gave an answer that the output cannot hold.
    overflowed: bool = False


def _way(finding: Finding) -> Way:
    cause = re.split(r":| \(in run", finding.message)[0] if finding.kind == "crash" else ""
    return finding.kind, finding.argument, cause


def rng_for(seed: int, sizes: Mapping[str, Any]) -> "np.random.Generator":
    text = ", ".join(f"{name}={stable_text(sizes[name])}" for name in sorted(sizes))
    digest = hashlib.sha256(f"{seed}: {text}".encode(errors="replace")).digest()
    return np.random.default_rng(int.from_bytes(digest, "little"))


def _without_arrays(output: Output) -> Output:
    bare = replace(output, _views=None, _evidence=None, _unwritten=None)
    vars(bare)["_explanation"] = output._explanation
    return bare


def without_arrays(report: Report) -> Report:
    return replace(report, outputs=tuple(map(_without_arrays, report.outputs)))


def _holds_inputs(strategy: Any) -> bool:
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
        self._kernels = Kernels()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recipe, (self.build, self.space, self.seed, self.options, self.runner)

    def describe(self, point: Point) -> str:
        sizes, *variants = self.space.case_at(point)
        return describe(sizes, *(None if name == AS_BUILT else name for name in variants))

    def __call__(self, request: Request, isolate: bool, is_remote: bool) -> Result:
        try:
            with harness.installed(self.runner):
                return self._run(request, isolate, is_remote)
        except (UsageError, MemoryError) as error:
            kind = UsageError if type(error) is UsageError else UnsupportedError
            named = kind(f"with {self.describe(request.point)}: {str(error) or 'out of memory'}")
            named.__cause__ = error.__cause__ or error
            return Result("error", error=named)
        except BaseException as error:
            if type(error).__name__ not in _SKIPS:
                raise
            return Result("skipped")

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

    def _run(self, request: Request, isolate: bool, is_remote: bool) -> Result:
        sizes, layout, values = self.space.case_at(request.point)
        if (built := self._built(sizes)) is None:
            return Result("skipped")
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
            return Result("passed", without_arrays(report), has_new_kernel=has_new_kernel)
        if values != AS_BUILT and _only_overflows(report):
            return Result("skipped", overflowed=True)
        ways = tuple(map(_way, report.findings))
        ruined = any(map(is_device_fault, report.findings)) and not _is_isolated(options)
        result = Result("failed", ways=ways, ruined=ruined)
        if not request.wants_report or request.way not in (None, *ways):
            return result
        if is_remote:
            return replace(result, report=without_arrays(report), html=body_of(report))
        if report.device == "cpu":
            return replace(result, report=report)
        # A later case may fault, and take the GPU's memory with it.
        for output in report.outputs:
            # This fetches the arrays and works out the hints, and keeps both.
            output.__getstate__()
        return replace(result, report=report, html=body_of(report))
