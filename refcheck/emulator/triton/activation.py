"""Turns Triton over to the emulator. What it then compiles or chooses is kept from real use."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from triton._C.libtriton import nvidia
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import code_generator
from triton.compiler.compiler import CompiledKernel
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from refcheck.emulator.current import is_hosting
from refcheck.emulator.engine import limits
from refcheck.emulator.patching import Patch, patched
from refcheck.emulator.streams import current_stream
from refcheck.emulator.triton import interpreted, launching
from refcheck.emulator.triton.autotuning import emulated_run
from refcheck.errors import UnsupportedError

# In Gluon's IR, and in PTX.
_TCGEN05 = re.compile(r"\bttng\.(?:tc_gen5|tmem)_|\btcgen05\.[a-z]+[.:_]")


class _Utilities:
    def get_device_properties(self, device: int) -> dict[str, int]:
        return {
            "max_shared_mem": limits.MAX_SHARED_BYTES,
            "max_num_regs": 2**16,
            "multiprocessor_count": limits.MULTIPROCESSORS,
            "warpSize": 32,
            "sm_clock_rate": 1_980_000,
            "mem_clock_rate": 2_619_000,
            "mem_bus_width": 5120,
        }

    def set_printf_fifo_size(self, size: int) -> None:
        pass


class _Driver:
    """One H100."""

    utils = _Utilities()

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", 90, 32)

    def get_device_capability(self, device: int = 0) -> tuple[int, int]:
        return 9, 0

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, device: int) -> None:
        pass

    def get_current_stream(self, device: int = 0) -> int:
        return current_stream()

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        import torch

        return torch.cuda

    def get_benchmarker(self) -> Callable[..., Any]:
        from triton.testing import do_bench

        return do_bench

    def get_empty_cache_for_benchmark(self) -> None:
        pass

    def clear_cache(self, cache: None) -> None:
        pass


class _CublasLt:
    """Triton's binding, against which its tutorials and tests compare. `b` is transposed."""

    def __init__(self, workspace: Any) -> None:
        pass

    def matmul(self, a: Any, b: Any, c: Any) -> None:
        c.copy_(a.float() @ b.float().T)

    def gemm(self, a: Any, b: Any, c: Any, d: Any, alpha: float, beta: float) -> None:
        d.copy_(alpha * a.float() @ b.float().T + (beta * c.float() if beta else 0))


def _own_caches(function: Any) -> Any:
    return vars(function).setdefault("_emulator_caches", defaultdict(function.create_binder))


def _set_real_caches(function: Any, caches: Any) -> None:
    vars(function)["device_caches"] = caches


def _launch(kernel: Any, *args: Any) -> None:
    """A caller may keep this past the block."""
    if is_hosting():
        launching.launch(kernel, *args)
    else:
        run = kernel.run
        run(*args[:4], kernel.function, *args[5:])


def _launcher(kernel: Any) -> Callable[..., None]:
    launching.load(kernel)
    return partial(_launch, kernel)


def _refuse_tcgen05(code: object, options: Any) -> None:
    """For an H100 the compiler would fail, and blame a kernel that may be right."""
    if options.arch == "sm90" and _TCGEN05.search(str(code)):
        raise UnsupportedError("the emulator is an H100, and does not run Blackwell's tcgen05")


def _compiler_patches() -> Iterator[Patch]:
    generate, assemble = code_generator.ast_to_ttir, CUDABackend.make_cubin

    def generated(*args: Any, **kwargs: Any) -> Any:
        try:
            return generate(*args, **kwargs)
        finally:
            # Only Gluon passes its module in.
            if "module" in kwargs:
                _refuse_tcgen05(kwargs["module"], kwargs["options"])

    def assembled(backend: Any, ptx: str, metadata: Any, options: Any, *rest: Any) -> Any:
        _refuse_tcgen05(ptx, options)
        return assemble(backend, ptx, metadata, options, *rest)

    yield code_generator, "ast_to_ttir", generated
    yield CUDABackend, "make_cubin", assembled


def _patches() -> Iterator[Patch]:
    yield driver, "_active", _Driver()
    yield nvidia.cublas, "CublasLt", _CublasLt
    yield JITFunction, "device_caches", property(_own_caches, _set_real_caches)
    yield CompiledKernel, "_init_handles", launching.load
    yield CompiledKernel, "run", property(_launcher)
    yield Autotuner, "run", emulated_run(Autotuner.run)
    yield from _compiler_patches()


def take_over(undo: contextlib.ExitStack) -> None:
    undo.enter_context(patched(_patches()))
    interpreted.take_over(undo)
