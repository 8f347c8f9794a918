"""References with steps, ties, edges and casts. All model-labelled."""

from functools import partial

import numpy as np

from tests.tolerance.arithmetic import (
    Case,
    Catalogue,
    bf16,
    f16,
    f32,
    f64,
    kernel,
    stepped_matmul,
    tf32,
    through,
)
from tests.tolerance.formulas import attention, softmax

CASES = Catalogue()


@CASES.add(f32, f16, bf16)
def relu_of_a_product(draw, dtype):
    def layer(a, b, bias):
        return np.maximum(a @ b + bias, 0)

    return Case(
        layer,
        tuple(draw.normal(*shape, dtype=dtype) for shape in ((192, 64), (64, 192), (192,))),
        {
            "stored product": kernel(
                lambda a, b, c: np.maximum(through(dtype, stepped_matmul(a, b)) + c, 0)
            )
        },
        {"leaky": kernel(lambda a, b, c: np.maximum(y := a @ b + c, y * 1e-3))},
    )


@CASES.add(f32, f16, bf16, f64)
def rounding_on_ties(draw, dtype):
    x = (draw.integers(4096, low=-40, high=40) / 4).astype(dtype)
    wrong = {"half up": kernel(lambda x: np.floor(x + 0.5))}
    return Case(np.rint, (x,), {"half to even": kernel(np.rint)}, wrong)


@CASES.add(f32, f16)
def threshold_on_the_step(draw, dtype):
    x = draw.uniform(4096, dtype=dtype)
    x[::512] = 0.5
    return Case(
        lambda x: np.where(x > 0.5, x, 0),
        (x,),
        {"greater": kernel(lambda x: x * (x > 0.5))},
        {"or equal": kernel(lambda x: x * (x >= 0.5))},
    )


@CASES.add(f32, bf16)
def sorted_rows(draw, dtype):
    def unsorted_end(x):
        return np.sort(x)[:, [*range(254), 255, 254]]

    x = through(bf16, draw.normal(32, 256)).astype(dtype)
    return Case(
        np.sort, (x,), {"plain": kernel(np.sort)}, {"last two swapped": kernel(unsorted_end)}
    )


@CASES.add(f32, f16)
def quantiser(draw, dtype):
    def quantise(x, step, to_whole=np.rint):
        return np.clip(to_whole(x / step), -127, 127).astype(np.int8)

    def one_off(x, step):
        codes = quantise(x, step)
        codes[np.argmin(abs(x / step - 20.25))] += 1
        return codes

    return Case(
        quantise,
        (draw.normal(300_000, dtype=dtype), np.array([0.024], f32)),
        {
            "divides": kernel(quantise, "i1"),
            "reciprocal": kernel(lambda x, s: quantise(x * (1 / s), 1), "i1"),
        },
        {
            "truncates": kernel(partial(quantise, to_whole=np.trunc), "i1"),
            "float16 quotient": kernel(lambda x, s: quantise(through(f16, x / s), 1), "i1"),
            "one code off": kernel(one_off, "i1"),
        },
    )


@CASES.add(f32, bf16)
def fake_quantiser(draw, dtype):
    def snap(x, to_whole=np.rint):
        step = abs(x).max(-1, keepdims=True) / 7
        return to_whole(x / step) * step

    def by_reciprocal(x):
        top = abs(x).max(-1, keepdims=True)
        return np.rint(x * (7 / top)) * (top / 7)

    return Case(
        snap,
        (draw.normal(512, 128, dtype=dtype),),
        {"divides": kernel(snap), "reciprocal": kernel(by_reciprocal)},
        {"floors": kernel(partial(snap, to_whole=np.floor)), "unrounded": np.copy},
    )


@CASES.add()
def argmax_with_ties(draw):
    def last_of_equals(x):
        return x.shape[1] - 1 - x[:, ::-1].argmax(-1)

    return Case(
        lambda x: x.argmax(-1),
        (draw.normal(512, 256, dtype=bf16),),
        {"first": kernel(lambda x: x.argmax(-1), "i8"), "last": kernel(last_of_equals, "i8")},
        {"skips a column": kernel(lambda x: x[:, :-8].argmax(-1), "i8")},
    )


@CASES.add()
def nearest_centre(draw):
    def nearest(points, centres, product=np.matmul):
        return ((centres * centres).sum(0) - 2 * product(points, centres)).argmin(-1)

    centres = draw.normal(32, 16)
    centres[:, 1] = centres[:, 0] * f32(1 + 2e-7)
    return Case(
        nearest,
        (draw.normal(4096, 32), centres),
        {"serial": kernel(partial(nearest, product=stepped_matmul), "i8")},
        {"bfloat16 points": kernel(lambda p, c: nearest(through(bf16, p), c), "i8")},
    )


