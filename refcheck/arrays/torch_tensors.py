"""PyTorch tensors, on the CPU or a CUDA device."""

import sys
from functools import cache
from typing import Any

from refcheck.arrays.view import View
from refcheck.dtypes import DType, as_dtype, name_of, native, widened
from refcheck.errors import UsageError

_numpy_type = cache(as_dtype)


def _torch_type(dtype: DType) -> Any:
    import torch

    found = getattr(torch, name_of(dtype), None)
    if not isinstance(found, torch.dtype):
        raise UsageError(f"PyTorch has no type {name_of(dtype)}; hand over its bits with bits()")
    return found


class _DeviceBytes:
    def __init__(self, memory: View) -> None:
        self.owner = memory.owner
        self.__cuda_array_interface__ = {
            "version": 2,
            "data": (memory.address, False),
            "shape": memory.shape,
            "typestr": "|u1",
        }


def _obstacle(tensor: Any, torch: Any) -> str | None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "is not a dense tensor; give .to_dense()"
    if tensor.is_quantized:
        return "is quantized; give .dequantize() or .int_repr()"
    if not (tensor.is_cuda or tensor.is_cpu):
        return f"is on the device {tensor.device}; give .cpu()"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, whose memory is not its values; give a plain tensor"
    if tensor.is_conj() or tensor.is_neg():
        bit, method = ("conjugate", "conj") if tensor.is_conj() else ("negative", "neg")
        return (
            f"has its {bit} bit set, so a kernel that reads its memory gets other values than "
            f"the reference; give .resolve_{method}(), here and wherever the kernel is called"
        )
    return None


class TorchTensors:
    name = "PyTorch"

    def owns(self, value: object) -> bool:
        return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))

    def view(self, array: Any, name: str) -> View:
        if obstacle := _obstacle(array, sys.modules["torch"]):
            raise UsageError(f"{name} {obstacle}")
        try:
            address = array.data_ptr()
        except RuntimeError:
            address = 0
        if not address and array.numel():
            raise UsageError(
                f"{name} has no memory of its own, as inside vmap; give a plain tensor"
            )
        dtype = _numpy_type(array.dtype)
        strides = tuple([stride * dtype.itemsize for stride in array.stride()])
        device = array.get_device() if array.is_cuda else None
        return View(address, tuple(array.shape), strides, dtype, device, array)

    def wrap(self, view: View, within: View | None = None) -> Any:
        import torch

        dtype, itemsize = _torch_type(view.dtype), view.dtype.itemsize
        device = "cpu" if view.device is None else f"cuda:{view.device}"
        if not view.size:
            return torch.empty(view.shape, dtype=dtype, device=device)
        if any(stride < 0 or stride % itemsize for stride in view.strides):
            raise UsageError(f"PyTorch cannot have strides of {view.strides} bytes")
        low, high = (within or view).bounds
        before = (view.address - low) // itemsize
        low = view.address - before * itemsize
        memory = view.bytes_between(low, high - (high - low) % itemsize)
        if view.device is None:
            storage = torch.from_numpy(memory.numpy())
        else:
            storage = torch.as_tensor(_DeviceBytes(memory), device=device)
        strides = [stride // itemsize for stride in view.strides]
        return storage.view(dtype).as_strided(view.shape, strides, before)

    def for_reference(self, view: View, widen: bool) -> Any:
        dtype = native(widened(view.dtype) if widen else view.dtype)
        return self.wrap(view).to(_torch_type(dtype), copy=True)

    def hand_over(self, array: Any, device: int | None) -> Any:
        return array


def lacked_gradients(message: str) -> bool:
    """Whether PyTorch's error is that autograd was used on detached tensors."""
    return "does not require grad" in message or "do not require grad" in message
