"""Skip the tests that need a GPU, or fail a run that had to have one."""

from collections.abc import Generator
from typing import Any

import pytest

from refcheck import harness
from refcheck.gpu import driver

_WORKER_KEY = "refcheck_no_gpu"


def skip_without_gpu(item: pytest.Item) -> None:
    settings = harness.current()
    if settings.gpu_required_by:
        return
    reason = "the run's device is cpu" if settings.device == "cpu" else driver.why_no_gpu()
    if reason:
        # As a mark, the skip is reported at the test's line.
        item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {reason}"))


class GpuRequirement:
    """The hooks of a run that must not pass on the CPU."""

    def __init__(self, option: str) -> None:
        self._option = option
        self._refused: set[str] = set()
        # For each xdist worker, which may be on another machine, what it lacks.
        self._workers: list[str | None] = []
        self.complaint: str | None = None

    def _complaint(self, reason: str) -> str:
        return f"{self._option} needs a GPU, but {reason}"

    # This runs after the skip marks and before the fixtures, which may well use the GPU.
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if item.get_closest_marker("refcheck_gpu") and (reason := driver.why_no_gpu()):
            self._refused.add(item.nodeid)
            pytest.fail(self._complaint(reason), pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "setup" and item.nodeid in self._refused:
            # An xfail mark is about the kernel, not the machine.
            vars(report).pop("wasxfail", None)
            report.outcome, report.refcheck_lacks_gpu = "failed", True
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        return ("failed", "F", "FAILED") if hasattr(report, "refcheck_lacks_gpu") else None

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._workers.append(getattr(node, "workeroutput", {}).get(_WORKER_KEY))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.config.getoption("collectonly"):
            return
        reasons = self._workers or [driver.why_no_gpu()]
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput[_WORKER_KEY] = reasons[0]
        elif reason := next(filter(None, reasons), None):
            # Tests also reach the CPU by ways of their own, such as a skipif or a fallback.
            self.complaint = self._complaint(reason)
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.complaint:
            terminalreporter.write_line(f"The run fails: {self.complaint}", red=True, bold=True)
