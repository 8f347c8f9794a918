import pytest

from refcheck.toolchain import toolkit


def pytest_runtest_setup(item):
    if toolkit.nvrtc_version() is None:
        pytest.skip("needs the extra 'cpp'")
