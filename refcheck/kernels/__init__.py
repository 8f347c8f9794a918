"""What is under test. A new kind of kernel is a subclass of `Kernel`, and a place in `KINDS`."""

from refcheck.gpu import numba_target
from refcheck.kernels.base import Kernel
from refcheck.kernels.callable import CallableKernel, LauncherKernel
from refcheck.kernels.cuda_cpp import CppKernel
from refcheck.kernels.numba import NumbaKernel
from refcheck.kernels.numba_mlir import MlirKernel
from refcheck.kernels.pytorch import TorchKernel
from refcheck.kernels.triton import TritonKernel

# `CallableKernel` takes whatever these leave.
KINDS: tuple[type[Kernel], ...] = (
    CppKernel,
    NumbaKernel,
    MlirKernel,
    TritonKernel,
    LauncherKernel,
    TorchKernel,
)


def adapt(given: object) -> Kernel:
    """The one place that asks what a kernel is. Raises UsageError for what cannot be launched."""
    numba_target.finish_loading()
    return next((kind for kind in KINDS if kind.accepts(given)), CallableKernel)(given)


def needs_gpu(error: BaseException) -> bool:
    """Whether host code failed in a launch, of any kind, that a GPU would have served."""
    return any(kind.needs_gpu(error) for kind in KINDS)
