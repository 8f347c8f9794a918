"""A pytest plugin for CI's two runs: the second leaves out what the first has passed."""

import os
from pathlib import Path

# The two runs have different CUDA targets, so what compiles Numba kernels is worth repeating.
ON_BOTH_TARGETS = (
    "tests/corpus/",
    "tests/emulator/",
    "tests/operations/",
    "tests/validating/test_numba_kernels.py",
    "tests/validating/test_simulate.py",
)
RECORD = Path(os.environ["REFCHECK_CI_PASSED"])
passed = set()


def pytest_collection_modifyitems(config, items):
    earlier = set(RECORD.read_text().splitlines()) if RECORD.exists() else set()
    done = {name for name in earlier if not name.startswith(ON_BOTH_TARGETS)}
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in done])
    items[:] = [item for item in items if item.nodeid not in done]


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        passed.add(report.nodeid)


def pytest_sessionfinish(session):
    if not hasattr(session.config, "workerinput"):
        RECORD.write_text("\n".join(sorted(passed)))
