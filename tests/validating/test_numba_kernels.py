"""The same calls on the emulator and on a GPU."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from numba import cuda

import refcheck
from refcheck import Exact, Pointwise, bits, check, inout, out, scratch, validate
from refcheck.backends.base import Outcome
from refcheck.check import joined
from refcheck.gpu.driver import why_no_gpu
from tests.support import DROP_ROW_STACK, finding, kinds, normal, run_script
from tests.validating.kernels import CASES, VECTOR, double, double_one_past, histogram, twice

FITTING = Pointwise(rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("strategy", [None, FITTING], ids=["default", "pointwise"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, strategy, device):
    case = CASES[name]
    where = "both" if device == "cuda" and case.needs_emulator else device
    report = check(case.kernel, case.reference, case.inputs, strategy=strategy, device=where)
    assert report.device == where
    if case.finding is None:
        assert report.passed, report
        assert not report.warnings
        return
    assert case.finding in kinds(report), report
    if where != "cuda" and case.finding not in ("mismatch", "unwritten", "input-modified"):
        assert all(f.line for f in report.findings if f.kind == case.finding)


def test_auto_says_which_device_ran():
    report = validate(double.forall(1000), twice, VECTOR)
    has_gpu = why_no_gpu() is None
    assert report.device == ("cuda" if has_gpu else "cpu")
    assert ("on the GPU" if has_gpu else "on the emulator") in str(report)
    assert ("races" in str(report)) == has_gpu


@pytest.mark.skipif(why_no_gpu() is None, reason="this machine has a GPU")
@pytest.mark.parametrize("where", ["cuda", "both"])
def test_a_gpu_that_is_missing_is_no_verdict(where):
    with pytest.raises(refcheck.UnsupportedError, match="needs a GPU"):
        check(double[8, 128], twice, VECTOR, device=where)


@cuda.jit
def double_by_adding(x, y):
    i = cuda.grid(1)
    if i < x.size:
        y[i] = x[i] + x[i]


@pytest.mark.gpu
@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize("switches", [False, True])
def test_both_says_if_the_emulator_ran_another_kernel(switches, isolate):
    @refcheck.launcher
    def pick(x, y):
        (double_by_adding if switches and refcheck.has_gpu() else double)[8, 128](x, y)

    report = refcheck.validate(pick, twice, VECTOR, device="both", isolate=isolate)
    for remarks in (report.warnings, report.not_checked):
        assert any("double_by_adding" in remark for remark in remarks) == switches


@pytest.mark.parametrize(("on_gpu", "is_said"), [("mine.slow", False), ("mine.fast", True)])
def test_what_only_the_gpu_ran_is_not_called_checked(on_gpu, is_said):
    gpu = Outcome("cuda", "on the GPU", {}, kernels={on_gpu, "numba.cuda.kernels.transpose"})
    emulator = Outcome("cpu", "on the emulator", {}, tracked=True, kernels={"mine.slow"})
    report = joined(refcheck.compare(1.0, 1.0), gpu, emulator, ())
    assert report.not_checked == ("races and out-of-bounds reads in mine.fast",) * is_said


def test_findings_name_the_parameter(device):
    report = check(double_one_past[8, 128], twice, VECTOR, device=device)
    assert finding(report, "out-of-bounds-write").argument == "y"


@cuda.jit
def copy_2d(x, y):
    i, j = cuda.grid(2)
    if i < y.shape[0] and j < y.shape[1]:
        y[i, j] = x[i, j]


@pytest.mark.parametrize(
    "x",
    [
        normal(9, 7).T,
        normal(14, 30)[::2, 3:12],
        normal(7, 9)[::-1, ::-1],
        np.broadcast_to(normal(9), (7, 9)),
        normal(7, 9).astype(">f4"),
        normal(7, 9, dtype="f2"),
        normal(7, 9, dtype="c16"),
        normal(7, 9) > 0,
        np.empty((0, 9), "f4"),
    ],
    ids=lambda x: f"{x.dtype}{x.strides}",
)
def test_any_layout_and_type(x, device):
    y = out(x.shape, x.dtype, strides=(1, 11))
    report = validate(copy_2d[1, (16, 16)], lambda x: x, (x, y), strategy=Exact(), device=device)
    assert report.outputs[0].checked == x.size


@cuda.jit
def negate_bits(x, y, sign):
    i = cuda.grid(1)
    if i < x.size:
        y[i] = x[i] ^ sign


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16"])
def test_bits_go_to_the_kernel_and_values_to_the_reference(dtype, device):
    x = normal(100, dtype=dtype)
    sign = 1 << (8 * x.itemsize - 1)

    def run(sign):
        inputs = bits(x), bits(out(100, dtype)), sign
        return check(negate_bits[1, 128], lambda x, _: -x, inputs, strategy=Exact(), device=device)

    assert run(sign)
    assert kinds(run(sign + 1)) == {"mismatch"}


def test_float8_without_bits_names_the_remedy():
    inputs = normal(8, dtype=ml_dtypes.float8_e5m2), out(8, "f4")
    with pytest.raises(refcheck.UsageError, match=r"inputs\[0\].*refcheck.bits"):
        check(double[1, 8], twice, inputs)


def test_every_byte_value_is_a_fair_result(device):
    x = np.arange(256, dtype="u1")
    inputs = x, out(256, "u1"), 0
    assert check(negate_bits[2, 128], lambda x, _: x, inputs, device=device)
    report = check(negate_bits[1, 128], lambda x, _: x, inputs, device=device)
    assert finding(report, "unwritten").count == 128


def test_counting_into_an_output_that_nothing_cleared(device):
    keys = np.arange(16, dtype="i4")
    report = check(histogram[1, 32], np.bincount, (keys, out(16, "i4")), device=device)
    assert "uninitialized-read" in kinds(report)


def test_aliased_arguments_stay_aliased(device):
    @cuda.jit
    def overwrite_then_read(x, y):
        y[1] = 5
        y[2] = x[0]

    memory = np.zeros(4, "f4")
    inputs = memory[1:], inout(memory)
    assert check(overwrite_then_read[1, 1], lambda x, y: [0, 5, 5, 0], inputs, device=device)
    assert not memory.any()


def test_a_launcher_gets_device_arrays_and_a_workspace(device):
    @refcheck.launcher
    def quadruple(x, work, y, blocks):
        assert cuda.is_cuda_array(x) or device == "cpu"
        double[blocks, 128](x, work)
        double[8, 128](work, y)

    def run(blocks):
        inputs = normal(1000), scratch(1000, "f4"), out(1000, "f4"), blocks
        return check(quadruple, lambda x, _: 4 * x, inputs, device=device)

    assert run(8).passed
    assert run(8).device == device
    assert finding(run(7), "uninitialized-read").argument == "work"


def test_a_host_wrapper_that_moves_the_data_itself(device):
    def wrapper(x, blocks):
        y = cuda.to_device(np.zeros_like(x))
        double[blocks, 128](cuda.to_device(x), y)
        return y.copy_to_host()

    assert validate(wrapper, lambda x, _: 2 * x, (normal(1000), 8), device=device).device == device
    assert not check(wrapper, lambda x, _: 2 * x, (normal(1000), 7), device=device)


@pytest.mark.slow
def test_a_wrapper_may_import_the_target_itself():
    script = f"""
        {DROP_ROW_STACK}
        import refcheck

        def wrapper(x):
            from numba import cuda

            @cuda.jit
            def double(x):
                x[cuda.grid(1)] *= 2

            y = cuda.to_device(x)
            double[1, 8](y)
            return y.copy_to_host()

        print(refcheck.validate(wrapper, lambda x: 2 * x, (np.arange(8.0),)).ran_on)
        assert "row_stack" not in vars(np)
    """
    assert ("on the emulator" if why_no_gpu() else "on the GPU") in run_script(script)


def test_forall_of_nothing_is_no_launch(device):
    inputs = np.empty(0, "f4"), out(0, "f4")
    assert check(double.forall(0), twice, inputs, device=device)
    assert kinds(check(double.forall(0), twice, VECTOR, device=device)) == {"unwritten"}


def test_a_kernel_whose_runs_differ_is_nondeterministic(device):
    @cuda.jit
    def scale(x, y, factor):
        y[cuda.grid(1)] = factor * x[cuda.grid(1)]

    factors = itertools.count(2)
    drifting = refcheck.launcher(lambda x, y: scale[8, 125](x, y, next(factors)))
    assert kinds(check(drifting, twice, VECTOR, device=device)) == {"nondeterministic"}


def test_what_the_compiler_refuses_is_a_finding(device):
    @cuda.jit
    def allocates(x, y):
        y[0] = x.no_such_thing

    found = finding(check(allocates[1, 1], twice, VECTOR, device=device), "compile")
    assert found.line == allocates.py_func.__code__.co_firstlineno + 2
    assert "no_such_thing" in found.message


@pytest.mark.parametrize("shape", [(1, 2048), (0, 128), (1, 128, 0, 2**20)])
def test_what_the_device_refuses_is_a_finding(shape, device):
    assert kinds(check(double[shape], twice, VECTOR, device=device)) == {"launch"}
    assert check(double[8, 128], twice, VECTOR, device=device)


@cuda.jit
def slow_double(x, y):
    i = cuda.grid(1)
    for _ in range(100):
        cuda.nanosleep(500_000)
    if i < x.size:
        y[i] = 2 * x[i]


@pytest.mark.gpu
def test_work_on_another_stream_is_waited_for():
    stream = cuda.stream()
    assert validate(slow_double[8, 128, stream], twice, VECTOR)

    x, y = cuda.to_device(VECTOR[0]), cuda.to_device(np.zeros(1000, "f4"))
    slow_double[8, 128, stream](x, y)
    assert refcheck.assert_close(y, 2 * VECTOR[0])


@pytest.mark.gpu
def test_device_arrays_as_inputs():
    host = np.asfortranarray(normal(7, 9))
    x = cuda.to_device(host)
    seen = []
    validate(copy_2d[1, (16, 16)], lambda x: seen.append(x) or x, (x, out((7, 9), "f4")))
    assert (type(seen[0]), seen[0].dtype) == (np.ndarray, np.float64)
    np.testing.assert_array_equal(seen[0], host)
    assert validate(copy_2d[1, (16, 16)], host, (x, out((7, 9), "f4")), device="cpu")


@pytest.mark.gpu
def test_a_write_into_a_gap_on_the_gpu():
    @cuda.jit
    def whole_rows(y):
        y[cuda.blockIdx.x, cuda.threadIdx.x] = 1

    report = check(whole_rows[3, 5], np.ones((3, 4)), (out((3, 4), "f4", strides=(6, 1)),))
    assert {f.region: f.offsets for f in report.findings} == {"gap": (4, 10), "after": (16,)}


@pytest.mark.gpu
@pytest.mark.parametrize("sound_runs", [0, 1])
def test_a_device_fault_is_a_finding_and_the_next_kernel_is_not_blamed(sound_runs):
    output = run_script(
        """
        import os, numpy as np, refcheck
        from numba import cuda
        from tests.validating.kernels import VECTOR, double, twice

        @cuda.jit
        def misaligned(x, y):
            y[0] = x.view(np.uint8)[1:5].view(np.float32)[0]

        runs = iter([double[8, 128]] * int(os.environ["SOUND_RUNS"]) + [misaligned[1, 1]])
        print(refcheck.check(refcheck.launcher(lambda x, y: next(runs)(x, y)), twice, VECTOR))
        try:
            refcheck.check(double[8, 128], twice, VECTOR)
        except refcheck.UnsupportedError as error:
            print(error)
    """,
        PYTHONPATH=".",
        SOUND_RUNS=sound_runs,
    )
    assert "the kernel faulted on the GPU with CUDA_ERROR_MISALIGNED_ADDRESS" in output
    assert "restart" in output
