"""What becomes of each loaded value, which decides how the load is checked."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from refcheck.emulator.engine.flow import BasicBlock, Flow
from refcheck.emulator.engine.form import Op, Register
from refcheck.emulator.engine.lanes import Lanewise
from refcheck.emulator.engine.runtime import barriers, control, loads, stores
from refcheck.emulator.engine.state import GPU_SCOPE, NO_RACES, POLLS, MemoryOp, NativeOp

# The places of fields among a memory operation's words.
_DISPLACEMENT, _SIZE, ELEMENT_BYTES, _COUNT, _LANE_BYTES, _CHECKED, VALUES = (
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
STEERING = (control.branch, control.switch, barriers.exit_, control.come_back)


def ops_of(blocks: Iterable[BasicBlock]) -> Iterator[Op]:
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


def is_copy(op: Op) -> bool:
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
    used = sources((r for op in ops if not is_copy(op) for r in op.inputs), ops, is_copy)
    stored = sources(
        (r for op in ops if op.handler is stores.store for r in _stored(op)), ops, is_copy
    )
    others = (op for op in ops if not (is_copy(op) or getattr(op.handler, "is_mask", False)))
    needed = (r for op in others for r in op.inputs if op.space != "shared" or r not in _stored(op))
    only_copied = used - sources(needed, ops, is_copy)
    steering: set[Register] = set()
    awaited: set[Register] = set()
    guesses: set[Register] = set()
    if any(op.site and op.site.scope and op.writes for op in ops):
        steering = sources((r for op in ops if op.handler in STEERING for r in op.inputs), ops)
        awaited = _awaited(flows)
        guesses = sources((r for op in ops for r in op.expected), ops, is_copy)
    for op in ops:
        if op.handler not in (loads.load, stores.atomic) or op.site is None:
            continue
        site, is_used = op.site, not used.isdisjoint(op.writes)
        is_awaited = not awaited.isdisjoint(op.writes)
        is_flag = not steering.isdisjoint(op.writes) and stored.isdisjoint(op.writes)
        site = site._replace(is_copied=not only_copied.isdisjoint(op.writes))
        if op.handler is loads.load:
            elements = enumerate(op.operands[VALUES:])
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
    values = op.operands[VALUES:] if op.handler is stores.store else ()
    return [word for word in values if isinstance(word, Register)]


def _used_parts(op: Op, used: set[Register]) -> Iterator[Op]:
    """An optimiser widens the loads of some members to a vector. Only those members can race."""
    is_plain = op.handler is loads.load and op.space not in ("local", "parameter")
    if is_plain and op.site and not op.site.scope and 0 < len(used & {*op.writes}) < len(op.writes):
        for number, register in enumerate(op.writes):
            if register in used:
                words: list[Any] = [*op.operands[:VALUES], Register(register.width)]
                words[_SIZE], words[_COUNT], words[_CHECKED] = words[ELEMENT_BYTES], 1, 0
                words[_DISPLACEMENT] += number * words[_SIZE]
                site = op.site._replace(size=words[_SIZE])
                yield replace(op, operands=words, writes=(words[-1],), site=site)
        op.flags |= NO_RACES


def choose_quick_loads(flows: list[Flow]) -> None:
    """Last of all, since the other passes know a load by its handler."""
    for op in (op for flow in flows for op in ops_of(flow.blocks) if op.handler is loads.load):
        sizes = {op.operands[field] for field in (ELEMENT_BYTES, _LANE_BYTES)}
        if (
            op.space == "shared"
            and sizes == {4}
            and op.site
            and not (op.site.scope or op.flags & NO_RACES)
        ):
            op.handler = loads.load_shared_words
