"""The everyday operations: 48 right kernels and 43 wrong ones, all model-labelled.

A right kernel follows the reference's formula in float32, in any order, with fast intrinsics and
at most one rounding of an intermediate to the storage type. A wrong one has another formula, loses
terms, or has less precision than its types promise.
"""

from functools import partial

import numpy as np

from tests.tolerance.arithmetic import (
    Case,
    Catalogue,
    bf16,
    f16,
    f32,
    fast_exp,
    kernel,
    serial_sum,
    stepped_matmul,
    tf32,
    through,
    with_last_scaled,
)
from tests.tolerance.formulas import (
    attention,
    gelu,
    layer_norm,
    log_sum_exp,
    one_pass_layer_norm,
    softmax,
)

CASES = Catalogue()


@CASES.add(*((dtype, fill) for dtype in (f32, f16, bf16) for fill in ("normal", "uniform")))
def matmul(draw, dtype, fill):
    depth = 2048 if dtype is f32 else 1024
    # One term of a long positive sum is below a narrow output's last place.
    lost = {f16: 4, bf16: 32}.get(dtype, 1) if fill == "uniform" else 1
    wrong = {"lost terms": kernel(lambda a, b: a[:, lost:] @ b[lost:])}
    if dtype is not f32:
        wrong["narrow accumulator"] = kernel(partial(stepped_matmul, accumulator=dtype))
    elif fill == "normal":
        wrong["tf32"] = kernel(lambda a, b: tf32(a) @ tf32(b))
    right = {
        "blas": kernel(np.matmul),
        "serial": kernel(stepped_matmul),
        "split": kernel(partial(stepped_matmul, step=128)),
    }
    make = partial(getattr(draw, fill), dtype=dtype)
    return Case(np.matmul, (make(64, depth), make(depth, 48)), right, wrong)


@CASES.add("normal", "uniform")
def row_sum(draw, fill):
    total = partial(np.sum, axis=-1)
    wrong = {"lost term": kernel(lambda x: total(x[:, 1:]))}
    if fill == "normal":
        wrong["float16 loads"] = kernel(lambda x: total(through(f16, x)))
    right = {"pairwise": kernel(total), "serial": kernel(serial_sum)}
    return Case(total, (getattr(draw, fill)(64, 8732),), right, wrong)


@CASES.add()
def matmul_of_small_values(draw):
    return Case(
        np.matmul,
        (draw.normal(48, 256, scale=1e-4), draw.normal(256, 48, scale=1e-4)),
        {"serial": kernel(stepped_matmul)},
        {"zeros": kernel(lambda a, b: a @ b * 0), "transposed": kernel(lambda a, b: b.T @ a.T)},
    )


@CASES.add()
def matmul_of_large_values(draw):
    return Case(
        np.matmul,
        (draw.normal(48, 256, scale=100), draw.normal(256, 48, scale=100)),
        {"serial": kernel(stepped_matmul), "blas": kernel(np.matmul)},
        {"one element": kernel(with_last_scaled(np.matmul, 1.1))},
    )


@CASES.add(f32, f16, bf16)
def row_softmax(draw, dtype):
    tail = {f32: 1, f16: 64, bf16: 256}[dtype]
    return Case(
        softmax,
        (draw.normal(16, 8192, dtype=dtype),),
        {"plain": kernel(softmax), "fast exp": kernel(partial(softmax, exp=fast_exp))},
        {
            "zeros": np.zeros_like,
            "flat": kernel(lambda x: np.full_like(x, 1 / 8192)),
            "tail not summed": kernel(partial(softmax, total=lambda e: e[:, :-tail].sum(-1))),
        },
    )


@CASES.add(f32, f16, bf16)
def windowed_attention(draw, dtype):
    return Case(
        attention,
        tuple(draw.normal(192, 64, dtype=dtype) for _ in range(3)),
        {
            "plain": kernel(attention),
            "stored weights": kernel(partial(attention, weights=partial(through, dtype))),
        },
        {
            "window too long": kernel(partial(attention, window=33)),
            "another head's scale": kernel(partial(attention, scale=80**-0.5)),
        },
    )


@CASES.add()
def centred_layer_norm(draw):
    return Case(
        layer_norm,
        (draw.normal(64, 1024),),
        {"plain": kernel(layer_norm)},
        {
            "n - 1": kernel(partial(layer_norm, ddof=1)),
            "eps 1e-3": kernel(partial(layer_norm, eps=1e-3)),
        },
    )


@CASES.add()
def offset_layer_norm(draw):
    right, wrong = {"two passes": kernel(layer_norm)}, {"one pass": kernel(one_pass_layer_norm)}
    return Case(layer_norm, (draw.normal(64, 1024, mean=1000),), right, wrong)


@CASES.add()
def tanh_gelu(draw):
    return Case(
        gelu,
        (draw.normal(100_000, scale=2),),
        {"plain": kernel(gelu)},
        {
            "sigmoid form": kernel(lambda x: x / (1 + np.exp(-1.702 * x))),
            "in float16": kernel(lambda x: gelu(x.astype(f16))),
        },
    )


@CASES.add()
def row_log_sum_exp(draw):
    return Case(
        log_sum_exp,
        (draw.normal(128, 5000, scale=30),),
        {"plain": kernel(log_sum_exp), "fast exp": kernel(partial(log_sum_exp, exp=fast_exp))},
        {
            "overflows": kernel(lambda x: np.log(np.exp(x).sum(-1))),
            "maximum only": kernel(lambda x: x.max(-1)),
        },
    )


@CASES.add()
def prefix_sum(draw):
    def two_levels(x):
        blocks = x.reshape(-1, 256).cumsum(1)
        blocks[1:] += blocks[:-1, -1].cumsum()[:, None]
        return blocks.ravel()

    return Case(
        np.cumsum,
        (draw.normal(32768),),
        {"serial": kernel(np.cumsum), "two levels": kernel(two_levels)},
        {"exclusive": kernel(lambda x: np.cumsum(x) - x)},
    )


@CASES.add()
def multiply_add(draw):
    def formula(a, x, y):
        return a * x + y

    return Case(
        formula,
        tuple(draw.normal(50_000) for _ in range(3)),
        {"plain": kernel(formula), "fused": kernel(lambda a, x, y: a.astype(float) * x + y)},
        {"float16 product": kernel(lambda a, x, y: through(f16, a * x) + y)},
    )


@CASES.add()
def row_product(draw):
    product = partial(np.prod, axis=-1)
    return Case(
        product,
        (draw.uniform(256, 40),),
        {"serial": kernel(product), "reversed": kernel(lambda x: product(x[:, ::-1]))},
        {
            "starts from zero": kernel(partial(product, initial=0)),
            "lost factor": kernel(lambda x: product(x[:, 1:])),
        },
    )
