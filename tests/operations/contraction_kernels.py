"""Kernels for `refcheck contraction --kernel`, most of them broken on purpose."""

import numpy as np
from numba import cuda

import refcheck
from refcheck_kernels.contraction.kernel import contract


@cuda.jit
def _gemm(a, b, c, d, alpha, beta, depth):
    i, j, k = cuda.grid(3)
    if i < d.shape[0] and j < d.shape[1]:
        total = np.float32(0)
        for m in range(depth):
            total += a[i, m, k] * b[m, j, k]
        d[i, j, k] = alpha * total + beta * c[i, j, k]


def _launch_gemm(a, b, c, d, alpha, beta, depth):
    grid = -(-d.shape[0] // 8), -(-d.shape[1] // 8), d.shape[2]
    _gemm[grid, (8, 8, 1)](a, b, c, d, alpha, beta, depth)


def plain(spec, a, b, c, d, alpha, beta):
    """Right, with float32 sums, but it reads A, B and C even where alpha or beta is 0."""
    _launch_gemm(a, b, c, d, alpha, beta, a.shape[1])


def drops_last_term(spec, a, b, c, d, alpha, beta):
    _launch_gemm(a, b, c, d, alpha, beta, a.shape[1] - 1)


def skips_last_row(spec, a, b, c, d, alpha, beta):
    contract(spec, a[:-1], b, c[:-1], d[:-1], alpha, beta)


def ignores_conjugation(spec, a, b, c, d, alpha, beta):
    contract(spec.replace("C_B", "_B"), a, b, c, d, alpha, beta)


def ignores_beta(spec, a, b, c, d, alpha, beta):
    contract(spec, a, b, c, d, alpha, 0)


def raises(spec, a, b, c, d, alpha, beta):
    raise RuntimeError("no solution for this size")


def takes_too_little(a, b, d):
    contract("ik,kj->ij", a, b, None, d)


configured = _gemm[1, 1]


@cuda.jit
def _write(memory, offset, value):
    memory[offset] = value


@cuda.jit
def _copy(memory, offset, target):
    target[0] = memory[offset]


@cuda.jit
def _write_around(memory):
    # Numba adds the size to a negative index. Offsets 5 and 6 are a gap under the strides 1,7.
    memory[-memory.size - 2] = 1
    for offset in range(5, 7):
        memory[offset] = 1
    for offset in range(3):
        memory[memory.size + offset] = 1


def _then(name, mischief):
    def kernel(spec, a, b, c, d, alpha, beta):
        contract(spec, a, b, c, d, alpha, beta)
        mischief(refcheck.memory_of({"a": a, "b": b, "c": c, "d": d}[name]))

    return kernel


def _spoil_two(memory):
    _write[1, 1](memory, 1, 12345.0)
    _write[1, 1](memory, memory.size - 1, 12345.0)


strays_around_a, strays_around_b, strays_around_c, strays_around_d = (
    _then(name, lambda memory: _write_around[1, 1](memory)) for name in "abcd"
)
writes_in_a_gap = _then("d", lambda memory: _write[1, 1](memory, 5, 1.0))
spoils_a = _then("a", lambda memory: _write[1, 1](memory, 0, 12345.0))
spoils_two_elements = _then("d", _spoil_two)


def fills_gaps_from_the_host(spec, a, b, c, d, alpha, beta):
    """Only the guard's pattern can show these writes, on the emulator too."""
    contract(spec, a, b, c, d, alpha, beta)
    for offset in (5, 6, 12):
        refcheck.memory_of(d)[offset : offset + 1].copy_to_device(np.ones(1, d.dtype))


def reads_past_a(spec, a, b, c, d, alpha, beta):
    memory = refcheck.memory_of(a)
    _copy[1, 1](memory, memory.size, cuda.device_array(1, a.dtype))
    contract(spec, a, b, c, d, alpha, beta)


def sums_in_half(spec, a, b, c, d, alpha, beta):
    """Tensile's H_H_H without high-precision accumulation, worked out on the host."""
    left, right = a.copy_to_host(), b.copy_to_host()
    total = np.zeros(d.shape, np.float16)
    for m in range(left.shape[1]):
        total += left[:, m, None] * right[None, m]
    d.copy_to_device(np.asfortranarray(alpha * total + beta * c.copy_to_host(), d.dtype))
