"""Launches a compiled kernel on a GPU."""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from refcheck.arrays.transfer import clone, copy_span
from refcheck.arrays.view import View
from refcheck.cpp.building import Compiled
from refcheck.cpp.signature import Packed
from refcheck.emulator.engine.limits import LaunchError, check_shape
from refcheck.emulator.engine.worker import LaunchShape
from refcheck.findings import Finding, FindingError
from refcheck.gpu import driver
from refcheck.gpu.driver import PrimaryContext, api, checked

# The modules of one source share their variables: those of the last one launched are current.
_last_launched: "weakref.WeakKeyDictionary[Any, _Loaded]" = weakref.WeakKeyDictionary()
_loaded: "weakref.WeakKeyDictionary[Compiled, dict[int, _Loaded]]" = weakref.WeakKeyDictionary()


class _Loaded:
    """A kernel in one context, which is current."""

    def __init__(self, compiled: Compiled, context: PrimaryContext) -> None:
        self.context = context
        module = checked(api().cuModuleLoadData(compiled.machine_code))
        weakref.finalize(self, context.release, api().cuModuleUnload, module).atexit = False
        self.function = checked(api().cuModuleGetFunction(module, compiled.symbol.encode()))
        self.most_dynamic_bytes = 0
        self.variables: dict[str, View] = {}
        for variable in compiled.module.syntax.variables:
            if variable.space == "global" and variable.size and not variable.name.startswith("$"):
                status, address, size = api().cuModuleGetGlobal(module, variable.name.encode())
                if not status:
                    view = View(int(address), (size,), (1,), np.dtype("u1"), context.ordinal, None)
                    self.variables[variable.name] = view
        self.initial = {name: clone(view, None) for name, view in self.variables.items()}

    def take_over(self, values: dict[str, View]) -> None:
        for name, view in self.variables.items():
            value = values.get(name, self.initial[name])
            copy_span(view, value if value.shape == view.shape else self.initial[name])


def reset_variables() -> None:
    """The next launch of each module finds its `__device__` variables as they were at first."""
    _last_launched.clear()


def has_launched() -> bool:
    """Since the last reset."""
    return bool(_last_launched)


def _copies(packed: Packed, device: int) -> Iterator[tuple[View, View]]:
    """For host arrays: each run of overlapping ones, and its copy on the GPU."""
    spans: list[View] = []
    for view in sorted(
        (v for _, _, v in packed.pointers if v.device is None and v.size), key=lambda v: v.bounds
    ):
        if spans and view.bounds[0] < spans[-1].bounds[1]:
            spans[-1] = spans[-1].bytes_between(
                spans[-1].bounds[0], max(view.bounds[1], spans[-1].bounds[1])
            )
        else:
            spans.append(view.span())
    return ((span, clone(span, device)) for span in spans)


@contextlib.contextmanager
def on_device(packed: Packed, context: PrimaryContext) -> Iterator[bytes]:
    """The parameters, with pointers into the GPU. Arrays on the host go there and back."""
    copies, data = list(_copies(packed, context.ordinal)), bytearray(packed.parameters)
    for place, _, view in packed.pointers:
        moved = (
            c.address - s.address for s, c in copies if s.bounds[0] <= view.address < s.bounds[1]
        )
        address = view.address + (next(moved, 0) if view.device is None else 0)
        data[place : place + 8] = address.to_bytes(8, "little")
    yield bytes(data)
    for span, copy in copies:
        # What the kernel left alone may be read-only.
        result = clone(copy, None)
        if result.numpy().tobytes() != span.numpy().tobytes():
            copy_span(span, result)


def launch(
    owner: object,
    compiled: Compiled,
    shape: LaunchShape,
    stream: int,
    packed: Packed,
    context: PrimaryContext,
) -> None:
    """Returns at once, unless an array is on the host: that is copied there and back."""
    with context:
        known = _loaded.setdefault(compiled, {})
        if (loaded := known.get(context.identity)) is None:
            loaded = known[context.identity] = _Loaded(compiled, context)
        if (last := _last_launched.get(owner)) is not loaded:
            loaded.take_over(last.variables if last and last.context is context else {})
            _last_launched[owner] = loaded
        with on_device(packed, context) as parameters:
            data = ctypes.create_string_buffer(parameters)
            places = [ctypes.addressof(data) + p.offset for p in compiled.signature.parameters]
            try:
                _launch(loaded, compiled, shape, stream, (ctypes.c_void_p * len(places))(*places))
            except (driver.DriverError, LaunchError) as error:
                given = (
                    f"grid {shape.grid}, block {shape.block}, {shape.dynamic_bytes} shared bytes"
                )
                raise FindingError(
                    Finding("launch", f"the device refused the launch ({given}): {error}")
                ) from None


def _launch(
    loaded: _Loaded, compiled: Compiled, shape: LaunchShape, stream: int, pointers: Any
) -> None:
    check_shape(shape.grid, shape.block)
    if not 0 <= shape.dynamic_bytes < 2**31:
        raise LaunchError("no block has that much shared memory")
    if shape.dynamic_bytes > loaded.most_dynamic_bytes:
        attribute = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(api().cuFuncSetAttribute(loaded.function, attribute, shape.dynamic_bytes))
        loaded.most_dynamic_bytes = shape.dynamic_bytes
    given = loaded.function, *shape.grid, *shape.block, shape.dynamic_bytes, api().CUstream(stream)
    if compiled.is_cooperative:
        checked(api().cuLaunchCooperativeKernel(*given, ctypes.addressof(pointers)))
    else:
        checked(api().cuLaunchKernel(*given, ctypes.addressof(pointers), 0))
