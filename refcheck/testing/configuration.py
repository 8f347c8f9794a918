"""Check the plugin's options, and set up what they ask for."""

import contextlib
from pathlib import Path
from typing import Any, get_args

import pytest

from refcheck import harness
from refcheck.problem import DeviceChoice
from refcheck.testing.gpu import GpuRequirement
from refcheck.testing.recording import Recorder
from refcheck.testing.run_report import RunReport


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
    for form in ("html", "json"):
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
        recorder = Recorder(tuple(files))
        settings.observer = recorder.observe
        config.pluginmanager.register(recorder, "refcheck-recorder")
        if not hasattr(config, "workerinput"):
            run_report = cleanups.enter_context(contextlib.closing(RunReport(files, requirement)))
            config.pluginmanager.register(run_report, "refcheck-report")
