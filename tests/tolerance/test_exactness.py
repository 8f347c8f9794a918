"""What rounds nothing gets no allowance."""

import numpy as np
import pytest
from numba import cuda

import refcheck
from tests.tolerance.arithmetic import Draw, bf16, f8, f16, f32

X, WHOLE = Draw(0).normal(64, 64), Draw(1).integers(64, 64, low=1, high=256).astype(f32)
EDGES = np.sort(Draw(2).uniform(100))

MOVES = {
    "copy": lambda x: x.copy(),
    "transpose": lambda x: x.T.copy(),
    "gather": lambda x: x[np.arange(64) * 7 % 64],
    "relu": lambda x: np.maximum(x, 0),
    "select": lambda x: np.where(x > x.T, x, -x.T),
    "row maximum": lambda x: x.max(1),
    "sort": lambda x: np.sort(x, 1),
    "pad": lambda x: np.pad(x, 2, mode="reflect"),
    "one term": lambda x: x[:, :1].sum(1),
    "einsum": lambda x: np.einsum("ij->ji", x.astype(f32 if x.itemsize < 4 else x.dtype)).copy(),
}


def one_place_up(y):
    bits = y.view(f"u{y.itemsize}")
    return (
        (bits + (np.arange(y.size).reshape(y.shape) == abs(y.astype(f32)).argmax()))
        .astype(bits.dtype)
        .view(y.dtype)
    )


@pytest.mark.parametrize("dtype", [f32, f16, bf16])
@pytest.mark.parametrize("name", MOVES)
def test_one_element_that_is_one_place_off_fails(name, dtype):
    problem = refcheck.prepare(MOVES[name], (X.astype(dtype),))
    problem.validate(lambda x: MOVES[name](x).astype(dtype))
    report = problem.check(lambda x: one_place_up(MOVES[name](x).astype(dtype)))
    assert report.outputs[0].mismatches == 1


@pytest.mark.parametrize("dtype", [f16, bf16, f8])
@pytest.mark.parametrize("is_marked", [True, False])
def test_a_single_cast_must_round_to_nearest(dtype, is_marked):
    def check(cast):
        if not is_marked:
            return refcheck.check(cast, lambda x: x.astype(dtype), (X,))
        inputs = (X, refcheck.out(X.shape, dtype))
        return refcheck.check(lambda x, y: np.copyto(y, cast(x)), lambda x: x, inputs)

    assert check(lambda x: x.astype(dtype))
    assert not check(lambda x: one_place_up(x.astype(dtype)))
    assert not check(lambda x: (x * f32(1.02)).astype(dtype))


DISCRETE = {
    "a cast of whole numbers": (lambda x: x.astype("u1"), lambda x: (x - 1).astype("u1"), (WHOLE,)),
    "a threshold": (lambda x: x > 128, lambda x: x >= 128, (WHOLE,)),
    "equality": (lambda x: x == 7, lambda x: x != x, (WHOLE,)),
    "two inputs": (np.less, np.less_equal, (WHOLE, WHOLE.T)),
    "ties to even": (
        lambda x: np.rint(x / 2).astype(int),
        lambda x: np.floor(x / 2 + 0.5).astype(int),
        (WHOLE,),
    ),
    "a remainder": (
        lambda x: (x % 3).astype(int),
        lambda x: ((x - 1e-3) % 3).astype(int),
        (WHOLE,),
    ),
    "a search": (np.searchsorted, lambda a, v: np.searchsorted(a, v, "right"), (EDGES, EDGES[::3])),
    "a mean of four": (
        lambda x: x[:, :4].mean(1) > 128,
        lambda x: x[:, :4].mean(1) >= 128,
        (WHOLE % 3 + 127,),
    ),
    "integers multiplied as doubles": (
        lambda a: (a.astype(float) @ a.T.astype(float)).astype("i4"),
        lambda a: a.astype("i4") @ a.T.astype("i4") + 1,
        (Draw(0).integers(16, 4096, low=-128, high=128, dtype="i1"),),
    ),
    "integers divided as doubles": (
        lambda a: (a / 3).astype(int),
        lambda a: (a - 1) // 3,
        (np.arange(1, 1000),),
    ),
    "a count": (lambda x: (x > 128).sum(1), lambda x: (x >= 128).sum(1), (WHOLE,)),
    "a sum of whole numbers": (
        lambda x: x.sum(1).astype(int),
        lambda x: x.sum(1).astype(int) - 1,
        (WHOLE,),
    ),
}


@pytest.mark.parametrize("name", DISCRETE)
def test_a_discrete_result_of_exact_values_has_one_answer(name):
    reference, wrong, inputs = DISCRETE[name]
    problem = refcheck.prepare(reference, inputs)
    problem.validate(reference)
    assert not problem.check(wrong)


def test_a_discrete_result_may_follow_real_rounding():
    def reference(x):
        return (x * 0.3).astype(int)

    x = np.arange(1, 1000, dtype=f32) / f32(0.3)
    assert (reference(x) != reference(x.astype(float))).any()
    assert "other side of a step" in str(refcheck.validate(reference, reference, (x,)))


@pytest.mark.parametrize(("value", "is_right"), [(1, True), (2, False)])
def test_a_comparison_in_a_kernel(value, is_right):
    @cuda.jit
    def equals(x, y):
        y[cuda.grid(1)] = x[cuda.grid(1)] == value

    inputs = (Draw(0).integers(1024, high=2).astype(f32), refcheck.out(1024, "bool"))
    assert refcheck.check(equals[8, 128], lambda x: x == 1, inputs).passed == is_right
