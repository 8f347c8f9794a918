"""Smooth operations that each lean on one part of the error model. All model-labelled."""

from functools import partial

import numpy as np

from tests.tolerance.arithmetic import (
    Case,
    Catalogue,
    bf16,
    f8,
    f16,
    f32,
    f64,
    fast_exp,
    kernel,
    serial_sum,
    stepped_matmul,
    tf32,
    through,
    truncating_matmul,
    with_last_scaled,
)
from tests.tolerance.formulas import (
    attention,
    gelu,
    layer_norm,
    log_sum_exp,
    one_pass_layer_norm,
    sigmoid,
    softmax,
)

CASES = Catalogue()


@CASES.add((f16, "normal"), (f16, "uniform"), (bf16, "uniform"))
def tensor_core_matmul(draw, dtype, fill):
    make = partial(getattr(draw, fill), dtype=dtype)
    return Case(
        np.matmul,
        (make(24, 4096), make(4096, 24)),
        {"truncating": kernel(truncating_matmul, f32)},
        {
            "lost term": kernel(lambda a, b: a[:, :-1] @ b[:-1], f32),
            "float16 sum": kernel(partial(stepped_matmul, step=16, accumulator=f16), f32),
        },
    )


@CASES.add(f32, f16, bf16)
def decaying_scan(draw, dtype):
    def scan(rate, x, keep=lambda state: state):
        states = [x[0]]
        for row in x[1:]:
            states.append(keep(rate * states[-1] + row))
        return np.stack(states)

    return Case(
        scan,
        (draw.uniform(32, dtype=dtype, low=0.98, high=0.998), draw.normal(256, 32, dtype=dtype)),
        {"plain": kernel(scan)},
        {
            "narrow state": kernel(
                partial(scan, keep=partial(through, bf16 if dtype is bf16 else f16))
            ),
            "rate off by 0.2%": kernel(lambda rate, x: scan(rate * 0.998, x)),
        },
    )


@CASES.add(f16, bf16)
def norm_with_stored_statistics(draw, dtype):
    def norm(x, gain, bias, **options):
        return layer_norm(x, **options) * gain + bias

    x = draw.normal(256, 64, dtype=dtype, mean=0.5)
    return Case(
        norm,
        (x, draw.normal(64, dtype=dtype), draw.normal(64, dtype=dtype)),
        {"stored statistics": kernel(partial(norm, keep=partial(through, dtype)))},
        {"eps 0.1": kernel(partial(norm, eps=0.1))},
    )


@CASES.add(f16, bf16)
def attention_with_stored_scores(draw, dtype):
    stored, causal = partial(through, dtype), partial(attention, window=256)
    return Case(
        causal,
        tuple(draw.normal(256, 64, dtype=dtype, scale=1.5) for _ in range(3)),
        {"stored": kernel(partial(causal, scores=stored, weights=stored))},
        {"oldest key lost": kernel(partial(attention, window=200))},
    )


@CASES.add(1, 3, 6)
def serial_softmax(draw, spread):
    return Case(
        softmax,
        (draw.normal(4, 30000, scale=spread),),
        {"one thread a row": kernel(partial(softmax, exp=fast_exp, total=serial_sum))},
        {"float16 terms": kernel(partial(softmax, exp=lambda x: through(f16, np.exp(x))))},
    )


@CASES.add()
def softmax_that_underflows(draw):
    def flushed(x):
        p = softmax(x, fast_exp)
        return np.where(p < np.finfo(f32).tiny, 0, p)

    right = {"plain": kernel(softmax), "flushed to zero": kernel(flushed)}
    wrong = {"clamped": kernel(lambda x: np.maximum(softmax(x), 1e-30))}
    return Case(softmax, (draw.normal(32, 512, scale=25),), right, wrong)


@CASES.add("normal", "uniform", "wave", "constant")
def full_sum(draw, fill):
    x = {
        "normal": draw.normal(100_000),
        "uniform": draw.uniform(100_000),
        "wave": np.sin(np.linspace(0, 2 * np.pi, 100_000), dtype=f32) + draw.normal(100_000) / 8,
        "constant": np.full(100_000, 0.1, f32),
    }[fill]
    lost = {"normal": lambda x: abs(x).argmax(), "constant": lambda x: slice(1000)}
    where = lost.get(fill, lambda x: slice(25_000, 25_032))
    return Case(
        np.sum,
        (x,),
        {"pairwise": kernel(np.sum), "serial": kernel(serial_sum)},
        {"lost terms": kernel(lambda x: np.delete(x, where(x)).sum())},
    )


