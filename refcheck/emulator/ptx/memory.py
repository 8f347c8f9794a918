"""Lowers the instructions that touch memory, or convert its addresses."""

from typing import Any

from refcheck.emulator.engine import state
from refcheck.emulator.engine.form import Constant, Op, Register, Site
from refcheck.emulator.engine.runtime import bulk_copies, loads, stores
from refcheck.emulator.engine.sanitizer import clocks
from refcheck.emulator.ptx.context import WINDOWS, LoweringContext, Place, Source
from refcheck.emulator.ptx.instructions.form import Malformed, Modifiers, NotEmulated, slot_width
from refcheck.emulator.ptx.syntax import TYPE_BITS, Address, Operand, Special, Symbol

Operands = tuple[Operand, ...]

_SPACES = {
    **{name: name for name in ("global", "shared", "local")},
    **dict.fromkeys(("shared::cta", "shared::cluster"), "shared"),
    **dict.fromkeys(("param", "param::entry", "param::func"), "parameter"),
    "const": "constant",
}
_SCOPES = {"cta": state.BLOCK_SCOPE, "cluster": state.CLUSTER_SCOPE}
_SCOPES |= dict.fromkeys(("gpu", "gl", "sys"), state.GPU_SCOPE)
_ORDERINGS = {
    "relaxed": 0,
    "acquire": state.ACQUIRES,
    "release": state.RELEASES,
    "acq_rel": state.ACQUIRES | state.RELEASES,
    "sc": state.ACQUIRES | state.RELEASES | state.SEQUENTIAL,
}
_ATOMICS = ("add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas")


def space_of(m: Modifiers) -> str | None:
    return _SPACES.get(m.choice(*_SPACES) or "")


def _scope(m: Modifiers) -> int:
    return _SCOPES[m.choice(*_SCOPES) or "gpu"]


def literal(operand: Operand) -> int:
    if not isinstance(operand, int):
        raise Malformed("it needs a number there")
    return operand


def counted(operands: Operands, count: int) -> Operands:
    if len(operands) != count:
        raise Malformed(f"it takes {count} operands")
    return operands


def without_cache_hints(m: Modifiers, operands: Operands) -> Operands:
    operands = operands[:-1] if m.has("L2::cache_hint") else operands
    m.ignore("L1::", "L2::")
    return operands


def _elements(c: LoweringContext, m: Modifiers, operand: Operand) -> tuple[str, list[Source]]:
    """A 128-bit value is two elements."""
    parts, length = c.scalars(operand), int((m.choice("v2", "v4", "v8") or "v1")[1:])
    kind, length = ("b64", 2 * length) if m.type == "b128" else (m.type, length)
    if len(parts) != length or kind not in TYPE_BITS:
        raise Malformed("its operands do not fit its type")
    return kind, parts


def _load_or_store(c: LoweringContext, m: Modifiers, operands: Operands, is_load: bool) -> None:
    operands = counted(without_cache_hints(m, operands), 2)
    space = space_of(m)
    address, data = operands[is_load], operands[not is_load]
    symbol = address.base if isinstance(address, Address) else None
    is_fixed = isinstance(symbol, Symbol)
    if isinstance(symbol, Symbol) and symbol.target in c.frame.scalars:
        register = c.frame.scalars[symbol.target]  # type: ignore[index]
        c.assign(f"mov.{m.type}", *((data, register) if is_load else (register, data)))
        return
    place, (kind, parts) = c.place(address, space), _elements(c, m, data)
    m.choice("ca", "cg", "cs", "lu", "cv", "wb", "wt", "weak", "mmio")
    ordering = m.choice("relaxed", "acquire" if is_load else "release")
    is_volatile = m.has("volatile")
    scope = _scope(m) if ordering or is_volatile else state.WEAK
    flags = _ORDERINGS.get(ordering or "", 0) | state.NONCOHERENT * (is_load and m.has("nc"))
    width = max([slot_width(kind), *(p.width for p in parts if isinstance(p, Register))])
    values: list[Any] = [Register(width) if part is None else c.value(part, kind) for part in parts]
    values = [Constant(v.bits, width) if isinstance(v, Constant) else v for v in values]
    site = c.site(
        "read" if is_load else "write",
        scope=scope,
        is_volatile=is_volatile,
        may_be_hoisted=is_load and is_fixed and not scope,
    )
    handler = loads.load if is_load else stores.store
    c.access(handler, place, kind, values, site, is_checked=space != "parameter", flags=flags)


