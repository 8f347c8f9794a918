"""The product on Hopper's tensor cores."""

from unittest import mock

import numpy as np
import pytest

import refcheck
from refcheck.gpu.numba_target import compile_ptx
from refcheck.gpu.programs import assemble
from refcheck_kernels.hgemm import plugin
from refcheck_kernels.tuning import hardware
from tests.tuned.picking import count_launches, launch_workload

pytest.importorskip("numba_cuda")
from numba import types

from refcheck_kernels.hgemm import tuned

PAGES = refcheck.InvalidRegion("pages", align=16)


@pytest.fixture
def hopper():
    if hardware.capability() != hardware.HOPPER:
        pytest.skip("needs a Hopper GPU")


def padded(size, spare=0):
    return -(-size // 8) * 8 + spare


def operands(rng, m, n, k, spare=0):
    a, b = (rng.uniform(-1, 1, (rows, padded(k, spare))).astype(np.float16) for rows in (m, n))
    return a[:, :k], b[:, :k].T, refcheck.out((m, n), "float16", strides=(padded(n, spare), 1))


@refcheck.launcher
def only_tuned(a, b, c):
    assert tuned.fits(a, b, c)
    tuned.launch(a, b, c)


def build(rng, **sizes):
    return only_tuned, refcheck.references.gemm, operands(rng, **sizes)


def test_it_assembles_with_its_sums_in_registers():
    signature = (types.Array(types.uint8, 1, "C"), *[types.int64] * 3)
    ptx = compile_ptx(tuned.warpgroup_product.py_func, signature, (9, 0))
    assert ".local" not in ptx
    assert "div.s64" not in ptx
    assert assemble(ptx.replace(".target sm_90", ".target sm_90a"), (9, "0a"))


def test_lines_that_overlap_do_not_fit(monkeypatch):
    monkeypatch.setattr(hardware, "address_of", lambda array: 0)
    a = np.ones((16, 16), np.float16)
    assert tuned.fits(a, a.T, a)
    assert not tuned.fits(np.lib.stride_tricks.as_strided(a, strides=(16, 2)), a.T, a)


@pytest.mark.gpu
def test_the_workload_reaches_the_tuned_kernel(hopper, monkeypatch):
    launches = count_launches(monkeypatch, tuned)
    launch_workload(plugin, *plugin.workloads)
    assert launches


@pytest.mark.gpu
def test_ragged_shapes(hopper):
    sizes = {"m": (1, 700), "n": range(8, 700, 8), "k": (1, 700), "spare": [0, 8]}
    assert refcheck.sweep(build, sizes, cases=200, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 8, 1), (257, 264, 65), (2500, 2312, 321), (9, 20008, 8)])
def test_guard_pages(hopper, shape):
    inputs = operands(np.random.default_rng(0), *shape)
    assert refcheck.validate(only_tuned, refcheck.references.gemm, inputs, guard=PAGES, timeout=30)


@pytest.mark.gpu
def test_a_row_that_ends_inside_a_piece_is_left_to_the_portable_kernel(hopper):
    inputs = operands(np.random.default_rng(0), 3, 13, 8)
    assert refcheck.validate(plugin.kernel, plugin.reference, inputs)
    forced = refcheck.check(refcheck.launcher(tuned.launch), plugin.reference, inputs)
    assert {finding.kind for finding in forced.findings} == {"out-of-bounds-write"}


@pytest.mark.gpu
def test_an_infinity_stays_in_its_row_and_column(hopper):
    a, b, c = operands(np.random.default_rng(0), 130, 264, 70)
    a[129, 69] = np.inf
    b[0, 3], a[129, 0] = -np.inf, -np.sign(b[69, 3])
    assert refcheck.validate(only_tuned, refcheck.references.gemm, (a, b, c))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("start", "k", "is_tuned"), [(0, 64, True), (0, 63, False), (1, 63, False)]
)
def test_the_plugin_picks_by_alignment(hopper, start, k, is_tuned):
    a, b, c = operands(np.random.default_rng(0), 40, 48, 64)
    a, b = (a[:, start:], b[start:]) if start else (a[:, :k].copy(), b[:k])
    with mock.patch.object(tuned, "launch", wraps=tuned.launch) as launch:
        refcheck.validate(plugin.kernel, plugin.reference, (a, b, c))
    assert launch.called == is_tuned
