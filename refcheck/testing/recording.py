"""Turn each test's reports into plain data on pytest's own report, which xdist carries home."""

import json
import threading
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

from refcheck.errors import ValidationError
from refcheck.report.html import Entry

ATTRIBUTE = "refcheck_checks"
# How many of a test's first passes and first failures are kept. All are counted.
_MOST_KEPT = {"passed": 10, "failed": 4}


class Recorder:
    """The observer of a process that runs tests."""

    def __init__(self, forms: tuple[str, ...]) -> None:
        self._forms = forms
        self._lock = threading.Lock()
        self._clear()

    def _clear(self) -> None:
        self._counts: Counter[str] = Counter()
        self._kept: list[dict[str, Any]] = []
        # The last failure is the likeliest to have failed the test, so it is kept too.
        self._latest: Any = None
        self._latest_id: int | None = None

    def _keep(self, report: Any) -> None:
        kept = {"ran_on": report.ran_on, "warnings": list(report.warnings)}
        try:
            if "json" in self._forms:
                kept["json"] = json.loads(report.to_json())
            if "html" in self._forms:
                kept["html"] = Entry.of("", report).body
        except Exception as error:
            # As when a fault has ruined the GPU. Writing a report must not change a test's outcome.
            kept["warnings"].append(f"a report was lost to {type(error).__name__}: {error}")
        self._kept.append(kept)

    def observe(self, report: Any) -> None:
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
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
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
                setattr(report, ATTRIBUTE, json.dumps(checks))
            self._clear()
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # It has been sent or stored by now, and pytest holds its reports until the end.
        vars(report).pop(ATTRIBUTE, None)