def _update(
    c: LoweringContext, name: str, kind: str, flushes: bool, *groups: list[Any]
) -> list[Op]:
    """The arithmetic of an atomic: new elements, from the old ones and the operands."""
    new, old, given, *swapped = groups
    if name == "exch":
        return [c.lanewise("mov", (kind,), pair) for pair in zip(new, given, strict=True)]
    if name in ("lt", "gt"):
        wins = Register(1, is_pinned=True)
        test = c.lanewise("setp", (name, kind), (wins, *old, *given))
        return [test, c.lanewise("selp", (kind,), (*new, *given, *old, wins))]
    if name != "cas":
        modifiers = ("ftz", kind) if flushes else (kind,)
        return [c.lanewise(name, modifiers, three) for three in zip(new, old, given, strict=True)]
    is_equal, ops = Register(1, is_pinned=True), []
    for n, pair in enumerate(zip(old, given, strict=True)):
        ops.append(c.lanewise("setp", ("eq", "and", kind), (is_equal, *pair, is_equal if n else 1)))
    for three in zip(new, swapped[0], old, strict=True):
        ops.append(c.lanewise("selp", (kind,), (*three, is_equal)))
    return ops


def _atomic(c: LoweringContext, m: Modifiers, operands: Operands, has_result: bool) -> None:
    name, ordering = m.one_of(*_ATOMICS), m.choice("relaxed", "acquire", "release", "acq_rel")
    operands = counted(without_cache_hints(m, operands), 2 + has_result + (name == "cas"))
    place = c.place(operands[has_result], space_of(m))
    kind, given = _elements(c, m, operands[has_result + 1])
    swapped = [c.scalars(operand) for operand in operands[has_result + 2 :]]
    results = c.scalars(operands[0]) if has_result and operands[0] is not None else []
    if any(len(group) != len(given) for group in (*swapped, results or given)):
        raise Malformed("its operands do not fit its type")
    m.has("noftz")
    flags = _ORDERINGS[ordering] if ordering else state.ACQUIRES_AFTER_FENCE
    site = c.site("atomic", scope=_scope(m))
    atomic(c, name, kind, place, site, flags, results, given, *swapped)


def atomic(
    c: LoweringContext,
    name: str,
    kind: str,
    place: Place,
    site: Site,
    flags: int,
    *groups: list[Source],
) -> None:
    """`groups` are the results and the operands. "lt" and "gt" store where the old value is so."""
    results, given, *swapped = groups
    if (name, kind, place.space) == ("add", "f32", None):
        # It flushes subnormals in global memory alone.
        tag = c.compute("shr.u64", place.base, state.TAG_SHIFT)
        is_shared = c.compute("setp.eq.u64", tag, state.SHARED_TAG)
        for space, test in ("shared", is_shared), ("global", c.compute("not.pred", is_shared)):
            with c.only_if(test):
                moved = place._replace(space=space).moved(-WINDOWS.get(space, 0))
                atomic(c, name, kind, moved, site, flags, *groups)
        return
    old, new = ([Register(slot_width(kind), is_pinned=True) for _ in given] for _ in range(2))
    flushes = name == "add" and kind == "f32" and place.space != "shared"
    inner = _update(c, name, kind, flushes, new, old, given, *swapped)
    op = c.access(stores.atomic, place, kind, old + new, site, name != "exch", flags=flags)
    op.inner = tuple(inner)
    op.reads = tuple(r for each in (op, *inner) for r in each.reads if not r.is_pinned)
    op.expected = tuple(r for r in given if isinstance(r, Register) and name == "cas")
    for result, value in zip(results, old, strict=False):
        c.assign(f"mov.b{TYPE_BITS[kind]}", result, value)


