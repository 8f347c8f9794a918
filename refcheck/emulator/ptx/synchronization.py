"""Lowers barriers and warp collectives."""

from refcheck.emulator.engine.form import Constant, Value
from refcheck.emulator.engine.runtime import barriers, clusters, collectives, control, warpgroups
from refcheck.emulator.engine.sanitizer import predecessor
from refcheck.emulator.engine.state import ALL_LANES, RELEASES
from refcheck.emulator.ptx.context import LoweringContext
from refcheck.emulator.ptx.instructions.form import Malformed, Modifiers, NotEmulated
from refcheck.emulator.ptx.memory import Operands, counted, literal
from refcheck.emulator.ptx.syntax import Group, Operand

_ZERO = Constant(0, 32)
_SHUFFLES = {
    "up": collectives.UP,
    "down": collectives.DOWN,
    "bfly": collectives.BUTTERFLY,
    "idx": collectives.INDEX,
}
_VOTES = {
    "all": collectives.ALL,
    "any": collectives.ANY,
    "uni": collectives.UNIFORM,
    "ballot": collectives.BALLOT,
}
_REDUCTIONS = {
    name: getattr(collectives, name.upper()) for name in ("add", "min", "max", "and", "or", "xor")
}


def _collective(
    c: LoweringContext,
    action: str,
    mode: int,
    members: Operand | Value,
    results: Operand = None,
    value: tuple[Value, int] = (_ZERO, collectives.UNSIGNED),
    controls: Operands = (0, 0),
) -> None:
    number, flag = (
        results.parts if type(results) is Group and len(results.parts) == 2 else (results, None)
    )
    writes = [c.result(number, "b32"), c.result(flag, "pred")]
    words = [
        mode,
        c.exactly(members, "b32"),
        *writes,
        *value,
        *(c.exactly(o, "b32") for o in controls),
    ]
    c.emit(collectives.collective, words, writes, site=c.site(action))


def converge(c: LoweringContext, action: str) -> None:
    """Waits for the whole warp, as `.sync.aligned` says."""
    _collective(c, action, collectives.CONVERGE, ALL_LANES)


def synchronize_warp(c: LoweringContext, action: str) -> None:
    """As `converge`, for an instruction whose accesses are the whole warp's."""
    _collective(c, action, collectives.SYNC, ALL_LANES)


def _with_members(
    c: LoweringContext, m: Modifiers, operands: Operands, count: int
) -> tuple[Operand | Value, ...]:
    """The forms from before Volta take whichever lanes are there."""
    if m.has("sync"):
        return counted(operands, count + 1)
    active = c.result(None, "b32")
    c.emit(control.active_mask, [active], [active])
    return (*counted(operands, count), active)


def _shuffle(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    mode, members = _SHUFFLES[m.one_of(*_SHUFFLES)], _with_members(c, m, operands, 4)[-1]
    value = c.exactly(operands[1], "b32"), collectives.UNSIGNED
    _collective(c, "shuffle", mode, members, operands[0], value, operands[2:4])


def _vote(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    mode, members = _VOTES[m.one_of(*_VOTES)], _with_members(c, m, operands, 2)[-1]
    results = operands[0] if mode == collectives.BALLOT else Group("|", (None, operands[0]))
    _collective(c, "vote", mode, members, results, c.predicate(operands[1]))


def _match(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    results, source, members = counted(operands, 3)
    m.one_of("sync")
    mode = collectives.MATCH_ANY if m.one_of("any", "all") == "any" else collectives.MATCH_ALL
    if m.type not in ("b32", "b64"):
        raise NotEmulated
    kind = collectives.WIDE if m.type == "b64" else collectives.UNSIGNED
    _collective(c, "match", mode, members, results, (c.exactly(source, m.type), kind))


def _reduce(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    result, source, members = counted(operands, 3)
    m.one_of("sync")
    if m.type not in ("b32", "u32", "s32"):
        raise NotEmulated
    value = (
        c.exactly(source, m.type),
        collectives.SIGNED if m.type == "s32" else collectives.UNSIGNED,
    )
    _collective(c, "warp reduction", _REDUCTIONS[m.one_of(*_REDUCTIONS)], members, result, value)


def _elect(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    m.one_of("sync")
    results, members = counted(operands, 2)
    _collective(c, "election", collectives.ELECT, members, results)


def _active_mask(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    result = c.result(counted(operands, 1)[0], "b32")
    c.emit(control.active_mask, [result], [result])


def _cluster_barrier(c: LoweringContext, m: Modifiers) -> None:
    m.ignore("aligned", "acquire", "release")
    converge(c, "cluster barrier")
    if m.one_of("arrive", "wait") == "wait":
        c.until_done(clusters.try_wait, [], "cluster barrier")
    else:
        flags = 0 if m.has("relaxed") else RELEASES
        c.emit(clusters.arrive, site=c.site("cluster barrier"), flags=flags)


def _barrier(c: LoweringContext, m: Modifiers, operands: Operands, is_aligned: bool) -> None:
    if m.has("cluster"):
        _cluster_barrier(c, m)
        return
    m.has("cta")
    is_aligned, name = m.has("aligned") or is_aligned, m.one_of("sync", "arrive", "red")
    if m.has("warp"):
        _collective(c, "__syncwarp()", collectives.SYNC, counted(operands or (ALL_LANES,), 1)[0])
        return
    mode = barriers.ARRIVE if name == "arrive" else barriers.WAIT
    result, predicate = c.result(None, "pred"), (Constant(0, 1), False)
    if name == "red" and len(operands) > 2:
        operation = m.one_of("popc", "and", "or")
        mode = {"popc": barriers.COUNT, "and": barriers.AND, "or": barriers.OR}[operation]
        result = c.result(operands[0], "u32" if operation == "popc" else "pred")
        predicate, operands = c.predicate(operands[-1]), operands[1:-1]  # type: ignore[assignment]
    if len(operands) not in (1, 2):
        raise Malformed("it takes a barrier's number, and perhaps a count of threads")
    # Without lines, the copies that an optimiser made of one barrier cannot be told from two.
    is_uniform = is_aligned and operands == (0,) and c.location.line is not None
    number, threads = (c.exactly(operand, "u32") for operand in (*operands, 0)[:2])
    words = [mode, is_aligned, is_uniform, number, threads, result, *predicate]
    site = c.site("__syncthreads()" if operands == (0,) else "barrier")
    c.emit(barriers.barrier, words, [result], site=site)


def _sleep(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    c.emit(control.sleep)


def _dependency(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    is_wait = m.one_of("launch_dependents", "wait") == "wait"
    c.emit(predecessor.wait if is_wait else predecessor.trigger)


def _set_registers(c: LoweringContext, m: Modifiers, operands: Operands) -> None:
    m.ignore("inc", "dec", "sync", "aligned")
    c.until_done(warpgroups.try_resize, [literal(*counted(operands, 1))], "setmaxnreg")


LOWERINGS = {
    "shfl": _shuffle,
    "vote": _vote,
    "match": _match,
    "redux": _reduce,
    "elect": _elect,
    "activemask": _active_mask,
    "bar": lambda c, m, operands: _barrier(c, m, operands, True),
    "barrier": lambda c, m, operands: _barrier(c, m, operands, False),
    "nanosleep": _sleep,
    "griddepcontrol": _dependency,
    "setmaxnreg": _set_registers,
    # No profiler listens.
    "pmevent": lambda c, m, operands: m.ignore("mask"),
}
