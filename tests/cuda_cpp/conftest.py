import pytest

from refcheck.cpp import compiler


def pytest_runtest_setup(item):
    if not compiler.is_installed():
        pytest.skip("needs the extra 'cpp'")
