"""The float16 product, its driver, and the defects of the harness that it replaces."""

import json
import re

import numpy as np
import pytest
from numba import types

import refcheck
from refcheck.cli import main
from refcheck.gpu import programs
from refcheck.gpu.numba_target import compile_ptx, has_numba_cuda
from refcheck_kernels import driving
from refcheck_kernels.driving import progress
from refcheck_kernels.driving.timing import Times
from refcheck_kernels.hgemm import cublas, plugin
from refcheck_kernels.hgemm.cases import product_inputs
from refcheck_kernels.hgemm.kernel import hgemm, tiled_product

SIZE = 37, 41, 300


def wide(matrix):
    return matrix.copy_to_host().astype(np.float32)


def on_the_host(a, b, c):
    c.copy_to_device((wide(a) @ wide(b)).astype(np.float16))


def drops_the_last_term(a, b, c):
    c.copy_to_device((wide(a)[:, :-1] @ wide(b)[:-1]).astype(np.float16))


def transposes(a, b, c):
    c.copy_to_device((wide(a) @ wide(b)).T.astype(np.float16, order="C"))


def one_nan(a, b, c):
    product = (wide(a) @ wide(b)).astype(np.float16)
    product[5, 7] = np.nan
    c.copy_to_device(product)


def sums_in_float16(a, b, c):
    terms = (wide(a)[:, :, None] * wide(b)).astype(np.float16)
    c.copy_to_device(np.ascontiguousarray(terms.cumsum(1, np.float16)[:, -1]))


def writes_nothing(a, b, c):
    pass


def raises(a, b, c):
    raise RuntimeError("no such tile")


@pytest.fixture
def run(capsys, tmp_path):
    """Returns the exit code, what was printed, and the JSON."""

    def run(*arguments, kernel=None):
        path = tmp_path / "out.json"
        choice = ["--kernel", f"{__name__}:{kernel.__name__}"] if kernel else []
        code = main(["hgemm", *map(str, arguments), *choice, "--json", str(path)])
        return code, "".join(capsys.readouterr()), path.exists() and json.loads(path.read_text())

    return run


@pytest.fixture
def timed(monkeypatch):
    """Lets the driver's GPU steps run without one. Holds the arguments of each timing."""
    calls = []

    def time_kernel(kernel, problem, warmups, runs):
        calls.append((problem, warmups, runs))
        return Times([0.001, 0.003], [])

    def multiply(a, b):
        return (a.astype(np.float32) @ b.astype(np.float32)).astype(np.float16)

    monkeypatch.setattr(driving, "on_gpu", lambda options: True)
    monkeypatch.setattr(driving, "time_kernel", time_kernel)
    monkeypatch.setattr(cublas, "LIBRARIES", [("NumPy", "numpy", multiply)])
    return calls


def test_cases(device):
    for case in plugin.cases:
        if device == "cuda" or not case.large:
            inputs = case.inputs(np.random.default_rng(0))
            report = refcheck.validate(hgemm, plugin.reference, inputs, device=device)
            assert (report.device, report.warnings) == (device, ())


@pytest.mark.parametrize("shape", [(3, 4, 0), (0, 4, 3)])
def test_empty_matrices(shape):
    inputs = product_inputs(*shape, np.random.default_rng(0))
    assert refcheck.validate(hgemm, plugin.reference, inputs, device="cpu")


def test_wrong_arguments_are_refused_before_a_launch():
    a, b, _ = product_inputs(2, 3, 4, np.random.default_rng(0))
    with pytest.raises(refcheck.UsageError, match="c must be a float16 matrix"):
        hgemm(a, b, np.zeros((2, 3)))
    with pytest.raises(refcheck.UsageError, match=r"must be \(M, K\)"):
        hgemm(a, b, np.zeros((3, 2), np.float16))


@pytest.mark.skipif(not has_numba_cuda(), reason="needs the extra 'cuda'")
@pytest.mark.parametrize("layouts", ["CFC", pytest.param("AAA", marks=pytest.mark.slow)])
def test_the_kernel_compiles_and_assembles(layouts):
    signature = tuple(types.Array(types.float16, 2, layout) for layout in layouts)
    ptx = compile_ptx(tiled_product.py_func, signature, (7, 5))
    assert "fma.rn.f32" in ptx and "cvt.rn.f16.f32" in ptx
    assert ".f64" not in ptx and ".local" not in ptx
    assert programs.assemble(ptx, (9, 0)).startswith(b"\x7fELF")


def test_the_driver_on_the_emulator(run):
    code, out, document = run(*SIZE, "--device", "cpu")
    assert code == 0, out
    assert 0 < document["reference_error"] < 0.02
    assert f"against the CPU reference: {document['reference_error']:.4g}\n" in out
    assert "cuBLAS: not measured" in out and "time: not measured" in out
    assert (document["passed"], document["cublas_error"], document["tflops"]) == (True, None, None)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(2048, 2048, 4096), (1021, 509, 263), (1, 1, 1)], ids=str)
def test_the_driver_on_a_gpu(run, size):
    code, out, document = run(*size, "--repeat", 5)
    assert code == 0, out
    assert "TFLOP/s" in out
    assert document["tflops"] == pytest.approx(2e-9 * np.prod(size) / document["time_ms"])
    if "it needs CuPy or PyTorch" not in out:
        # Two right results are a float16 step apart at most, and that is 1/8 below 256.
        assert document["cublas_error"] <= 1 / 8, out


