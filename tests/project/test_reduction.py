import itertools
import math

import numpy as np
import pytest

import refcheck
from refcheck.references import reduce
from refcheck_kernels import reduction
from tests.support import normal


@pytest.mark.parametrize("op", ["sum", "prod"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_the_reference_against_plain_loops(axis, op):
    x = normal(3, 4, 5, dtype="f2")
    result = reduce(x, axis, op)
    rows = np.moveaxis(x, axis, -1)
    assert (result.dtype, result.shape) == (np.float64, rows.shape[:-1])
    for index in np.ndindex(result.shape):
        terms = map(float, rows[index])
        assert result[index] == pytest.approx((math.fsum if op == "sum" else math.prod)(terms))


def test_the_reference_at_its_edges():
    x = np.array([2, np.nan, 3], "bfloat16")
    assert reduce(x, 0, nan_to_zero=True).tolist() == [5]
    assert reduce(x, 0, "prod", nan_to_zero=True).tolist() == [0]
    assert np.isnan(reduce(x, 0)).all()
    assert np.isnan(x[1])
    assert reduce(np.empty((0, 2)), 0, "prod").tolist() == [1, 1]
    assert reduce(np.full(4096, 1, "f2"), 0).tolist() == [4096]
    for arguments, message in [((x, 1), "axis=1"), ((x, 0, "max"), "op='max'")]:
        with pytest.raises(refcheck.UsageError, match=message):
            reduce(*arguments)


@pytest.mark.parametrize("case", reduction.plugin.cases, ids=lambda case: case.name)
def test_the_plugin_s_cases(case, device):
    if case.large and device == "cpu":
        pytest.skip("too large for the emulator")
    inputs = case.inputs(np.random.default_rng(1))
    report = refcheck.validate(
        reduction.reduce, reduce, inputs, strategy=case.strategy, device=device
    )
    assert (report.device, report.warnings) == (device, ())


def test_every_block_shape(device):
    for shape in itertools.product([1, 3], [0, 1, 2, 33, 600], [0, 1, 5, 33, 300]):
        x = np.random.default_rng(0).integers(1, 9, shape).astype("f4")
        inputs = x, refcheck.out((shape[0], shape[2]), "f4"), 1
        assert refcheck.validate(
            reduction.reduce, reduce, inputs, strategy=refcheck.Exact(), device=device
        )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_result_is_rounded_once_and_keeps_nan(dtype, device):
    x = np.random.default_rng(0).integers(0, 64, (200, 300)).astype(dtype)
    x[0, 0], x[1, 0] = np.nan, np.inf
    strategy = refcheck.Pointwise(equal_nan=True, round_expected=True)
    inputs = x, refcheck.out(200, dtype), 1
    assert refcheck.validate(reduction.reduce, reduce, inputs, strategy=strategy, device=device)
