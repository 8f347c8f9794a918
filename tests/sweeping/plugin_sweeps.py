"""A sweep for each bundled plugin: small sizes for the emulator, larger ones for a GPU.

Tuned kernels need aligned rows, so the builds can round sizes up to reach them.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

import refcheck
from refcheck.plugins import load_registry
from refcheck_kernels.beam_search import stages
from refcheck_kernels.beam_search.model import random_scores
from refcheck_kernels.contraction.convolution import result_shape
from refcheck_kernels.contraction.problem import GEMM, Problem
from refcheck_kernels.contraction.type_sets import TypeSet
from refcheck_kernels.storage import VALUE_TYPES

_registry = cache(load_registry)


def _case(name, inputs, **options):
    plugin = _registry().plugins[name]
    return plugin.kernel, plugin.reference, inputs, options


def _rounded_up(size, multiple):
    return -(-size // multiple) * multiple


def attention(rng, batch, length, heads, head_size, window):
    qkv = rng.standard_normal((batch, length, 3, heads, head_size), np.float32)
    result = refcheck.out((batch, length, heads, head_size), "float32")
    return _case("attention", (qkv, result, window))


def beam_init(rng, batch, beams):
    inputs = stages.init_inputs(batch, beams, stages.START_ID)
    return _case("beam-init", inputs, strategy=stages.INIT.rule(original=False))


def _finished(rng, rows):
    return rng.random(rows) < 0.3


def beam_update_logits(rng, rows, words):
    logits, bias = random_scores(rows, words, rng), rng.standard_normal(words, np.float32)
    end_id = int(rng.integers(words))
    inputs = stages.update_logits_inputs(logits, bias, _finished(rng, rows), end_id)
    return _case("beam-update-logits", inputs)


def beam_broadcast(rng, rows, words):
    sums = -20 * rng.random(rows, np.float32)
    return _case("beam-broadcast", stages.broadcast_inputs(random_scores(rows, words, rng), sums))


def beam_top_k(rng, batch, beams, words, tied):
    scores = random_scores(batch * beams, words, rng)
    scores = np.rint(scores) if tied else scores
    inputs = stages.top_k_inputs(scores, beams)
    return _case("beam-top-k", inputs, strategy=stages.top_k_rule(scores, beams))


def beam_update(rng, batch, beams, words):
    rows = batch * beams
    parents = np.arange(rows) // beams * beams + rng.integers(beams, size=rows)
    ids = (parents * words + rng.integers(words, size=rows)).astype(np.int32)
    lengths = rng.integers(100, size=rows, dtype=np.int32)
    state = ids, _finished(rng, rows), lengths
    inputs = stages.update_inputs(random_scores(rows, words, rng), *state, beams, words // 2)
    return _case("beam-update", inputs, strategy=refcheck.Exact())


def contraction(rng, m, n, batch, k, types, multiple):
    m, n, k = (_rounded_up(size, multiple) for size in (m, n, k))
    problem = Problem(GEMM, (m, n, batch, k), TypeSet.named(types))
    return _case("contraction", problem.inputs(problem.operands(int(rng.integers(2**32)))))


def convolution(rng, channels, filters, height, width, window, dtype):
    tall, broad, *steps = window
    shapes = (2, channels, height, width), (filters, channels, tall, broad)
    try:
        shape = result_shape(*shapes, *steps)
    except refcheck.UsageError:
        return None
    x, w = (rng.standard_normal(each, np.float32).astype(dtype) for each in shapes)
    return _case("convolution", (x, w, refcheck.out(shape, dtype), *steps))


def hgemm(rng, m, n, k, multiple):
    def rows(count):
        values = 2 * rng.random((count, _rounded_up(k, multiple)), np.float32) - 1
        return values.astype(np.float16)[:, :k]

    result = refcheck.out((m, n), "float16", strides=(_rounded_up(n, multiple), 1))
    return _case("hgemm", (rows(m), rows(n).T, result))


def reduce(rng, outer, length, inner, dtype, op):
    x = rng.random((outer, length, inner), np.float32)
    # Factors around 1 keep a long product away from zero, where any kernel would pass.
    x = 2 ** ((x - 0.5) / 4) if op == "prod" else x
    result = refcheck.out((outer, inner), dtype)
    return _case("reduce", (x.astype(VALUE_TYPES[dtype]), result, 1, op, False))


class Sweep(NamedTuple):
    build: Callable
    sizes: dict
    # In place of those, on a GPU.
    larger: dict


# A filter's height and width, and the stride, padding and dilation.
_WINDOWS = [(1, 1, 1, 0, 1), (3, 3, 1, 1, 1), (3, 2, (2, 3), (1, 2), (2, 1)), (5, 5, 2, 0, 1)]

SWEEPS = {
    "attention": Sweep(
        attention,
        {
            "batch": [1, 2],
            "length": (1, 70),
            "heads": [1, 2],
            "head_size": [1, 5, 8, 33],
            "window": (0, 70),
        },
        {"length": (1, 200), "head_size": [1, 5, 8, 33, 60, 64], "window": (0, 140)},
    ),
    "beam-init": Sweep(beam_init, {"batch": (1, 9), "beams": (1, 300)}, {"batch": (1, 130)}),
    "beam-update-logits": Sweep(
        beam_update_logits, {"rows": (1, 5), "words": (1, 1100)}, {"words": (1, 16500)}
    ),
    "beam-broadcast": Sweep(
        beam_broadcast, {"rows": (1, 5), "words": (1, 1100)}, {"rows": (1, 9), "words": (1, 33000)}
    ),
    "beam-top-k": Sweep(
        beam_top_k,
        {"batch": (1, 3), "beams": (1, 5), "words": (1, 1100), "tied": [False, True]},
        {"beams": (1, 9), "words": (1, 33000)},
    ),
    "beam-update": Sweep(
        beam_update, {"batch": (1, 3), "beams": (1, 300), "words": (1, 40)}, {"beams": (1, 1100)}
    ),
    "contraction": Sweep(
        contraction,
        {
            "m": (1, 40),
            "n": (1, 40),
            "batch": [1, 2],
            "k": (1, 70),
            "types": ["S_S_S", "H_H_S"],
            "multiple": [1, 4],
        },
        {"m": (1, 270), "n": (1, 270), "k": (1, 140)},
    ),
    "convolution": Sweep(
        convolution,
        {
            "channels": (1, 4),
            "filters": (1, 4),
            "height": (1, 9),
            "width": (1, 40),
            "window": _WINDOWS,
            "dtype": ["float32", "float16"],
        },
        {"height": (1, 20), "width": (1, 140)},
    ),
    "hgemm": Sweep(
        hgemm,
        {"m": (1, 70), "n": (1, 70), "k": (1, 70), "multiple": [1, 8]},
        {"m": (1, 300), "n": (1, 300), "k": (1, 270)},
    ),
    "reduce": Sweep(
        reduce,
        {
            "outer": (1, 3),
            "length": (1, 140),
            "inner": (1, 70),
            "dtype": ["float32", "bfloat16"],
            "op": ["sum", "prod"],
        },
        # Each operation doubles the tuned kernels that must be compiled.
        {"length": (1, 270), "inner": (1, 530), "op": ["sum"]},
    ),
}
