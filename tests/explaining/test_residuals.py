"""Rounding noise is told from a bug's structure by its shape alone."""

import numpy as np
import pytest

from refcheck.report.diagnosis.rounding import looks_like_rounding
from tests.explaining.error_samples import BUGS, ROUNDING

pytestmark = pytest.mark.filterwarnings("error")


def judged(actual, expected):
    some = np.random.default_rng(0).permutation(expected.size)[: 2**14]
    actual, expected = actual.ravel()[some], expected.ravel()[some]
    scale = abs(expected) + np.sqrt(np.mean(expected**2))
    return looks_like_rounding(actual - expected, expected, scale)


@pytest.mark.parametrize("side", [64, 100])
@pytest.mark.parametrize("name", [*ROUNDING, *BUGS])
def test_only_rounding_looks_like_it(name, side):
    sample = (ROUNDING | BUGS)[name](np.random.default_rng(side), side)
    assert judged(*sample) == (name in ROUNDING)


@pytest.mark.parametrize("count", [0, 1, 5, 40, 100, 1000])
@pytest.mark.parametrize("size", [1e-12, 1e-3, 0.3])
def test_plain_noise_passes_at_any_size_and_count(count, size):
    expected, noise = np.random.default_rng(count).normal(size=(2, count))
    assert looks_like_rounding(size * noise, expected, np.ones(count))


def test_odd_elements():
    expected, noise = np.random.default_rng(0).normal(size=(2, 500))
    ones, is_first = np.ones(500), np.arange(500) == 0
    assert looks_like_rounding(0 * noise, expected, ones)
    assert looks_like_rounding(noise, 0 * expected, ones)
    assert looks_like_rounding(noise, np.where(is_first, -np.inf, expected), ones)
    assert not looks_like_rounding(np.where(is_first, np.nan, noise), expected, ones)
    assert not looks_like_rounding(noise, expected, np.where(is_first, 0, ones))
    assert not looks_like_rounding(expected[::-1] - expected, expected, ones)