@CASES.add(f32, f16, bf16)
def arc_cosine_at_the_edge(draw, dtype):
    x = draw.uniform(2048, dtype=dtype, low=-1)
    x[:4] = 1, -1, 0, 1
    wrong = {"off at the edge": kernel(lambda x: np.arccos(x) + (x == 1) * 0.02)}
    return Case(np.arccos, (x,), {"plain": kernel(np.arccos)}, wrong)


@CASES.add()
def logarithm_with_specials(draw):
    def logarithm(x):
        with np.errstate(all="ignore"):
            return np.log(x)

    x = draw.normal(2048)
    x[:4] = 0, np.inf, np.nan, 1
    return Case(
        logarithm,
        (x,),
        {"by log2": kernel(lambda x: np.log2(x) * f32(np.log(2)))},
        {
            "of the size": kernel(lambda x: np.log(abs(x))),
            "clamped": kernel(lambda x: np.maximum(np.log(x), -1e30)),
        },
    )


@CASES.add(f32, f16)
def masked_softmax(draw, dtype):
    def masked(x, mask):
        return softmax(x + mask)

    mask = np.triu(np.full((128, 128), -np.inf, dtype), 1)
    return Case(
        masked,
        (draw.normal(128, 128, dtype=dtype), mask),
        {"large negative": kernel(lambda x, mask: masked(x, np.maximum(mask, -1e9)))},
        {"leaks": kernel(lambda x, mask: masked(x, np.maximum(mask, -12)))},
    )


@CASES.add(f32, f16)
def subnormal_product(draw, dtype):
    least = float(np.finfo(dtype).tiny)
    return Case(
        np.multiply,
        (draw.normal(4096, dtype=dtype, scale=least), draw.uniform(4096, dtype=dtype)),
        {"plain": kernel(np.multiply)},
        {"flushed to zero": kernel(lambda x, y: x * y * (abs(x * y) >= least))},
    )


@CASES.add("result", "operands")
def reference_in_float32(draw, part):
    def reference(a, b, bias):
        if part == "result":
            return (a @ b + bias).astype(f32)
        return a.astype(f32) @ b.astype(f32) + bias

    return Case(
        reference,
        (draw.normal(48, 1024), draw.normal(1024, 48), draw.normal(48)),
        {"serial": kernel(lambda a, b, bias: stepped_matmul(a, b) + bias)},
        {"tf32": kernel(lambda a, b, bias: tf32(a) @ tf32(b) + bias)},
    )


@CASES.add(f16, bf16)
def reference_that_stores_its_weights(draw, dtype):
    stored = partial(attention, weights=lambda p: p.astype(dtype).astype(p.dtype))
    return Case(
        stored,
        tuple(draw.normal(128, 64, dtype=dtype) for _ in range(3)),
        {"the same": kernel(stored), "float32 weights": kernel(attention)},
        {"window too long": kernel(partial(attention, window=33))},
    )


@CASES.add(f16, bf16)
def reference_with_a_narrow_result(draw, dtype):
    return Case(
        lambda a, b: (a @ b).astype(dtype),
        (draw.normal(48, 512, dtype=dtype), draw.normal(512, 48, dtype=dtype)),
        {"serial": kernel(stepped_matmul)},
        {"narrow accumulator": kernel(partial(stepped_matmul, accumulator=dtype))},
    )


@CASES.add()
def mean_of_integers(draw):
    def normalised(pixels, dtype=f64, top=255):
        scaled = pixels.astype(dtype) / dtype(top)
        return scaled - scaled.mean(-1, keepdims=True)

    return Case(
        normalised,
        (draw.integers(64, 512, high=256, dtype=np.uint8),),
        {"plain": partial(normalised, dtype=f32)},
        {"over 256": partial(normalised, dtype=f32, top=256)},
    )


@CASES.add()
def labels_compared_for_equality(draw):
    def class_sums(x, labels):
        return (labels == np.arange(16)[:, None]).astype(x.dtype) @ x

    return Case(
        class_sums,
        (draw.normal(2048, 32), draw.integers(2048, high=16)),
        {
            "plain": kernel(class_sums),
            "reversed": kernel(lambda x, y: class_sums(x[::-1], y[::-1])),
        },
        {"lost row": kernel(lambda x, labels: class_sums(x[1:], labels[1:]))},
    )
