import numpy as np
import pytest
from numba import cuda

import refcheck
from refcheck import Exact, UsageError, check, compare, inout, out, validate
from refcheck.gpu import driver
from refcheck.gpu.recycling import RecycledMemory, recycling
from tests.support import OnlyDLPack, finding, kinds
from tests.validating.kernels import double, twice

torch = pytest.importorskip("torch")


def randn(*shape, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize(
    "dtype", ["bool", "int64", "float16", "bfloat16", "float8_e4m3fn", "float32", "complex64"]
)
def test_tensors_are_compared_where_they_are(dtype, device):
    expected = (2 + 4 * randn(6, 5, device=device).abs()).to(getattr(torch, dtype))
    actual = expected.T.clone().T
    assert compare(actual, expected).device == device
    assert compare(actual, expected.cpu())
    actual[4, 1:2] = torch.zeros(1, device=device).to(actual.dtype)
    assert compare(actual, expected).outputs[0].first_mismatch == (4, 1)


def test_lazy_conjugates_and_gradients_are_read_right(device):
    z = torch.tensor([1 + 2j], device=device)
    assert compare(z.conj(), np.array([1 - 2j]))
    assert not compare(z.conj(), z)
    assert compare(z.conj().imag, np.array([-2.0]))
    assert compare(torch.ones(2, device=device, requires_grad=True) * 2, [2, 2])


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.empty(2, 2, device="meta"),
    ],
)
def test_tensors_with_no_plain_memory_are_refused(make):
    with pytest.raises(UsageError, match="give"):
        compare(make(), torch.eye(2))


def test_kernel_and_reference_get_tensors_on_their_device(device):
    x = randn(4, 6, device=device).bfloat16()[:, 1::2]
    seen = {}

    def kernel(x, y):
        seen["kernel"] = x.dtype, x.stride(), x.data_ptr() % 256, y.device.type
        torch.mul(x, 2, out=y)

    def reference(x):
        seen.setdefault("reference", (x.dtype, x.device.type))
        return 2 * x

    report = validate(kernel, reference, (x, out(x.shape, torch.bfloat16)))
    assert report.device == device
    assert seen["kernel"] == (torch.bfloat16, (6, 2), x.data_ptr() % 256, device)
    assert seen["reference"] == (torch.float64, device)


def test_to_numpy_hands_the_reference_arrays(device):
    x = randn(5, device=device)
    assert validate(torch.neg, lambda x: -x.astype("f8"), (x,), to_numpy=True, strategy=Exact())


def test_memory_faults_of_a_torch_function(device):
    def kernel(x, y):
        y[:-1] = x[:-1]
        y.as_strided((1,), (1,), y.storage_offset() + 5).zero_()
        x[0] += 1

    x = randn(5, device=device)
    report = check(kernel, lambda x: x, (x, out(5, "float32")))
    assert kinds(report) == {"unwritten", "out-of-bounds-write", "input-modified"}
    assert finding(report, "out-of-bounds-write").offsets == (5,)
    assert torch.equal(x, randn(5, device=device))


def test_in_place_on_a_parameter(device):
    weight = torch.nn.Parameter(randn(5, device=device))
    assert validate(lambda w: w.mul_(2), twice, (inout(weight),))


def test_a_numba_kernel_takes_tensors(device):
    inputs = randn(100, device=device), out(100, torch.float32)
    assert validate(double[1, 128], twice, inputs, device=device).device == device


def test_bits_of_a_tensor(device):
    def negate(x):
        assert x.dtype == torch.uint8
        return (x ^ 128).view(torch.float8_e5m2)

    x = randn(9, device=device).to(torch.float8_e5m2)
    assert validate(negate, torch.neg, (refcheck.bits(x),), strategy=Exact())


@pytest.mark.gpu
def test_work_on_a_side_stream_is_waited_for():
    stream = torch.cuda.Stream()

    def kernel(x, y):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            y.copy_(x)

    assert validate(kernel, lambda x: x, (randn(9, device="cuda"), out(9, "float32")))


