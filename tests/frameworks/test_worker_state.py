"""A worker computes what its caller would."""

import contextlib
import shutil

import numpy as np
import pytest

from refcheck import Exact, check, out, validate
from tests.support import run_script

torch = pytest.importorskip("torch")
X = torch.arange(4.0)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("setting", "is_set"),
    [
        (lambda: default_dtype(torch.float64), lambda: torch.eye(1).dtype == torch.float64),
        (
            lambda: torch.autocast("cpu", torch.float16),
            lambda: (torch.eye(2) @ torch.eye(2)).dtype == torch.float16,
        ),
        (torch.no_grad, lambda: not torch.is_grad_enabled()),
        (torch.inference_mode, lambda: torch.is_inference_mode_enabled()),
        (
            lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
            lambda: not torch.backends.cuda.flash_sdp_enabled(),
        ),
    ],
    ids=["default type", "autocast", "no_grad", "inference_mode", "attention backend"],
)
def test_pytorch_s_modes(setting, is_set):
    with setting():
        assert check(is_set, True, (), isolate=True)
    assert check(is_set, False, (), isolate=True)


@pytest.mark.slow
def test_pytorch_s_precision_switches_old_and_new():
    # In a process of its own, since the two sets cannot be untangled once they are mixed.
    run_script("""
        import torch, refcheck
        from torch import backends

        def switches():
            matmul, cudnn, mkldnn = backends.cuda.matmul, backends.cudnn, backends.mkldnn
            holders = backends, matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv
            found = [holder.fp32_precision for holder in holders]
            found += [matmul.allow_fp16_accumulation, matmul.allow_bf16_reduced_precision_reduction]
            for old in (lambda: matmul.allow_tf32, torch.get_float32_matmul_precision):
                try:
                    found.append(old())
                except RuntimeError:
                    found.append("mixed")
            return list(repr(found).encode())

        for setting in (
            "backends.cuda.matmul.allow_tf32 = True",
            "backends.cudnn.allow_tf32 = False",
            "torch.set_float32_matmul_precision('medium')",
            "torch.set_float32_matmul_precision('highest')",
            "backends.cuda.matmul.allow_fp16_accumulation = True",
            "backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False",
            "backends.cuda.matmul.fp32_precision = 'tf32'",
            "backends.fp32_precision = 'tf32'",
            "backends.cudnn.conv.fp32_precision = 'ieee'",
        ):
            exec(setting)
            report = refcheck.check(switches, switches(), (), isolate=True)
            assert report, (setting, bytes(switches()), report)
    """)


def test_auto_hears_of_the_worker_s_autocast():
    a = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", torch.bfloat16):
        assert validate(lambda a: (a @ a).float(), lambda a: a @ a, (a,), isolate=True)


def test_a_kernel_may_name_pytorch_s_special_modules():
    backends, aten = torch.backends, torch.ops.aten

    def kernel(x):
        backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        return aten.neg(x)

    assert validate(kernel, torch.neg, (X,), isolate=True)


def test_jax_s_configuration():
    jax = pytest.importorskip("jax")

    def is_set():
        wide = jax.numpy.ones(1).dtype == np.float64
        return [wide, jax.config.jax_default_matmul_precision == "highest"]

    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        assert check(is_set, [True, True], (), isolate=True)
    assert check(is_set, [False, False], (), isolate=True)


NEGATE = """
#include <pybind11/pybind11.h>
void negate(uintptr_t x, uintptr_t y, int n) {
    for (int i = 0; i < n; i++) ((float *)y)[i] = -((float *)x)[i];
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("negate", &negate); }
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ninja"), reason="needs ninja")
def test_an_extension_that_was_built_at_run_time(tmp_path):
    from torch.utils.cpp_extension import load_inline

    options = {"no_implicit_headers": True, "extra_cflags": ["-O0"], "build_directory": tmp_path}
    extension = load_inline("negating", NEGATE, **options)
    negate = extension.negate
    for kernel in (
        lambda x, y: extension.negate(x.data_ptr(), y.data_ptr(), len(x)),
        lambda x, y: negate(x.data_ptr(), y.data_ptr(), len(x)),
    ):
        assert validate(kernel, torch.neg, (X, out(4, "f4")), strategy=Exact(), timeout=30)
