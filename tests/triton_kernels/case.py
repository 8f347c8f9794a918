"""A right kernel with its launcher, and the edits that each make it wrong."""

import functools
import runpy
import tempfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

import refcheck
from tests.cuda_cpp.case import Fault

# On one line, which the line end that starts each source ends.
IMPORTS = "import torch, triton, triton.language as tl"
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def defined_by(source):
    """Triton reads a kernel's source from its file."""
    path = Path(_FOLDER.name, f"kernels_{zlib.crc32(source.encode())}.py")
    path.write_text(IMPORTS + source)
    return runpy.run_path(str(path), run_name="kernels")


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def in_triton_3_6(fault):
    """For a barrier or a fence that later compilers add themselves."""
    return [fault] * triton.__version__.startswith("3.6.")


class Case(NamedTuple):
    # The launcher's, then any words that tell the case from others of its source.
    name: str
    inputs: tuple[Any, ...]
    reference: Any
    source: str
    faults: tuple[Fault, ...] = ()

    def check(self, source=None, device="cpu", **options):
        launcher = defined_by(source or self.source)[self.name.split()[0]]
        inputs = tuple(x.to(device) if torch.is_tensor(x) else x for x in self.inputs)
        return refcheck.check(launcher, self.reference, inputs, device=device, **options)
