"""The plugin that `refcheck sanitize -m pytest` adds: a finding fails the test that made it.

PYTEST_DONT_REWRITE
"""

import contextlib
import pickle
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from refcheck.coverage import add_coverage
from refcheck.emulator import Session, hosting_session
from refcheck.emulator.unserved import refusal_for
from refcheck.errors import UnsupportedError, UsageError
from refcheck.report.data import Report


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # As in a worker of xdist.
    if hosting_session() is None:
        undo = contextlib.ExitStack()
        early_config.add_cleanup(undo.close)
        undo.enter_context(Session().hosting())


def _take_results(report: Any, error: BaseException | None = None) -> None:
    """They travel with the report, which may come from another process."""
    session = hosting_session()
    session.order.synchronize()
    unsupported = str(refusal_for(error) or "")
    results = session.findings, session.warnings, session.launches, session.coverage, unsupported
    if any(results):
        report.refcheck_results = pickle.dumps(results).hex()
    if session.findings:
        text = str(Report(tuple(session.findings), (), (), "cpu", "its kernels", "on the emulator"))
        if report.failed:
            report.sections.append(("refcheck", text))
        else:
            report.outcome, report.longrepr = "failed", text.removeprefix("FAILED: ")
            # An xfail mark is about the test's own assertions.
            vars(report).pop("wasxfail", None)
    session.findings, session.warnings, session.launches, session.coverage = [], [], 0, {}


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    _take_results(report := (yield), call.excinfo.value if call.excinfo else None)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, Any, Any]:
    _take_results(report := (yield))
    return report


class _Gatherer:
    def __init__(self) -> None:
        self.results: list[tuple[Any, ...]] = []

    def pytest_runtest_logreport(self, report: Any) -> None:
        if hasattr(report, "refcheck_results"):
            self.results.append(pickle.loads(bytes.fromhex(report.refcheck_results)))

    pytest_collectreport = pytest_runtest_logreport


def run_pytest(arguments: Sequence[str], session: Session) -> int:
    """In a session that is hosting, which in the end has all that the tests found."""
    gatherer = _Gatherer()
    code = pytest.main(["-p", __name__, *arguments], [gatherer])
    if code == pytest.ExitCode.USAGE_ERROR:
        raise UsageError("pytest refused its arguments")
    for findings, warnings, launches, coverage, _ in gatherer.results:
        session.note([*findings])
        session.launches += launches
        add_coverage(session.coverage, coverage)
        session.warnings = list(dict.fromkeys([*session.warnings, *warnings]))
    unsupported = [results[-1] for results in gatherer.results if results[-1]]
    if unsupported and not session.findings:
        raise UnsupportedError(unsupported[0])
    return int(code)
