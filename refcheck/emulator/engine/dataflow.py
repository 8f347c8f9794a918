"""What becomes of each loaded value, which decides how the load is checked."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from refcheck.emulator.engine.flow import Block, Flow
from refcheck.emulator.engine.form import Constant, Op, Register, Site, Value
from refcheck.emulator.engine.lanes import Lanewise
from refcheck.emulator.engine.runtime import barriers, collectives, control, loads, stores
from refcheck.emulator.engine.state import GPU_SCOPE, NO_RACES, POLLS, MemoryOp
from refcheck.emulator.engine.state import Op as NativeOp

# The places of fields among a memory operation's words.
_DISPLACEMENT, _SIZE, _ELEMENT_BYTES, _COUNT, _LANE_BYTES, _CHECKED, _VALUES = (
    (MemoryOp.OFFSETS[name] - NativeOp.BYTES) // 8
    for name in (
        "displacement",
        "size",
        "element_bytes",
        "count",
        "lane_bytes",
        "checked",
        "values",
    )
)
_SHUFFLED = (collectives.CollectiveOp.OFFSETS["value"] - NativeOp.BYTES) // 8
_STEERING = (control.branch, control.switch, barriers.exit_, control.come_back)


def ops_of(blocks: Iterable[Block]) -> Iterator[Op]:
    return (op for block in blocks for op in block.ops)


def sources(
    wanted: Iterable[Register], ops: Iterable[Op], passes: Callable[[Op], bool] = lambda op: True
) -> set[Register]:
    """These registers, and all that they are computed from."""
    writers = defaultdict(list)
    for op in filter(passes, ops):
        for register in op.writes:
            writers[register].append(op)
    found, todo = set(), list(wanted)
    while todo:
        if (register := todo.pop()) not in found:
            found.add(register)
            todo += [source for op in writers[register] for source in op.inputs]
    return found


def _is_copy(op: Op) -> bool:
    return isinstance(op.handler, Lanewise) and op.handler.is_copy


def loop_state(loop: list[Op]) -> set[Register]:
    """The registers that can change what a loop does to the world."""
    effects = (op for op in loop if not isinstance(op.handler, Lanewise))
    return sources((register for op in effects for register in op.inputs), loop)


def _awaited(flows: list[Flow]) -> set[Register]:
    """What decides, within a loop, when it ends; also by way of shared memory."""
    found: set[Register] = set()
    for body in (body for flow in flows for body in flow.loops.values()):
        inside, ops = set(body), list(ops_of(body))
        leaving = [b.ops[-1] for b in body if b.ops and not inside.issuperset(b.successors)]
        ends = [op for op in ops if op.handler is barriers.exit_]
        wanted = sources((r for op in (*leaving, *ends) for r in op.inputs), ops)
        reads = (op for op in ops if op.handler is loads.load and wanted.intersection(op.writes))
        if any(op.space == "shared" and op.site and not op.site.scope for op in reads):
            writes = (op for op in ops if op.handler is stores.store and op.space == "shared")
            wanted |= sources((register for op in writes for register in op.reads), ops)
        found |= wanted
    return found


def classify_loads(flows: list[Flow]) -> None:
    ops = [op for flow in flows for op in ops_of(flow.blocks)]
    # An atomic's own copy of its result is no use of it.
    used = sources((r for op in ops if not _is_copy(op) for r in op.inputs), ops, _is_copy)
    stored = sources(
        (r for op in ops if op.handler is stores.store for r in _stored(op)), ops, _is_copy
    )
    others = (op for op in ops if not _is_copy(op))
    needed = (r for op in others for r in op.inputs if op.space != "shared" or r not in _stored(op))
    only_copied = used - sources(needed, ops, _is_copy)
    steering: set[Register] = set()
    awaited: set[Register] = set()
    guesses: set[Register] = set()
    if any(op.site and op.site.scope and op.writes for op in ops):
        steering = sources((r for op in ops if op.handler in _STEERING for r in op.inputs), ops)
        awaited = _awaited(flows)
        guesses = sources((r for op in ops for r in op.expected), ops, _is_copy)
    for op in ops:
        if op.handler not in (loads.load, stores.atomic) or op.site is None:
            continue
        site, is_used = op.site, not used.isdisjoint(op.writes)
        is_awaited = not awaited.isdisjoint(op.writes)
        is_flag = not steering.isdisjoint(op.writes) and stored.isdisjoint(op.writes)
        site = site._replace(is_copied=not only_copied.isdisjoint(op.writes))
        if op.handler is loads.load:
            elements = enumerate(op.operands[_VALUES:])
            checked = op.operands[_CHECKED]
            assert isinstance(checked, int)
            op.operands[_CHECKED] = checked & sum(1 << n for n, word in elements if word in used)
            if not site.scope and not guesses.isdisjoint(op.writes):
                # The first guess of a compare-and-swap loop may be stale: the loop mends that.
                op.site = site._replace(scope=GPU_SCOPE)
                continue
        if site.is_volatile and (is_awaited or (is_flag and op.space != "shared")):
            site = site._replace(is_volatile=False)
        op.site = site._replace(observes=bool(site.scope) and is_used and not site.is_volatile)
        op.flags |= POLLS * bool(site.scope and is_awaited)
    for block in (block for flow in flows for block in flow.blocks):
        block.ops = [each for op in block.ops for each in (*_used_parts(op, used), op)]


def _stored(op: Op) -> list[Register]:
    values = op.operands[_VALUES:] if op.handler is stores.store else ()
    return [word for word in values if isinstance(word, Register)]


def _used_parts(op: Op, used: set[Register]) -> Iterator[Op]:
    """An optimiser widens the loads of some members to a vector. Only those members can race."""
    is_plain = op.handler is loads.load and op.space not in ("local", "parameter")
    if is_plain and op.site and not op.site.scope and 0 < len(used & {*op.writes}) < len(op.writes):
        for number, register in enumerate(op.writes):
            if register in used:
                words: list[Any] = [*op.operands[:_VALUES], Register(register.width)]
                words[_SIZE], words[_COUNT], words[_CHECKED] = words[_ELEMENT_BYTES], 1, 0
                words[_DISPLACEMENT] += number * words[_SIZE]
                site = op.site._replace(size=words[_SIZE])
                yield replace(op, operands=words, writes=(words[-1],), site=site)
        op.flags |= NO_RACES


def choose_quick_loads(flows: list[Flow]) -> None:
    """Last of all, since the other passes know a load by its handler."""
    for op in (op for flow in flows for op in ops_of(flow.blocks) if op.handler is loads.load):
        sizes = {op.operands[field] for field in (_ELEMENT_BYTES, _LANE_BYTES)}
        if (
            op.space == "shared"
            and sizes == {4}
            and op.site
            and not (op.site.scope or op.flags & NO_RACES)
        ):
            op.handler = loads.load_shared_words


@cache
def _combining(count: int, needs_all: bool) -> Lanewise:
    handler = Lanewise()
    result = handler.load(1, 1)
    for number in range(2, count + 1):
        result = result & handler.load(number, 1) if needs_all else result | handler.load(number, 1)
    handler.store(0, result)
    return handler


def _maybe_unassigned(flow: Flow, preset: set[Register]) -> set[Register]:
    """Registers that some path reads before any write."""
    exposed, killed, bits = {}, {}, dict[Register, int]()
    for block in flow.blocks:
        written: set[Register] = set()
        exposed[block] = 0
        for op in block.ops:
            for register in op.inputs:
                if register not in written and register not in preset and not register.is_pinned:
                    exposed[block] |= bits.setdefault(register, 1 << len(bits))
            written.update(op.writes)
        killed[block] = written
    masks = {block: sum(bits.get(r, 0) for r in written) for block, written in killed.items()}
    live, has_changed = dict(exposed), True
    while has_changed:
        has_changed = False
        for block in reversed(flow.blocks):
            for successor in block.successors:
                if added := live[successor] & ~masks[block] & ~live[block]:
                    live[block], has_changed = live[block] | added, True
    return {register for register, bit in bits.items() if live[flow.blocks[0]] & bit}


def _is_shuffle(op: Op) -> bool:
    modes = range(collectives.UP, collectives.INDEX + 1)
    return op.handler is collectives.collective and op.operands[0] in modes


@cache
def _is_nonzero() -> Lanewise:
    handler = Lanewise()
    handler.store(0, handler.load(1, 32).ne(0))
    return handler


def _shuffling_flag(op: Op, source: Register, target: Register) -> list[Op]:
    """A flag goes from lane to lane as its value does."""
    results, words = (Register(32), Register(1)), list(op.operands)
    words[_SHUFFLED - 2 : _SHUFFLED + 2] = *results, source, collectives.PREDICATE
    return [
        replace(op, operands=words, reads=(*op.reads, source), writes=results),
        Op(_is_nonzero(), [target, results[0]], results[:1], (target,), op.guard, op.is_negated),
    ]


def check_assignment(flow: Flow, preset: set[Register]) -> None:
    """Follows unassigned variables through arithmetic, to a branch, an address or an output."""
    tainted, readers = _maybe_unassigned(flow, preset), defaultdict(list)
    for op in ops_of(flow.blocks):
        for register in op.reads if isinstance(op.handler, Lanewise) or _is_shuffle(op) else ():
            readers[register].append(op)
    todo = list(tainted)
    while todo:
        added = {r for op in readers[todo.pop()] for r in op.writes} - tainted
        tainted |= added
        todo += added
    flags = {register: Register(1) for register in tainted}

    def assign(flag: Register, values: list[Value], op: Op | None = None) -> Op:
        handler = _combining(len(values), op is None or not _is_copy(op))
        reads = tuple(value for value in values if isinstance(value, Register))
        guard = (op.guard, op.is_negated) if op else (None, False)
        return Op(handler, [flag, *values], reads, (flag,), *guard)

    for block in flow.blocks if tainted else ():
        ops = [assign(f, [Constant(0, 1)]) for f in flags.values() if block is flow.blocks[0]]
        for op in block.ops:
            for register in _needed(op) if op.site else ():
                if register in flags and op.site:
                    site = Site(op.site.action, op.site.location)
                    ops.append(Op(control.unassigned, [], (), (), flags[register], True, site))
            values: list[Value] = [flags.get(r, Constant(1, 1)) for r in op.reads if r.width > 1]
            if not _is_copy(op) or not values:
                values = [flags[r] for r in op.reads if r in flags]
            if not isinstance(op.handler, Lanewise) or not values:
                values = [Constant(1, 1)]
            written = [flags[register] for register in op.writes if register in flags]
            value = op.operands[_SHUFFLED] if _is_shuffle(op) else None
            if isinstance(value, Register) and value in flags:
                ops += _shuffling_flag(op, flags[value], written.pop(0))
            ops += [assign(flag, values, op) for flag in written]
            ops.append(op)
        block.ops = ops


def _needed(op: Op) -> tuple[Register, ...]:
    if op.handler in _STEERING:
        return op.inputs
    is_output = op.handler in (loads.load, stores.store, stores.atomic) and op.guard is None
    return op.reads if is_output and op.space in (None, "global") else ()