@CASES.add()
def cross_entropy(draw):
    def losses(logits, labels):
        return log_sum_exp(logits) - logits[np.arange(len(labels)), labels]

    return Case(
        lambda *x: losses(*x).mean(),
        (draw.normal(256, 500, scale=2), draw.integers(256, high=500)),
        {"atomics": kernel(lambda *x: serial_sum(losses(*x) / 256))},
        {"over n - 1": kernel(lambda *x: losses(*x).sum() / 255)},
    )


@CASES.add()
def skewed_segment_sum(draw):
    def add_up(values, segments):
        totals = np.zeros(400, values.dtype)
        np.add.at(totals, segments, values)
        return totals

    segments = draw.integers(60_000, high=400) * (draw.uniform(60_000) < 0.05)
    return Case(
        add_up,
        (draw.uniform(60_000), segments),
        {"atomics": kernel(add_up)},
        {"float16 loads": kernel(lambda x, segments: add_up(through(f16, x), segments))},
    )


@CASES.add()
def matmul_with_uneven_scales(draw):
    def tiny_corner(a, b):
        return with_last_scaled(np.matmul, 1.01)(a, b)

    a, b = draw.uniform(64, 256), draw.uniform(256, 64)
    a *= np.logspace(6, -9, 64, dtype=f32)[:, None]
    b *= np.logspace(6, -9, 64, dtype=f32)
    return Case(
        np.matmul, (a, b), {"serial": kernel(stepped_matmul)}, {"corner": kernel(tiny_corner)}
    )


@CASES.add()
def two_layers(draw):
    def network(x, first, second, product=np.matmul):
        return product(np.maximum(product(x, first), 0), second)

    return Case(
        network,
        (draw.normal(32, 256), draw.normal(256, 512), draw.normal(512, 32)),
        {"serial": kernel(partial(network, product=stepped_matmul))},
        {"tf32": kernel(partial(network, product=lambda a, b: tf32(a) @ tf32(b)))},
    )


@CASES.add()
def rms_norm_of_small_values(draw):
    def norm(x, gain, eps):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * gain

    return Case(
        norm,
        (draw.normal(64, 512, scale=0.1), draw.normal(512), 1e-6),
        {"plain": kernel(norm)},
        {"eps 1e-5": kernel(lambda x, gain, eps: norm(x, gain, 1e-5))},
    )


@CASES.add()
def mildly_offset_layer_norm(draw):
    right, wrong = {"two passes": kernel(layer_norm)}, {"one pass": kernel(one_pass_layer_norm)}
    return Case(layer_norm, (draw.normal(64, 512, mean=100),), right, wrong)


@CASES.add()
def double_matmul(draw):
    return Case(
        np.matmul,
        (draw.normal(32, 1024, dtype=f64, scale=1e-150), draw.normal(1024, 32, dtype=f64)),
        {"serial": stepped_matmul},
        {"float32 operand": lambda a, b: a @ b.astype(f32)},
    )


@CASES.add()
def double_gelu(draw):
    def other_order(x):
        return 0.5 * x + 0.5 * x * np.tanh((2 / np.pi) ** 0.5 * x * (1 + 0.044715 * x * x))

    wrong = {"in float32": kernel(gelu)}
    return Case(
        gelu, (draw.normal(20_000, dtype=f64, scale=2),), {"other order": other_order}, wrong
    )


@CASES.add("cancels", "stable")
def softplus(draw, form):
    plain, careful = lambda x: np.log(1 + np.exp(x)), lambda x: np.log1p(np.exp(x))
    right, wrong = {"log1p": kernel(careful)}, {"relu": kernel(lambda x: np.maximum(x, 0))}
    (right if form == "cancels" else wrong)["log of 1 + e"] = kernel(plain)
    return Case(
        plain if form == "cancels" else careful, (draw.normal(20_000, scale=8),), right, wrong
    )


@CASES.add()
def float8_matmul(draw):
    return Case(
        np.matmul,
        (draw.normal(32, 256, dtype=f8), draw.normal(256, 32, dtype=f8)),
        {"plain": kernel(np.matmul)},
        {
            "lost term": kernel(lambda a, b: a[:, 1:] @ b[1:]),
            "scaled": kernel(lambda a, b: a @ b * 1.1),
        },
    )


