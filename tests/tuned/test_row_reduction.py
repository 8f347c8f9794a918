import numpy as np
import pytest

import refcheck
from refcheck.references import reduce

pytest.importorskip("numba_cuda")

from numba import types

from refcheck_kernels import reduction
from refcheck_kernels.reduction import tuned_rows as tuned
from refcheck_kernels.tuning import hardware
from tests.support import normal
from tests.tuned.picking import count_launches, ptx_of

launch = refcheck.launcher(tuned.launch)
TILE = tuned.WARP * tuned.MOST_WIDTH * tuned.DEPTH


def inputs_of(x, *flags):
    return x, refcheck.out(len(x), x.dtype), -1, *flags


@pytest.mark.parametrize("length", [TILE - 4, TILE, TILE + 4, TILE + 1, TILE + 2])
def test_lengths_around_a_warp_s_loads(length):
    x = normal(tuned.ROWS_IN_A_BLOCK + 1, length)
    assert refcheck.validate(launch, reduce, inputs_of(x), device="cpu").warnings == ()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_result_is_rounded_once_and_keeps_what_is_not_finite(dtype, device):
    x = np.random.default_rng(0).integers(0, 64, (20, 300)).astype(dtype)
    x[:3, -1] = np.nan, np.inf, -np.inf
    strategy = refcheck.Pointwise(equal_nan=True, round_expected=True)
    assert refcheck.validate(launch, reduce, inputs_of(x), strategy=strategy, device=device)


@pytest.mark.parametrize("op", ["sum", "prod"])
def test_nan_may_count_as_zero(op, device):
    x = 1 + normal(6, 300) / 16
    x[::2, 3::70] = np.nan
    assert refcheck.validate(launch, reduce, inputs_of(x, op, True), device=device)


@pytest.mark.parametrize(
    ("shape", "address", "expected"),
    [
        ((3, 256, 1), 16, True),
        ((3, 256, 1), 8, False),
        ((3, 257, 1), 4, True),
        ((3, 255, 1), 0, False),
        ((3, 256, 2), 0, False),
        ((0, 256, 1), 0, False),
        ((3, 4097, 1), 0, False),
        ((2048, 4097, 1), 0, True),
    ],
)
def test_what_fits(shape, address, expected, monkeypatch):
    monkeypatch.setattr(hardware, "address_of", lambda array: address)
    x = np.broadcast_to(np.float32(0), shape)
    assert tuned.fits(x, x[:, 0], 1) == expected


def test_the_terms_stay_in_registers_and_come_as_vectors():
    ptx = ptx_of(
        tuned.row_kernel("float32", 4, False, False), *[types.float32[::1]] * 2, types.int64
    )
    assert ".local" not in ptx
    assert ptx.count("ld.global.v4") >= tuned.DEPTH


@pytest.mark.gpu
def test_between_guard_pages():
    inputs, guard = inputs_of(normal(5, TILE + 4)), refcheck.InvalidRegion("pages", align=16)
    assert refcheck.validate(reduction.reduce, reduce, inputs, guard=guard, device="cuda")


def test_a_sweep(device, monkeypatch):
    launches, cases = count_launches(monkeypatch, tuned), 150 if device == "cuda" else 6
    kernel = reduction.reduce if device == "cuda" else refcheck.launcher(tuned.launch)

    def build(rng, rows, length):
        return kernel, reduce, inputs_of(rng.standard_normal((rows, length), np.float32))

    sizes = {"rows": (1, 20), "length": (tuned.LEAST_LENGTH, tuned.LONG_ROW)}
    assert refcheck.sweep(build, sizes, cases=cases, device=device)
    assert len(launches) >= cases