@pytest.mark.gpu
def test_a_comparison_on_the_gpu_takes_no_memory():
    actual = torch.zeros(2**24, device="cuda")
    expected = actual + 1
    compare(actual, expected)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert compare(actual, expected).outputs[0].mismatches == 2**24
    assert torch.cuda.max_memory_allocated() == before


class Reshapes(torch.nn.Module):
    def forward(self, x):
        return x.view(7)


@pytest.mark.parametrize("module", [Reshapes(), torch.nn.Sequential(Reshapes())])
def test_a_crash_in_a_module_has_its_line(module):
    report = check(module, torch.relu, (torch.ones(8),))
    found = finding(report, "crash")
    assert (found.file, found.line) == (__file__, Reshapes.forward.__code__.co_firstlineno + 1)
    assert report.kernel == type(module).__name__


def test_a_tolerance_may_be_a_tensor():
    x = torch.ones(3)
    assert refcheck.assert_close(x + 0.01, x, atol=x.max() / 10)
    with pytest.raises(UsageError, match="atol="):
        refcheck.assert_close(x, x, atol=x)


def test_a_kernel_and_a_reference_may_use_autograd(device):
    def gradient(x, power=2):
        return torch.autograd.grad((x**power).sum(), x)[0]

    x = randn(9, device=device).requires_grad_()
    assert validate(gradient, gradient, (x,)).warnings == ()
    assert not check(lambda x: gradient(x, 3), gradient, (x,))
    assert validate(lambda x, y: torch.mul(x, 2, out=y), gradient, (x, out(9, "f4")))
    assert x.grad is None


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int64", "bool", "complex64"])
def test_any_array_with_dlpack_is_read_in_place(dtype, device):
    x = (3 * randn(6, 5, device=device)).to(getattr(torch, dtype))[1:, ::2]
    assert compare(OnlyDLPack(x), x.contiguous(), Exact()).device == device
    assert compare(OnlyDLPack(x), x.contiguous(), Exact())
    assert not compare(OnlyDLPack(x), torch.zeros_like(x), Exact())


@pytest.mark.parametrize("mark", [lambda x: x, inout, refcheck.bits], ids=["in", "inout", "bits"])
def test_an_input_whose_memory_is_not_its_values_is_refused(mark):
    z = torch.tensor([1 + 2j])
    for lazy, remedy in ((z.conj(), "resolve_conj"), (z.conj().imag, "resolve_neg")):
        with pytest.raises(UsageError, match=rf"inputs\[0\] has its .* bit set.*{remedy}"):
            check(torch.clone, torch.clone, (mark(lazy),))


def test_a_result_may_be_a_lazy_conjugate():
    z = torch.tensor([1 + 2j, 3 - 1j])
    assert check(torch.conj, torch.conj, (z,))
    assert not check(torch.clone, torch.conj, (z,))
    assert refcheck.prepare(torch.conj, (z,)).benchmark(torch.conj, runs=3).median > 0


def float4(*rows):
    return torch.tensor(rows, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)


@pytest.mark.parametrize("isolate", [False, True])
def test_packed_float4_reaches_the_kernel_and_the_reference(isolate):
    def low_half(x):
        assert x.dtype == torch.float4_e2m1fn_x2
        return (x.view(torch.uint8) & 15).float()

    x = float4([0x21, 0xF7], [0x03, 0x45]).T
    assert check(low_half, low_half, (x,), isolate=isolate)
    assert check(lambda x: (x & 15).float(), low_half, (refcheck.bits(x),), isolate=isolate)
    assert not check(lambda x: (x >> 4).float(), low_half, (refcheck.bits(x),), isolate=isolate)


