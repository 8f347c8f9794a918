import pytest

from refcheck.toolchain import toolkit


def pytest_runtest_setup(item):
    if reason := toolkit.why_no_host_code():
        pytest.skip(f"host code {reason}")
