"""Stands in for the calls of `cuda.bindings.driver` that make a kernel's arguments."""

import contextlib
import ctypes
import importlib
from collections.abc import Sequence
from typing import Any

from refcheck.emulator.patching import patched
from refcheck.emulator.tensor_maps import MAP_BYTES, encode_tiled


def take_over(undo: contextlib.ExitStack) -> None:
    driver = importlib.import_module("cuda.bindings.driver")

    def encode(
        tensorDataType: Any,
        tensorRank: Any,
        globalAddress: Any,
        globalDim: Sequence[Any],
        globalStrides: Sequence[Any] | None,
        boxDim: Sequence[Any],
        elementStrides: Sequence[Any],
        interleave: Any,
        swizzle: Any,
        l2Promotion: Any,
        oobFill: Any,
    ) -> tuple[Any, Any]:
        axes = globalDim, globalStrides or (), boxDim, elementStrides
        lengths, strides, box, steps = ([*map(int, each)][: int(tensorRank)] for each in axes)
        address = int(getattr(globalAddress, "value", globalAddress) or 0)
        modes = map(int, (interleave, swizzle, oobFill))
        try:
            data = encode_tiled(int(tensorDataType), address, lengths, strides, box, steps, *modes)
        except ValueError:
            return driver.CUresult.CUDA_ERROR_INVALID_VALUE, None
        tensor_map = driver.CUtensorMap()
        ctypes.memmove(tensor_map.getPtr(), data, MAP_BYTES)
        return driver.CUresult.CUDA_SUCCESS, tensor_map

    undo.enter_context(patched([(driver, "cuTensorMapEncodeTiled", encode)]))
