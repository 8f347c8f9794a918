"""What a test runner sets for the whole process: a default device, and who hears of each report."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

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
    # An item for each sweep under way. Not per thread, since a sweep's cases may run on others.
    batches: list[None] = field(default_factory=list)


_harnesses = [Harness()]


def current() -> Harness:
    return _harnesses[-1]


@contextlib.contextmanager
def installed(harness: Harness) -> Iterator[None]:
    _harnesses.append(harness)
    try:
        yield
    finally:
        _harnesses.pop()


def announce(report: _Report) -> _Report:
    """Show a report to the observer, and hand it back."""
    harness = current()
    if harness.observer and not harness.batches:
        harness.observer(report)
    return report


def as_one_check(function: Callable[_Parameters, _Report]) -> Callable[_Parameters, _Report]:
    """Announce the report that `function` returns or raises, and none that it is made of."""

    @functools.wraps(function)
    def announcing(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Report:
        __tracebackhide__ = True
        batches, report = current().batches, None
        batches.append(None)
        try:
            report = function(*args, **kwargs)
            return report
        except ValidationError as error:
            report = error.report
            raise
        finally:
            batches.pop()
            if report is not None:
                announce(report)

    return announcing
