"""refcheck's pytest plugin; docs/plugins.md is its manual.

It loads in every pytest run, so it lies outside the package, and imports that only for a run which
uses it. The work is done in `refcheck.testing`.
"""

import sys
from collections.abc import Generator
from typing import Any

import pytest

_MARKER = "refcheck_gpu"
_DESCRIPTION = "needs a GPU; without one the test is skipped, or fails under --refcheck-require-gpu"
_OPTIONS = {
    "device": "where kernels run if a call names no device: auto, cuda, cpu or both",
    "require_gpu": "fail, instead of skipping or using the CPU, if there is no GPU",
    "html": "write the run's checks as one web page",
    "json": "write the run's checks as one JSON file",
    "lcov": "write which lines of kernels ran on the emulator, as an LCOV file",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("refcheck", "checking GPU kernels with refcheck")
    for name, purpose in _OPTIONS.items():
        flag = f"--refcheck-{name.replace('_', '-')}"
        if name == "require_gpu":
            group.addoption(flag, action="store_true", help=purpose)
            parser.addini(f"refcheck_{name}", purpose, type="bool")
        else:
            group.addoption(flag, metavar="DEVICE" if name == "device" else "FILE", help=purpose)
            parser.addini(f"refcheck_{name}", purpose)
    parser.addini("refcheck_gpu_markers", f"your own markers that mean {_MARKER}", type="args")


def _markers(config: pytest.Config) -> list[str]:
    return [_MARKER, *config.getini("refcheck_gpu_markers")]


def pytest_configure(config: pytest.Config) -> None:
    known = {line.split(":")[0].split("(")[0].strip() for line in config.getini("markers")}
    for marker in _markers(config):
        if marker not in known:
            config.addinivalue_line("markers", f"{marker}: {_DESCRIPTION}")
    names = [f"refcheck_{name}" for name in _OPTIONS]
    if any(config.getoption(name) or config.getini(name) for name in names):
        from refcheck.testing.hooks import configure

        configure(config)


def pytest_itemcollected(item: pytest.Item) -> None:
    # Each marker gets the others too, so that -m selects the same tests by any of them.
    markers = _markers(item.config)
    missing = [marker for marker in markers if not item.get_closest_marker(marker)]
    if missing != markers:
        for marker in missing:
            item.add_marker(marker)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if any(map(item.get_closest_marker, _markers(item.config))):
        from refcheck.testing.hooks import skip_without_gpu

        skip_without_gpu(item)


def _shorten(node: pytest.Item | pytest.Collector, call: pytest.CallInfo[Any], report: Any) -> None:
    # Only a process that has imported refcheck can raise its errors.
    if call.excinfo and "refcheck" in sys.modules and not node.config.getoption("fulltrace"):
        from refcheck.testing.hooks import shorten

        shorten(node, call, report)


# The older kind of wrapper, since an old pytest would not start with the newer.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, None]:
    outcome = yield
    _shorten(item, call, outcome.get_result())


@pytest.hookimpl(tryfirst=True)
def pytest_exception_interact(
    node: pytest.Item | pytest.Collector, call: pytest.CallInfo[Any], report: Any
) -> None:
    if call.when == "collect":
        _shorten(node, call, report)
