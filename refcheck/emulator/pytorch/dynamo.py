"""Makes `torch.compile` trace CPU tensors as CUDA ones, and generate Triton kernels for them."""

import contextlib
import importlib.util
from collections.abc import Iterator

import torch
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._functorch import config as autograd_config
from torch._inductor import config

from refcheck.emulator.patching import Patch, patched
from refcheck.emulator.pytorch.activation import forced
from refcheck.emulator.pytorch.tensors import CUDA


def _patches() -> Iterator[Patch]:
    yield TensorVariable, "method_attr_is_cuda", lambda *_: ConstantVariable.create(True)
    yield TensorVariable, "method_attr_device", lambda *_: ConstantVariable.create(CUDA)
    yield torch.utils._triton, "has_triton", lambda: True
    yield forced(config, "cpu_backend", "triton")
    # Inductor's templates for products generate no valid code for CPU tensors.
    yield forced(config, "max_autotune_gemm_backends", "ATEN")
    # What is generated here is of no use to a later process.
    yield forced(config, "fx_graph_cache", False)
    yield forced(autograd_config, "enable_autograd_cache", False)


def take_over(undo: contextlib.ExitStack) -> None:
    if importlib.util.find_spec("triton") is None:
        return
    undo.enter_context(patched(_patches()))