def test_packed_float4_is_compared_by_value():
    x = float4([0x21, 0xF7])
    assert compare(x, [[0.5, 1, 6, -6]], Exact())
    assert compare(OnlyDLPack(x), x, Exact())
    assert compare(x, float4([0x21, 0xE7]), Exact()).outputs[0].first_mismatch == (0, 3)
    assert check(lambda x: x, lambda x: x, (x,))
    assert not check(lambda x: float4([0, 0]), lambda x: x, (x,))

    def quantize(x, code=2):
        return ((x > 0) * code).to(torch.uint8).view(torch.float4_e2m1fn_x2)

    assert check(quantize, quantize, (randn(8, device="cpu"),))
    assert not check(lambda x: quantize(x, 7), quantize, (randn(8, device="cpu"),))


def test_packed_float4_is_no_marked_output():
    x = float4(0x21)
    for mark in (lambda: out(1, x.dtype), lambda: inout(x)):
        with pytest.raises(UsageError, match=r"float4_e2m1fn_x2, with two values .* make it uint8"):
            check(lambda x: None, x, (mark(),))


@cuda.jit
def add_to_itself(x, y):
    i = cuda.grid(1)
    if i < x.size:
        y[i] = x[i] + x[i]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("handed", ["as it is", "as_cuda_array"])
def test_host_code_launches_on_cpu_tensors(dtype, handed):
    def host(x, y, threads=32):
        arrays = (x, y) if handed == "as it is" else map(cuda.as_cuda_array, (x, y))
        add_to_itself[1, threads](*arrays)

    x = torch.arange(64).to(getattr(torch, dtype))[::2]
    inputs = x, out(32, x.dtype)
    assert check(host, twice, inputs, device="cpu")
    assert kinds(check(host, twice, inputs, kwargs={"threads": 31}, device="cpu")) == {"unwritten"}


@pytest.mark.parametrize("offset", [-1, -150_000, 200_000, 399_999])
def test_a_write_far_out_in_a_wide_band(offset, device):
    def kernel(x):
        x.as_strided((1,), (1,), x.storage_offset() + offset).zero_()
        return x

    x = torch.randn(2, 100_000, device=device)
    assert refcheck.check(torch.clone, torch.clone, (x,))
    (found,) = refcheck.check(kernel, torch.clone, (x,)).findings
    assert (found.kind, found.offsets) == ("out-of-bounds-write", (offset,))


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.complex128])
@pytest.mark.parametrize(
    ("offset", "kind", "region"),
    [
        (-1, "out-of-bounds-write", "before"),
        (0, "input-modified", None),
        (7, "out-of-bounds-write", "gap"),
        (50, "input-modified", None),
        (51, "out-of-bounds-write", "after"),
    ],
)
def test_each_byte_around_a_strided_input_is_watched(offset, kind, region, dtype, device):
    def kernel(x):
        result = x.clone()
        x.as_strided((1,), (1,), x.storage_offset() + offset).view(torch.uint8)[-1:] ^= 1
        return result

    x = torch.arange(55, device=device).to(dtype).view(5, 11)[:, 1:8]
    assert refcheck.check(torch.clone, torch.clone, (x,))
    (found,) = refcheck.check(kernel, torch.clone, (x,)).findings
    assert (found.kind, found.region) == (kind, region)


@pytest.mark.parametrize("size", [1, 1001, 2**22])
def test_the_last_bit_of_a_dense_input_is_watched(size, device):
    def kernel(x):
        result = x.clone()
        x[-1:] ^= 1
        return result

    x = torch.randint(100, (size,), dtype=torch.int8, device=device)
    assert refcheck.check(torch.clone, torch.clone, (x,))
    (found,) = refcheck.check(kernel, torch.clone, (x,)).findings
    assert (found.kind, found.index) == ("input-modified", (size - 1,))


@pytest.mark.gpu
def test_memory_is_reused_within_a_check_and_no_longer():
    with recycling():
        first = RecycledMemory(0, 2**25)
        address, other = first.address, RecycledMemory(0, 2**25)
        del first
        assert RecycledMemory(0, 2**25).address == address != other.address
        assert driver.device_of(address) == 0
    with pytest.raises(driver.DriverError):
        driver.device_of(address)
