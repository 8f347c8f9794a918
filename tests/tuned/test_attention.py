"""The float32 kernel that `local_attention` picks on a GPU."""

import numpy as np
import pytest

import refcheck
from refcheck.cli import main
from refcheck.references import local_attention as reference
from refcheck_kernels.attention import plugin
from refcheck_kernels.attention.cases import random_inputs
from refcheck_kernels.tuning import hardware, peers
from tests.tuned.picking import count_launches, launch_workload, ptx_of

pytest.importorskip("numba_cuda")
from numba.cuda import types

from refcheck_kernels.attention import tensor_cores, tuned

QUERIES, KEYS = tuned.TILINGS[0].queries, tuned.KEYS
directly = refcheck.launcher(tuned.launch)


@refcheck.launcher
def only_tuned(qkv, out, window):
    assert tuned.fits(qkv, out, window)
    tuned.launch(qkv, out, window)


@pytest.fixture
def ampere():
    if hardware.capability() < hardware.AMPERE:
        pytest.skip("needs an Ampere GPU or later")


def operands(shape, window, **details):
    return random_inputs(shape, window, np.random.default_rng(0), **details)


@pytest.mark.parametrize("step", [-1, 0, 1])
def test_tile_edges(step):
    for length, window in [(QUERIES + step, 10**30), (2 * QUERIES + 3, KEYS + step), (2, 1 + step)]:
        inputs = operands((2, length, 2, 8), window)
        assert refcheck.validate(directly, reference, inputs, device="cpu")


def test_windows_near_a_multiple_of_a_tile(device):
    """A warp skips or masks a tile of keys, and a slip in either shows at only a few windows."""
    rule = refcheck.Pointwise(atol=1e-5)
    for window in (0, 1, 2, *range(KEYS - 2, KEYS + 3), *range(2 * KEYS - 2, 2 * KEYS + 2)):
        inputs = operands((1, QUERIES + 2, 1, 4), window)
        assert refcheck.validate(directly, reference, inputs, strategy=rule, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("head_size", [4, 32, 36, 64, 68, 128])
def test_head_sizes_with_gaps(head_size):
    inputs = operands((1, 101, 2, head_size), 64, pitch=head_size + 4)
    assert refcheck.validate(directly, reference, inputs, device="cpu")


def test_scores_that_overflow_exp(device):
    inputs = operands((1, 100, 2, 8), 40, gain=1000)
    assert refcheck.validate(directly, reference, inputs, device=device)


def test_scores_that_overflow_float32(device):
    qkv, out, window = operands((1, 40, 1, 8), 9)
    qkv[:, :, :2] *= 1e25
    assert refcheck.validate(directly, reference, (qkv, out, window), device=device)


def test_infinities_and_nan_reach_only_the_queries_that_see_them(device):
    qkv, out, window = operands((1, 200, 1, 8), 4)
    qkv = np.abs(qkv)
    # A value that is infinite, a key that hides itself, and a key that is NaN.
    qkv[0, 35, 2, 0, 0], qkv[0, 100, 1], qkv[0, 170, 1] = np.inf, -np.inf, np.nan
    expected = reference(qkv, window)
    spoiled = np.flatnonzero(~np.isfinite(expected[0, :, 0, 0]))
    assert spoiled.tolist() == [*range(35, 40), *range(170, 175)]
    strategy = refcheck.Pointwise(rtol=1e-5, equal_nan=True)
    inputs = qkv, out, window
    assert refcheck.validate(directly, expected, inputs, strategy=strategy, device=device)


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x[..., :6],
        lambda x: x[..., :132],
        lambda x: x[..., 1:9],
        lambda x: x[..., :16:2],
        lambda x: x[:, ::-1, ..., :8],
        lambda x: x[:, :0, ..., :8],
        lambda x: x[..., :8].astype("float16"),
        lambda x: x[..., :9].copy()[..., :8],
    ],
)
def test_what_does_not_fit(cut, monkeypatch):
    monkeypatch.setattr(hardware, "address_of", lambda array: array.ctypes.data)
    qkv, out = np.ones((1, 5, 3, 2, 136), "f4"), np.ones((1, 5, 2, 136), "f4")
    assert tuned.fits(qkv[..., :8], out[..., :8], 3)
    assert not tuned.fits(cut(qkv), cut(out), 3)


@pytest.mark.parametrize(("rule", "is_tuned"), [("auto", True), ("original", False)])
def test_the_driver_keeps_float64_for_the_original_rule(monkeypatch, rule, is_tuned):
    launches = count_launches(monkeypatch, tuned)
    assert main(["attention", "--shape", "1x9x1x8", "--rule", rule, "--device", "cpu"]) == 0
    assert bool(launches) == is_tuned


def test_the_sums_are_in_registers():
    floats = types.Array(types.float32, 1, "C")
    strides, out_strides, sizes = (types.UniTuple(types.int64, n) for n in (5, 4, 3))
    signature = floats, strides, floats, out_strides, sizes, types.int64, types.float32
    assert ".local" not in ptx_of(tuned.attention_kernel(tuned.TILINGS[1]), *signature)


def test_the_baseline_computes_the_same(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(peers, "pytorch", lambda: torch)
    monkeypatch.setattr(peers, "tensor", torch.as_tensor)
    qkv, out, window = operands((2, 20, 3, 8), 5)
    refcheck.assert_close(plugin.workloads[0].baseline(qkv, out, window), reference(qkv, window))


@pytest.mark.gpu
@pytest.mark.parametrize(("number", "module"), [(0, tuned), (1, tensor_cores)])
def test_the_workloads_reach_the_tuned_kernels(ampere, monkeypatch, number, module):
    launches = count_launches(monkeypatch, module)
    launch_workload(plugin, plugin.workloads[number])
    assert launches


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "window"), [((1, 1, 1, 4), 0), ((2, 193, 3, 60), 128)])
def test_guard_pages(ampere, shape, window):
    guard = refcheck.InvalidRegion("pages", align=16)
    inputs = operands(shape, window)
    assert refcheck.validate(only_tuned, reference, inputs, guard=guard, device="cuda")


def build(rng, batch, length, heads, head_size, window, spare):
    shape = batch, length, heads, head_size
    return only_tuned, reference, random_inputs(shape, window, rng, pitch=head_size + spare)


@pytest.mark.gpu
@pytest.mark.parametrize(("least", "most"), [(4, 32), (36, 64), (68, 128)])
def test_ragged_shapes(ampere, least, most):
    sizes = {"batch": (1, 2), "length": (1, 300), "heads": (1, 3), "window": (0, 200)}
    sizes |= {"head_size": list(range(least, most + 1, 4)), "spare": [0, 4]}
    assert refcheck.sweep(build, sizes, cases=40, device="cuda")
