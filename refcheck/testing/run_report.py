"""One HTML, JSON or LCOV report for a whole pytest run, from the checks that its tests made."""

import json
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from refcheck.coverage import Coverage, add_coverage, lcov_records
from refcheck.errors import ValidationError
from refcheck.report.data import Report
from refcheck.report.html import Entry, summary_page
from refcheck.report.html.rendering import part
from refcheck.wording import count_of

_ATTRIBUTE, _COVERAGE = "refcheck_checks", "refcheck_coverage"
# How many of a test's first passes and first failures are kept. All are counted.
_MOST_KEPT = {"passed": 10, "failed": 4}

# A test's status is the last of these that any of its phases had.
_STATUSES = ("unfinished", "passed", "xpassed", "skipped", "xfailed", "error", "failed")
_LONGEST_REASON = 2000

FORMAT_VERSION = 1
# Characters for the reports on the page. Those of failed tests come first.
_ROOM = 15_000_000
# The page has fewer badges than pytest has outcomes.
_BADGES = {"xfailed": "skipped", "xpassed": "passed", "unfinished": "error"}
_WORDS = {
    "xfailed": "expected to fail",
    "xpassed": "expected to fail, but passed",
    "unfinished": "the test did not finish",
}


class CheckRecorder:
    """Turns a test's reports into plain data on pytest's own report, which xdist carries home."""

    def __init__(self, forms: tuple[str, ...]) -> None:
        self._forms = forms
        self._lock = threading.Lock()
        self._clear()

    def _clear(self) -> None:
        self._counts: Counter[str] = Counter()
        self._kept: list[dict[str, Any]] = []
        self._coverage: Coverage = {}
        # The last failure is the likeliest to have failed the test, so it is kept too.
        self._latest: Report | None = None
        self._latest_id: int | None = None

    def _keep(self, report: Report) -> None:
        kept: dict[str, Any] = {"ran_on": report.ran_on, "warnings": list(report.warnings)}
        try:
            if "json" in self._forms:
                kept["json"] = json.loads(report.to_json())
            if "html" in self._forms:
                kept["html"] = Entry.of("", report).body
        except Exception as error:
            # As when a fault has ruined the GPU. Writing a report must not change a test's outcome.
            kept["warnings"].append(f"a report was lost to {type(error).__name__}: {error}")
        self._kept.append(kept)

    def cover(self, coverage: Coverage) -> None:
        with self._lock:
            add_coverage(self._coverage, coverage)

    def observe(self, report: Report) -> None:
        self.cover(report.coverage)
        verdict = "passed" if report.passed else "failed"
        with self._lock:
            self._counts[verdict] += 1
            if self._counts[verdict] <= _MOST_KEPT[verdict]:
                # Drawn at once, so that no arrays are held and the test cannot change them.
                self._keep(report)
            elif not report.passed:
                self._latest = report
            if not report.passed:
                self._latest_id = id(report)

    def pytest_runtest_logstart(self) -> None:
        # Checks made while importing belong to no test.
        self._clear()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        error = call.excinfo and call.excinfo.value
        if isinstance(error, ValidationError) and id(error.report) != self._latest_id:
            # Raised by simulate(), or in another process.
            self.observe(error.report)
        with self._lock:
            if self._latest is not None:
                self._keep(self._latest)
            needs_gpu = item.get_closest_marker("refcheck_gpu")
            if self._counts or needs_gpu:
                # As text, since xdist cannot carry every string that a message may hold.
                checks = {"counts": self._counts, "kept": self._kept}
                setattr(report, _ATTRIBUTE, json.dumps(checks))
            if self._coverage:
                setattr(report, _COVERAGE, json.dumps(self._coverage))
            self._clear()
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # It has been sent or stored by now, and pytest holds its reports until the end.
        vars(report).pop(_ATTRIBUTE, None)
        vars(report).pop(_COVERAGE, None)


@dataclass
class ItemOutcome:
    id: str
    status: str = "unfinished"
    reason: str | None = None
    checks: Counter[str] = field(default_factory=Counter)
    # Where in the spool its reports are.
    places: list[int] = field(default_factory=list)

    @property
    def is_bad(self) -> bool:
        return self.status in ("failed", "error", "unfinished")


def _status(report: Any) -> str:
    if hasattr(report, "wasxfail") and not report.failed:
        return "xfailed" if report.skipped else "xpassed"
    if report.failed:
        is_around = report.when in ("collect", "setup", "teardown")
        return "error" if is_around and not hasattr(report, "refcheck_lacks_gpu") else "failed"
    if report.skipped:
        return "skipped"
    return "passed" if report.passed and report.when == "call" else "unfinished"


def _reason(report: Any) -> str | None:
    if hasattr(report, "wasxfail") and not report.failed:
        return report.wasxfail or None
    if report.longrepr is None:
        return None
    if isinstance(report.longrepr, tuple | list):
        return str(report.longrepr[2]).removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    return crash.message[:_LONGEST_REASON] if crash else str(report.longrepr)[-_LONGEST_REASON:]


