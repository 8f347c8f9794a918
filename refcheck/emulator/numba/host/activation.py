"""Turns `numba.cuda` over to the emulator until `undo` closes."""

import contextlib

from refcheck.emulator.numba.arrays import SimulatedArray
from refcheck.emulator.numba.host import kernels
from refcheck.emulator.numba.host.api import (
    REPLACEMENTS,
    broadcasting,
    new_device_array,
    select_device,
)
from refcheck.emulator.numba.host.devices import GPUS
from refcheck.emulator.numba.internals import UfuncMechanism, cuda
from refcheck.emulator.patching import copy_of, patched, redirected


class _Constructor(type):
    """Of what stands in for the class `DeviceNDArray`."""

    real: type
    __call__ = new_device_array

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, (SimulatedArray, cls.real))


def take_over(undo: contextlib.ExitStack) -> None:
    replacements = {**REPLACEMENTS, "jit": kernels.lazy_jit(copy_of(cuda.jit))}
    for name, replacement in replacements.items():
        if hasattr(cuda, name):
            undo.enter_context(redirected(getattr(cuda, name), replacement))
    undo.enter_context(patched([(cuda, "gpus", GPUS), *kernels.dispatcher_patches()]))
    arrays, driver = cuda.cudadrv.devicearray, cuda.cudadrv.driver.driver
    stand_in = _Constructor("DeviceNDArray", (), {"real": arrays.DeviceNDArray})
    undo.enter_context(
        patched([(arrays, "DeviceNDArray", stand_in), (driver, "get_device", select_device)])
    )
    own = UfuncMechanism.broadcast_device
    undo.enter_context(patched([(UfuncMechanism, "broadcast_device", broadcasting(own))]))
    undo.callback(kernels.remove_stand_ins)
