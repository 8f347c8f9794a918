"""`Auto(compute=..., accumulate=...)`, and the message that suggests one."""

from functools import partial

import numpy as np
import pytest

import refcheck
from refcheck import Auto, UsageError
from tests.tolerance.arithmetic import (
    Draw,
    bf16,
    f16,
    f32,
    f64,
    kernel,
    stepped_matmul,
    tf32,
    through,
)
from tests.tolerance.formulas import attention, gelu


def matrices(dtype=f32, fill="normal", depth=512):
    make = partial(getattr(Draw(0), fill), dtype=dtype)
    return make(32, depth), make(depth, 32)


def tf32_product(a, b, truncate=False):
    return tf32(a, truncate) @ tf32(b, truncate)


def narrow_sum(dtype, step=1):
    return kernel(partial(stepped_matmul, step=step, accumulator=dtype))


LESS_PRECISE = {
    "tf32": (np.matmul, matrices(), tf32_product, Auto(compute="tf32")),
    "truncated tf32": (
        np.matmul,
        matrices(fill="uniform"),
        partial(tf32_product, truncate=True),
        Auto(compute="tf32"),
    ),
    "tf32 before a kink": (
        lambda a, b: np.maximum(a @ b, 0),
        (Draw(1).normal(256, 64), Draw(2).normal(64, 256)),
        lambda a, b: np.maximum(tf32_product(a, b), 0),
        Auto(compute="tf32"),
    ),
    "bfloat16 operands": (
        np.matmul,
        matrices(depth=16),
        lambda a, b: through(bf16, a) @ through(bf16, b),
        Auto(compute="bfloat16"),
    ),
    "bfloat16 operands of a long sum": (
        np.matmul,
        matrices(),
        lambda a, b: through(bf16, a) @ through(bf16, b),
        Auto(compute="bfloat16"),
    ),
    "float16 formula": (
        gelu,
        (Draw(0).normal(20_000, scale=2),),
        kernel(lambda x: gelu(x.astype(f16))),
        Auto(compute="float16"),
    ),
    "float16 weights": (
        attention,
        tuple(Draw(seed).normal(64, 64, dtype=f16) for seed in range(3)),
        kernel(partial(attention, weights=partial(through, f16)), f32),
        Auto(compute="float16"),
    ),
    "float16 sum": (np.matmul, matrices(f16), narrow_sum(f16), Auto(accumulate="float16")),
    "bfloat16 sum": (np.matmul, matrices(bf16), narrow_sum(bf16), Auto(accumulate="bfloat16")),
    "float32 for float64": (np.matmul, matrices(f64), kernel(np.matmul), Auto(compute="float32")),
    "float16 quotient": (
        lambda x: np.rint(x / 0.03).astype(np.int16),
        (Draw(0).normal(20_000),),
        lambda x: np.rint(through(f16, x / f32(0.03))).astype(np.int16),
        Auto(compute="float16"),
    ),
}


@pytest.mark.parametrize("name", LESS_PRECISE)
def test_less_precision_fails_with_the_declaration_that_passes(name):
    reference, inputs, implementation, declaration = LESS_PRECISE[name]
    (finding,) = refcheck.check(implementation, reference, inputs).findings
    assert repr(declaration) in finding.message
    refcheck.validate(implementation, reference, inputs, strategy=declaration)


@pytest.mark.parametrize("declaration", [Auto(compute="tf32"), Auto(accumulate="float16")])
def test_a_declaration_still_finds_a_lost_term(declaration):
    def lossy(a, b):
        return tf32_product(a[:, 1:], b[1:])

    assert not refcheck.check(lossy, np.matmul, matrices(depth=256), strategy=declaration)


def test_narrow_operands_do_not_declare_a_narrow_sum():
    report = refcheck.check(narrow_sum(f16), np.matmul, matrices(), strategy=Auto("tf32"))
    assert 'Auto(compute="tf32", accumulate="float16")' in report.findings[0].message


def test_a_gross_error_gets_no_suggestion():
    report = refcheck.check(lambda a, b: (a @ b).T, np.matmul, matrices())
    assert not report
    assert "would pass under" not in str(report)


def test_a_sum_that_stagnates_passes_once_declared():
    inputs = matrices(f16, "uniform", 4096)
    assert not refcheck.check(narrow_sum(f16), np.matmul, inputs)
    refcheck.validate(narrow_sum(f16), np.matmul, inputs, strategy=Auto(accumulate="float16"))


SMALL_BUGS = {
    "a scale": (np.matmul, lambda a, b: a @ b * f32(1.0005), matrices()),
    "a lost row of small terms": (
        lambda a, b: a @ b + 1e-3 * a[:, :1],
        np.matmul,
        matrices(),
    ),
    "a mean over n - 1": (np.mean, lambda x: x.sum() / f32(len(x) - 1), (Draw(0).uniform(999),)),
    "a lost tail": (np.sum, lambda x: x[:-3].sum(), (Draw(0).uniform(20_000),)),
}


@pytest.mark.parametrize("name", SMALL_BUGS)
def test_a_small_bug_gets_no_suggestion(name):
    reference, implementation, inputs = SMALL_BUGS[name]
    report = refcheck.check(implementation, reference, inputs)
    assert not report
    assert "would pass" not in str(report)


def test_only_types_that_the_kernel_can_have_used_are_suggested():
    x = Draw(0).normal(4096)
    rounded = str(refcheck.check(lambda x: np.exp(through(f16, x)), np.exp, (x,)))
    assert 'Auto(compute="float16")' in rounded
    assert "tf32" not in rounded.lower()
    assert 'accumulate="float16"' not in str(
        refcheck.check(narrow_sum(bf16), np.matmul, matrices(bf16))
    )


def test_types_may_be_named_in_any_way():
    assert Auto(np.float16, bf16) == Auto("half", np.dtype(bf16)) == Auto("float16", "bfloat16")
    assert repr(Auto(compute="TF32")) == 'Auto(compute="tf32")'
    assert hash(Auto()) == hash(Auto(None, None))


@pytest.mark.parametrize("value", ["fp7", "int8", "complex64", 16, 1e-3, True, "", np.int32, []])
@pytest.mark.parametrize("option", ["compute", "accumulate"])
def test_a_declaration_must_be_a_floating_type(option, value):
    with pytest.raises(UsageError, match=rf"Auto\({option}=.*not a floating type"):
        Auto(**{option: value})
