"""NVIDIA's compiler accepts every kernel, which needs no GPU."""

import numpy as np
import pytest
from numba import float32, from_dtype, int32, int64
from numba.cuda.random import xoroshiro128p_dtype

from refcheck.gpu.numba_target import compile_ptx, finish_loading, has_numba_cuda, launch_of
from refcheck.plan.arguments import Mark
from tests.corpus import hosts
from tests.corpus.catalogue import BUILDERS
from tests.corpus.mutation import device_functions

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not has_numba_cuda(), reason="needs the extra 'cuda'"),
]
HOPPER = (9, 0)
INTEGERS, FLOATS = int32[::1], float32[::1]
# A host function's inputs do not say what its kernels get.
HOSTED = {
    "scan_blocks": (INTEGERS, INTEGERS, INTEGERS),
    "add_offsets": (INTEGERS, INTEGERS),
    "relax": (FLOATS, FLOATS),
    "square": (FLOATS,),
    "add_up": (INTEGERS, INTEGERS),
    "divide": (INTEGERS, INTEGERS, FLOATS),
    "walk": (from_dtype(xoroshiro128p_dtype)[::1], int64, FLOATS),
    "expand": (int32[:, ::1], int64, INTEGERS, INTEGERS, INTEGERS),
}


def type_of(kernel, value):
    if isinstance(value, Mark):
        layout = value.layout
        value = value.array if layout is None else np.empty(layout.shape, layout.dtype)
    return kernel.typeof_pyval(value)


def kernels_of(builder):
    case = builder()
    if launch := launch_of(case.kernel):
        return [(launch.function, tuple(type_of(launch.dispatcher, x) for x in case.inputs))]
    return [(getattr(hosts, f.name).py_func, HOSTED[f.name]) for f in device_functions(builder)]


@pytest.mark.parametrize("name", BUILDERS)
def test_compiles(name):
    finish_loading()
    kernels = kernels_of(BUILDERS[name])
    assert kernels
    for function, signature in kernels:
        assert ".entry" in compile_ptx(function, signature, HOPPER)
