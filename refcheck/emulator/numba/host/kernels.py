"""What `@cuda.jit` functions do while a session is hosting."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from refcheck.emulator.current import hosting_session
from refcheck.emulator.engine import limits
from refcheck.emulator.numba import internals
from refcheck.emulator.numba.compiler import front_end
from refcheck.emulator.numba.host.api import MappedArray, to_device, warn_if_scattered
from refcheck.emulator.numba.host.devices import Stream
from refcheck.emulator.numba.internals import Dispatcher, ForAll, LaunchConfiguration, cuda
from refcheck.emulator.patching import Patch
from refcheck.errors import UnsupportedError
from refcheck.gpu.numba_target import launch_of


class Overload:
    """Stands in for a compiled function in its `overloads`, until hosting ends."""

    def __init__(self, signature: Any) -> None:
        self.signature = signature

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnsupportedError(
            f"Under the emulator no code is made for a GPU, so it has no {name}."
        )

    def max_cooperative_grid_blocks(self, blockdim: Any, dynsmemsize: int = 0) -> int:
        return limits.resident_blocks(math.prod(np.atleast_1d(blockdim).tolist()), dynsmemsize)


_stand_ins: list[tuple[Any, tuple[Any, ...]]] = []


def remove_stand_ins() -> None:
    while _stand_ins:
        dispatcher, arguments = _stand_ins.pop()
        dispatcher.overloads.pop(arguments, None)


def _compile(dispatcher: Any, signature: Any) -> Any:
    """The real work waits for the first launch, where a failure becomes a finding."""
    arguments, result = internals.normalize_signature(signature)
    arguments = tuple(arguments)
    if arguments not in dispatcher.overloads:
        dispatcher.overloads[arguments] = Overload((result or internals.VOID)(*arguments))
        _stand_ins.append((dispatcher, arguments))
    return dispatcher.overloads[arguments]


def lazy_jit(jit: Callable[..., Any]) -> Callable[..., Any]:
    """`cuda.jit`, except that a signature is only noted."""

    def replacement(func_or_sig: Any = None, *arguments: Any, **options: Any) -> Any:
        signatures = func_or_sig if isinstance(func_or_sig, list) else [func_or_sig]
        if internals.is_compiling() or not internals.is_signature(signatures[0]):
            return jit(func_or_sig, *arguments, **options)

        def decorate(function: Any) -> Any:
            dispatcher = jit(function, *arguments, **options)
            is_device = dispatcher.targetoptions.get("device")
            for signature in signatures:
                kinds, result = internals.normalize_signature(signature)
                if result and result != internals.VOID and not is_device:
                    raise TypeError("CUDA kernel must have void return type.")
                internals.declare_signature(dispatcher, kinds, result)
                if is_device:
                    result = result or front_end.result_type(dispatcher, kinds)
                _compile(dispatcher, (result or internals.VOID)(*kinds))
            return dispatcher

        return decorate

    return replacement


def _copy_for(argument: Any, others: tuple[Any, ...], stream: Any) -> Any:
    """A NumPy array goes to the device and back. Where that can make no difference, it stays."""
    if type(argument) in (cuda.In, cuda.Out) and type(argument.value) is np.ndarray:
        return to_device(argument.value, stream, copy=isinstance(argument, cuda.In))
    if type(argument) is np.ndarray:
        hosts = [other for other in others if type(other) is np.ndarray]
        if not argument.flags.aligned or any(np.may_share_memory(argument, a) for a in hosts):
            return to_device(argument, stream)
    return argument


def _launch(configured: Any, *arguments: Any) -> None:
    launch = launch_of(configured)
    assert launch is not None
    if isinstance(configured, ForAll) and configured.ntasks == 0:
        return
    for argument in arguments:
        if isinstance(argument, np.ndarray) and not isinstance(argument, MappedArray):
            warn_if_scattered(argument)
    given = configured.stream if isinstance(configured, ForAll) else vars(configured).get("_on")
    session, stream = hosting_session(), given if isinstance(given, Stream) else 0
    passed = [
        _copy_for(each, arguments[:n] + arguments[n + 1 :], stream)
        for n, each in enumerate(arguments)
    ]
    session.launch(replace(launch, stream=int(stream)), tuple(passed))
    for argument, on_device in zip(arguments, passed, strict=True):
        if on_device is not argument and not isinstance(argument, cuda.In):
            host = getattr(argument, "value", argument)
            if host.flags.writeable:
                on_device.copy_to_host(host)
        elif isinstance(argument, np.ndarray) and not isinstance(argument, MappedArray):
            # As its copy back to the host would.
            is_asynchronous = stream and session.order.is_pinned(argument.ctypes.data)
            if not is_asynchronous:
                session.order.synchronize(int(stream))


def _recompile(dispatcher: Any) -> None:
    # Host code that launches no Numba kernel need not load the compiler.
    from refcheck.emulator.numba.compiler.program import forget

    forget(dispatcher)


def dispatcher_patches() -> Iterator[Patch]:
    configure, compile_for_gpu = Dispatcher.configure, Dispatcher.compile

    def configure_on_any_stream(
        self: Any, griddim: Any, blockdim: Any, stream: Any = 0, sharedmem: int = 0
    ) -> Any:
        if not isinstance(stream, Stream):
            return configure(self, griddim, blockdim, stream, sharedmem)
        # Numba takes only a real stream, and keeps each configuration for the next caller.
        configured = copy.copy(configure(self, griddim, blockdim, 0, sharedmem))
        configured._on = stream
        return configured

    def compile_later(self: Any, signature: Any) -> Any:
        return (compile_for_gpu if internals.is_compiling() else _compile)(self, signature)

    yield internals.config, "CUDA_LOW_OCCUPANCY_WARNINGS", 0
    yield LaunchConfiguration, "__call__", _launch
    yield ForAll, "__call__", _launch
    yield Dispatcher, "configure", configure_on_any_stream
    yield Dispatcher, "compile", compile_later
    yield Dispatcher, "recompile", _recompile
    yield Dispatcher, "specialize", lambda self, *arguments: self
