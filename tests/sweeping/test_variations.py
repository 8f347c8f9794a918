"""Layouts and values."""

import numpy as np
import pytest

import refcheck
from refcheck.arrays.reading import values_of
from refcheck.arrays.transfer import to_numpy
from refcheck.sweeping.variations import LAYOUTS, Variation
from tests.support import normal, on
from tests.sweeping import kernels
from tests.sweeping.harness import failure

SMALL = {"m": (1, 3), "k": (1, 5)}


@pytest.fixture(params=["numpy", "torch", pytest.param("cuda", marks=pytest.mark.gpu)])
def convert(request):
    if request.param == "torch":
        return pytest.importorskip("torch").from_numpy
    return lambda array: on("cuda" if request.param == "cuda" else "cpu", array)


def varied(inputs, layout="as built", values="as built"):
    variation = Variation(layout, values, 0)
    return variation.apply(inputs, None)[0], variation.notes


@pytest.mark.parametrize(
    ("layout", "strides", "skew"),
    [
        ("transposed", (4, 12), 0),
        ("padded", (32, 4), 0),
        ("strided", (40, 8), 0),
        ("offset", (20, 4), 4),
    ],
)
def test_a_layout_keeps_the_values_and_the_library(convert, layout, strides, skew):
    given = convert(normal(3, 5))
    (made,), notes = varied((given,), layout)
    view = values_of(made, "x")
    assert (type(made), view.strides, view.address % 256, notes) == (type(given), strides, skew, [])
    np.testing.assert_array_equal(to_numpy(view), normal(3, 5))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_marks_and_aliasing_stay(layout):
    x, mask = normal(3, 5), np.eye(3, 5, dtype=bool)
    work = refcheck.scratch((3, 5), "int32")
    marks = refcheck.bits(refcheck.inout(x)), refcheck.out((3, 5), "f4", where=mask), work
    (plain, both, result, scratch, number), _ = varied((x, *marks, 7), layout, "large")
    assert (both.array is plain, both.role, both.as_bits) == (True, "inout", True)
    assert (result.role, result.where.sum(), scratch, number) == ("out", 3, work, 7)
    np.testing.assert_array_equal(x, normal(3, 5))


def test_what_cannot_be_varied_is_named():
    x, indices = normal(8), np.arange(3)
    inputs = x[:6], x[2:], np.broadcast_to(normal(2), (3, 2)), indices
    made, notes = varied(inputs, values="tiny")
    assert all(new is old for new, old in zip(made, inputs, strict=True))
    assert notes[0] == "inputs[0] was left as built, since it shares memory with inputs[1]"
    assert "its elements share memory" in notes[2] and "may hold indices" in notes[3]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex64"])
def test_values_keep_signs_and_masks(dtype):
    x = (1 + abs(normal(50))).astype(dtype)
    x[0] = -np.inf
    large, tiny, ties = (varied((x,), values=name)[0][0] for name in ("large", "tiny", "ties"))
    for made in (large, tiny, ties):
        assert made.dtype == x.dtype and made[0] == x[0] and (made[1:].real > 0).all()
    assert abs(large[1:]).max() > 10 and abs(tiny[1:]).max() < 0.1 and len(set(ties[1:])) <= 3
    assert not varied((x,), values="Zero")[0][0].any()


def test_a_right_numba_kernel_passes_under_all(device):
    report = refcheck.sweep(kernels.right_rows, SMALL, layouts=True, values=True, device=device)
    assert report.cases == 100


def test_a_kernel_that_ignores_strides_fails_only_on_request():
    def build(rng, m, k):
        return lambda x: x.ravel("K"), np.ravel, (rng.random((m, k)),)

    assert refcheck.sweep(build, SMALL)
    report = failure(build, SMALL, layouts=True)
    assert (report.smallest.sizes, report.smallest.layout) == ({"m": 2, "k": 2}, "transposed")
    assert "leave it out of layouts=" in report.notes[0]
    assert report.notes[1] == "The same sizes pass with the layout as built."


def test_the_kernel_sees_the_offset():
    def build(rng, n):
        return lambda x: x + (x.ctypes.data % 16 > 0), lambda x: x, (rng.random(n),)

    assert failure(build, {"n": (1, 4)}, layouts=True).smallest.layout == "offset"


@pytest.mark.parametrize("isolate", [False, True])
def test_the_kernel_sees_the_offset_of_an_output(isolate):
    def fill(y):
        y[:] = 1 + (y.ctypes.data % 16 > 0)

    def build(rng, n):
        return fill, np.ones(n), (refcheck.out(n, "float32"),)

    assert failure(build, {"n": [4]}, layouts=True, isolate=isolate).smallest.layout == "offset"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_values_whose_answer_no_output_can_hold_are_skipped():
    def build(rng, n, scale=1):
        return np.exp, np.exp, (scale * (1 + rng.random(n)).astype("float16"),)

    report = refcheck.sweep(build, {"n": (1, 5)}, values=["as built", "large"])
    assert report.skipped > 0 and report.cases + report.skipped == 10
    assert "too large for its type" in report.warnings[0]
    # Values that build chose are its author's claim that the answer fits.
    assert failure(build, {"n": (1, 5), "scale": [20]}).findings[0].kind == "mismatch"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_softmax_that_overflows_fails_only_on_request():
    def softmax(x, shift=True):
        weights = np.exp(x - shift * x.max())
        return weights / weights.sum()

    def build(rng, n):
        return lambda x: softmax(x, False), softmax, (rng.random(n, np.float32),)

    assert refcheck.sweep(build, {"n": (1, 9)})
    assert failure(build, {"n": (1, 9)}, values=True).smallest.values == "large"


def test_values_stay_where_the_verdict_was_made_from_them():
    def stored(rng, n):
        x = rng.random(n)
        return lambda x: 2 * x, 2 * x, (x,)

    def ranked(rng, n):
        x = rng.random(n)
        best = lambda x: np.argsort(-x)[:1]  # noqa: E731
        return best, best, (x,), {"strategy": refcheck.TopK(x)}

    for build in (stored, ranked):
        report = refcheck.sweep(build, {"n": (2, 4)}, values=True)
        assert any("values were left as built" in warning for warning in report.warnings)
