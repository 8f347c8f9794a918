"""Lowers `cp.async`, and the barriers in shared memory that track asynchronous copies."""

from collections.abc import Callable
from typing import Any

from refcheck.emulator.engine import state
from refcheck.emulator.engine.form import Constant, Label, Register, Word
from refcheck.emulator.engine.runtime import asynchronous, control, loads, mbarriers, stores
from refcheck.emulator.engine.runtime.mbarriers import COUNT_BITS
from refcheck.emulator.ptx.context import WINDOWS, LoweringContext, Place, Source
from refcheck.emulator.ptx.instructions.form import Malformed, Modifiers, NotEmulated
from refcheck.emulator.ptx.memory import Operands, counted, literal, space_of, without_cache_hints
from refcheck.emulator.ptx.syntax import Operand

_ZERO, _ONE = Constant(0, 32), Constant(1, 32)


def copy(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    """`cp.async`: a load now, and a write that stays pending."""
    m.one_of("async")
    if m.has("mbarrier") and m.has("arrive"):
        place = _barrier(c, m, *counted(operands, 1))
        # Without `noinc` it first raises the count that it then lowers.
        _update(c, place, None, _ONE if m.has("noinc") else _ZERO, _ZERO, after_copies=True)
        return
    step = m.choice("commit_group", "wait_group", "wait_all")
    if step in ("commit_group", "wait_all"):
        c.emit(asynchronous.commit_group)
    if step in ("wait_group", "wait_all"):
        c.emit(asynchronous.wait_for_groups, [literal(*counted(operands, 1)) if operands else 0])
    if step:
        return
    if not (m.choice("ca", "cg") and m.choice("shared", "shared::cta") and m.has("global")):
        raise NotEmulated
    operands = without_cache_hints(m, operands)
    target, source, given, *limit = counted(operands, 4 if len(operands) > 3 else 3)
    if (size := literal(given)) not in (4, 8, 16):
        raise Malformed("it copies 4, 8 or 16 bytes")
    origin, words = c.place(source, "global"), [c.compute("mov.b32", 0) for _ in range(size // 4)]
    length: Source = limit[0] if limit else size
    if getattr(c.resolved(length), "width", 0) == 1:
        length = c.compute("selp.u32", 0, size, length)
    with c.only_if(c.compute("setp.ge.u32", length, size)):
        c.access(loads.load, origin, "b32", words, c.site("read"))
    if limit:
        _load_part(c, origin, words, length)
    site = c.site("write", is_asynchronous=True, needs_no_fence=True)
    c.access(asynchronous.copy_to_shared, c.place(target, "shared"), "b32", words, site)


def _load_part(c: LoweringContext, origin: Place, words: list[Register], length: Source) -> None:
    """The rest stays zero, and is not read."""
    size, end = 4 * len(words), Label()
    with c.only_if(c.compute("setp.ge.u32", c.compute("sub.u32", length, 1), size - 1)):
        c.emit(control.branch, [end])
    for at in range(size - 1):
        with c.only_if(c.compute("setp.gt.u32", length, at)):
            c.access(loads.load, origin.moved(at), "u8", [byte := Register(32)], c.site("read"))
            c.assign("bfi.b32", words[at // 4], byte, words[at // 4], at % 4 * 8, 8)
    c.routine.append(end)


def _barrier(c: LoweringContext, m: Modifiers, address: Operand) -> Place:
    m.choice("cta", "cluster")
    return c.place(address, space_of(m))


def _read(c: LoweringContext, place: Place, verb: str) -> Register:
    """As any other access, it must come after the barrier's `init`."""
    word = Register(64)
    site = c.site("read", scope=state.CLUSTER_SCOPE, verb=verb)
    c.access(loads.load, place, "b64", [word], site)
    return word


def _emit(
    c: LoweringContext, handler: Callable[..., Any], place: Place, words: list[Word], flags: int
) -> None:
    address = [
        place.base,
        place.base.width // 8,
        place.displacement,
        WINDOWS.get(place.space or "", 0),
    ]
    writes: Any = words[:1] if handler is mbarriers.arrive else ()
    c.emit(
        handler,
        [*address, 8, 8, 1, 8, 0, 0, *words],
        writes,
        site=c.site("atomic", size=8),
        flags=flags,
    )


def _update(
    c: LoweringContext,
    place: Place,
    result: Operand,
    arrivals: Source,
    more_bytes: Source,
    *,
    flags: int = 0,
    drops: bool = False,
    after_copies: bool = False,
) -> None:
    # The comparison is a use of the word, so that a barrier that nothing set up is found.
    c.compute("setp.eq.u64", _read(c, place, "arrives at"), 0)
    counts = c.exactly(arrivals, "u32"), drops, c.exactly(more_bytes, "u32"), after_copies
    _emit(c, mbarriers.arrive, place, [c.result(result, "b64"), *counts], flags)


def _test(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    result, address, phase = counted(operands[:3], 3)
    place = _barrier(c, m, address)
    awaited = c.compute("and.b32", phase, 1) if m.has("parity") else c.compute("shr.u64", phase, 63)
    word = _read(c, place, "waits at")
    has_ended = c.compute("setp.ne.u32", c.compute("shr.u64", word, 63), awaited)
    acquires = m.choice("acquire", "relaxed") != "relaxed"
    _emit(c, mbarriers.after_test, place, [has_ended], state.ACQUIRES * acquires)
    c.assign("mov.pred", result, has_ended)


def _mbarrier(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    name = m.one_of(
        *("init", "inval", "arrive", "arrive_drop", "expect_tx", "complete_tx"),
        *("test_wait", "try_wait", "pending_count"),
    )
    if name.endswith("wait"):
        _test(c, m, operands)
    elif name == "pending_count":
        c.assign("and.b32", *counted(operands, 2), 2**COUNT_BITS - 1)
    elif name in ("init", "inval"):
        address, count = counted(operands, 2) if name == "init" else (*counted(operands, 1), 0)
        word = c.compute("mul.lo.u64", c.compute("cvt.u64.u32", count), 1 + 2**COUNT_BITS)
        # libcu++ ends a barrier's life with no order after the other threads' last looks at it.
        site = c.site(
            "write", scope=state.CLUSTER_SCOPE * (name == "inval"), needs_no_fence=name == "init"
        )
        c.access(stores.store, _barrier(c, m, address), "b64", [word], site)
    elif name.endswith("_tx"):
        m.has("relaxed")
        address, count = counted(operands, 2)
        change = count if name == "expect_tx" else c.compute("neg.s32", count)
        _update(c, _barrier(c, m, address), None, _ZERO, change)
    else:
        m.has("noComplete")
        result, address, count = counted((*operands, _ONE)[:3], 3)  # type: ignore[arg-type]
        counts = (_ONE, count) if m.has("expect_tx") else (count, _ZERO)
        flags = state.RELEASES * (m.choice("release", "relaxed") != "relaxed")
        _update(c, _barrier(c, m, address), result, *counts, flags=flags, drops=name != "arrive")


LOWERINGS = {"mbarrier": _mbarrier}
