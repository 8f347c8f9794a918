"""What a launch shows that may explain a failure, though it is no fault in itself."""

from collections.abc import Iterator
from itertools import combinations

from refcheck.emulator.engine.assembler import Executable
from refcheck.emulator.engine.plan import Result
from refcheck.emulator.engine.worker import LaunchShape
from refcheck.findings import Cause

# A register's name, what the source calls it, and what it counts.
_POSITIONS = ("%ctaid", "blockIdx", "blocks"), ("%tid", "threadIdx", "threads")


def _of_the_shape(executable: Executable, shape: LaunchShape) -> Iterator[str]:
    used, name = executable.used_registers, executable.program.name
    # An atomic can hand out the work.
    takes_tickets = any(site and site.observes for site in executable.sites)
    for axis, letter in enumerate("xyz"):
        lengths = shape.grid[axis], shape.block[axis]
        reads = [f"{register}.{letter}" in used for register, _, _ in _POSITIONS]
        # Libraries read every axis of a thread's index, to number it.
        if axis and reads[0] and max(lengths) == 1:
            example = ", ".join(["16"] * (axis + 1))
            yield (
                f"{name} indexes in {axis + 1} dimensions, but the launch has the grid "
                f"{shape.grid} and the block {shape.block}, so its {letter} index is always 0; "
                f"if that axis needs threads, give them a length for it, as in ({example})"
            )
        for (_, index, things), length, is_read in zip(_POSITIONS, lengths, reads, strict=True):
            is_told_apart = is_read or takes_tickets or (things == "threads" and "%laneid" in used)
            if length > 1 and not is_told_apart:
                yield (
                    f"the launch has {length} {things} along {letter}, but {name} never reads "
                    f"{index}.{letter}, so they all do the same work"
                )


def _of_dynamic_arrays(executable: Executable, result: Result) -> Iterator[str]:
    for a, b in combinations(range(len(result.overlaps)), 2):
        first, second = (executable.program.shared[number] for number in (a, b))
        if (result.overlaps[a] >> b | result.overlaps[b] >> a) & 1:
            yield (
                f"the dynamic shared arrays {first.name} and {second.name} start at the same "
                "address, and their writes overlap; use the second only from past the first's end"
            )


def causes(executable: Executable, shape: LaunchShape, result: Result) -> list[Cause]:
    found = [Cause("launch", message) for message in _of_the_shape(executable, shape)]
    return found + [Cause("aliased", message) for message in _of_dynamic_arrays(executable, result)]
