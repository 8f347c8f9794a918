from collections import namedtuple

import numpy as np
import pytest

import refcheck
from refcheck import UsageError, bits, cuda_module, out
from tests.support import finding, normal

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
enum class Mode : short { first, second };
struct Base { char tag; };
struct Affine : Base { double scale; float shift[2]; };
struct Span { const float* data; int n; };
template <class T> __global__ void number(T v, double* y) { *y = (double)v; }
template <class T> __global__ void pointer(const T* x, int* y) { *y = x != nullptr; }
__global__ void affine(Affine a, double* y) { *y = a.tag + a.scale * a.shift[1]; }
__global__ void each(const Affine* a, double* y) { y[threadIdx.x] = a[threadIdx.x].scale; }
__global__ void last(Span s, float* y) { *y = s.data[s.n - 1]; }
"""
pytestmark = pytest.mark.slow
FIELDS = [("tag", "i1"), ("scale", "f8"), ("shift", "f4", 2)]


def check(name, value, expected, dtype="f8", threads=1, **options):
    kernel, expected = cuda_module(SOURCE)[name][1, threads], np.array(expected, dtype, ndmin=1)
    return refcheck.check(
        kernel, expected, (value, out(threads, dtype)), strategy=refcheck.Exact(), **options
    )


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("int", np.int64(-(2**31)), -(2**31)),
        ("int", 3.0, 3),
        ("size_t", 2**63, 2.0**63),
        ("float", 0.1, np.float32(0.1)),
        ("float", -np.inf, -np.inf),
        ("bool", True, 1),
        ("half", 0.1, np.float16(0.1)),
        ("Mode", 1, 1),
    ],
)
def test_a_number_is_converted_to_its_parameters_type(kind, value, expected, device):
    assert check(f"number<{kind}>", value, expected, device=device)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("int", 2**31),
        ("int", 2.5),
        ("int", np.nan),
        ("int", "3"),
        ("int", normal(1)),
        ("size_t", -1),
        ("float", 1e39),
        pytest.param("float", 10**400, id="huge"),
        ("float", 1j),
        ("bool", 2),
        ("half", 1e5),
    ],
)
def test_a_number_that_does_not_fit_is_refused(kind, value):
    with pytest.raises(UsageError, match=r"the parameter v of number<"):
        check(f"number<{kind}>", value, 0)


@pytest.mark.parametrize(
    ("kind", "dtypes", "others"),
    [
        ("float", ["f4", "c8"], ["f8", "i4", "f2"]),
        ("int", ["i4", "u4"], ["i8", "f4"]),
        ("half", ["f2", "u2"], ["bfloat16", "f4"]),
        ("__nv_bfloat16", ["bfloat16"], ["f2"]),
        ("void", ["f8", "bool"], []),
        ("unsigned char", ["f4", "float8_e5m2"], []),
        ("uint4", ["f2", "f4"], []),
    ],
)
def test_an_arrays_type_must_fit_the_pointers(kind, dtypes, others):
    for dtype in dtypes:
        assert check(f"pointer<{kind}>", np.zeros(8, dtype), 1, "i4")
    for dtype in others:
        with pytest.raises(
            UsageError, match=f"x of pointer.* but the array is {np.dtype(dtype).name}"
        ):
            check(f"pointer<{kind}>", np.zeros(8, dtype), 1, "i4")


def test_bits_and_none_and_a_number_for_a_pointer():
    assert check("pointer<int>", bits(normal(8)), 1, "i4")
    assert check("pointer<int>", None, 0, "i4")
    with pytest.raises(UsageError, match="7 is no array"):
        check("pointer<int>", 7, 1, "i4")


def test_a_wrong_count_shows_the_signature():
    with pytest.raises(UsageError, match=r"last\(Span s, float\* y\) takes 2 arguments, but 1"):
        refcheck.check(cuda_module(SOURCE)["last"][1, 1], lambda: 0, (out(1, "f4"),))


@pytest.mark.parametrize("is_aligned", [False, True])
def test_a_struct_is_a_record(is_aligned, device):
    record = np.array((1, 0.5, (2, 8)), np.dtype(FIELDS, align=is_aligned))
    for value in (record, record[()], (1, 0.5, [2, 8]), {"scale": 0.5, "tag": 1, "shift": (2, 8)}):
        assert check("affine", value, 5, device=device)
    with pytest.raises(UsageError, match="record or tuple of tag, scale, shift"):
        check("affine", (1, 2), 5)


def test_an_array_of_records_must_have_the_structs_layout():
    records = np.zeros(4, np.dtype(FIELDS, align=True))
    records["scale"] = range(4)
    assert check("each", records, range(4), threads=4)
    with pytest.raises(UsageError, match="the parameter a of each"):
        check("each", records.astype(FIELDS), range(4), threads=4)


def test_an_array_inside_a_struct_is_guarded():
    x, span = normal(5), namedtuple("Span", "data n")
    assert check("last", span(x, 5), x[4], "f4")
    report = check("last", span(x, 6), x[4], "f4", device="cpu")
    assert finding(report, "out-of-bounds-read").index == (5,)
