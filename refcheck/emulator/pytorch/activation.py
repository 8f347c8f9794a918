"""The parts of PyTorch's CUDA interface that take no tensor, which a mode cannot answer."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from refcheck.emulator.patching import Patch, patched
from refcheck.emulator.pytorch import cuda
from refcheck.emulator.pytorch.tensors import CPU, OPERATORS, is_cuda, is_for_user, standing_in
from refcheck.emulator.streams import current_stream

_restore = torch.serialization.default_restore_location


def forced(config: Any, name: str, value: object) -> Patch:
    """A setting of the compiler, for all threads. `config.patch` holds only in its own."""
    return config._config[name], "env_value_force", value


def _for_user(owner: Any, name: str, replacement: Callable[..., Any]) -> Patch:
    real = getattr(owner, name)

    @functools.wraps(real)
    def chosen(*args: Any, **kwargs: Any) -> Any:
        return (replacement if is_for_user(sys._getframe(1)) else real)(*args, **kwargs)

    return owner, name, chosen


def _class_for_user(owner: Any, name: str, make: Callable[..., Any]) -> Patch:
    """It stays a class, for annotations, subclasses and `isinstance`."""
    real = getattr(owner, name)

    class Choosing(type(real)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **kwargs)
            return (make if is_for_user(sys._getframe(1)) else real)(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            if cls is not stand_in:
                return bool(super().__instancecheck__(value))
            return isinstance(value, real) or type(value) is make

    stand_in = Choosing(name, (real,), {"__module__": real.__module__})
    return owner, name, stand_in


def _autocast_patches() -> Iterator[Patch]:
    """The CPU's autocast does the work. CUDA's flags follow it, for the code that asks them."""
    autocast = torch.amp.autocast
    create, enter = autocast.__init__, autocast.__enter__
    leave = autocast.__exit__

    def created(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        self.is_for_cuda = is_cuda(device_type)
        if self.is_for_cuda:
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        create(self, device_type, dtype, *args, **kwargs)

    def set_flags(is_enabled: bool, dtype: Any) -> None:
        torch.set_autocast_enabled("cuda", is_enabled)
        torch.set_autocast_dtype("cuda", dtype)

    def entered(self: Any) -> Any:
        if getattr(self, "is_for_cuda", False):
            self.cuda_flags = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
            set_flags(self._enabled, self.fast_dtype)
        return enter(self)

    def left(self: Any, *error: Any) -> Any:
        if getattr(self, "is_for_cuda", False):
            set_flags(*self.cuda_flags)
        return leave(self, *error)

    yield autocast, "__init__", created
    yield autocast, "__enter__", entered
    yield autocast, "__exit__", left


def _empty_strided(shape: Any, strides: Any, dtype: Any) -> Any:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def _restored(storage: Any, location: str) -> Any:
    """For `torch.load`."""
    if not is_cuda(location):
        return _restore(storage, location)
    return torch.empty(0, dtype=torch.uint8, device=CPU).set_(storage).cuda().untyped_storage()


def _patches() -> Iterator[Patch]:
    for name, function in cuda.FUNCTIONS.items():
        yield _for_user(torch.cuda, name, function)
    for name, function in cuda.ACCELERATOR.items():
        yield _for_user(torch.accelerator, name, function)
    yield from cuda.other_patches()
    for name, make in cuda.CLASSES.items():
        yield _class_for_user(torch.cuda, name, make)
    generator = torch.Generator
    yield _class_for_user(torch, "Generator", lambda device=CPU: generator(CPU))
    # What the code that `torch.compile` generates for a GPU imports.
    yield torch._C, "_cuda_getCurrentRawStream", lambda device: current_stream()
    yield torch._C._dynamo.guards, "_empty_strided_cuda", _empty_strided
    yield from _autocast_patches()
    yield torch.serialization, "default_restore_location", _restored
    # Where user's code runs with no mode on.
    entries = (threading.Thread, "_bootstrap_inner"), (torch.autograd, "_engine_run_backward")
    for owner, name in entries:
        yield owner, name, standing_in()(getattr(owner, name))


def take_over(undo: contextlib.ExitStack) -> None:
    undo.enter_context(patched(_patches()))
    undo.callback(OPERATORS.close)
