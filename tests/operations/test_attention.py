"""The reference and the portable kernel of local attention."""

import math
import tracemalloc

import numpy as np
import pytest
from numba import types

import refcheck
from refcheck.gpu import programs
from refcheck.gpu.numba_target import compile_ptx, has_numba_cuda
from refcheck.references import local_attention as reference
from refcheck_kernels.attention import local_attention, plugin
from refcheck_kernels.attention.portable import attention_kernel
from tests.support import normal


def by_plain_loops(qkv, window):
    batch, length, _, heads, head_size = qkv.shape
    result = np.empty((batch, length, heads, head_size))
    for b, t, h in np.ndindex(batch, length, heads):
        query, seen = qkv[b, t, 0, h].tolist(), range(max(0, t - window), t + 1)
        scores = [
            math.fsum(q * k for q, k in zip(query, qkv[b, s, 1, h].tolist(), strict=True))
            for s in seen
        ]
        weights = [math.exp(score / math.sqrt(head_size)) for score in scores]
        for d in range(head_size):
            terms = [w * float(qkv[b, s, 2, h, d]) for w, s in zip(weights, seen, strict=True)]
            result[b, t, h, d] = math.fsum(terms) / math.fsum(weights)
    return result


def inputs_for(qkv, window):
    return qkv, refcheck.out(qkv[:, :, 0].shape, "float32"), window


@pytest.mark.parametrize(
    ("length", "window"), [(1, 128), (9, 0), (9, 3), (9, 10**30), (131, 128), (260, 5)]
)
def test_the_reference_against_plain_loops(length, window):
    qkv = normal(2, length, 3, 2, 3)
    qkv.flags.writeable = False
    result = reference(qkv, window)
    assert result.dtype == np.float64
    np.testing.assert_allclose(result, by_plain_loops(qkv, window), rtol=0, atol=1e-14)


@pytest.mark.parametrize("window", [1, 128, 300])
def test_the_reference_against_pytorch(window):
    torch = pytest.importorskip("torch")
    qkv = normal(2, 400, 3, 3, 16, dtype="float64")
    distance = torch.arange(400)[:, None] - torch.arange(400)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *torch.from_numpy(qkv).permute(2, 0, 3, 1, 4), (distance >= 0) & (distance <= window)
    )
    np.testing.assert_allclose(reference(qkv, window), expected.transpose(1, 2).numpy(), atol=1e-13)


def test_a_query_sees_129_keys_by_default():
    qkv = np.zeros((1, 140, 3, 1, 1))
    qkv[0, 5, 2] = 1
    result = reference(qkv).ravel()
    assert np.flatnonzero(result).tolist() == list(range(5, 134))
    assert result[133] == pytest.approx(1 / 129)


def test_the_reference_s_memory_does_not_grow_with_the_square_of_the_length():
    length, window = 8192, 128
    qkv = normal(1, length, 3, 1, 4)
    tracemalloc.start()
    try:
        reference(qkv, window)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * length * window


def test_the_reference_refuses_bad_arguments():
    for qkv, window, message in [
        (np.zeros((1, 2, 3, 4)), 1, "5 axes"),
        (np.zeros((1, 2, 2, 4, 4)), 1, r"\(B, T, 3, NH, HS\)"),
        (np.zeros((1, 2, 3, 4, 4)), -1, "window=-1"),
    ]:
        with pytest.raises(refcheck.UsageError, match=message):
            reference(qkv, window)


@pytest.mark.parametrize("case", plugin.cases, ids=lambda case: case.name)
def test_the_plugin_s_cases(case, device):
    if case.large and device == "cpu":
        pytest.skip("too large for the emulator")
    inputs = case.inputs(np.random.default_rng(1))
    report = refcheck.validate(local_attention, reference, inputs, device=device)
    assert (report.device, report.warnings) == (device, ())


def test_ragged_shapes_and_windows(device):
    rng = np.random.default_rng(0)
    for _ in range(12):
        batch, length, heads, head_size, window = map(int, rng.integers(1, [3, 50, 3, 140, 60]))
        inputs = inputs_for(normal(batch, length, 3, heads, head_size), window)
        assert refcheck.validate(local_attention, reference, inputs, device=device)


def test_infinities_and_nan_reach_only_the_queries_that_see_them(device):
    qkv = np.abs(normal(1, 60, 3, 1, 2))
    # A value that is infinite, a key that hides itself, and a key that is NaN.
    qkv[0, 3, 2], qkv[0, 15, 1], qkv[0, 40, 1] = np.inf, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = reference(qkv, 4)
    spoiled = np.flatnonzero(~np.isfinite(expected[0, :, 0, 0]))
    assert spoiled.tolist() == [*range(3, 8), *range(40, 45)]
    strategy = refcheck.Pointwise(rtol=1e-6, equal_nan=True)
    inputs = inputs_for(qkv, 4)
    assert refcheck.validate(local_attention, expected, inputs, strategy=strategy, device=device)


def test_the_launcher_refuses_bad_arguments():
    qkv, out = np.zeros((1, 2, 3, 1, 4), "f4"), np.zeros((1, 2, 1, 4), "f4")
    for arguments, message in [
        ((qkv.astype("f8"), out), "qkv must be float32"),
        ((qkv, out[:, :1]), "out must be"),
        ((qkv, out, -1), "window=-1"),
    ]:
        with pytest.raises(refcheck.UsageError, match=message):
            local_attention(*arguments)


@pytest.mark.skipif(not has_numba_cuda(), reason="needs the extra 'cuda'")
@pytest.mark.parametrize("layout", "CA")
def test_the_kernel_compiles_for_a_gpu(layout):
    arrays = [types.Array(types.float32, axes, layout) for axes in (5, 4)]
    ptx = compile_ptx(attention_kernel.py_func, (*arrays, types.int64, types.float64), (9, 0))
    assert "bar.sync" in ptx
    assert programs.assemble(ptx, (9, 0)).startswith(b"\x7fELF")