class ItemOutcomes:
    """Reports wait in a temporary file, so that a long run's memory stays flat."""

    def __init__(self) -> None:
        self.tests: dict[str, ItemOutcome] = {}
        self.coverage: Coverage = {}
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        self._spool.close()

    def add(self, report: Any) -> None:
        outcome = self.tests.setdefault(report.nodeid, ItemOutcome(report.nodeid))
        status = _status(report)
        if _STATUSES.index(status) > _STATUSES.index(outcome.status):
            outcome.status, outcome.reason = status, _reason(report)
        for file, lines in json.loads(getattr(report, _COVERAGE, "{}")).items():
            add_coverage(self.coverage, {file: {int(line): n for line, n in lines.items()}})
        if checks := getattr(report, _ATTRIBUTE, None):
            outcome.checks.update(json.loads(checks)["counts"])
            outcome.places.append(self._spool.seek(0, os.SEEK_END))
            self._spool.write(checks.encode() + b"\n")

    def kept(self, outcome: ItemOutcome) -> Iterator[dict[str, Any]]:
        for place in outcome.places:
            self._spool.seek(place)
            yield from json.loads(self._spool.readline())["kept"]


def _remark(test: ItemOutcome, kept: list[dict[str, Any]]) -> str:
    parts = [_WORDS.get(test.status), test.reason]
    if test.status == "passed":
        if failed := test.checks["failed"]:
            parts.append(f"the test accepted {count_of(failed, 'failed check')}")
        if test.checks.total() > 1:
            parts.append(count_of(test.checks.total(), "check"))
        parts += [report["ran_on"] for report in kept]
    parts += [f"warning: {warning}" for report in kept for warning in report["warnings"]]
    return "; ".join(dict.fromkeys(filter(None, parts)))


class RunReport:
    """The hooks of the process that writes the files: under xdist, the controller."""

    def __init__(self, files: dict[str, Path], complaint: Callable[[], str | None]) -> None:
        self._files, self._complaint = files, complaint
        self._outcomes = ItemOutcomes()
        self._order: dict[str, int] = {}

    def close(self) -> None:
        self._outcomes.close()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        # This tries the paths, and if the process dies, leaves no earlier run's pass behind.
        self._write("the run did not finish")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._note_order(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._note_order(ids)

    def _note_order(self, ids: Iterable[str]) -> None:
        self._order = {name: number for number, name in enumerate(ids)}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._outcomes.add(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._outcomes.add(report)

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        for path in self._files.values():
            terminalreporter.write_sep("-", f"refcheck's report: {path}")

    # The outermost wrapper, since other plugins may still change the exit status.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield
        reason = None
        if status := int(session.exitstatus):
            names = {code.value: code.name.lower().replace("_", " ") for code in pytest.ExitCode}
            reason = f"pytest exited with {status}: {names.get(status, 'an unknown code')}"
        self._write(self._complaint() or reason)

    def _write(self, why_failed: str | None) -> None:
        tests = [test for test in self._outcomes.tests.values() if test.places or test.is_bad]
        tests.sort(key=lambda test: (self._order.get(test.id, -1), test.id))
        for form, path in self._files.items():
            render = {"json": self._json, "html": self._html, "lcov": self._lcov}[form]
            try:
                with path.open("w", encoding="utf-8") as file:
                    file.writelines(render(tests, why_failed))
            except OSError as error:
                raise pytest.UsageError(
                    f"refcheck's report {path} cannot be written: {error.strerror}; "
                    "give a file in a writable folder"
                ) from None

    def _lcov(self, tests: list[ItemOutcome], why_failed: str | None) -> Iterator[str]:
        return lcov_records(self._outcomes.coverage)

    def _json(self, tests: list[ItemOutcome], why_failed: str | None) -> Iterator[str]:
        counts = Counter(test.status for test in self._outcomes.tests.values())
        head = {
            "format": "refcheck-pytest",
            "version": FORMAT_VERSION,
            "passed": why_failed is None,
            "reason": why_failed,
            "counts": dict(sorted(counts.items())),
            "coverage": self._outcomes.coverage,
        }
        # A test at a time, each on its own line.
        yield json.dumps(head).removesuffix("}") + ', "tests": ['
        for number, test in enumerate(tests):
            entry = {
                "id": test.id,
                "status": test.status,
                "reason": test.reason,
                "checks": {verdict: test.checks[verdict] for verdict in ("passed", "failed")},
                "reports": [kept["json"] for kept in self._outcomes.kept(test) if "json" in kept],
            }
            yield f"{',' * bool(number)}\n{json.dumps(entry)}"
        yield "\n]}\n"

    def _html(self, tests: list[ItemOutcome], why_failed: str | None) -> Iterator[str]:
        by_id, room = {}, _ROOM
        for test in sorted(tests, key=lambda test: not test.is_bad):
            kept = list(self._outcomes.kept(test))
            bodies = [report["html"] for report in kept if "html" in report]
            body = "".join([*bodies, part("more", test.checks.total() - len(bodies), "check")])
            remark = _remark(test, kept)
            if len(body) > room:
                body, remark = "", f"no room for its report; {remark}"
            room -= len(body)
            by_id[test.id] = Entry(test.id, _BADGES.get(test.status, test.status), remark, body)
        entries = [by_id[test.id] for test in tests]
        if why_failed and not any(test.is_bad for test in tests):
            entries.insert(0, Entry("the run", "error", why_failed))
        yield summary_page(entries, "pytest", why_failed is None, self._outcomes.coverage)
