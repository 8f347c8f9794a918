"""What a new process loads and compiles for its first comparisons."""

import gc

import numpy as np
import pytest

import refcheck
from refcheck.compiling import without_collections
from refcheck.strategies.kernels import cpu, gpu
from tests.support import normal, on, run_script


def test_numba_loads_only_once_small_comparisons_have_added_up():
    script = """
        import sys, refcheck
        assert refcheck.compare([1.0], [1.0]) and "worst" in str(refcheck.compare([1.0], [2.0]))
        assert "numba" not in sys.modules
        assert all(refcheck.compare([1.0], [1.0]) for _ in range(200))
        assert "numba" in sys.modules
    """
    run_script(script)


def test_a_report_loads_its_diagnosis_and_renderers_when_they_are_asked_for():
    script = """
        import sys, refcheck
        report = refcheck.compare([1.0], [2.0])
        later = {"refcheck.report.diagnosis", "jinja2"}
        assert not report and not later & set(sys.modules)
        assert "FAILED" in report._repr_html_() and later <= set(sys.modules)
    """
    run_script(script)


@pytest.mark.parametrize("switch", [gc.disable, gc.enable])
def test_loading_a_compiler_leaves_the_garbage_collector_as_it_was(switch):
    switch()
    before = gc.isenabled(), gc.get_freeze_count()
    with pytest.raises(KeyError), without_collections():
        raise KeyError
    after = gc.isenabled(), gc.get_freeze_count()
    gc.enable()
    assert after == before


@pytest.mark.gpu
def test_small_arrays_on_a_gpu_need_no_kernel_at_first(monkeypatch):
    expected = normal(40, 30).T
    actual = expected + np.eye(30, 40, 3, "f4")
    monkeypatch.setattr(cpu, "_numpy_allowance", 0)
    on_gpu = refcheck.compare(on("cuda", actual), on("cuda", expected))
    monkeypatch.setattr(cpu, "_numpy_allowance", 2**21)
    monkeypatch.setattr(gpu, "scan", pytest.fail)
    on_host = refcheck.compare(on("cuda", actual), on("cuda", expected))
    assert on_host.findings == on_gpu.findings
    assert on_host.outputs[0].worst == on_gpu.outputs[0].worst


def test_a_check_imports_neither_sweeps_nor_file_readers():
    script = """
        import sys, refcheck
        assert not {"refcheck.sweeping", "refcheck.arrays.files"} & set(sys.modules)
        assert all(name in dir(refcheck) and getattr(refcheck, name) for name in refcheck.__all__)
    """
    run_script(script)
