"""The work of the pytest plugin: its options, tests that need a GPU, and short tracebacks."""

import contextlib
from collections.abc import Generator, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, get_args

import pytest

from refcheck import harness
from refcheck.emulator.unserved import advice_on
from refcheck.errors import UsageError, ValidationError
from refcheck.gpu import driver
from refcheck.problem import DeviceChoice
from refcheck.testing.run_report import CheckRecorder, RunReport

_WORKER_KEY = "refcheck_no_gpu"

# contextlib's frames lie between refcheck's own.
_HIDDEN = ("refcheck", "refcheck_pytest", "contextlib")
_RUNNER = ("_pytest", "pluggy")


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

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self.complaint:
            terminalreporter.write_line(f"The run fails: {self.complaint}", red=True, bold=True)


def _option(config: pytest.Config, name: str) -> tuple[str, Any]:
    """The option's name where it was given, and its value. The command line wins."""
    name = f"refcheck_{name}"
    if value := config.getoption(name):
        return f"--{name.replace('_', '-')}", value
    return name, config.getini(name)


def _harness(config: pytest.Config) -> harness.Harness:
    name, device = _option(config, "device")
    if device and device not in get_args(DeviceChoice):
        choices = ", ".join(get_args(DeviceChoice))
        raise pytest.UsageError(f"{name}={device} must be one of {choices}")
    required_by, is_required = _option(config, "require_gpu")
    if is_required and device == "cpu":
        raise pytest.UsageError(f"{name}=cpu contradicts {required_by}; leave one out")
    if not is_required:
        required_by = f"{name}={device}" if device in ("cuda", "both") else ""
    return harness.Harness(device or "auto", required_by or None)


def _files(config: pytest.Config) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for form in ("html", "json", "lcov"):
        name, value = _option(config, form)
        if not value:
            continue
        folder = config.invocation_params.dir if name.startswith("--") else config.rootpath
        path = folder / Path(value).expanduser()
        if path.suffix == ".py":
            raise pytest.UsageError(f"{name} would overwrite {value}; give {name}=report.{form}")
        if any(path.resolve() == other.resolve() for other in files.values()):
            raise pytest.UsageError(f"both reports are to go to {path}; give each its own file")
        files[form] = path
    return files


def configure(config: pytest.Config) -> None:
    settings, files = _harness(config), _files(config)
    cleanups = contextlib.ExitStack()
    config.add_cleanup(cleanups.close)
    cleanups.enter_context(harness.as_default(settings))
    requirement = None
    if settings.gpu_required_by:
        requirement = GpuRequirement(settings.gpu_required_by)
        config.pluginmanager.register(requirement, "refcheck-gpu")
    if files and not config.getoption("collectonly"):
        recorder = CheckRecorder(tuple(files))
        settings.observer, settings.on_coverage = recorder.observe, recorder.cover
        config.pluginmanager.register(recorder, "refcheck-recorder")
        if not hasattr(config, "workerinput"):
            run_report = RunReport(files, lambda: requirement.complaint if requirement else None)
            cleanups.callback(run_report.close)
            config.pluginmanager.register(run_report, "refcheck-report")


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
    if call.excinfo and (advice := advice_on(call.excinfo.value)):
        report.sections.append(("refcheck", advice))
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
