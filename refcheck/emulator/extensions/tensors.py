"""An extension's tensors, which to its C++ are true CUDA tensors with device pointers.

Each stands for a CPU tensor, and turns back into it while one of PyTorch's operators runs.
"""

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from refcheck.emulator.current import is_hosting
from refcheck.emulator.extensions.autograd import Graph
from refcheck.emulator.memory import bytes_at
from refcheck.emulator.pytorch import ordering, storages
from refcheck.emulator.pytorch.storages import Side
from refcheck.emulator.pytorch.tensors import CPU, CUDA
from refcheck.emulator.runtime import windows
from refcheck.emulator.runtime.library import HostLibrary
from refcheck.errors import NoGpuError, UnsupportedError

_UNWRITTEN = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
}
# For each storage on the device, the one on the CPU that has its bytes.
_real: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def _tensors(values: Any) -> list[Any]:
    found = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    return list({tensor._cdata: tensor for tensor in found}.values())


def _note_writes(operator: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    for number, parameter in enumerate(operator._schema.arguments):
        if parameter.alias_info and parameter.alias_info.is_write:
            for tensor in _tensors(args[number] if number < len(args) else kwargs[parameter.name]):
                if name.startswith(("resize", "set_")):
                    storages.note_resize(tensor)
                elif torch.Tag.inplace_view not in operator.tags:
                    storages.note_write(tensor)


class OperatorServer(TorchDispatchMode):
    """Serves the operators that one library's C++ calls."""

    def __init__(self, library: HostLibrary) -> None:
        super().__init__()
        self._library = library
        self._move = library.functions.refcheck_move
        self._move.argtypes = [ctypes.c_void_p] * 2
        self._exchange_guard = library.functions.refcheck_exchange_guard
        self._exchange_guard.argtypes = [ctypes.c_bool, ctypes.c_void_p]
        self._exchange_guard.restype = ctypes.c_void_p

    def _to_device(self, tensor: Any, is_sure: bool = False) -> None:
        real = tensor.untyped_storage()
        storages.expose(tensor)
        address, size = real.data_ptr(), real.nbytes()
        # A plain tensor may be meant for the host, so both sides can use its pointer.
        if size and (is_sure or windows.has(real) or storages.side_of(real) != Side.PLAIN):
            address = windows.address_of(real, address, size)
        storage = torch._C._construct_storage_from_data_pointer(address, CUDA, size)
        _real[storage] = real
        self._move(tensor._cdata, storage._cdata)

    def _to_cpu(self, tensor: Any) -> None:
        if (real := _real.get(tensor.untyped_storage())) is None:
            raise UnsupportedError("the emulator cannot make a tensor of a device pointer")
        self._move(tensor._cdata, real._cdata)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), operator.__name__.partition(".")[0]
        given = _tensors((args, kwargs))
        there = [tensor for tensor in given if tensor.is_cuda]
        is_mixed = there and any(tensor.is_cpu and tensor.dim() for tensor in given)
        if is_mixed and torch.Tag.pointwise in operator.tags:
            raise RuntimeError(
                f"Expected all tensors of {name} to be on the same device, but found at least "
                "two devices, cuda:0 and cpu"
            )
        if name == "record_stream":
            with self._on_cpu(there):
                storages.record_stream(args[0], args[1].stream_id)
            return None
        device = kwargs.get("device")
        makes_there = bool(there) if device is None else device.type == "cuda"
        kwargs |= {"device": CPU} if makes_there and device is not None else {}
        kwargs |= {"pin_memory": False} if kwargs.get("pin_memory") else {}
        with self._on_cpu(there):
            result = args[0].clone() if name == "_pin_memory" else operator(*args, **kwargs)
            made = [each for each in _tensors(result) if all(each is not t for t in given)]
            for tensor in made:
                storages.place(tensor.untyped_storage(), Side.DEVICE if makes_there else Side.HOST)
                if makes_there and name in _UNWRITTEN:
                    storages.start_unwritten(tensor)
            _note_writes(operator, name, args, kwargs)
            ordering.note(operator, args, kwargs, result)
            if name in ("copy_", "_to_copy") and len(there) < len(given):
                self._translate_table(result)
        for tensor in made if makes_there else ():
            self._to_device(tensor)
        return result

    @contextlib.contextmanager
    def _on_cpu(self, tensors: Sequence[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for tensor in tensors:
                self._to_cpu(tensor)
                undo.callback(self._to_device, tensor)
            yield

    def _translate_table(self, tensor: Any) -> None:
        """What goes to the device may be a table of pointers."""
        is_there = storages.side_of(tensor.untyped_storage()) != Side.HOST
        if is_there and tensor.is_contiguous() and not tensor.is_floating_point() and tensor.nbytes:
            self._library.server.allocations.translate(bytes_at(tensor.data_ptr(), tensor.nbytes))

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        """Of the library's, on CPU tensors."""
        if not is_hosting():
            raise NoGpuError(
                "an extension that was built for the emulator has its backward pass there too; "
                "run that inside refcheck.simulate()"
            )
        # By the tensor that stands for each, which must live as long.
        originals: dict[int, tuple[Any, Any]] = {}

        graph = Graph()

        def entering(tensor: Any) -> Any:
            storage = storages.storage_of(plain := tensor.as_subclass(torch.Tensor))
            if storage is None or storages.side_of(storage) == Side.HOST:
                return tensor
            self._to_device(alias := graph.alias_of(plain), isinstance(tensor, torch.nn.Parameter))
            originals[alias._cdata] = tensor, alias
            return alias

        def on_cpu(tensor: Any) -> Any:
            if tensor._cdata in originals:
                return originals[tensor._cdata][0]
            if tensor.is_cuda:
                self._to_cpu(tensor := tensor.detach())
            return tensor

        def leaving(result: Any) -> Any:
            moved = {tensor._cdata: on_cpu(tensor) for tensor in _tensors(result)}
            if recorded := list(filter(graph.has_recorded, _tensors(result))):
                keys = [tensor._cdata for tensor in recorded]
                attached = graph.attached(recorded, [moved[key] for key in keys], self.call)
                moved.update(zip(keys, attached, strict=True))
            return tree_map_only(torch.Tensor, lambda tensor: moved[tensor._cdata], result)

        with torch._C.DisableTorchFunction():
            args, kwargs = tree_map_only(torch.Tensor, entering, (args, kwargs))
            outer = self._exchange_guard(True, None)
            try:
                with self:
                    result = self._library.guarded(function, args, kwargs)
                return leaving(result)
            except RuntimeError as error:
                if "without ATen_cuda library" not in (text := str(error).partition(". ")[0]):
                    raise
                raise UnsupportedError(f"the emulator lacks a part of PyTorch: {text}") from None
            finally:
                self._exchange_guard(False, outer)
