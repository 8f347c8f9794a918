"""Puts a routine's blocks in the order in which parted lanes meet again soonest.

That order is topological but for loops. A loop's blocks lie together, and end in one latch, so
lanes that finish a round early wait there for the rest.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from refcheck.emulator.engine.form import Label, LineMark, Op, Routine
from refcheck.emulator.engine.runtime import barriers, control

_JUMPS = (control.branch, control.switch, control.latch)
_ENDS = (*_JUMPS, control.come_back, control.trap, barriers.exit_)


@dataclass(eq=False)
class BasicBlock(Label):
    """In the operands of its last operation, blocks take the place of labels."""

    ops: list[Op] = field(default_factory=list)
    # Where the lanes go that neither jump nor end.
    next: "BasicBlock | None" = None
    marks: list[LineMark] = field(default_factory=list)

    @property
    def successors(self) -> "list[BasicBlock]":
        jumps = self.ops[-1].labels if self.ops and self.ops[-1].handler in _JUMPS else []
        return [block for block in (*jumps, self.next) if isinstance(block, BasicBlock)]

    def redirect(self, old: "BasicBlock", new: "BasicBlock") -> None:
        self.next = new if self.next is old else self.next
        if self.ops and self.ops[-1].handler in _JUMPS:
            self.ops[-1].operands = [new if word is old else word for word in self.ops[-1].operands]


@dataclass(eq=False)
class Flow:
    blocks: list[BasicBlock]
    # The blocks of each loop, by its latch.
    loops: dict[Op, list[BasicBlock]]


def _split(routine: Routine, named: dict[Label, BasicBlock]) -> BasicBlock:
    first = block = BasicBlock()
    for item in routine:
        if isinstance(item, Label):
            block.next = named.setdefault(item, BasicBlock())
            block = block.next
        elif isinstance(item, LineMark):
            block.marks.append(item)
        elif item.handler is control.branch and item.guard is None:
            block.next, block = named.setdefault(item.labels[0], BasicBlock()), BasicBlock()
        else:
            item.operands = [
                named.setdefault(word, BasicBlock()) if isinstance(word, Label) else word
                for word in item.operands
            ]
            block.ops.append(item)
            if item.handler in _ENDS or item.handler is control.call:
                goes_on = item.guard is not None or item.handler is control.call
                following = BasicBlock()
                block.next, block = following if goes_on else None, following
    return first


def _reverse_postorder(first: BasicBlock) -> list[BasicBlock]:
    order, seen, stack = [], {first}, [(first, iter(first.successors))]
    while stack:
        block = next((block for block in stack[-1][1] if block not in seen), None)
        if block is None:
            order.append(stack.pop()[0])
        else:
            seen.add(block)
            stack.append((block, iter(block.successors)))
    return order[::-1]


def _latch(head: BasicBlock, sources: Iterable[BasicBlock]) -> BasicBlock:
    latch = BasicBlock([Op(control.latch, [head, 0])])
    for source in sources:
        source.redirect(head, latch)
    return latch


def arrange(routine: Routine, named: dict[Label, BasicBlock]) -> Flow:
    """`named` is shared by the routines of a program, whose calls name each other's labels."""
    order = _reverse_postorder(_split(routine, named))
    rank = {block: n for n, block in enumerate(order)}
    predecessors: dict[BasicBlock, list[BasicBlock]] = {block: [] for block in order}
    for block in order:
        for successor in block.successors:
            predecessors[successor].append(block)
    # The ranks of the heads of the loops around a block, from the outermost in.
    heads: dict[BasicBlock, list[float]] = {block: [] for block in order}
    places, loops = {}, {}
    for head in order:
        if tails := [block for block in predecessors[head] if rank[block] >= rank[head]]:
            body, todo = {head}, list(tails)
            while todo:
                if (block := todo.pop()) not in body and rank[block] > rank[head]:
                    body.add(block)
                    todo += predecessors[block]
            for block in body:
                heads[block].append(rank[head])
            latch = _latch(head, tails)
            places[latch], loops[latch.ops[0]] = [*heads[head], math.inf], [*body, latch]
    places.update({block: [*heads[block], rank[block]] for block in order})
    blocks: list[BasicBlock] = []
    placed: set[BasicBlock] = set()
    for block in sorted(places, key=places.__getitem__):
        blocks.append(block)
        placed.add(block)
        # Only a loop with several entries can still have a jump back that passes no latch.
        for head in placed.intersection(block.successors) if block in rank else ():
            blocks.append(_latch(head, [block]))
            loops[blocks[-1].ops[0]] = order
    return Flow(blocks, loops)


def reachable(start: BasicBlock) -> set[BasicBlock]:
    """Those that can come after it."""
    seen: set[BasicBlock] = set()
    todo = start.successors
    while todo:
        if (block := todo.pop()) not in seen:
            seen.add(block)
            todo += block.successors
    return seen
