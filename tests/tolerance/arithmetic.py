"""Seeded inputs, and the arithmetic of a GPU spelled out in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

f64, f32, f16, bf16 = np.float64, np.float32, np.float16, ml_dtypes.bfloat16
f8 = ml_dtypes.float8_e4m3fn


@dataclass(frozen=True)
class Case:
    """A reference and its inputs, with kernels that must pass and kernels that must fail."""

    reference: Callable
    inputs: tuple
    right: dict[str, Callable]
    wrong: dict[str, Callable]


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def normal(self, *shape, dtype=f32, scale=1.0, mean=0.0):
        return self.rng.normal(mean, scale, shape).astype(dtype)

    def uniform(self, *shape, dtype=f32, low=0.0, high=1.0):
        return self.rng.uniform(low, high, shape).astype(dtype)

    def integers(self, *shape, low=0, high, dtype=np.int32):
        return self.rng.integers(low, high, shape).astype(dtype)


class Catalogue(dict):
    """Builders of cases by name. Each takes a `Draw`."""

    def add(self, *variants):
        """Register a builder, once for each tuple of further arguments."""

        def register(build):
            for variant in variants or [()]:
                extra = variant if isinstance(variant, tuple) else (variant,)
                words = [getattr(value, "__name__", str(value)) for value in extra]
                self["-".join([build.__name__, *words])] = lambda draw, x=extra: build(draw, *x)
            return build

        return register


def kernel(formula, store=None):
    """The usual kernel: it loads as float32, computes, and rounds once as it stores."""

    def run(*inputs):
        with np.errstate(all="ignore"):
            result = formula(*map(_loaded, inputs))
            return np.asarray(result).astype(store or inputs[0].dtype)

    return run


def _loaded(value):
    is_real = isinstance(value, np.ndarray) and "float" in value.dtype.name
    return value.astype(f32) if is_real else value


def through(dtype, x):
    """`x` rounded to `dtype` and loaded again."""
    return np.asarray(x).astype(dtype).astype(f32)


def tf32(x, truncate=False):
    bits = np.ascontiguousarray(x).view(np.uint32) + (0 if truncate else 1 << 12)
    return (bits >> 13 << 13).view(f32)


def fast_exp(x):
    """`__expf` multiplies by log2(e) in float32 first."""
    return np.exp2(x * f32(np.log2(np.e)))


def serial_sum(x, axis=-1):
    """One term after another, like a single thread or a queue of atomics."""
    return np.take(np.cumsum(x, axis, dtype=x.dtype), -1, axis)


def stepped_matmul(a, b, step=1, accumulator=None):
    total = np.zeros((len(a), b.shape[1]), a.dtype)
    for k in range(0, len(b), step):
        total = total + a[:, k : k + step] @ b[k : k + step]
        total = through(accumulator, total) if accumulator else total
    return total


def truncating_matmul(a, b, step=16):
    """A tensor core: each block's products are cut to 25 bits of the largest, the sum to 24."""
    total = np.zeros((len(a), b.shape[1]))
    for k in range(0, len(b), step):
        products = a.T[k : k + step, :, None].astype(f64) * b[k : k + step, None, :]
        terms = np.concatenate([total[None], products])
        total = _cut(terms, abs(terms).max(0), 26).sum(0)
        total = _cut(total, total, 24)
    return total.astype(f32)


def _cut(values, largest, bits):
    unit = np.ldexp(1.0, np.frexp(largest)[1] - bits)
    return np.trunc(values / unit) * unit


def with_last_scaled(formula, factor):
    def run(*inputs):
        result = formula(*inputs)
        result.flat[-1] *= factor
        return result

    return run
