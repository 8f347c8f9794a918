"""Every bundled plugin survives a sweep."""

import pytest

import refcheck
from refcheck.plugins import load_registry
from tests.sweeping.plugin_sweeps import SWEEPS


def test_every_registered_plugin_has_a_sweep():
    registry = load_registry()
    assert (sorted(registry.plugins), registry.broken) == (sorted(SWEEPS), [])


@pytest.mark.slow
@pytest.mark.parametrize("name", SWEEPS)
def test_on_the_emulator(name):
    build, sizes, _ = SWEEPS[name]
    report = refcheck.sweep(build, sizes, cases=25, device="cpu")
    assert (report.cases, report.ran_on) == (25, "on the emulator, in 25 cases")


@pytest.mark.gpu
@pytest.mark.parametrize("name", SWEEPS)
def test_on_a_gpu(name):
    build, sizes, larger = SWEEPS[name]
    report = refcheck.sweep(build, sizes | larger, cases=500, device="cuda", shrink=200)
    assert (report.cases, report.device) == (500, "cuda")
