"""A reference answers inf - inf with NaN, and with no warning of NumPy's."""

import numpy as np
import pytest

from refcheck import references

BOTH = np.float32([[np.inf, -np.inf]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("reference", "arguments"),
    [
        (references.reduce, (BOTH, 1)),
        (references.reduce, ([np.inf, 0], 0, "prod")),
        (references.update_logits, (BOTH, [0, 0], [False], 0)),
        (references.update_logits, (BOTH, -BOTH[0], [False], 0)),
        (references.broadcast, (BOTH, [np.inf])),
        (references.gemm, (BOTH, np.ones((2, 1)))),
        (references.local_attention, (np.full((1, 2, 3, 1, 2), np.inf), 1)),
    ],
)
def test_nan_comes_quietly(reference, arguments):
    assert np.isnan(reference(*arguments)).any()
