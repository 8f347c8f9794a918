"""Show a failure as the user's lines and the report, with none of refcheck's frames."""

from collections.abc import Iterator
from types import TracebackType
from typing import Any

import pytest

from refcheck.errors import UsageError, ValidationError

# contextlib's frames lie between refcheck's own.
_HIDDEN = ("refcheck", "refcheck_pytest", "contextlib")
_RUNNER = ("_pytest", "pluggy")


def _entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry:
        yield entry
        entry = entry.tb_next


def _package(entry: TracebackType) -> str:
    return str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0]


def _is_verdict(error: BaseException) -> bool:
    """Any other error that passes through refcheck may be its own bug, and keeps its frames."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_verdict, error.exceptions))
    return isinstance(error, ValidationError | UsageError)


def _drop_frames(error: BaseException | None, seen: set[int]) -> None:
    """`__tracebackhide__` would need a line in every function, and --tb=native ignores it."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    kept = None
    for entry in reversed(list(_entries(error))):
        if _package(entry) not in _HIDDEN:
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for other in (error.__cause__, error.__context__, *members):
        _drop_frames(other, seen)


def headline(error: BaseException) -> str:
    """One line, for pytest's summary, which would otherwise repeat the whole report in CI."""
    lines = [line.strip() for line in str(error).splitlines()]
    if isinstance(error, ValidationError):
        return "; ".join(lines[:2]).removeprefix("FAILED: ")
    return f"{type(error).__name__}: {' '.join(lines)}"


def shorten(node: pytest.Item | pytest.Collector, call: pytest.CallInfo[Any], report: Any) -> None:
    """Redo the report's account of an error of refcheck's."""
    if call.excinfo is None or not _is_verdict(error := call.excinfo.value):
        return
    _drop_frames(error, set())
    if error.__traceback__ is None:
        return
    # --pdb starts from this, and so in the user's frame.
    call.excinfo = excinfo = pytest.ExceptionInfo.from_exception(error)
    is_generated = all(_package(entry) in _RUNNER for entry in _entries(error))
    if is_generated:
        report.longrepr = excinfo.getrepr(style="value", chain=False)
    elif call.when in ("call", "collect"):
        report.longrepr = node.repr_failure(excinfo)
    else:
        report.longrepr = node._repr_failure_py(excinfo, node.config.getoption("tbstyle", "auto"))
    if crash := getattr(report.longrepr, "reprcrash", None):
        crash.message = headline(error)
        if is_generated:
            path, line, _ = report.location
            crash.path, crash.lineno = str(node.config.rootpath / path), (line or 0) + 1
