"""Runs the Triton kernels that `torch.compile` generates, or that were copied from its output."""

import contextlib
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from torch._inductor import config
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties

from refcheck.emulator.engine import limits
from refcheck.emulator.patching import Patch, patched
from refcheck.emulator.pytorch.activation import forced
from refcheck.emulator.triton.autotuning import run_tuned, sizes_of

_H100 = DeviceProperties(
    "cuda",
    0,
    limits.MULTIPROCESSORS,
    cc=90,
    major=9,
    regs_per_multiprocessor=2**16,
    max_threads_per_multi_processor=limits.THREADS_PER_MULTIPROCESSOR,
    warp_size=32,
)
_NO_DEVICE = SimpleNamespace(
    **dict.fromkeys(
        ("current_device", "exchange_device", "maybe_exchange_device", "synchronize"), lambda *_: 0
    )
)
# Compile in this process, launch through Triton, and keep no choice on disk.
_SETTINGS = {
    "compile_threads": 1,
    "use_static_cuda_launcher": False,
    "autotune_local_cache": False,
}


class _Autotuner:
    """Inductor times a kernel on copies of what it changes, so tuning leaves no trace."""

    key: object = None
    unfit: tuple[type[Exception], ...] = ()

    def __init__(self, tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._launchers = {id(launcher.config): launcher for launcher in tuner.launchers}
        self._args, self._kwargs = args, kwargs
        self.name: str = tuner.fn.__name__
        self.configs: Sequence[Any] = [launcher.config for launcher in tuner.launchers]
        self.sizes: object = tuner, sizes_of(args)

    def benchmark(self, config: Any) -> None:
        self._launchers[id(config)](*self._args, **self._kwargs)

    def launch(self, config: Any, *, is_tuned_now: bool) -> None:
        self.benchmark(config)


def _run(
    tuner: Any, /, *args: Any, stream: Any, benchmark_run: bool = False, **kwargs: Any
) -> None:
    if not tuner.launchers:
        tuner.precompile()
    kwargs["stream"] = stream or 0
    if len(tuner.launchers) == 1:
        tuner.launchers[0](*args, **kwargs)
    else:
        run_tuned(_Autotuner(tuner, args, kwargs))


def _patches() -> Iterator[Patch]:
    yield DeviceProperties, "create", staticmethod(lambda device: _H100)
    yield triton_heuristics.CachingAutotuner, "run", _run
    yield triton_heuristics.CachingAutotuner, "get_device_interface", lambda tuner: _NO_DEVICE
    for name in ("set_driver_to_cpu", "set_driver_to_gpu"):
        yield triton_helpers, name, lambda: None
    for name, value in _SETTINGS.items():
        yield forced(config, name, value)


def take_over(undo: contextlib.ExitStack) -> None:
    undo.enter_context(patched(_patches()))
