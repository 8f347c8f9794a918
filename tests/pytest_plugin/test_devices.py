"""The default device, the marker, and a job that must have a GPU."""

import pytest

# No test that runs with this touches the GPU that it claims.
CLAIM_A_GPU = "from refcheck.gpu import driver\ndriver.why_no_gpu = lambda: None\n"
MARKED = """
    @pytest.fixture
    def context(): open("set up", "w").close()
    @pytest.mark.refcheck_gpu
    def test_marked(context): pass
    @pytest.mark.refcheck_gpu
    @pytest.mark.xfail
    def test_expected_to_fail(): assert False
    @pytest.mark.refcheck_gpu
    @pytest.mark.skip(reason="never")
    def test_skipped_anyway(): pass
    def test_plain(): refcheck.validate(double, double, (x,))
"""
NUMBA = """
    from numba import cuda
    @cuda.jit
    def kernel(x, y):
        i = cuda.grid(1)
        if i < x.size:
            y[i] = 2 * x[i]
    inputs = (x, refcheck.out(100, "float32"))
    def test_open(): refcheck.validate(kernel[1, 128], double, inputs)
    def test_prepared(): refcheck.prepare(double, inputs).validate(kernel[1, 128])
    def test_named(): refcheck.validate(kernel[1, 128], double, inputs, device="cpu")
    def test_simulated():
        with refcheck.simulate():
            refcheck.validate(kernel[1, 128], double, inputs)
"""


def statuses(tests):
    return {name: test["status"] for name, test in tests.items()}


def test_the_marker_skips_without_a_gpu(project):
    project.tests(MARKED)
    result = project.run("--strict-markers")
    assert (result.returncode, "1 passed, 3 skipped" in result.stdout) == (0, True)
    assert "test_it.py:9: needs a GPU: " in result.stdout


@pytest.mark.slow
def test_with_a_gpu_the_marked_tests_run_unless_the_device_is_cpu(project):
    project.tests(MARKED)
    project.write("conftest.py", CLAIM_A_GPU)
    result = project.run("--refcheck-require-gpu")
    assert (result.returncode, "2 passed, 1 skipped, 1 xfailed" in result.stdout) == (0, True)
    out = project.run("--refcheck-device=cpu").stdout
    assert "1 passed, 3 skipped" in out
    assert "needs a GPU: the run's device is cpu" in out


def test_requiring_a_gpu_turns_the_skip_into_a_failure(project):
    project.tests(MARKED)
    result = project.run("--refcheck-require-gpu")
    assert (result.returncode, "2 failed, 1 passed, 1 skipped" in result.stdout) == (1, True)
    assert "::test_marked - Failed: --refcheck-require-gpu needs a GPU, but" in result.stdout
    assert not (project.folder / "set up").exists()


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_gpu_job_fails_even_if_every_test_passes(project, workers):
    if workers:
        pytest.importorskip("xdist")
    project.write("test_it.py", "def test_falls_back_by_itself(): pass")
    project.write("pytest.ini", "[pytest]\nrefcheck_require_gpu = true\n")
    result, document, _ = project.report(*["-n2"] * bool(workers), "--refcheck-html=run.html")
    assert (result.returncode, document["passed"]) == (1, False)
    assert f"The run fails: {document['reason']}" in result.stdout
    assert "refcheck_require_gpu needs a GPU" in (project.folder / "run.html").read_text()


def test_a_project_can_name_its_own_markers(project):
    project.write("pytest.ini", "[pytest]\nrefcheck_gpu_markers = gpu\n")
    project.tests(MARKED + "    @pytest.mark.gpu\n    def test_own(): pass\n")
    assert "4 skipped, 1 deselected" in project.run("--strict-markers", "-m", "gpu").stdout


@pytest.mark.slow
def test_cuda_without_a_gpu_fails_all_but_the_calls_that_name_the_cpu(project):
    project.tests(
        MARKED + '    def test_named(): refcheck.validate(double, double, (x,), device="cpu")\n'
    )
    _, _, tests = project.report("--refcheck-device=cuda")
    found = statuses(tests)
    assert [found[f"test_{n}"] for n in ("marked", "plain", "named")] == ["failed"] * 2 + ["passed"]
    assert "--refcheck-device=cuda needs a GPU" in tests["test_plain"]["reason"]


@pytest.mark.slow
def test_cpu_keeps_numba_kernels_off_a_gpu(project):
    project.tests(NUMBA)
    project.write("conftest.py", CLAIM_A_GPU)
    result, _, tests = project.report("--refcheck-device=cpu")
    assert result.returncode == 0, result.stdout
    assert [test["reports"][0]["ran_on"] for test in tests.values()] == ["on the emulator"] * 4


@pytest.mark.slow
def test_a_gpu_job_does_not_fall_back_to_the_emulator(project):
    project.tests(NUMBA)
    result, _, tests = project.report("--refcheck-require-gpu", "-k", "not prepared")
    assert statuses(tests) == {
        "test_open": "failed",
        "test_named": "passed",
        "test_simulated": "passed",
    }, result.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "cpu", "both"])
def test_the_option_chooses_where_a_kernel_runs(project, device):
    project.tests(NUMBA)
    result, _, tests = project.report(f"--refcheck-device={device}", gpu=True)
    assert result.returncode == 0, result.stdout
    ran_on = [test["reports"][0]["device"] for test in tests.values()]
    assert ran_on == [device, device, "cpu", "cpu"]


@pytest.mark.slow
def test_a_sweep_takes_the_device_to_its_workers(project):
    project.tests(
        """
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        def build(rng, n): return double, double, (x[:n],)
        def test_it():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                refcheck.sweep(build, {"n": (1, 2)}, executor=pool)
        """
    )
    _, _, tests = project.report("--refcheck-device=cuda")
    assert "--refcheck-device=cuda needs a GPU" in tests["test_it"]["reason"]
