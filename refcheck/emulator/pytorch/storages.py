"""The memory of tensors: where it is said to be, its bounds, and what has been written."""

import contextlib
import enum
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from refcheck.dtypes import as_dtype
from refcheck.emulator.current import hosting_session
from refcheck.emulator.memory import WRITTEN, ArrayExtent, Memory
from refcheck.emulator.streams import Stream, Use, current_stream
from refcheck.errors import UnsupportedError

# By whether the type is floating, then for the first run and the second. 0xFF makes NaN.
_POISON = {True: (0xFF, 0x7B), False: (0xA5, 0x5A)}


class Side(enum.IntEnum):
    """An operation's result is on the greatest side of its operands."""

    # A plain CPU tensor. It passes for a CUDA one, and `.cuda()` copies it.
    PLAIN = 0
    # Copied back from the device, so it no longer passes.
    HOST = 1
    # An argument of the check, which is on both sides: no move copies it.
    GIVEN = 2
    DEVICE = 3


@dataclass
class _Record:
    side: Side = Side.PLAIN
    # Its bytes. Each `Memory` that knows them forgets them when this array goes.
    bytes: np.ndarray | None = None
    known_to: "weakref.WeakSet[Memory]" = field(default_factory=weakref.WeakSet)
    has_unwritten: bool = False
    # Whether the user's code made it with no `device`.
    is_unplaced: bool = False
    # The stream on which it was made, if that was seen; and those given to `record_stream`.
    stream: Stream | None = None
    recorded: set[Stream] = field(default_factory=set)
    # The unfinished uses of freed tensors whose memory it may have.
    inherited: list[Use] = field(default_factory=list)


_records: "weakref.WeakKeyDictionary[Any, _Record]" = weakref.WeakKeyDictionary()


class _Interface:
    def __init__(self, address: int, shape: Any, strides: Any, itemsize: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": tuple(shape),
            "strides": tuple(step * itemsize for step in strides),
            "typestr": f"V{itemsize}",
        }


def view_of(tensor: Any) -> np.ndarray:
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), f"V{tensor.itemsize}")
    return np.asarray(_Interface(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize))


def storage_of(value: object) -> Any:
    """None for all but a tensor that has values in the CPU's memory."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not torch._C._has_storage(value):
        return None
    tensor: Any = value
    is_wrapper = torch._is_functional_tensor(tensor) or tensor.is_nested or tensor._is_zerotensor()
    return tensor.untyped_storage() if tensor.is_cpu and not is_wrapper else None


def tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    """Of an operation's arguments or results, which may be lists of them."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
            yield from tensors_in(value)


def spans_in(storage: Any) -> list[Any]:
    start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    return [s for s in hosting_session().memory.spans if s.start < end and start < s.end]


def side_of(storage: Any) -> Side:
    if (record := _records.get(storage)) is not None:
        return record.side
    is_given = any(array.name for span in spans_in(storage) for array in span.arrays)
    return _records.setdefault(storage, _Record(Side.GIVEN if is_given else Side.PLAIN)).side


def place(storage: Any, side: Side) -> None:
    """Of a storage that an operation has just made; any other stays where it is."""
    if storage not in _records:
        record = _records[storage] = _Record(side)
        if side >= Side.GIVEN:
            record.stream = current_stream()
            order = hosting_session().order
            record.inherited = order.recycled_uses(record.stream, storage.nbytes())


def record_stream(tensor: Any, stream: Stream) -> None:
    if (storage := storage_of(tensor)) is not None and (record := _records.get(storage)):
        record.recorded.add(stream)


def _note_free(span: ArrayExtent, stream: Stream, recorded: set[Stream]) -> None:
    if session := hosting_session():
        session.order.free(span, stream, recorded)


def note_unplaced(tensor: Any) -> None:
    if (storage := storage_of(tensor)) is not None:
        _records.setdefault(storage, _Record(is_unplaced=True))


