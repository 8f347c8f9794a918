"""What became of each test, gathered from the reports of its phases."""

import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from refcheck.testing.recording import ATTRIBUTE

# A test's status is the last of these that any of its phases had.
_STATUSES = ("unfinished", "passed", "xpassed", "skipped", "xfailed", "error", "failed")
_LONGEST_REASON = 2000


@dataclass
class Outcome:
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


class Outcomes:
    """Reports wait in a temporary file, so that a long run's memory stays flat."""

    def __init__(self) -> None:
        self.tests: dict[str, Outcome] = {}
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115

    def close(self) -> None:
        self._spool.close()

    def add(self, report: Any) -> None:
        outcome = self.tests.setdefault(report.nodeid, Outcome(report.nodeid))
        status = _status(report)
        if _STATUSES.index(status) > _STATUSES.index(outcome.status):
            outcome.status, outcome.reason = status, _reason(report)
        if checks := getattr(report, ATTRIBUTE, None):
            outcome.checks.update(json.loads(checks)["counts"])
            outcome.places.append(self._spool.seek(0, os.SEEK_END))
            self._spool.write(checks.encode() + b"\n")

    def kept(self, outcome: Outcome) -> Iterator[dict[str, Any]]:
        for place in outcome.places:
            self._spool.seek(place)
            yield from json.loads(self._spool.readline())["kept"]
