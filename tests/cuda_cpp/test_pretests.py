"""A plain read that only spares an atomic is no race. Any other use of it is."""

import numpy as np
import pytest

import refcheck
from refcheck.emulator import Session

HEAD = """__global__ void k(const int* x, int* y, int* z, int n) {
  int t = blockIdx.x * blockDim.x + threadIdx.x, v = x[t];
"""
FLOAT_MAXIMUM = """float* p = (float*)y; float f = v;
  if (*p >= f) return;
  int old = *y, assumed;
  do { assumed = old; old = atomicCAS(y, assumed, __float_as_int(f)); }
  while (old != assumed && __int_as_float(old) < f);"""


def run(body):
    session, x = Session(), np.arange(1, 513, dtype="i4")
    kernel = refcheck.cuda_module(HEAD + body + "\n}")["k"][2, 64]
    kernel.emulate([x, np.zeros(512, "i4"), np.zeros(512, "i4"), 512], session)
    return session


@pytest.mark.parametrize(
    "body",
    [
        "if (v > *y) atomicMax(y, v);",
        "if (-v >= y[v % 4 + 1]) return;\natomicMin(&y[v % 4 + 1], -v);",
        "for (int i = t; i < n; i += 128) if (x[i] > *y) atomicMax(y, x[i]);",
        "for (int i = 0; i < 4; i++) if (x[t + i] > y[i % 2]) atomicMax(y + i % 2, x[t + i]);",
        "if (!(y[v / 32] & 1 << v % 32)) atomicOr(y + v / 32, 1 << v % 32);",
        "if (!*y) atomicExch(y, 1);",
        "if (!y[v % 8] && !atomicCAS(y + v % 8, 0, v)) z[atomicAdd(y + 9, 1)] = v % 8;",
        "bool won = false; if (v > *y) won = atomicMax(y, v) < v; z[t] = won;",
        "if (v > y[v % 8]) { atomicMax(y + v % 8, v); z[v % 8] = z[9] = 1; }",
        (
            "__shared__ int s[2]; if (t % 64 < 2) s[t % 2] = 0; __syncthreads();"
            "if (v > s[1]) atomicMax(s + 1, v); __syncthreads(); z[t] = s[1];"
        ),
        "float f = v - 9; if (f > *(float*)y) f < 0 ? atomicMin((unsigned*)y, __float_as_uint(f))"
        " : atomicMax(y, __float_as_int(f));",
        "if (v > *y) { int old = *(volatile int*)y, seen; "
        "do old = atomicCAS(y, seen = old, max(old, v)); while (old != seen); }",
    ],
)
def test_a_read_that_only_spares_an_atomic_is_a_warning(body):
    session = run(body)
    assert not session.findings, session.findings
    assert any("stale value" in warning for warning in session.warnings)


@pytest.mark.parametrize(
    "body",
    [
        FLOAT_MAXIMUM,
        "int old; do old = *y; while (atomicCAS(y, old, old + v) != old);",
        "auto p = (unsigned short*)y; unsigned short old = *p, seen;"
        "do old = atomicCAS(p, seen = old, (unsigned short)(old + v)); while (old != seen);",
        "float old = *(float*)y, seen; do { seen = old; old = __int_as_float(atomicCAS("
        "y, __float_as_int(seen), __float_as_int(seen + v))); } while (old != seen);",
        "auto p = (unsigned long long*)y; double old = *(double*)y; while (old < v) old = "
        "__longlong_as_double(atomicCAS(p, __double_as_longlong(old), __double_as_longlong(v)));",
        "int old = *y & 0xffff, seen; do old = atomicCAS(y, seen = old, old + 1); "
        "while (old != seen);",
        "int old = *y; while (old < v) old = atomicCAS(y, old, v); z[t] = old;",
    ],
)
def test_the_first_read_of_a_compare_and_swap_loop_is_no_race(body):
    assert not run(body).findings


@pytest.mark.parametrize(
    "body",
    [
        "int seen = *y; if (v > seen) atomicMax(y, v); z[t] = seen;",
        "if (v > *y) { atomicMax(y, v); z[t] = v; }",
        "if (v > *y) { atomicMax(y, v); z[t] = 1; }",
        "if (v > *y) atomicMax(y, v); else z[t] = 1;",
        "bool won = v > *y; if (won) atomicMax(y, v); z[t] = won;",
        "int w = 0; if (v > *y) { atomicMax(y, v); w = x[t + 1]; } z[t] = w;",
        "if (v <= *y) return; atomicMax(y, v); z[t] = v;",
        "if (v > *y) atomicExch(y, v);",
        "if (*y < 40) atomicAdd(y, 1);",
        "if (v > y[t + 1]) atomicMax(y + t, v);",
        "if (v > *y) atomicMax(y, *y + 1);",
        "if (!t) *y = 0; if (v > *y) atomicMax(y, v);",
        "if (!t) z[0] = *y; __syncwarp(); if (t < 64 && v > *y) atomicMax(y, v);",
        "if (t % 32) return; while (*y || atomicCAS(y, 0, 1)) {} atomicExch(y, 0);",
    ],
)
def test_a_read_that_does_more_is_a_race(body):
    assert ("race", "y") in {(found.kind, found.argument) for found in run(body).findings}