def _proxy_fence(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    """No two addresses are aliases here."""
    kind = m.one_of("alias", "async", "async::generic", "tensormap::generic")
    m.ignore("release", "sync_restrict::", "global", "shared", *_SCOPES)
    if m.has("acquire") and kind == "tensormap::generic":
        c.emit(bulk_copies.acquire_map, [c.generic(c.place(counted(operands, 2)[0], None))])
    if kind != "alias":
        c.emit(clocks.proxy_fence)


def _fence(c: LoweringContext, m: Modifiers, operands: Operands, default: str) -> None:
    if m.has("proxy"):
        _proxy_fence(c, m, operands)
        return
    counted(operands, 0)
    m.ignore("mbarrier_init", "sync_restrict::")
    flags = _ORDERINGS[m.choice(*_ORDERINGS) or default]
    c.emit(clocks.fence, site=c.site("fence", scope=_SCOPES[m.one_of(*_SCOPES)]), flags=flags)


def _convert_address(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    result, source = counted(operands, 2)
    is_inward, space = m.has("to"), space_of(m)
    window = WINDOWS.get(space or "", 0)
    if m.type != "u64":
        raise NotEmulated
    if space == "parameter" and not is_inward:
        c.assign("mov.b64", result, c.parameter_address(source))
    elif window and not is_inward:
        c.assign("add.u64", result, c.compute("cvt.s64.s32", source), window)
    else:
        c.assign("sub.u64", result, source, window)


def in_block(c: LoweringContext, address: Register, rank: Source) -> Register:
    """The same place in the shared memory of another block of the cluster."""
    bounded = c.compute("min.u32", rank, state.MAX_CLUSTER - 1)
    distance = c.compute("xor.b32", bounded, Special("%cluster_ctarank"))
    kind, bits = f"b{address.width}", state.MAX_CLUSTER.bit_length() - 1
    distance = c.compute("cvt.u64.u32", distance) if address.width == 64 else distance
    return c.compute(f"bfi.{kind}", distance, address, state.RANK_SHIFT, bits)


def _map_address(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    result, source, rank = counted(operands, 3)
    m.has("shared::cluster")
    c.assign(f"mov.{m.type}", result, in_block(c, c.compute(f"mov.{m.type}", source), rank))


def _rank_of(c: LoweringContext, address: Source) -> Register:
    """Xor the block's own."""
    low = c.compute("cvt.u32.u32", address)
    return c.compute("bfe.u32", low, state.RANK_SHIFT, state.MAX_CLUSTER.bit_length() - 1)


def _get_rank(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    result, source = counted(operands, 2)
    m.has("shared::cluster")
    c.assign("xor.b32", result, _rank_of(c, source), Special("%cluster_ctarank"))


def _is_in_space(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    result, source = counted(operands, 2)
    is_own = "shared" in m.unread or "shared::cta" in m.unread
    space, tag = space_of(m), c.compute("shr.u64", source, state.TAG_SHIFT)
    if space in WINDOWS:
        is_near = c.compute("setp.eq.u32", _rank_of(c, source), 0) if is_own else 1
        c.assign("setp.eq.and.u64", result, tag, WINDOWS[space] >> state.TAG_SHIFT, is_near)
        return
    if space is None:
        raise Malformed("it needs a space")
    presets = c.program.presets.items()
    bases = [r for key, r in presets if not isinstance(key, str) and key.space == "constant"]
    is_constant: Source = 0
    for base in bases if space != "parameter" else [c.parameters().base]:
        other = c.compute("shr.u64", base, state.TAG_SHIFT)
        is_constant = c.compute("setp.eq.or.u64", tag, other, is_constant)
    if space == "global":
        is_other = c.compute("setp.eq.or.u64", tag, state.SHARED_TAG, is_constant)
        c.assign("not.pred", result, c.compute("setp.eq.or.u64", tag, state.LOCAL_TAG, is_other))
    else:
        c.assign("mov.pred", result, is_constant)


def _hint(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    """It moves nothing but lines of a cache, and never faults."""
    space_of(m)
    m.ignore("L1", "L2", "tensormap")


def _create_policy(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    m.ignore("fractional", "range", "cvt", "global", "L2")
    c.assign("mov.b64", *counted(operands[:1], 1), 0)


LOWERINGS = {
    "ld": lambda c, m, operands: _load_or_store(c, m, operands, True),
    "ldu": lambda c, m, operands: _load_or_store(c, m, operands, True),
    "st": lambda c, m, operands: _load_or_store(c, m, operands, False),
    "atom": lambda c, m, operands: _atomic(c, m, operands, True),
    "red": lambda c, m, operands: _atomic(c, m, operands, False),
    "fence": lambda c, m, operands: _fence(c, m, operands, "acq_rel"),
    "membar": lambda c, m, operands: _fence(c, m, operands, "sc"),
    "cvta": _convert_address,
    "mapa": _map_address,
    "getctarank": _get_rank,
    "isspacep": _is_in_space,
    "createpolicy": _create_policy,
    **dict.fromkeys(("prefetch", "prefetchu", "applypriority"), _hint),
}
