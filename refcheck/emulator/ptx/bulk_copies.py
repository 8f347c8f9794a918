"""Lowers the copy engine's instructions, and those that change a tensor map."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from refcheck.emulator.engine import state
from refcheck.emulator.engine.form import Constant, Label, Op, Register, Value
from refcheck.emulator.engine.runtime import bulk_copies, control, loads, stores
from refcheck.emulator.engine.sanitizer import clocks
from refcheck.emulator.ptx import asynchronous
from refcheck.emulator.ptx.context import LoweringContext, Place
from refcheck.emulator.ptx.instructions.form import Malformed, Modifiers, NotEmulated
from refcheck.emulator.ptx.memory import (
    Operands,
    counted,
    in_block,
    literal,
    space_of,
    without_cache_hints,
)
from refcheck.emulator.ptx.synchronization import synchronize_warp
from refcheck.emulator.ptx.syntax import TYPE_BITS, Address, Operand, Special
from refcheck.emulator.tensor_maps import ELEMENT_TYPES, MAP_BYTES, MAX_RANK, TensorMap

_BY_BARRIER = "mbarrier::complete_tx::bytes"
_INTEGERS, _FLOATS = ("u32", "s32", "u64", "s64"), ("f16", "bf16")
_REDUCTIONS = {
    "add": (*_INTEGERS[:3], *_FLOATS, "f32", "f32.ftz", "f64"),
    **dict.fromkeys(("min", "max"), (*_INTEGERS, *_FLOATS)),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
    **dict.fromkeys(("and", "or", "xor"), _INTEGERS),
}
_PER_AXIS = ("box_dim", "global_dim", "global_stride", "element_stride")


class _Copy(NamedTuple):
    name: str
    target: Register
    source: Register | None
    barrier: Register | None
    size: Value = Constant(0, 32)
    coordinates: Sequence[Value] = ()
    words: Sequence[Value] = ()
    reduction: str | None = None
    # Of a reduction; a tensor's is in its map.
    kind: str | None = None


def _reduction(c: LoweringContext, name: str, kind: str, staged: list[Register]) -> Op:
    old, given = staged[2:] if kind.endswith("64") else staged[:2]
    if name in ("and", "or", "xor"):
        modifiers: tuple[str, ...] = (f"b{old.width}",)
    elif kind.startswith("f32"):
        modifiers = "ftz", "f32"
    else:
        modifiers = (f"{kind}x2" if kind in _FLOATS else kind,)
    return c.lanewise(name, modifiers, (old, old, given))


def _emit(c: LoweringContext, copy: _Copy) -> None:
    staged = c.common.setdefault(_emit, [Register(n, is_pinned=True) for n in (32, 32, 64, 64)])
    kinds = _REDUCTIONS.get(copy.reduction or "", ())
    if copy.kind is not None:
        if copy.kind not in kinds:
            raise NotEmulated
        kinds = (copy.kind,)
    wait = "its mbarrier" if copy.barrier else "cp.async.bulk.wait_group"
    size = 4 if copy.words else 16
    read = c.site("read", size=size, is_asynchronous=True, operation=(copy.name, wait))
    write = read._replace(
        action="atomic" if kinds else "write", scope=state.GPU_SCOPE * bool(kinds)
    )
    words: list[Any] = [read, copy.target, copy.source or 0, copy.barrier or 0, copy.size]
    for values, most in (copy.coordinates, MAX_RANK), (copy.words, 4):
        words += [len(values), *values, *[0] * (most - len(values))]
    words += [ELEMENT_TYPES.index(copy.kind or "u8")]
    words += [kinds.index(kind) + 1 if kind in kinds else 0 for kind in ELEMENT_TYPES]
    op = c.emit(bulk_copies.bulk_copy, [*words, *(staged if kinds else [0] * 4)], site=write)
    op.inner = tuple(_reduction(c, copy.reduction or "", kind, staged) for kind in kinds)
    op.reads = tuple(register for register in op.reads if not register.is_pinned)


def _multicast(c: LoweringContext, copy: _Copy, mask: Operand) -> None:
    assert copy.barrier is not None
    rest, again = c.compute("cvt.u32.u16", mask), Label()
    c.routine.append(again)
    with c.only_if(c.compute("setp.ne.u32", rest, 0)):
        rank = c.compute("bfind.u32", rest)
        target, barrier = (in_block(c, each, rank) for each in (copy.target, copy.barrier))
        _emit(c, copy._replace(target=target, barrier=barrier))
        c.assign("xor.b32", rest, rest, c.compute("shl.b32", 1, rank))
        c.emit(control.branch, [again])


def _element_type(m: Modifiers) -> str:
    m.has("noftz")
    return {"b32": "u32", "b64": "u64"}.get(m.type, m.type)


def _bulk(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    reduction = m.one_of(*_REDUCTIONS) if m.has("reduce") else None
    m.ignore("async", "tile")
    if m.has("commit_group"):
        c.emit(bulk_copies.commit_group)
        return
    if m.has("wait_group"):
        c.emit(bulk_copies.wait_for_groups, [literal(*counted(operands, 1)), m.has("read")])
        return
    if m.has("prefetch"):
        m.unread.clear()
        return
    rank = int(m.one_of("1d", "2d", "3d", "4d", "5d")[0]) if m.has("tensor") else 0
    if m.unread and any(word.startswith(("im2col", "cta_group", "cp_mask")) for word in m.unread):
        raise NotEmulated
    spaces, has_barrier = (
        (space_of(m), space_of(m)),
        m.one_of(_BY_BARRIER, "bulk_group") == _BY_BARRIER,
    )
    has_mask, coordinates = m.has("multicast::cluster"), list[Value]()
    operands = counted(without_cache_hints(m, operands), 2 + (not rank) + has_barrier + has_mask)
    places = []
    for operand, space in zip(operands, spaces, strict=False):
        if rank and space == "global" and type(operand) is Address:
            coordinates = [c.exactly(n, "s32") for part in operand.more for n in c.scalars(part)]
            operand, space = operand._replace(more=()), None
        places.append(c.generic(c.place(operand, space)))
    if len(coordinates) != rank:
        raise Malformed(f"it takes {rank} coordinates")
    barrier = c.generic(c.place(operands[-1 - has_mask], "shared")) if has_barrier else None
    name = ("tensor " if rank else "bulk ") + ("reduction" if reduction else "copy")
    copy = _Copy(name, places[0], places[1], barrier, coordinates=coordinates, reduction=reduction)
    if not rank:
        kind = _element_type(m) if reduction else None
        copy = copy._replace(size=c.exactly(operands[2], "u32"), kind=kind)
    if has_mask:
        _multicast(c, copy, operands[-1])
    else:
        _emit(c, copy)


def _copy(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    (_bulk if m.has("bulk") else asynchronous.copy)(c, m, operands)


def _from_registers(c: LoweringContext, m: Modifiers, operands: Operands, name: str) -> None:
    reduction = m.one_of(*_REDUCTIONS) if name == "red.async" else None
    m.ignore("async", "weak", "relaxed", "cluster", "v2", "v4")
    if not m.has(_BY_BARRIER):
        raise NotEmulated
    space, words = space_of(m), list[Value]()
    for part in c.scalars(counted(operands, 3)[1]):
        value = c.exactly(part, m.type)
        halves = [c.compute("shr.b64", value, n) for n in (0, 32) if value.width == 64]
        words += [c.compute("cvt.u32.u64", half) for half in halves] or [value]
    if len(words) not in (1, 2, 4):
        raise Malformed("no vector has this length")
    target, barrier = (c.generic(c.place(operand, space)) for operand in operands[::2])
    kind, size = _element_type(m) if reduction else None, Constant(4 * len(words), 32)
    _emit(c, _Copy(name, target, None, barrier, size, (), words, reduction, kind))


def _replace(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    m.ignore("tile", "b1024")
    field = m.one_of(*TensorMap.OFFSETS)
    address, *axis, value = counted(operands, 2 + (field in _PER_AXIS))
    size, number = TYPE_BITS[m.type] // 8, literal(axis[0]) if axis else 0
    if size != (8 if field in ("global_address", "global_stride") else 4):
        raise Malformed("its type does not fit its field")
    if not 0 <= number < MAX_RANK - (field == "global_stride"):
        raise Malformed("a tensor map has no such axis")
    place = c.place(address, space_of(m)).moved(TensorMap.OFFSETS[field] + size * number)
    c.access(stores.store, place, m.type, [c.exactly(value, m.type)], c.site("write"))


def _tensor_map(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    if m.one_of("replace", "cp_fenceproxy") == "replace":
        _replace(c, m, operands)
        return
    m.unread.clear()
    target, source, _ = counted(operands, 3)
    own, word = (
        c.compute(
            "cvt.u64.u32", c.compute("mul.lo.u32", Special("%laneid"), MAP_BYTES // state.LANES)
        ),
        Register(32),
    )
    synchronize_warp(c, "tensormap.cp_fenceproxy")
    for handler, operand, space in (loads.load, source, "shared"), (stores.store, target, "global"):
        place = Place(c.compute("add.u64", c.generic(c.place(operand, space)), own), 0, None)
        site = c.site("read" if space == "shared" else "write")
        c.access(handler, place, "b32", [word], site, is_checked=False)
    synchronize_warp(c, "tensormap.cp_fenceproxy")
    c.emit(clocks.proxy_fence)


LOWERINGS = {
    "cp": _copy,
    "tensormap": _tensor_map,
    ("st", "async"): lambda c, m, operands: _from_registers(c, m, operands, "st.async"),
    ("red", "async"): lambda c, m, operands: _from_registers(c, m, operands, "red.async"),
}
