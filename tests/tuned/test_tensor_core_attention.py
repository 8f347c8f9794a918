"""float16 local attention on tensor cores."""

from unittest import mock

import numpy as np
import pytest

import refcheck
from refcheck.gpu.numba_target import compile_ptx
from refcheck.gpu.programs import assemble
from refcheck_kernels.attention import plugin
from refcheck_kernels.tuning import hardware

pytest.importorskip("numba_cuda")
from numba.cuda import types

from refcheck_kernels.attention import tensor_cores
from refcheck_kernels.attention.arguments import kernel_arguments

PAGES = refcheck.InvalidRegion("pages", align=16)
reference = refcheck.references.local_attention


@pytest.fixture
def ampere():
    if hardware.capability() < hardware.AMPERE:
        pytest.skip("needs an Ampere GPU or later")


def operands(rng, batch, length, heads, head_size, window, spare=0):
    row = head_size + spare
    qkv = rng.standard_normal((batch, length, 3, heads, row)).astype(np.float16)[..., :head_size]
    strides = length * heads * row, heads * row, row, 1
    return qkv, refcheck.out((batch, length, heads, head_size), "float16", strides), window


@refcheck.launcher
def only_tuned(qkv, out, window):
    assert tensor_cores.fits(qkv, out, window)
    tensor_cores.launch(qkv, out, window)


def build(rng, **sizes):
    return only_tuned, reference, operands(rng, **sizes)


def test_it_assembles_for_ampere_with_its_sums_in_registers():
    halves = types.Array(types.float16, 1, "C")
    strides, out_strides, sizes = (types.UniTuple(types.int64, n) for n in (5, 4, 3))
    signature = halves, strides, halves, out_strides, sizes, types.int64, types.float32
    kernel = tensor_cores.attention_kernel(tensor_cores.TILINGS[0])
    ptx = compile_ptx(kernel.py_func, signature, (8, 0))
    assert ".local" not in ptx
    assert assemble(ptx, (8, 0))


def test_an_axis_of_one_cannot_misalign_an_address():
    qkv, out = np.ones((1, 1, 3, 2, 8), np.float16), np.ones((1, 1, 2, 8), np.float16)
    qkv = np.lib.stride_tricks.as_strided(qkv, strides=(2, -6, *qkv.strides[2:]))
    assert kernel_arguments(qkv, out, 5)[1] == (0, 0, 16, 8, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(("least", "most"), [(8, 64), (72, 128)])
def test_ragged_shapes(ampere, least, most, batch):
    sizes = {
        "batch": [batch],
        "length": (1, 300),
        "heads": (1, 3),
        "head_size": range(least, most + 1, 8),
        "window": (0, 200),
        "spare": [0, 8],
    }
    assert refcheck.sweep(build, sizes, cases=35, seed=batch, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(1, 1, 1, 8, 0), (2, 193, 3, 56, 128), (1, 65, 2, 120, 17)])
def test_guard_pages(ampere, sizes):
    inputs = operands(np.random.default_rng(0), *sizes)
    assert refcheck.validate(only_tuned, reference, inputs, guard=PAGES)


@pytest.mark.gpu
def test_every_window(ampere):
    rule = refcheck.Pointwise(atol=1e-2)
    for window in range(66):
        inputs = operands(np.random.default_rng(0), 1, 130, 1, 8, window)
        assert refcheck.validate(only_tuned, reference, inputs, strategy=rule)


@pytest.mark.gpu
def test_scores_that_overflow_exp(ampere):
    qkv, out, window = operands(np.random.default_rng(0), 1, 150, 2, 64, 40)
    qkv[:, :, 0] *= 1000
    assert refcheck.validate(only_tuned, reference, (qkv, out, window))


@pytest.mark.gpu
def test_an_infinite_value_reaches_only_the_queries_that_see_it(ampere):
    qkv, out, window = operands(np.random.default_rng(0), 1, 150, 2, 64, 20)
    qkv[0, 70, 2, 1, 5] = np.inf
    assert refcheck.validate(only_tuned, reference, (qkv, out, window))


@pytest.mark.gpu
@pytest.mark.parametrize(("head_size", "is_tuned"), [(64, True), (60, False), (136, False)])
def test_the_plugin_picks_by_head_size(ampere, head_size, is_tuned):
    inputs = operands(np.random.default_rng(0), 1, 40, 2, head_size, 16)
    with mock.patch.object(tensor_cores, "launch", wraps=tensor_cores.launch) as launch:
        refcheck.validate(plugin.kernel, reference, inputs)
    assert launch.called == is_tuned
