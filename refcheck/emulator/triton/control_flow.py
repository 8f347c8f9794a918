"""The control flow of a PTX function, before it is lowered. An instruction goes by its place."""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from itertools import pairwise

from refcheck.emulator.ptx.syntax import Instruction, PtxLabel


def _set_bits(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


def _destinations(label: PtxLabel) -> list[PtxLabel]:
    """An operand names a label, or a list of such operands."""
    return [each for inner in label.targets for each in _destinations(inner)] or [label]


class ControlFlow:
    def __init__(self, body: Sequence[Instruction | PtxLabel]) -> None:
        self.steps: list[Instruction] = []
        places = {}
        for item in body:
            if isinstance(item, PtxLabel):
                places[item] = len(self.steps)
            else:
                self.steps.append(item)
        self._end = end = len(self.steps)
        jumps: dict[int, list[int]] = {}
        for at, step in enumerate(self.steps):
            if step.opcode in ("bra", "brx", "ret", "exit"):
                labels = [o for o in step.operands if isinstance(o, PtxLabel)]
                targets = [places[each] for label in labels for each in _destinations(label)]
                jumps[at] = (targets or [end]) + [at + 1] * (step.guard is not None)
        # A basic block goes by its start.
        self._stops = dict(pairwise(sorted({0, end, *places.values(), *(at + 1 for at in jumps)})))
        self._successors = {at: jumps.get(stop - 1, [stop]) for at, stop in self._stops.items()}

    def _postdominators(self, bit: dict[int, int]) -> dict[int, int]:
        found, before = dict.fromkeys(self._stops, -1) | {self._end: bit[self._end]}, None
        while before != found:
            before = dict(found)
            for start in reversed(self._stops):
                common = reduce(operator.and_, (found[each] for each in self._successors[start]))
                found[start] = common | bit[start]
        return found

    def decided_by_branches(self) -> dict[int, list[int]]:
        """For each branch that ends no loop, the instructions that run before its two ways meet."""
        bit = {start: 1 << n for n, start in enumerate([*self._stops, self._end])}
        postdominators, decided = self._postdominators(bit), {}
        for start, stop in self._stops.items():
            seen, blocks = postdominators[start] & ~bit[start], [start]
            for block in blocks:
                for successor in self._successors[block]:
                    if not seen & bit[successor]:
                        seen |= bit[successor]
                        blocks.append(successor)
            if self.steps[stop - 1].opcode == "bra" and seen >= 0 and not seen & bit[start]:
                decided[stop - 1] = [at for b in blocks[1:] for at in range(b, self._stops[b])]
        return decided

    def reaching_definitions(
        self, reads: Sequence[Sequence[Hashable]], writes: Sequence[Sequence[Hashable]]
    ) -> list[list[int]]:
        """For each instruction, those whose results it may read."""
        # A bit for each write of a register.
        writer, of_register, of_step = list[int](), defaultdict[Hashable, int](int), list[int]()
        for at, registers in enumerate(writes):
            for register in registers:
                of_register[register] |= 1 << len(writer)
                writer.append(at)
            of_step.append((1 << len(registers)) - 1 << len(writer) - len(registers))

        def after(at: int, live: int) -> int:
            for register in writes[at] if self.steps[at].guard is None else ():
                live &= ~of_register[register]
            return live | of_step[at]

        def through(start: int, live: int) -> int:
            return reduce(lambda live, at: after(at, live), range(start, self._stops[start]), live)

        made, kept = ({start: through(start, live) for start in self._stops} for live in (0, -1))
        entering, before = dict.fromkeys([*self._stops, self._end], 0), None
        while before != entering:
            before = dict(entering)
            for start, successors in self._successors.items():
                for successor in successors:
                    entering[successor] |= entering[start] & kept[start] | made[start]
        found = []
        for start, stop in self._stops.items():
            live = entering[start]
            for at in range(start, stop):
                found.append(
                    [writer[n] for r in reads[at] for n in _set_bits(live & of_register[r])]
                )
                live = after(at, live)
        return found
