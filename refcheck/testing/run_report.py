"""One HTML or JSON report for a whole pytest run."""

import json
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from refcheck.report.html import Entry, summary_page
from refcheck.report.html.rendering import part
from refcheck.testing.gpu import GpuRequirement
from refcheck.testing.outcomes import Outcome, Outcomes
from refcheck.wording import count_of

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


def _remark(test: Outcome, kept: list[dict[str, Any]]) -> str:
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

    def __init__(self, files: dict[str, Path], requirement: GpuRequirement | None) -> None:
        self._files, self._requirement = files, requirement
        self._outcomes = Outcomes()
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

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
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
        self._write((self._requirement and self._requirement.complaint) or reason)

    def _write(self, why_failed: str | None) -> None:
        tests = [test for test in self._outcomes.tests.values() if test.places or test.is_bad]
        tests.sort(key=lambda test: (self._order.get(test.id, -1), test.id))
        for form, path in self._files.items():
            render = self._json if form == "json" else self._html
            try:
                with path.open("w", encoding="utf-8") as file:
                    file.writelines(render(tests, why_failed))
            except OSError as error:
                raise pytest.UsageError(
                    f"refcheck's report {path} cannot be written: {error.strerror}; "
                    "give a file in a writable folder"
                ) from None

    def _json(self, tests: list[Outcome], why_failed: str | None) -> Iterator[str]:
        counts = Counter(test.status for test in self._outcomes.tests.values())
        head = {
            "format": "refcheck-pytest",
            "version": FORMAT_VERSION,
            "passed": why_failed is None,
            "reason": why_failed,
            "counts": dict(sorted(counts.items())),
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

    def _html(self, tests: list[Outcome], why_failed: str | None) -> Iterator[str]:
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
        yield summary_page(entries, "pytest", why_failed is None)
