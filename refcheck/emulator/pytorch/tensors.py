"""Makes CPU tensors pass for CUDA ones, in each thread that asks.

Every tensor stays on the CPU. Only the user's code is told otherwise: PyTorch's own Python and
refcheck's choose their paths by the device, and must find the true one.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from refcheck.emulator.current import hosting_session, is_hosting
from refcheck.emulator.pytorch import ordering, storages
from refcheck.emulator.pytorch.operators import Operators
from refcheck.emulator.pytorch.storages import Side, tensors_in
from refcheck.emulator.pytorch.substitutes import SUBSTITUTES
from refcheck.emulator.streams import current_stream

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_Tensor = torch.Tensor
_ANSWERS = {
    _Tensor.device.__get__: CUDA,
    _Tensor.is_cuda.__get__: True,
    _Tensor.is_cpu.__get__: False,
    _Tensor.get_device: 0,
}
_UNWRITTEN = {
    *(torch.empty, torch.empty_like, torch.empty_strided, torch.empty_permuted),
    *(_Tensor.new_empty, _Tensor.new_empty_strided),
}
# In-place operations that write no element.
_OF_METADATA = {
    *("as_strided_", "detach_", "rename_", "requires_grad_", "share_memory_", "squeeze_"),
    *("swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"),
}
_COPYING = {_Tensor.clone, _Tensor.contiguous}
_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.arange, torch.tensor}
_RESIZING = {"resize_", "resize_as_", "set_"}


def is_for_user(frame: Any) -> bool:
    """Whether code in this frame is to see the stand-in."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in ("torch", "refcheck") and is_hosting()


def is_cuda(device: object) -> bool:
    if isinstance(device, torch.device):
        return bool(device.type == "cuda")
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return type(device) is int


def _side(tensor: Any) -> Side:
    storage = storages.storage_of(tensor)
    return Side.PLAIN if storage is None else storages.side_of(storage)


def _passes_for_cuda(question: Any, tensor: Any) -> bool:
    if storages.storage_of(tensor) is None or (side := _side(tensor)) == Side.HOST:
        return False
    # Only code for a GPU asks `is_cuda`, or has put a tensor there.
    is_sure = side == Side.DEVICE or question == _Tensor.is_cuda.__get__
    return bool(is_sure or hosting_session().is_gpu_code)


def _placed(result: Any, side: Side) -> Any:
    for tensor in tensors_in([result]):
        if (storage := storages.storage_of(tensor)) is not None:
            storages.place(storage, side)
    return result