@CASES.add()
def fourier_transform(draw):
    def direct(x, dtype=np.complex64):
        turns = np.outer(np.arange(256), np.arange(256)) % 256 / 256
        twiddles = np.exp(-2j * np.pi * turns).astype(np.complex64)
        return x @ (
            twiddles if dtype is np.complex64 else through(dtype, twiddles.view(f32)).view("c8")
        )

    return Case(
        np.fft.fft,
        (draw.normal(16, 512).view(np.complex64),),
        {"fast": np.fft.fft, "direct": direct},
        {"float16 twiddles": partial(direct, dtype=f16), "conjugate": lambda x: direct(x).conj()},
    )


@CASES.add()
def rotary_table(draw):
    def table(positions, dtype=f64, base=10000):
        rates = (base ** -np.linspace(0, 1, 32)).astype(dtype)
        return np.sin(positions.astype(dtype)[:, None] * rates)

    return Case(
        table,
        (draw.integers(512, high=4096),),
        {"float32 angles": partial(table, dtype=f32)},
        {"another base": partial(table, dtype=f32, base=10010)},
    )


@CASES.add(f32, f16)
def dequantised_matmul(draw, dtype):
    def product(x, weights, scales):
        return x @ (weights * scales)

    weights = draw.integers(512, 32, low=-127, high=128, dtype=np.int8)
    return Case(
        product,
        (draw.normal(32, 512, dtype=dtype), weights, draw.uniform(32, dtype=dtype, high=0.01)),
        {"stored weights": kernel(lambda x, w, s: stepped_matmul(x, through(dtype, w * s)))},
        {
            "clipped weights": kernel(
                lambda x, w, s: product(x, np.maximum(w, -126), s) + x[:, :1] * s * 9
            )
        },
    )


@CASES.add(f32, f16, bf16)
def gated_unit(draw, dtype):
    def gate(x, y):
        return x * sigmoid(x) * y

    return Case(
        gate,
        (draw.normal(50_000, dtype=dtype, scale=3), draw.normal(50_000, dtype=dtype)),
        {"stored gate": kernel(lambda x, y: through(dtype, x / (1 + fast_exp(-x))) * y)},
        {"hard sigmoid": kernel(lambda x, y: x * np.clip(x / 6 + 0.5, 0, 1) * y)},
    )


@CASES.add(f16, bf16)
def softmax_with_stored_differences(draw, dtype):
    return Case(
        softmax,
        (draw.normal(64, 1000, dtype=dtype),),
        {"stored": kernel(partial(softmax, exp=lambda x: np.exp(through(dtype, x))))},
        {"temperature": kernel(lambda x: softmax(x * 1.05))},
    )


@CASES.add(1e-3, 1e-5)
def formula_that_cancels_everywhere(draw, scale):
    return Case(
        lambda x: np.exp(x) - 1,
        (draw.normal(5000, scale=scale),),
        {"fast exp": kernel(lambda x: fast_exp(x) - 1), "expm1": kernel(np.expm1)},
        {"scaled": kernel(lambda x: x * 1.2)},
    )


@CASES.add()
def table_built_inside(draw):
    def rotate(x, start=0):
        rates = (10000 ** -np.linspace(0, 1, 32)).astype(x.dtype)
        angles = np.arange(start, start + len(x), dtype=x.dtype)[:, None] * rates
        return x[:, :32] * np.cos(angles) - x[:, 32:] * np.sin(angles)

    wrong = {"one position late": kernel(partial(rotate, start=1))}
    return Case(rotate, (draw.normal(512, 64),), {"float32 angles": kernel(rotate)}, wrong)


@CASES.add()
def winograd_convolution(draw):
    points = np.array([0, 1, -1, 2, -2.0])
    into_filter = np.vstack([points[:, None] ** np.arange(3), [0, 0, 1]])
    out_of = np.vstack([points[:, None] ** np.arange(4), [0, 0, 0, 1]]).T
    into_tile = np.linalg.inv(np.vstack([points[:, None] ** np.arange(6), np.arange(6) == 5])).T

    def direct(x, w):
        windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
        return np.einsum("nchwij,kcij->nkhw", windows, w, optimize=True)

    def winograd(x, w):
        g, b, a = (matrix.astype(f32) for matrix in (into_filter, into_tile, out_of))
        return a @ ((b @ x @ b.T)[:, None] * (g @ w @ g.T)).sum(2) @ a.T

    return Case(
        direct,
        (draw.normal(24, 32, 6, 6), draw.normal(16, 32, 3, 3)),
        {"four by four tiles": kernel(winograd)},
        {"tf32": kernel(lambda x, w: direct(tf32(x), tf32(w)))},
    )
