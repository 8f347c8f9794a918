"""Finds the `return` statements of C++ in its debug build.

There a function has one `ret`, to which each such statement jumps. So does its closing brace.
"""

from refcheck.emulator.ptx.syntax import Function, Instruction, PtxLabel


def early_returns(function: Function) -> set[int]:
    """The positions of the instructions that leave it before its end."""
    body = function.body or []
    steps = [item for item in body if isinstance(item, Instruction)]
    ends, labels = set[PtxLabel](), list[PtxLabel]()
    for item in body:
        if isinstance(item, PtxLabel):
            labels.append(item)
        elif item.opcode != "st" or "param" not in item.modifiers:
            ends.update(labels if item.opcode == "ret" else ())
            labels = []
    plain = (step for step in steps if step.opcode == "bra" and step.guard is None)
    targets = (
        (step, each) for step in plain for each in step.operands if isinstance(each, PtxLabel)
    )
    jumps = [step for step, target in targets if ends.intersection(target.targets)]
    if jumps and _is_the_end(jumps[-1], steps, bool(function.results)):
        jumps.pop()
    exits = [s for s in steps if s.opcode == "exit" or (s.opcode == "ret" and s is not steps[-1])]
    return {step.position for step in (*jumps, *exits)}


def _is_the_end(last: Instruction, steps: list[Instruction], has_result: bool) -> bool:
    """It is not after an endless loop. The end is left of every statement, or is the last one."""
    if last.source is None:
        return False
    others = (step.source for step in steps if step.source and step.source != last.source)
    margin = min((source.column for source in others if source.line and source.column), default=0)
    return last.source.column < margin + has_result
