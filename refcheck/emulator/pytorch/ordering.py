"""PyTorch's own operations as work on the current stream, and as waits of the host's."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from refcheck.emulator import streams
from refcheck.emulator.current import hosting_session
from refcheck.emulator.memory import ArrayExtent, Footprint
from refcheck.emulator.places import calling_line
from refcheck.emulator.pytorch import storages
from refcheck.emulator.pytorch.storages import Side
from refcheck.emulator.stream_races import host_race
from refcheck.emulator.streams import Use, Work

# They give the host a value, or a shape that depends on values, or copy a list: so it waits.
_WAITING = {
    *("item", "tolist", "numpy", "is_nonzero", "equal", "allclose", "_local_scalar_dense"),
    *("__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__"),
    *("__repr__", "__format__", "__array__", "nonzero", "argwhere", "masked_select", "unique"),
    *("unique_consecutive", "bincount", "repeat_interleave", "tensor"),
}
_MOVING = {"to", "cpu", "cuda", "copy_", "_to_copy"}
# A copy engine may do these, which no launch overlaps.
_COPYING = {*_MOVING, "clone", "__setitem__", "zero_", "zeros", "zeros_like", "new_zeros"}
_INDEXING = {"__getitem__", "__setitem__"}
# They use no element, or run code that puts its own work on streams.
_IDLE = {
    *("__get__", "__set__", "backward", "grad", "record_stream", "requires_grad_", "detach_"),
    *("as_strided_", "squeeze_", "unsqueeze_", "t_", "transpose_", "resize_", "resize_as_", "set_"),
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "pin_memory"),
}
# For each pinned storage, the copies that the host may not have waited for.
_pinned: "weakref.WeakKeyDictionary[Any, list[Use]]" = weakref.WeakKeyDictionary()


class _Operand(NamedTuple):
    """It does not keep its tensor alive."""

    storage: "weakref.ref[Any]"
    array: np.ndarray
    action: Literal["read", "write"]
    is_on_device: bool

    @classmethod
    def of(cls, tensor: Any, action: Literal["read", "write"]) -> "_Operand":
        side = storages.side_of(storage := tensor.untyped_storage())
        # Nothing says where a plain tensor is, until a kernel gets it.
        is_there = side >= Side.GIVEN or (side == Side.PLAIN and bool(storages.spans_in(storage)))
        is_there &= storage not in _pinned
        return cls(weakref.ref(storage), storages.view_of(tensor), action, is_there)

    def runs(self) -> np.ndarray:
        return Footprint.of(ArrayExtent(0, 0), self.action, self.array).runs


def _stored(values: Iterable[Any]) -> Iterator[Any]:
    return (each for each in storages.tensors_in(values) if storages.storage_of(each) is not None)


def is_pinned(tensor: Any) -> bool:
    return (storage := storages.storage_of(tensor)) is not None and storage in _pinned


def _is_view(tensor: Any, bases: Iterable[Any]) -> bool:
    return any(storages.storage_of(tensor) is base.untyped_storage() for base in bases)


def _goes_to_host(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    target = kwargs.get("device", args[1] if len(args) > 1 else None)
    is_named = isinstance(target, str | torch.device) and str(target) == "cpu"
    return name == "cpu" or (name == "to" and is_named)


def _operands(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any
) -> list[_Operand]:
    """The tensors whose elements an operation uses."""
    values = [*args, *kwargs.values()]
    read, written = list(_stored(values)), list(_stored([result]))
    is_in_place = name.endswith("_") and not name.endswith("__")
    if name in _INDEXING and read:
        # Which elements an index of tensors picks is not worked out.
        whole, *read = read
        part = result if name == "__getitem__" else whole.detach()[args[1]]
        is_view = _is_view(part, [whole])
        written = [part] if is_view == (name == "__setitem__") else []
    elif is_in_place or kwargs.get("out") is not None:
        written = list(_stored(values[:1])) if is_in_place else written
        read = [each for each in read if all(each is not other for other in written)]
    elif all(_is_view(each, read) for each in written):
        # An argument of a check is on both sides, so a move leaves it as it is.
        is_used = name in _WAITING or _goes_to_host(name, args, kwargs)
        read, written = read * is_used, []
    elif name.endswith("_like") or name.startswith("new_"):
        read = []
    elif name in ("to", "type_as"):
        read = read[:1]
    return [
        *(_Operand.of(each, "read") for each in read if each.numel()),
        *(_Operand.of(each, "write") for each in written if each.numel()),
    ]


def _waits(name: str, args: Sequence[Any]) -> bool:
    if name in _INDEXING:
        index = _stored(args[1] if isinstance(args[1], tuple) else [args[1]])
        return any(each.dtype == torch.bool for each in index)
    return name in _WAITING or (name == "where" and len(args) == 1)


def _submit(work: Work, operands: Iterable[_Operand]) -> None:
    session, footprints = hosting_session(), []
    for operand in operands:
        if (storage := operand.storage()) is not None:
            storages.register(storage)
            if (span := session.memory.span_of(operand.array)) is not None:
                footprints.append(Footprint.of(span, operand.action, operand.array))
    session.note(session.order.submit(work, footprints))


def _use_on_host(operand: _Operand) -> None:
    session, uses = hosting_session(), _pinned.get(operand.storage(), [])
    uses[:] = [use for use in uses if session.order.is_pending(use.work)]
    if finding := uses and host_race(
        uses, operand.action, operand.runs(), calling_line, lambda *_: ("a pinned tensor", None)
    ):
        uses.clear()
        session.note([finding])


def _copy_without_blocking(name: str, work: Work, operands: Sequence[_Operand]) -> None:
    order = hosting_session().order
    order.catch_up()
    _submit(work, [each for each in operands if each.is_on_device])
    for operand in (each for each in operands if not each.is_on_device):
        if name != "copy_" and operand.action == "write":
            _pinned[operand.storage()] = []
        if (uses := _pinned.get(operand.storage())) is not None:
            uses.append(Use(work, operand.action, operand.runs()))
        elif operand.action == "write":
            # The driver stages a pageable target before it returns.
            order.synchronize(work.stream)


def note(function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
    """Of an operation that has run, once its result has its side."""
    name = getattr(function, "__name__", "").partition(".")[0]
    if name == "pin_memory" or kwargs.get("pin_memory"):
        _pinned.update({each.untyped_storage(): [] for each in _stored([result])})
    operator = getattr(function, "_qualified_op_name", None) or getattr(function, "_name", "aten:")
    if name in _IDLE or not operator.startswith("aten:"):
        return
    operands = _operands(name, args, kwargs, result)
    if not any(each.is_on_device for each in operands):
        for operand in operands:
            _use_on_host(operand)
        return
    order, stream = hosting_session().order, streams.current_stream()
    work = Work.from_python(f"PyTorch's {name.strip('_')}", stream)
    is_move = name in _MOVING and not all(each.is_on_device for each in operands)
    if is_move and (kwargs.get("non_blocking") or any(each is True for each in args[1:3])):
        _copy_without_blocking(name, work, operands)
        return
    work.is_kernel = name not in _COPYING
    own = [
        each for each in operands if each.is_on_device or (each.action == "write" and not is_move)
    ]
    order.soon(work, lambda: _submit(work, own))
    if is_move or _waits(name, args) or _goes_to_host(name, args, kwargs):
        order.synchronize(stream)
