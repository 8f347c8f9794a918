"""refcheck as a guest in other people's processes."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refcheck
from refcheck import harness
from refcheck.gpu.numba_target import has_numba_cuda
from tests.support import DROP_ROW_STACK, ROOT, run_script

FIRST_CALL = """
    import numpy, refcheck
    large = numpy.ones(2**19)
    assert refcheck.compare(large, large) and not refcheck.compare(large, 2 * large)
    from refcheck.strategies.kernels.cpu_kernels import general_kernel
    print(sum(general_kernel(False).stats.cache_hits.values()))
"""


def test_importing_loads_nothing_heavy():
    loaded = run_script("import sys, refcheck; print(*sys.modules)").split()
    assert not {"torch", "numba", "ml_dtypes", "matplotlib", "cuda.bindings"} & set(loaded)


def test_a_numpy_check_leaves_cuda_alone():
    script = """
        import sys, numpy, refcheck
        refcheck.validate(numpy.negative, numpy.negative, (numpy.ones(3),))
        print(*sys.modules)
    """
    assert not {"torch", "numba.cuda", "cuda.bindings"} & set(run_script(script).split())


def test_a_later_process_finds_the_kernel_on_disk_and_survives_damage(tmp_path):
    assert run_script(FIRST_CALL, NUMBA_CACHE_DIR=tmp_path) == "0\n"
    assert run_script(FIRST_CALL, NUMBA_CACHE_DIR=tmp_path) == "1\n"
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(b"damaged")
    assert run_script(FIRST_CALL, NUMBA_CACHE_DIR=tmp_path) == "0\n"


def test_with_no_writable_folder_and_numba_s_jit_switched_off(tmp_path):
    # A file in each cache folder's place stops root too, which permissions would not.
    shutil.copytree(ROOT / "refcheck", tmp_path / "refcheck", ignore=lambda *_: ["__pycache__"])
    for package in tmp_path.rglob("__init__.py"):
        (package.parent / "__pycache__").touch()
    blocked = tmp_path / "refcheck" / "__pycache__"
    script = f"\n    import sys; sys.path.insert(0, {str(tmp_path)!r}){FIRST_CALL}"
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], blocked)
    assert run_script(script, NUMBA_DISABLE_JIT=1, **folders) == "0\n"
    assert not list(tmp_path.rglob("*.nbi"))


def test_a_runner_s_default_reaches_other_threads_and_an_installed_harness_does_not():
    everywhere, here = [], []
    with (
        harness.as_default(harness.Harness(observer=everywhere.append)),
        harness.installed(harness.Harness(observer=here.append)),
        ThreadPoolExecutor(1) as pool,
    ):
        reports = pool.submit(refcheck.compare, 1, 2).result(), refcheck.compare(1, 1)
    assert (everywhere, here) == ([reports[0]], [reports[1]])


def test_many_threads_at_once():
    def mismatches(count):
        actual = np.zeros(2**22, "f4")
        actual[:: 2**22 // count] = 1
        return refcheck.compare(actual, np.zeros(2**22, "f4")).outputs[0].mismatches

    counts = [2**power for power in range(12)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(mismatches, counts)) == counts


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_compares_too():
    script = """
        import multiprocessing, numpy, refcheck
        def work(value):
            return refcheck.compare(numpy.ones(2**22), numpy.full(2**22, value)).passed
        assert work(1.0)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(work, [1.0, 2.0]))
    """
    assert run_script(script) == "[True, False]\n"


@pytest.mark.skipif(not has_numba_cuda(), reason="needs the extra 'cuda'")
@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        "import numba.cuda, refcheck",
        "import refcheck, numba.cuda; refcheck.prepare(lambda: 1, ())",
        "import refcheck_kernels.reduction",
    ],
)
def test_numba_cuda_compiles_without_row_stack_and_numpy_is_left_as_it_was(start):
    script = f"""
        {DROP_ROW_STACK}
        {start}
        import numba.cuda
        def kernel(x):
            x[0] = 1
        print(numba.cuda.compile_ptx(kernel, (numba.float32[:],), cc=(9, 0))[0])
        assert "row_stack" not in vars(np)
    """
    assert ".entry" in run_script(script)
