"""NVIDIA's compiler accepts every kernel, and its PTX gets the same verdict. No GPU is needed."""

from functools import cache

import numpy as np
import pytest
from numba import float32, from_dtype, int32, int64
from numba.cuda.random import xoroshiro128p_dtype

from refcheck.emulator.numba import execution
from refcheck.emulator.numba.arguments import LaunchArguments
from refcheck.emulator.ptx.execution import PtxLaunch
from refcheck.emulator.ptx.module import PtxModule
from refcheck.errors import UnsupportedError
from refcheck.gpu.numba_target import compile_ptx, finish_loading, has_numba_cuda, launch_of
from refcheck.plan.arguments import Mark
from tests.corpus import hosts
from tests.corpus.catalogue import BUILDERS
from tests.corpus.mutation import device_functions
from tests.corpus.test_mutants import MUTANTS, run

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


@cache
def nvidias_executable(function, types):
    module = PtxModule(compile_ptx(function, types, HOPPER))
    (entry,) = module.entries.values()
    return module.executable(entry.name, function.__name__)


@pytest.fixture
def through_ptx(monkeypatch):
    """Launches run NVVM's PTX, with the same arguments in its layout."""
    own = execution.prepared

    def prepared(launch, given):
        ready = own(launch, given)
        types = LaunchArguments(launch.dispatcher, given).types
        try:
            executable = nvidias_executable(launch.function, types)
        except UnsupportedError as error:
            pytest.skip(str(error))
        places, data = executable.program.parameters, bytearray()
        for number, (offset, size) in enumerate(places):
            data = data.ljust(offset, b"\0") + ready.parameters[8 * number :][:size]
        pointers = [(places[at // 8].offset, *rest) for at, *rest in ready.pointers]
        return PtxLaunch(executable, ready.shape, bytes(data), pointers)

    monkeypatch.setattr(execution, "prepared", prepared)


@pytest.mark.usefixtures("through_ptx")
@pytest.mark.parametrize("name", BUILDERS)
def test_a_right_kernel_passes_as_ptx(name):
    report = run(BUILDERS[name]())
    assert report.passed, report


@pytest.mark.usefixtures("through_ptx")
@pytest.mark.parametrize("mutant", MUTANTS, ids=str)
def test_a_mutant_fails_as_ptx(mutant):
    report = run(mutant.build())
    assert not report.passed, report
