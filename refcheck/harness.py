"""What a test runner sets: a default device, and who hears of each report."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeVar

from refcheck.coverage import Coverage
from refcheck.errors import ValidationError

_Parameters = ParamSpec("_Parameters")
_Report = TypeVar("_Report")


@dataclass
class Harness:
    # What device="auto" stands for.
    device: Any = "auto"
    # The option that forbids falling back to the CPU, as the user spelled it.
    gpu_required_by: str | None = None
    observer: Callable[[Any], None] | None = None
    # Hears of the lines that ran under `simulate()`, which makes no report.
    on_coverage: Callable[[Coverage], None] | None = None


# Threads that a test starts inherit no context, so the runner's own choice is the process's.
_default = Harness()
_installed: ContextVar[Harness] = ContextVar("harness")


def current() -> Harness:
    return _installed.get(_default)


@contextlib.contextmanager
def installed(harness: Harness) -> Iterator[None]:
    """For this thread."""
    token = _installed.set(harness)
    try:
        yield
    finally:
        _installed.reset(token)


@contextlib.contextmanager
def as_default(harness: Harness) -> Iterator[None]:
    """For every thread that has none installed."""
    global _default
    outer, _default = _default, harness
    try:
        yield
    finally:
        _default = outer


def announce(report: _Report) -> _Report:
    """Show a report to the observer, and hand it back."""
    if observer := current().observer:
        observer(report)
    return report


def as_one_check(function: Callable[_Parameters, _Report]) -> Callable[_Parameters, _Report]:
    """Announce the report that `function` returns or raises, and none that it is made of."""

    @functools.wraps(function)
    def announcing(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Report:
        __tracebackhide__ = True
        report = None
        try:
            with installed(replace(current(), observer=None)):
                report = function(*args, **kwargs)
            return report
        except ValidationError as error:
            report = error.report
            raise
        finally:
            if report is not None:
                announce(report)

    return announcing
