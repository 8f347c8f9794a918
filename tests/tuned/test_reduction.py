import numpy as np
import pytest

import refcheck
from refcheck.references import reduce

pytest.importorskip("numba_cuda")

from numba import types

from refcheck_kernels import reduction
from refcheck_kernels.reduction import tuned
from refcheck_kernels.tuning import hardware
from tests.support import normal
from tests.tuned.picking import count_launches, ptx_of, validate_workload

launch = refcheck.launcher(tuned.launch)
TILE = tuned.THREADS * tuned.MOST_COLUMNS


def inputs_of(x, *flags):
    return x, refcheck.out((x.shape[0], x.shape[2]), x.dtype), 1, *flags


@pytest.mark.parametrize("length", [1, 3, 4, 5, 7, 8, 9, 16, 17])
def test_lengths_around_the_loads_in_flight(length):
    assert refcheck.validate(launch, reduce, inputs_of(normal(3, length, 36)), device="cpu")


@pytest.mark.parametrize("inner", [TILE - 4, TILE, TILE + 4, TILE + 1, TILE + 2])
def test_widths_around_a_block_s(inner):
    assert refcheck.validate(launch, reduce, inputs_of(normal(1, 9, inner)), device="cpu")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_result_is_rounded_once_and_keeps_what_is_not_finite(dtype, device):
    x = np.random.default_rng(0).integers(0, 640, (2, 99, 36)).astype(dtype)
    # The last term is loaded more than once.
    x[0, -1, :4] = np.nan, np.inf, -np.inf, np.inf
    x[0, 0, 3] = -np.inf
    strategy = refcheck.Pointwise(equal_nan=True, round_expected=True)
    assert refcheck.validate(launch, reduce, inputs_of(x), strategy=strategy, device=device)


@pytest.mark.parametrize("op", ["sum", "prod"])
def test_nan_may_count_as_zero(op, device):
    x = 1 + normal(2, 11, 36) / 8
    x[:, 3::7, ::5] = np.nan
    assert refcheck.validate(launch, reduce, inputs_of(x, op, True), device=device)


@pytest.mark.parametrize(
    ("shape", "address", "expected"),
    [
        ((256, 4, 8732), 16, True),
        ((256, 4, 8732), 8, False),
        ((2, 4, 34), 8, True),
        ((2, 4, 33), 4, True),
        ((2, 4, 31), 0, False),
        ((2, 0, 32), 0, False),
        ((0, 4, 32), 0, False),
        ((2, 129, 32), 0, False),
        ((2048, 129, 32), 0, True),
        ((2**26 + 1, 1, 32), 0, False),
    ],
)
def test_what_fits(shape, address, expected, monkeypatch):
    monkeypatch.setattr(hardware, "address_of", lambda array: address)
    x = np.broadcast_to(np.float32(0), shape)
    y = np.broadcast_to(np.float32(0), shape[::2])
    assert tuned.fits(x, y, 1) == expected


def test_the_terms_stay_in_registers_and_come_as_vectors():
    kernel = tuned.column_kernel("float32", 4, tuned.DEEP, True, False, False)
    ptx = ptx_of(kernel, *[types.float32[::1]] * 2, *[types.int64] * 2)
    assert ".local" not in ptx
    assert ptx.count("ld.global.v4") >= tuned.DEEP


@pytest.mark.gpu
@pytest.mark.parametrize("workload", reduction.plugin.workloads[:4], ids=lambda work: work.name)
def test_the_workloads_get_the_tuned_kernel(workload, monkeypatch):
    launches = count_launches(monkeypatch, tuned)
    assert validate_workload(reduction.plugin, workload) and launches


@pytest.mark.gpu
def test_between_guard_pages():
    inputs, guard = inputs_of(normal(5, 11, 132)), refcheck.InvalidRegion("pages", align=16)
    assert refcheck.validate(reduction.reduce, reduce, inputs, guard=guard, device="cuda")


def test_the_streaming_variant_differs_by_its_hint():
    kernel = tuned.column_kernel("float32", 4, tuned.DEEP, True, False, False, True)
    ptx = ptx_of(kernel, *[types.float32[::1]] * 2, *[types.int64] * 2)
    assert (ptx.count("ld.global.cs.v4"), ".local" in ptx) == (tuned.DEEP, False)


@pytest.mark.gpu
def test_streaming_between_guard_pages():
    x, guard = normal(3, 11, 508_404), refcheck.InvalidRegion("pages", align=16)
    assert x.nbytes >= tuned.LEAST_STREAMED_BYTES
    assert refcheck.validate(reduction.reduce, reduce, inputs_of(x), guard=guard, device="cuda")


@pytest.mark.gpu
def test_a_sweep_of_streaming(monkeypatch):
    monkeypatch.setattr(tuned, "LEAST_STREAMED_BYTES", 0)

    def build(rng, outer, length, inner):
        return launch, reduce, inputs_of(rng.standard_normal((outer, length, inner), np.float32))

    sizes = {"outer": (1, 5), "length": (1, tuned.LONG_AXIS), "inner": range(32, 1100, 4)}
    assert refcheck.sweep(build, sizes, device="cuda")


def test_a_sweep(device, monkeypatch):
    launches, cases = count_launches(monkeypatch, tuned), 150 if device == "cuda" else 6
    kernel = reduction.reduce if device == "cuda" else refcheck.launcher(tuned.launch)

    def build(rng, outer, length, inner):
        return kernel, reduce, inputs_of(rng.standard_normal((outer, length, inner), np.float32))

    sizes = {"outer": (1, 5), "length": (1, tuned.LONG_AXIS), "inner": (tuned.LEAST_INNER, 1100)}
    assert refcheck.sweep(build, sizes, cases=cases, device=device)
    assert len(launches) >= cases
