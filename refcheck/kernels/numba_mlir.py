"""A configured kernel of numba-cuda-mlir, numba-cuda's successor. It runs only on a GPU."""

import sys
from typing import Any

from refcheck.arrays.view import View
from refcheck.kernels.base import Inputs, Keywords, Recipe, modules_of
from refcheck.kernels.numba import DeviceKernel, no_launch_shape
from refcheck.plan.arguments import Argument

_PACKAGE = "numba_cuda_mlir"


def _is_a(value: object, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(f"{_PACKAGE}.descriptor"), name, ()))


def _configure(dispatcher: Any, shape: dict[str, Any]) -> Any:
    return dispatcher[shape["grid"], shape["block"], None, shape["sharedmem"], shape["cluster"]]


def _for_all(dispatcher: Any, tasks: int, threads: int, shared_bytes: int) -> Any:
    return dispatcher.forall(tasks, threads, 0, shared_bytes)


class _Owner:
    """Keeps the memory alive, and names the types that the CUDA Array Interface cannot."""

    def __init__(self, view: View) -> None:
        self.view, self.dtype = view, view.dtype


class MlirKernel(DeviceKernel):
    def __init__(self, given: Any) -> None:
        if _is_a(given, "MLIRDispatcher"):
            raise no_launch_shape(given)
        self._dispatcher = given.dispatcher if _is_a(given, "_ForAll") else given._dispatcher
        super().__init__(given, self._dispatcher.py_func)

    @classmethod
    def accepts(cls, given: object) -> bool:
        return any(_is_a(given, name) for name in ("MLIRDispatcher", "_ArgMarshaller", "_ForAll"))

    def wrap(self, argument: Argument, view: View, within: View) -> Any:
        from numba_cuda_mlir import cuda

        layout = {"shape": view.shape, "strides": view.strides, "typestr": view.dtype.str}
        interface = {"version": 3, "data": (view.address, False), **layout}
        return cuda.from_cuda_array_interface(interface, owner=_Owner(view))

    def compile(self, inputs: Inputs, kwargs: Keywords) -> None:
        self._dispatcher.compile_for(*inputs)

    @classmethod
    def needs_gpu(cls, error: BaseException) -> bool:
        return any(module.partition(".")[0] == _PACKAGE for module in modules_of(error))

    @classmethod
    def reduce(cls, value: Any) -> Recipe | None:
        # Less the stream, which belongs to this process.
        if _is_a(value, "_ArgMarshaller"):
            return _configure, (value._dispatcher, value._available_launch_config)
        if _is_a(value, "_ForAll"):
            shape = value.ntasks, value.thread_per_block, value.sharedmem
            return _for_all, (value.dispatcher, *shape)
        return None
