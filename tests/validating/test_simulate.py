import numpy as np
import pytest
from numba import cuda

import refcheck
from tests.support import kinds, normal
from tests.validating.kernels import double, double_one_past, twice


def test_host_code_and_signatures_run_and_everything_is_restored():
    before = dict(vars(cuda))
    with refcheck.simulate():

        @cuda.jit("void(float32[:])")
        def increment(x):
            x[cuda.grid(1)] += 1

        x = cuda.to_device(np.zeros(4, "f4"))
        increment[1, 4](x)
        assert x.copy_to_host().tolist() == [1, 1, 1, 1]
        assert refcheck.compare(x, np.ones(4))
    assert all(vars(cuda)[name] is value for name, value in before.items())


def test_a_faulty_launch_raises_and_the_next_one_runs():
    with refcheck.simulate():
        x, y = cuda.to_device(normal(4)), cuda.device_array(4, "f4")
        with pytest.raises(refcheck.ValidationError) as raised:
            double_one_past[1, 8](x, y)
        double[1, 8](x, y)
    assert kinds(raised.value.report) == {"out-of-bounds-write"}


def test_the_emulator_s_warnings_are_issued():
    @cuda.jit
    def last(x):
        x[-1] = 1

    with pytest.warns(RuntimeWarning, match="negative"), refcheck.simulate():
        last[1, 1](np.zeros(3))


@pytest.mark.parametrize("isolate", [False, True])
def test_validate_inside_takes_simulated_arrays(isolate):
    with refcheck.simulate():
        inputs = cuda.to_device(normal(8)), refcheck.out(8, "f4")
        report = refcheck.validate(lambda x, y: double[1, 8](x, y), twice, inputs, isolate=isolate)
    assert report.ran_on == "on the emulator"
