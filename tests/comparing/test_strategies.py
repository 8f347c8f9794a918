import dataclasses
import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import refcheck
from refcheck import RMS, Exact, Pointwise, Strided, Unordered, UsageError, compare, presets
from refcheck.arrays.view import View
from refcheck.strategies.rules import sample_indices, sample_stride
from tests.support import normal, on

A = np.array
EVERY_STRATEGY = [
    Pointwise(rtol=1e9, atol=1e9),
    Exact(),
    RMS(1e9),
    Strided(Exact(), 2),
    Unordered(Exact()),
    presets.tensile("float32"),
    presets.miopen("float32"),
    presets.torch("float32"),
    presets.local_attention(),
]


@pytest.mark.parametrize("strategy", EVERY_STRATEGY, ids=repr)
def test_an_infinity_passes_only_itself_and_nan_never(strategy, device):
    def passes(last, expected_last):
        actual, expected = A([1, 2, 3, last], "f4"), A([1, 2, 3, expected_last], "f8")
        return compare(on(device, actual), on(device, expected), strategy).passed

    assert passes(np.inf, np.inf)
    assert not passes(-np.inf, np.inf)
    assert not passes(3e38, np.inf)
    assert not passes(np.inf, 3e38)
    assert not passes(np.nan, 4)
    assert not passes(4, np.nan)
    assert not passes(np.nan, np.nan)


@pytest.mark.parametrize("strategy", EVERY_STRATEGY, ids=repr)
def test_zeros_pass_with_a_warning(strategy, device):
    report = compare(on(device, np.zeros(9, "f4")), on(device, np.zeros(9)), strategy)
    assert report.passed
    assert "zeros would pass" in report.warnings[0]


@pytest.mark.parametrize("strategy", EVERY_STRATEGY, ids=repr)
def test_strategies_are_frozen_values(strategy):
    assert isinstance(strategy, refcheck.Strategy)
    assert {strategy} == {dataclasses.replace(strategy)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        strategy.rtol = 1


def test_a_weak_pass_warns_and_a_strong_one_does_not():
    x = normal(100)
    assert not compare(x, x).warnings
    assert not compare(x, x, RMS(1e-3)).warnings
    assert "zeros would pass" in compare(x * 1e-7, x * 1e-7).warnings[0]
    assert "zeros would pass" in compare(x, x, RMS(0.9)).warnings[0]
    assert "no finite value" in compare([np.inf], [np.inf]).warnings[0]
    assert "no element" in compare(np.empty(0), np.empty(0)).warnings[0]


def test_pointwise_scales_by_expected_alone():
    assert compare([5.0], [10.0], Pointwise(rtol=0.5))
    assert not compare([10.0], [5.0], Pointwise(rtol=0.5))


def test_exact_rounds_a_wider_expected():
    assert compare(A([0.1], "f4"), A([0.1]), Exact())
    assert compare(A([0.1 + 0.2j], "c8"), A([0.1 + 0.2j]), Exact())
    assert compare(A([np.inf], "f2"), A([1e5]), Exact())
    assert not compare(A([0.1], "f4"), A([0.1]), Pointwise())
    assert not compare(A([0.1]), A([0.1], "f4"), Exact())
    assert not compare(A([44], "i1"), A([300]), Exact())


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_rms_follows_its_formula_at_any_scale(scale, device):
    expected = normal(1000, dtype="f8")
    actual = expected + 0.01 * normal(1000, dtype="f8", seed=1)
    actual[7] = 9
    figure = math.sqrt(np.mean((actual - expected) ** 2)) / 9
    pair = on(device, actual * scale), on(device, expected * scale)
    assert compare(*pair, RMS(figure * 1.0001))
    report = compare(*pair, RMS(figure * 0.9999))
    assert f"relative RMS error is {figure:.3g}" in report.findings[0].message
    assert report.outputs[0].first_mismatch == (7,)


@pytest.mark.parametrize(
    ("allocated", "samples", "fastest", "stride"),
    [(1000, 100, 1000, 11), (1000, 600, 999, 2), (1000, 600, 10, 3), (770, 110, 77, 13)],
)
def test_sample_stride(allocated, samples, fastest, stride):
    assert sample_stride(allocated, samples, fastest) == stride


def test_samples_walk_the_fastest_axis_first():
    array = np.zeros((4, 5), order="F")
    walked = np.arange(20).reshape(5, 4).T.ravel()[sample_indices(View.of(array), 4)]
    assert sorted(walked) == [0, 5, 10, 15, 19]


def test_strided_sees_its_samples_and_says_how_many(device):
    expected = normal(50, 20)
    strategy = Strided(Exact(), 100)
    for index, is_sampled in [((0, 11), True), ((49, 19), True), ((0, 12), False)]:
        actual = expected.copy()
        actual[index] += 1
        pair = on(device, actual), on(device, expected)
        output = compare(*pair, strategy).outputs[0]
        assert output.first_mismatch == (index if is_sampled else None)
        assert (output.size, output.checked) == (1000, 92)
        assert not compare(*pair, Strided(Exact(), -1))
        assert not compare(*pair, Strided(Exact(), 1000))


def test_a_narrow_slice_still_gets_its_samples():
    column = np.ones((1000, 1000))[:, 0]
    assert compare(column, np.ones(1000), Strided(Exact(), 500)).outputs[0].checked > 80


def test_no_samples_is_no_check_and_warns():
    report = compare([1.0], [2.0], Strided(Exact(), 0))
    assert report.outputs[0].checked == 0
    assert "no element" in report.warnings[0]


@pytest.mark.parametrize("dtype", ["int32", "float32", "bfloat16", "float8_e4m3fn", "complex64"])
def test_unordered_allows_any_order_but_no_other_values(dtype, device):
    expected = A([[1, 2, 2, 8], [3, 4, 5, 6]]).astype(dtype)
    shuffled = expected[:, [3, 1, 0, 2]].copy()
    assert compare(on(device, shuffled), on(device, expected), Unordered(Exact()))
    assert not compare(on(device, shuffled), on(device, expected), Unordered(Exact(), axis=0))
    shuffled[0, 1] = 1
    assert not compare(on(device, shuffled), on(device, expected), Unordered(Exact()))


def test_unordered_sorts_nan_in_narrow_types():
    expected = A([3, np.nan, 1, 2], ml_dtypes.bfloat16)
    assert compare(expected[::-1], expected, Unordered(Pointwise(equal_nan=True)))


def test_tensile_is_strict_symmetric_and_by_part(device):
    def passes(actual, expected, dtype):
        pair = on(device, A([actual]).astype(dtype)), on(device, A([expected]))
        return compare(*pair, presets.tensile(dtype)).passed

    assert passes(100.02, 100.0, "float32")
    assert not passes(100.021, 100.0, "float32")
    # 1 / (3 + 4 + 1) is the threshold itself.
    assert not passes(3, 4.0, "float8_e4m3fnuz")
    assert passes(3.25, 4.0, "float8_e4m3fnuz")
    assert passes(240, 1e4, "float8_e4m3fnuz")
    assert passes(1000.1 + 1j, 1000 + 1j, "complex64")
    assert not passes(1000 + 1.01j, 1000 + 1j, "complex64")
    assert not passes(100001, 100000, "int32")


def test_presets_round_expected_first():
    assert compare(A([0.0], "f2"), A([1e-9]), presets.miopen("float16"))
    assert compare(A([np.inf], "f2"), A([1e6]), presets.torch("float16"))
    assert compare(A([1.09], "f4"), A([1.0]), presets.local_attention())
    assert not compare(A([1.11], "f4"), A([1.0]), presets.local_attention())
    assert not compare(A([2e-7], "f4"), A([0.0]), presets.local_attention())
    assert presets.miopen("bfloat16").threshold == 6.56e-2


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "complex64", "int8"])
def test_the_default_is_pytorch_s(name):
    torch = pytest.importorskip("torch")
    preset = presets.torch(getattr(torch, name))
    expected = torch.testing._comparison.default_tolerances(getattr(torch, name))
    assert (preset.rtol, preset.atol) == expected


