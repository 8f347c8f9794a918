import numpy as np
import pytest
from hypothesis import given, settings
from numba import typeof

import refcheck
from refcheck import fills, out
from refcheck.gpu import programs
from refcheck.gpu.numba_target import compile_ptx, has_numba_cuda
from refcheck.references import contraction
from refcheck_kernels.contraction import kernel, plugins
from refcheck_kernels.contraction.convolution import convolution_kernel
from refcheck_kernels.contraction.elements import ARITHMETIC
from refcheck_kernels.contraction.kernel import contract, contraction_kernel
from refcheck_kernels.contraction.problem import reference
from tests.operations.test_contraction_reference import problems
from tests.support import kinds, normal

NARROW = ["float16", "bfloat16", "float8_e4m3fnuz", "float8_e5m2fnuz"]
CASES = {large: [c for c in plugins[0].cases if c.large == large] for large in (False, True)}


@pytest.mark.parametrize("case", CASES[False], ids=lambda case: case.name)
def test_cases(case, device):
    inputs = case.inputs(np.random.default_rng(0))
    assert not refcheck.validate(contract, reference, inputs, device=device).warnings


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES[True], ids=lambda case: case.name)
def test_usual_sizes(case):
    assert refcheck.validate(contract, reference, case.inputs(np.random.default_rng(0)))


@settings(max_examples=40)
@given(problems())
def test_any_indices(problem):
    *indices, a, b, c = problem
    dtype = {"int8": "int32", "bfloat16": "float32"}.get(c.dtype.name, c.dtype)
    inputs = ("{},{}->{}".format(*indices), a, b, c, out(c.shape, dtype), 2, -3)
    assert refcheck.validate(contract, contraction, inputs, device="cpu")


def test_reversed_broadcast_and_padded_axes(device):
    a, b = normal(20, 38)[::-1, ::2], np.broadcast_to(normal(19, 1), (19, 18))
    inputs = ("ik,kj->ij", a, b, None, out((20, 18), "float32", (2, 43)))
    assert refcheck.validate(contract, contraction, inputs, device=device)


def test_more_tiles_than_blocks(device, monkeypatch):
    monkeypatch.setattr(kernel, "MOST_BLOCKS", 2)
    inputs = ("bik,bkj->bij", normal(3, 20, 17), normal(3, 17, 18), None, out((3, 20, 18), "f4"))
    assert refcheck.validate(contract, contraction, inputs, device=device)


def converts(values, dtype, expected, device):
    """Multiply by 1, which leaves only a load and a store."""
    inputs = ("ij,j->ij", values.reshape(-1, 1), np.ones(1), None, out((values.size, 1), dtype))
    strategy = refcheck.Pointwise(equal_nan=True)
    expected = expected.reshape(-1, 1)
    return refcheck.validate(contract, expected, inputs, strategy=strategy, device=device)


def all_values(dtype):
    size = np.dtype(dtype).itemsize
    # Every eleventh of the 16-bit patterns still meets every exponent, and both parities.
    bits = np.arange(0, 256**size, 1 if size == 1 else 11).astype(f"u{size}")
    return np.append(bits.view(dtype), np.array([np.inf, -np.inf]).astype(dtype))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_narrow_types_load(dtype, device):
    values = all_values(dtype)
    assert converts(values, "float64", values.astype("float64"), device)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
def test_narrow_types_round_to_even_and_float8_saturates(dtype, device):
    values = all_values(dtype)
    above = (values.view(f"u{values.itemsize}") + 1).view(dtype).astype("float64")
    ties = ((values.astype("float64") + above) / 2).astype("float32")
    near = [np.nextafter(ties, np.float32(way)) for way in (-np.inf, np.inf)]
    wide = np.concatenate([ties, *near, np.float32([3.4e38, -3.4e38, 65520, 1e-45, np.nan])])
    largest = float(fills.maximum((), dtype)) if "float8" in dtype else np.inf
    assert converts(wide, dtype, np.clip(wide, -largest, largest).astype(dtype), device)


def test_integers_wrap_as_int32_does(device):
    a = fills.maximum((3, 5), "int32")
    inputs = ("ik,jk->ij", a, a - 7, None, out((3, 3), "int32"), 3, 0)
    assert refcheck.validate(contract, reference, inputs, device=device)


@pytest.mark.parametrize(
    ("a_type", "d_type", "alpha", "message"),
    [
        ("int16", "int32", 1, "a is int16, not one of"),
        ("int8", "float32", 1, "mix integer and real types"),
        ("int8", "int32", 0.5, "must be whole"),
    ],
)
def test_what_the_kernel_refuses(a_type, d_type, alpha, message):
    a = np.ones((2, 2), a_type)
    with pytest.raises(refcheck.UsageError, match=message):
        contract("ik,kj->ij", a, a, None, np.ones((2, 2), d_type), alpha)


def test_memory_of_shares_memory_and_spans_the_gaps():
    array = np.arange(24, dtype="int32").reshape(4, 6)
    memory = refcheck.memory_of(array[2:0:-1, 1:4])
    assert memory.tolist() == list(range(7, 16))
    assert np.shares_memory(memory, array)
    assert refcheck.memory_of(array, "uint8").shape == (96,)
    with pytest.raises(refcheck.UsageError, match="12 bytes do not divide into float64"):
        refcheck.memory_of(array[0, :3], "float64")
    with pytest.raises(refcheck.UsageError, match="takes an array, not list"):
        refcheck.memory_of([1])


def test_memory_of_leaves_the_gaps_guarded(device):
    @refcheck.launcher
    def clears_it_all(d):
        memory = refcheck.memory_of(d)
        memory.copy_to_device(np.zeros(memory.size, "float32"))

    inputs = (out((3, 3), "float32", (4, 1)),)
    report = refcheck.check(clears_it_all, np.zeros((3, 3)), inputs, device=device)
    assert kinds(report) == {"out-of-bounds-write"}
    assert report.findings[0].offsets == (3, 7)


TENSOR = (np.zeros(8, np.uint8), 0, (4, 23, 127))


def assembles(function, *arguments):
    ptx = compile_ptx(function.py_func, tuple(map(typeof, arguments)), (7, 5))
    return programs.assemble(ptx, (9, 0)).startswith(b"\x7fELF")


@pytest.mark.slow
@pytest.mark.skipif(not has_numba_cuda(), reason="needs the extra 'cuda'")
@pytest.mark.parametrize("kind", ARITHMETIC)
def test_the_kernels_compile_for_a_gpu(kind):
    axes, groups = np.zeros((4, 5), np.int64), ((0, 0, 1),) * 4
    scalars = (ARITHMETIC[kind].scalar(1),) * 2
    assert assembles(contraction_kernel(kind), *[TENSOR] * 4, axes, groups, scalars, (False,) * 4)
    shapes = ((1, 1, 1, 1),) * 3
    assert assembles(convolution_kernel(kind), *[TENSOR] * 3, shapes, shapes, ((1, 1),) * 3)
