"""Numba copies NumPy arrays to the GPU and back, but a tuned kernel needs their addresses first."""

import contextlib

import numpy as np
import pytest

import refcheck
from refcheck import references
from refcheck_kernels.attention import local_attention
from refcheck_kernels.contraction import contract
from refcheck_kernels.hgemm.kernel import hgemm
from tests.support import normal


@pytest.fixture(autouse=True)
def on_a_gpu_or_the_emulator(device):
    with refcheck.simulate() if device == "cpu" else contextlib.nullcontext():
        yield


pytestmark = pytest.mark.filterwarnings("ignore:.*Host array used in CUDA kernel")


def test_attention():
    qkv, out = normal(1, 5, 3, 2, 8), np.zeros((1, 5, 2, 8), np.float32)
    local_attention(qkv, out, 3)
    refcheck.assert_close(out, references.local_attention(qkv, 3))


def test_hgemm():
    a, c = np.rint(4 * normal(8, 8)).astype(np.float16), np.zeros((8, 8), np.float16)
    hgemm(a, a.copy().T, c)
    refcheck.assert_close(c, references.gemm(a, a.T))


def test_contraction():
    a, b, d = normal(128, 4), normal(4, 128), np.zeros((128, 128), np.float32)
    contract("ik,kj->ij", a, b, np.ones_like(d), d, 1, 2)
    refcheck.assert_close(d, references.gemm(a, b) + 2)
