import pytest

from refcheck.strategies.kernels import cpu


@pytest.fixture(autouse=True, scope="module")
def compiled():
    """Even for small arrays. That NumPy gives the same bits has a test of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "_numpy_allowance", 0)
        yield
