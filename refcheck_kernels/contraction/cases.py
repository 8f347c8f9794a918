"""The cases of `refcheck run`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import refcheck
from refcheck_kernels.contraction.convolution import THREADS, result_shape
from refcheck_kernels.contraction.kernel import TILE
from refcheck_kernels.contraction.problem import GEMM, Problem
from refcheck_kernels.contraction.type_sets import TYPE_SETS, TypeSet

_MOST_TERMS_ON_EMULATOR = 2**22


def _contraction_inputs(problem: Problem, rng: np.random.Generator) -> tuple[Any, ...]:
    return problem.inputs(problem.operands(int(rng.integers(2**32))))


def _contraction(
    sizes: tuple[int, ...], types: str = "S_S_S", spec: str = GEMM, note: str = "", **details: Any
) -> refcheck.Case:
    problem = Problem(spec, sizes, TypeSet.named(types), **details)
    return refcheck.Case(
        ", ".join(filter(None, [str(problem), note])),
        partial(_contraction_inputs, problem),
        large=problem.terms > _MOST_TERMS_ON_EMULATOR,
    )


def contraction_cases() -> Iterator[refcheck.Case]:
    yield _contraction((1, 1, 1, 1))
    for size in (TILE - 1, TILE, TILE + 1):
        yield _contraction((size, 3, 1, 5))
        yield _contraction((3, size, 1, 5))
        yield _contraction((3, 5, 1, size))
    uneven = (2 * TILE + 1, TILE + 3, 2, 2 * TILE + 5)
    for types in TYPE_SETS:
        yield _contraction(uneven, types)
    primes = {"a": (2, 67, 2503), "b": (3, 113, 2153), "c": (1, 37, 709), "d": (2, 71, 1361)}
    yield _contraction(uneven, note="prime strides", strides=primes)
    yield _contraction(uneven, note="C equal to D", c_equal_d=True)
    yield _contraction(uneven, note="fractions", fills={"a": "TrigSin", "b": "TrigCos"})
    yield _contraction(uneven, note="beta 0 over NaN", fills={"c": "NaN", "beta": "Zero"})
    yield _contraction(uneven, note="alpha 0 over NaN", fills={"a": "NaN", "alpha": "Zero"})
    yield _contraction(uneven, "C_C_C", "Contraction_l_AlikC_BjlkC_Cijk_Dijk")
    yield _contraction((3, 5, 2, 7, 4, 3), spec="Contraction_mn_Aimkn_Bnjmlk_Cijkl_Dijkl")
    # On a GPU these reach the tuned kernel, with 16-byte accesses and without.
    yield _contraction((132, 128, 1, 12), note="fractions", fills={"a": "TrigSin", "b": "TrigCos"})
    yield _contraction((127, 131, 1, 9), note="C equal to D", c_equal_d=True)
    for types in ("S_S_S", "H_H_S", "F8_S_S", "I8_I32_I32", "Z_Z_Z"):
        yield _contraction((1024, 1024, 2, 1024), types)
    yield _contraction((4096, 4096, 1, 4096))


def _convolution_inputs(
    image: tuple[int, ...],
    filters: tuple[int, ...],
    dtype: str,
    window: tuple[Any, Any, Any],
    rng: np.random.Generator,
) -> tuple[Any, ...]:
    x, w = (rng.standard_normal(shape, np.float32).astype(dtype) for shape in (image, filters))
    return x, w, refcheck.out(result_shape(image, filters, *window), dtype), *window


def _convolution(
    image: tuple[int, ...],
    filters: tuple[int, ...],
    dtype: str = "float32",
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
) -> refcheck.Case:
    shapes = " by ".join("x".join(map(str, shape)) for shape in (image, filters))
    return refcheck.Case(
        f"{shapes} {dtype}, stride {stride}, padding {padding}, dilation {dilation}",
        partial(_convolution_inputs, image, filters, dtype, (stride, padding, dilation)),
        large=bool(np.prod(image) * np.prod(filters) // image[1] > _MOST_TERMS_ON_EMULATOR),
    )


def convolution_cases() -> Iterator[refcheck.Case]:
    yield _convolution((1, 1, 1, 1), (1, 1, 1, 1))
    for width in (THREADS - 1, THREADS, THREADS + 1):
        yield _convolution((1, 2, 3, width + 2), (1, 2, 3, 3))
    yield _convolution((2, 3, 11, 13), (5, 3, 3, 2), stride=(2, 3), padding=(1, 2), dilation=(2, 1))
    for dtype in ("float32", "float16", "bfloat16"):
        yield _convolution((2, 3, 7, 9), (4, 3, 3, 3), dtype, padding=1)
    yield _convolution((8, 64, 56, 56), (64, 64, 3, 3), padding=1)
    yield _convolution((8, 3, 224, 224), (64, 3, 7, 7), "float16", stride=2, padding=3)