@pytest.mark.parametrize(
    ("library", "options"),
    [
        pytest.param("cupy", {}, marks=pytest.mark.gpu),
        pytest.param("torch", {}, marks=pytest.mark.gpu),
        ("torch", {"device": "cpu"}),
    ],
)
@pytest.mark.parametrize("size", [(24, 24, 40), (24, 7, 40)], ids=str)
def test_the_second_opinion_is_no_transpose_and_needs_no_square(library, options, size):
    pytest.importorskip(library)
    a, b, _ = product_inputs(*size, np.random.default_rng(0))
    product = getattr(cublas, f"through_{library}")(a, b, **options)
    assert product.dtype == np.float16
    refcheck.assert_close(product, refcheck.references.gemm(a, b), rtol=1e-3, atol=1e-3)


def test_a_library_that_fails_gives_way_to_the_next(monkeypatch):
    missing = "Missing", "no_such_library", pytest.fail
    failing, a = ("First", "numpy", lambda a, b: raises(a, b, None)), np.eye(2)
    monkeypatch.setattr(cublas, "LIBRARIES", [missing, failing, ("Second", "numpy", np.matmul)])
    assert cublas.cublas_product(a, a).origin == "Second"
    monkeypatch.setattr(cublas, "LIBRARIES", [missing, failing])
    assert cublas.cublas_product(a, a) == (None, "First failed (no such tile)")
    monkeypatch.setattr(cublas, "LIBRARIES", [missing])
    assert cublas.cublas_product(a, a) == (None, "it needs CuPy or PyTorch")


def test_results_are_finite_for_the_longest_sums():
    a, b, _ = product_inputs(4, 4, 2**18, np.random.default_rng(0))
    assert 1 < abs(refcheck.references.gemm(a, b)).max() < np.finfo(np.float16).max / 50


def test_a_nan_is_the_largest_error(run, timed):
    code, out, document = run(*SIZE, kernel=one_nan)
    assert code == 1
    assert "first c[5, 7]" in out
    assert "the CPU reference: nan" in out and "cuBLAS (NumPy): nan" in out
    assert document["reference_error"] == document["cublas_error"] == "NaN"
    assert not timed and "time: not measured, the kernel failed" in out


def test_timing_runs_on_the_checked_operands(run, timed):
    code, out, document = run(*SIZE, "--repeat", 2, "--seed", 5, kernel=on_the_host)
    ((problem, warmups, runs),) = timed
    given = []
    problem.check(lambda *arrays: given.append(arrays))
    a, b, c = given[0]
    checked_a, checked_b, _ = product_inputs(*SIZE, np.random.default_rng(5))
    assert (code, warmups, runs) == (0, 10, 2)
    assert np.array_equal(a, checked_a) and np.array_equal(b, checked_b)
    assert (a.strides, b.strides, c.strides) == ((600, 2), (2, 600), (82, 2))
    assert "time: 0.002 ms, the mean of 2 after 10 warm-ups; 0.4551 TFLOP/s" in out
    assert document["cublas_error"] == 0


def test_timing_can_be_left_out(run, timed):
    assert "--repeat is 0" in run(*SIZE, "--repeat", 0, kernel=on_the_host)[1]
    assert not timed


def test_only_the_seed_picks_the_inputs(run):
    seeds = [], [], ["--seed", 1]
    first, again, other = (
        run(*SIZE, "--repeat", 0, *seed, kernel=on_the_host)[1] for seed in seeds
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("kernel", "told"),
    [
        (drops_the_last_term, r"mismatch: in c, .* first c\[0, \d\]"),
        pytest.param(one_nan, r"(?s)on the GPU.*first c\[5, 7\]", marks=pytest.mark.gpu),
        (transposes, r"first c\[0, 1\]"),
        (writes_nothing, "unwritten"),
        (raises, "crash.*no such tile"),
    ],
)
def test_a_broken_kernel_exits_1_and_says_where(run, kernel, told):
    code, out, document = run(40, 40, 300, kernel=kernel)
    assert (code, document["passed"]) == (1, False)
    assert re.search(told, out), out


def test_float16_sums_pass_only_when_declared(run):
    code, out, _ = run(*SIZE, kernel=sums_in_float16)
    assert code == 1
    assert "--accumulate float16" in out
    declared = "--accumulate", "float16", "--repeat", 0
    assert run(*SIZE, *declared, kernel=sums_in_float16)[0] == 0
    assert run(*SIZE, *declared, kernel=drops_the_last_term)[0] == 1


def test_a_long_product_is_announced(run, monkeypatch):
    monkeypatch.setattr(progress, "LONG_SECONDS", 0)
    assert "hgemm of 3x4x5 will take" in run(3, 4, 5, "--device", "cpu", "--kernel", "hgemm")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("4 4", "required: K"),
        ("4 0 4", "'0' must be a whole number of 1 or more"),
        ("4 4 four", "'four'"),
        ("4 4 4 --accumulate int8", "--accumulate"),
        ("4 4 4 --kernel nothing", "no kernel is named"),
        ("4 4 4 --kernel beam-init", "(a, b, c)"),
        ("1000000 1000000 1000000", "too large"),
    ],
)
def test_mistakes_exit_2_in_one_line(run, arguments, message):
    code, out, document = run(*arguments.split())
    assert (code, out.count("\n"), document) == (2, 1, False)
    assert message in out
