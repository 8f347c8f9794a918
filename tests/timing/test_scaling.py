"""Rescaled inputs are the same on the host and on a GPU."""

import numpy as np
import pytest
from numba import cuda

from refcheck.arrays.transfer import clone, to_numpy
from refcheck.arrays.view import View, axis_table, joint_axes
from refcheck.cuda_target import has_numba_cuda, launch_of
from refcheck.dtypes import part_type
from refcheck.emulator import Session
from refcheck.gpu import programs
from refcheck.timing import probes, rescaling
from tests.support import normal

TYPES = ["float8_e4m3fn", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
FACTOR = 0.9


def case(dtype):
    """A source, memory for a target with gaps, and what that must hold afterwards."""
    source = normal(7, 5).T.astype(dtype)
    if source.dtype.kind == "c":
        source += 1j * normal(5, 7)
    memory, wanted = np.ones((2, 5, 14), dtype)
    wide = source if source.itemsize > 2 else source.astype("float32")
    wanted[:, ::2] = (wide * FACTOR).astype(dtype)
    return source, memory, wanted


@pytest.mark.parametrize("dtype", TYPES)
def test_elements_are_scaled_and_gaps_left_alone(device, dtype):
    source, memory, wanted = case(dtype)
    place = 0 if device == "cuda" else None
    copied = clone(View.of(memory), place)
    target = View.of(memory[:, ::2]).moved(copied, 0)
    rescaling.scale(target, clone(View.of(source), place), FACTOR)
    assert to_numpy(copied).tobytes() == wanted.tobytes()


@pytest.fixture(scope="module")
def kernel_on_the_cpu():
    function, _ = probes.scale_kernel()
    return cuda.jit(function)[2, 8]


@pytest.mark.parametrize("dtype", TYPES)
def test_the_kernel_on_the_emulator(kernel_on_the_cpu, dtype):
    source, memory, wanted = case(dtype)
    part = part_type(source.dtype)
    to, at = (View.of(x).as_words(part.itemsize) for x in (memory[:, ::2], source))
    axes = joint_axes(to.shape, (to.strides, at.strides))
    table = np.int64(axis_table(axes))
    products = rescaling.products_table(part, FACTOR) if part.itemsize <= 2 else table
    places = to.address, at.address, to.size, table.ctypes.data, len(axes)
    session = Session()
    for array in (memory, source, table, products):
        session.track("array", array, written=True)
    arguments = *places, part.itemsize, products.ctypes.data, FACTOR
    session.launch(launch_of(kernel_on_the_cpu), arguments)
    assert session.findings == []
    assert memory.tobytes() == wanted.tobytes()


@pytest.mark.skipif(not has_numba_cuda(), reason="needs the extra 'cuda'")
def test_the_kernel_compiles_and_assembles():
    ptx = rescaling.SCALE.ptx((7, 5))
    assert "mul.f32" in ptx and "mul.f64" in ptx and ".local" not in ptx
    assert programs.assemble(ptx, (9, 0)).startswith(b"\x7fELF")