class SameSign:
    def judge(self, pair):
        return pair.accept(np.sign(pair.actual) == np.sign(pair.expected))


class SameTotal:
    def judge(self, pair):
        return refcheck.Verdict(pair.actual.sum() == pair.expected.sum(), "the totals differ")


def test_a_user_s_strategy_gets_a_full_report(device):
    expected = on(device, A([1.0, -2, 3, 4]))
    report = compare(on(device, A([9.0, -1, 1, 1])), expected, SameSign())
    assert (report.passed, report.warnings, report.outputs[0].max_abs_error) == (True, (), 8)
    wrong = on(device, A([1.0, -2, -3, 4]))
    assert compare(wrong, expected, SameSign()).outputs[0].first_mismatch == (2,)
    assert "the totals differ" in str(compare(wrong, expected, SameTotal()))
    assert compare(wrong, expected, Strided(SameSign(), 2))


def test_a_rule_with_no_answer_for_zeros_still_passes_a_right_result():
    class Ratio:
        def judge(self, pair):
            return refcheck.Verdict(float(pair.expected[0]) / float(pair.actual[0]) == 1)

    assert compare([2.0], [2.0], Ratio()).warnings == ()


def test_one_strategy_for_each_output():
    actual, expected = {"a": [1.0], "b": [1.5]}, {"a": [1.0], "b": [1.0]}
    loose = Pointwise(atol=1)
    assert compare(actual, expected, [Exact(), loose])
    assert compare(actual, expected, {"b": loose})
    assert not compare(actual, expected, [loose, Exact()])


class Forgetful:
    def judge(self, pair):
        return "fine"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Pointwise(rtol=-1), "rtol=-1"),
        (lambda: Pointwise(atol=math.nan), "atol=nan"),
        (lambda: Pointwise(rtol="1e-3"), "rtol='1e-3'"),
        (lambda: RMS(math.inf), "threshold=inf"),
        (lambda: Strided(Exact(), 0.5), "samples=0.5"),
        (lambda: Strided(Unordered(Exact()), 9), "two orders"),
        (lambda: Strided(10, Exact()), "not a strategy"),
        (lambda: compare([1], [1], Unordered(Exact(), 1)), "axis=1"),
        (lambda: compare([1], [1], Exact), r"call it: Exact\("),
        (lambda: compare([1], [1], 1e-3), "not a strategy"),
        (lambda: compare([1], [1], refcheck.InvalidRegion()), "guard="),
        (lambda: compare([1], [1], [Exact(), Exact()]), "2 entries for 1"),
        (lambda: compare({"a": [1]}, {"a": [1]}, {"b": Exact()}), "names 'b'"),
        (lambda: compare([1], [1], Forgetful()), "returned str"),
        (lambda: presets.miopen("float64"), "no rule for float64"),
        (lambda: presets.torch("flaot32"), "flaot32"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(UsageError, match=message):
        mistake()


@pytest.mark.parametrize("strategy", [None, Exact(), RMS(1e-3)], ids=repr)
def test_a_pass_makes_no_temporaries(strategy):
    actual = np.ones((2048, 2048), "f4")
    for expected in (actual.copy(), np.zeros((2048, 2048), ">f8").T):
        compare(actual, expected, strategy)
        tracemalloc.start()
        compare(actual, expected, strategy)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < actual.size // 8