def _to(tensor: Any, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
    """A move between the sides copies, or a kernel would also change the host's tensor."""
    side = was = _side(tensor)
    target = kwargs.get("device", args[0] if args else None)
    if isinstance(target, _Tensor):
        side = _side(target)
    elif is_cuda(target):
        side = Side.DEVICE
        args, kwargs = (args, kwargs | {"device": CPU}) if not args else ((CPU, *args[1:]), kwargs)
    elif isinstance(target, str | torch.device) and was == Side.DEVICE:
        side = Side.HOST
    elif isinstance(target, str | torch.device) and was == Side.GIVEN and "non_blocking" in kwargs:
        side, copy = Side.HOST, True
    is_move = was != Side.GIVEN and (side >= Side.GIVEN) != (was == Side.DEVICE)
    is_move &= storages.storage_of(tensor) is not None
    moved = _placed(tensor.to(*args, **kwargs, **({"copy": True} if copy or is_move else {})), side)
    storages.note_copy(moved, tensor)
    return moved


def _cuda(tensor: Any, device: object = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    return _to(tensor, CUDA, **kwargs)


def type_of(tensor: Any) -> str:
    """As `torch.cuda.FloatTensor`."""
    with torch._C.DisableTorchFunction():
        name, is_there = str(tensor.type()), _passes_for_cuda(None, tensor)
    return name.replace("torch.", "torch.cuda.") if is_there else name


def _as_type(tensor: Any, dtype: Any, non_blocking: bool = False) -> Any:
    if isinstance(dtype, torch.dtype):
        return _to(tensor, dtype)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    on_host = getattr(torch, name.rpartition(".")[2])
    return _to(tensor, CUDA if name.startswith("torch.cuda.") else CPU, on_host.dtype)


_METHODS: dict[Any, Callable[..., Any]] = {
    _Tensor.to: _to,
    _Tensor.cuda: _cuda,
    _Tensor.type: _as_type,
    _Tensor.type_as: lambda tensor, other: _to(tensor, other),
    _Tensor.cpu: lambda tensor, **kwargs: _to(tensor, CPU, **kwargs),
    _Tensor.pin_memory: lambda tensor, device=None: tensor.clone(),
    _Tensor.record_stream: lambda tensor, s: storages.record_stream(tensor, s.cuda_stream),
}


def _default_device(function: Any) -> Any:
    """`with torch.device(...)` is a mode too, and the last to see a call."""
    devices = sys.modules.get("torch.utils._device")
    is_set = devices and devices.CURRENT_DEVICE and function in devices._device_constructors()
    return devices.CURRENT_DEVICE if devices and is_set else None


def _note_writes(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    # `torch.nn.init` passes its tensor by name.
    first = [*args, *kwargs.values()][:1]
    if name == "__setitem__":
        storages.note_write(*args[:2])
    elif name in _RESIZING:
        storages.note_resize(*first)
    elif name.endswith("_") and not name.endswith("__") and name not in _OF_METADATA:
        for tensor in tensors_in(first):
            storages.note_write(tensor)
    for tensor in tensors_in([kwargs.get("out")]):
        storages.note_write(tensor)


def _traced(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """All of the stand-in that goes into a graph of `torch.compile`."""
    if function is _Tensor.cuda:
        return args[0]
    if function is _Tensor.to and len(args) > 1 and is_cuda(args[1]):
        args = (args[0], CPU, *args[2:])
    return function(
        *args, **({**kwargs, "device": CPU} if is_cuda(kwargs.get("device")) else kwargs)
    )


class _StandIn(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return _traced(function, args, kwargs)
        name = getattr(function, "__name__", "").partition(".")[0]
        if not is_hosting() or name == "_parse_to":
            return function(*args, **kwargs)
        if function in _ANSWERS:
            is_told = _passes_for_cuda(function, args[0]) and is_for_user(sys._getframe(1))
            return _ANSWERS[function] if is_told else function(*args, **kwargs)
        if function is _Tensor.type and len(args) == 1 and not kwargs:
            return type_of(args[0]) if is_for_user(sys._getframe(1)) else function(*args)
        if function is _Tensor.is_pinned:
            return ordering.is_pinned(args[0])
        order = hosting_session().order
        if order.has_pinned or not order.may_overtake(current_stream()):
            order.make_ready(current_stream())
        if function in _METHODS:
            ordering.note(function, args, kwargs, result := _METHODS[function](*args, **kwargs))
            return result
        if function is _Tensor.data_ptr and is_for_user(sys._getframe(1)):
            storages.expose(args[0])
        if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            OPERATORS.serve(function)
        side = max(map(_side, tensors_in([*args, *kwargs.values()])), default=Side.PLAIN)
        if is_cuda(device := kwargs.get("device", _default_device(function))):
            side, kwargs = Side.DEVICE, kwargs | {"device": CPU}
            if function in (torch.as_tensor, torch.asarray):
                return _cuda(function(*args, **kwargs))
        elif device is not None:
            side = Side.PLAIN
        unpinned = {"pin_memory": False} if kwargs.get("pin_memory") else {}
        is_replaced = function in SUBSTITUTES and args and _passes_for_cuda(None, args[0])
        result = (SUBSTITUTES[function] if is_replaced else function)(*args, **kwargs | unpinned)
        if side != Side.PLAIN:
            _placed(result, side)
        elif function in _FACTORIES and device is None and not unpinned:
            storages.note_unplaced(result if is_for_user(sys._getframe(1)) else None)
        if function in _COPYING:
            storages.note_copy(result, args[0])
        ordering.note(function, args, kwargs, result)
        if function not in _UNWRITTEN:
            _note_writes(name, args, kwargs)
        elif "out" not in kwargs and is_for_user(sys._getframe(1)):
            storages.start_unwritten(result)
        return result


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """For this thread. PyTorch turns a mode off while it serves a call, so callbacks ask again."""
    is_on = any(isinstance(mode, _StandIn) for mode in _get_current_function_mode_stack())
    with contextlib.nullcontext() if is_on else _StandIn():
        yield


OPERATORS = Operators(standing_in)