def register(storage: Any, poison: int | None = None, *, is_written: bool = True) -> None:
    side_of(storage)
    record, memory = _records[storage], hosting_session().memory
    extent = storage.data_ptr(), storage.nbytes()
    if record.bytes is None or (record.bytes.ctypes.data, record.bytes.size) != extent:
        record.bytes = np.asarray(_Interface(extent[0], extent[1:], (1,), 1)).view(np.uint8)
        record.known_to.clear()
    # An argument of a check has bounds already, and its storage holds its redzones too.
    if memory in record.known_to or spans_in(storage):
        return
    if poison is not None:
        record.bytes.fill(poison)
    record.has_unwritten |= not is_written
    record.known_to.add(memory)
    memory.add_while_alive(None, record.bytes, written=is_written, watch=True)
    if record.stream is not None and (span := memory.span_of(record.bytes)):
        hosting_session().order.inherit(span, record.inherited)
        freed = weakref.finalize(record.bytes, _note_free, span, record.stream, record.recorded)
        freed.atexit = False


def expose(tensor: Any) -> None:
    """Lets kernels reach all of a tensor's storage, by a parameter or by an address in memory."""
    if (storage := storage_of(tensor)) is not None and storage.nbytes():
        register(storage)


def start_unwritten(tensor: Any) -> None:
    """For what `torch.empty` has just made."""
    if (storage := storage_of(tensor)) is not None and storage.nbytes():
        is_floating = tensor.is_floating_point() or tensor.is_complex()
        register(
            storage, _POISON[is_floating][hosting_session().has_second_poison], is_written=False
        )


def unwritten_in(tensor: Any, memory: Memory) -> np.ndarray | None:
    """True for each element that nothing wrote; None if there is none."""
    storage = storage_of(tensor)
    if storage is None or not (record := _records.get(storage)) or not record.has_unwritten:
        return None
    blank = memory.unwritten(view_of(tensor))
    return blank if blank is not None and blank.any() else None


def note_copy(copy: Any, source: Any) -> None:
    """What was unwritten in the source is so in a copy of its bits."""
    storage, old = storage_of(copy), storage_of(source)
    if storage is None or old is None or storage is old or copy.dtype != source.dtype:
        return
    if (blank := unwritten_in(source, memory := hosting_session().memory)) is not None:
        register(storage, is_written=False)
        memory.mark(view_of(copy), blank)


def note_resize(tensor: Any) -> None:
    """Its old bytes may be handed out again."""
    if (storage := storage_of(tensor)) is not None and (record := _records.get(storage)):
        record.bytes = None


def note_write(tensor: Any, index: Any = ...) -> None:
    """PyTorch wrote `tensor[index]`. A write that goes unnoted counts if it changes the value."""
    storage = storage_of(tensor)
    if storage is None or not (record := _records.get(storage)) or not record.has_unwritten:
        return
    if (span := hosting_session().memory.span_of(view := view_of(tensor))) is not None:
        written = torch.zeros(tensor.shape, dtype=torch.bool, device="cpu")
        written[index] = True
        span.marks_of(view)[written.numpy()] = WRITTEN


def _require_on_device(storage: Any, name: str) -> None:
    record, session = _records[storage], hosting_session()
    if record.side == Side.HOST:
        raise ValueError(f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)")
    # Outside a check, a plain CPU tensor is how the user gives a kernel its input.
    if record.is_unplaced and session.triton.choice is not None:
        session.warn(
            ("unplaced", name),
            f"The tensor for {name} was made with no device, so on a GPU it is a CPU tensor, "
            "which Triton refuses. Give it device=x.device, or make it with x.new_empty.",
        )


def device_array(tensor: Any, name: str) -> np.ndarray:
    """A tensor's memory, for a launch. `name` is the parameter's."""
    with torch._C.DisableTorchFunction():
        if not tensor.is_cpu:
            raise UnsupportedError(
                f"the emulator cannot reach {name}, which is on {tensor.device}; "
                "make it inside the check, or give a tensor on the CPU"
            )
        expose(plain := tensor.as_subclass(torch.Tensor))
        if tensor.numel() and (storage := storage_of(plain)) is not None:
            _require_on_device(storage, name)
        array = view_of(tensor)
        # Packed types have no counterpart in NumPy.
        with contextlib.suppress(TypeError, ValueError):
            return array.view(as_dtype(tensor.dtype))
        return array
