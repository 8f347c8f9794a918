"""Finds uses of the registers that a `wgmma` owns until it is waited for.

An analysis of all paths finds where that may be so, and a check at run time tells whether it is.
A copy is no use: compilers move accumulators about, and the assembler gives them all one place.
"""

from dataclasses import dataclass, field

from refcheck.emulator.engine.dataflow import is_copy, ops_of, sources
from refcheck.emulator.engine.flow import BasicBlock, Flow
from refcheck.emulator.engine.form import Op, Register, Site
from refcheck.emulator.engine.runtime import loads, stores, warpgroups
from refcheck.emulator.engine.state import NativeOp

_NEEDS_FENCE, _GROUP, _A, _COUNT = (
    (warpgroups.MultiplyOp.OFFSETS[name] - NativeOp.BYTES) // 8
    for name in ("needs_fence", "group", "a", "count")
)
# A wait names at most this many groups.
_OLDEST = 64
_ACCESSES = loads.load, stores.store


@dataclass
class _State:
    # For each product that may be under way: the commits since, on the path with the fewest.
    ages: dict[Op, int] = field(default_factory=dict)
    # The registers with its results, and those of its A.
    sums: dict[Op, set[Register]] = field(default_factory=dict)
    # What the thread itself has computed or used since the last fence.
    touched: set[Register] = field(default_factory=set)

    def add(self, other: "_State") -> bool:
        """Returns whether that changed anything."""
        has_changed = not other.touched <= self.touched
        self.touched |= other.touched
        for product, age in other.ages.items():
            sums = self.sums.setdefault(product, set())
            has_changed |= age < self.ages.get(product, age + 1) or not other.sums[product] <= sums
            self.ages[product] = min(age, self.ages.get(product, age))
            sums |= other.sums[product]
        return has_changed

    def owners(self, op: Op, local: set[str | None]) -> list[tuple[Op, str]]:
        """The products that may own a register which this uses, and how. `local` are the spaces
        that may be local memory, where a front end keeps the arrays that become registers."""
        is_moved = is_copy(op) or (op.handler in _ACCESSES and op.space in local)
        used = () if is_moved else (*op.reads, *op.writes)
        found = []
        for product, sums in self.sums.items():
            if op.handler is warpgroups.multiply:
                is_chained = op.operands[_COUNT] == product.operands[_COUNT]
                used = (*_factors(op), *(() if is_chained else op.writes))
            if not sums.isdisjoint(used):
                found.append((product, "use"))
            elif not _factors(product).isdisjoint(op.writes):
                found.append((product, "write"))
        return found

    def step(self, op: Op, operands: set[Register]) -> None:
        if op.handler is warpgroups.multiply:
            self.ages[op] = 0
            self.sums[op] = self.sums.get(op, set()) | set(op.writes)
        elif op.handler is warpgroups.fence:
            self.touched.clear()
        elif op.handler is warpgroups.commit_group and op.guard is None:
            self.ages = {product: min(age + 1, _OLDEST) for product, age in self.ages.items()}
        elif op.handler is warpgroups.try_wait and op.guard is None:
            pending = op.operands[1]
            assert isinstance(pending, int)
            self.ages = {product: age for product, age in self.ages.items() if age <= pending}
            self.sums = {product: self.sums[product] for product in self.ages}
        elif is_copy(op):
            for group in (*self.sums.values(), self.touched):
                if not group.isdisjoint(op.reads):
                    group.update(op.writes)
                elif op.guard is None:
                    group.difference_update(op.writes)
            if not op.reads:
                self.touched.update(operands.intersection(op.writes))
        else:
            self.touched.update(operands.intersection((*op.reads, *op.writes)))
            for sums in self.sums.values() if op.guard is None else ():
                sums.difference_update(op.writes)


def _factors(product: Op) -> set[Register]:
    return {word for word in product.operands[_A : _A + 4] if isinstance(word, Register)}


def check_ownership(flow: Flow, has_local_memory: bool) -> None:
    ops = list(ops_of(flow.blocks))
    if not (products := [op for op in ops if op.handler is warpgroups.multiply]):
        return
    operands = sources((r for op in products for r in (*op.writes, *_factors(op))), ops, is_copy)
    states: dict[BasicBlock, _State] = {flow.blocks[0]: _State()}
    todo = {flow.blocks[0]}
    while todo:
        for block in (block for block in flow.blocks if block in todo):
            todo.remove(block)
            (state := _State()).add(states[block])
            for op in block.ops:
                state.step(op, operands)
            for successor in block.successors:
                is_new = successor not in states
                if states.setdefault(successor, _State()).add(state) or is_new:
                    todo.add(successor)
    local = {"local", None} if has_local_memory else set()
    for block, state in states.items():
        checked = []
        for op in block.ops:
            for product, action in state.owners(op, local):
                site = Site(action, op.site.location if op.site else op.location)
                group = product.operands[_GROUP]
                assert isinstance(group, Register) and product.site is not None
                words = group, product.site
                guard = op.guard, op.is_negated
                checked.append(Op(warpgroups.check_owner, [*words], (group,), (), *guard, site))
            if op.handler is warpgroups.multiply:
                op.operands[_NEEDS_FENCE] = not state.touched.isdisjoint(
                    {*op.writes, *_factors(op)}
                )
            state.step(op, operands)
            checked.append(op)
        block.ops = checked
