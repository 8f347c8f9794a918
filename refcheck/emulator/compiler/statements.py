"""Reads Numba's IR, to tag each LLVM instruction with the statement that it comes from."""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import types

from refcheck.emulator.compiler import markers
from refcheck.emulator.compiler.origins import Origin, Usage

_SHUFFLE = re.compile(r"shfl_\w*sync")
# Shuffles that are near each other get different bits, in device functions too.
_shuffle_bits = itertools.cycle([1 << n for n in range(63)])


class Flow(NamedTuple):
    """One statement, as far as the flow of values goes."""

    target: str | None
    sources: list[str]
    tests: bool = False
    equates: bool = False


def _usages(statements: Iterable[Flow]) -> dict[str, Usage]:
    """The usage of each variable that is read at all."""
    sources_of: dict[str | None, list[str]] = defaultdict(list)
    tested: list[str] = []
    equated: list[str] = []
    for statement in statements:
        sources_of[statement.target] += statement.sources
        tested += statement.sources if statement.tests else []
        equated += statement.sources if statement.equates else []

    def upstream(pending: list[str]) -> set[str]:
        found = set()
        while pending:
            name = pending.pop()
            if name not in found:
                found.add(name)
                pending += sources_of.get(name, [])
        return found

    feeds_test, feeds_equality = upstream(tested), upstream(equated)
    return {
        name: Usage(True, name in feeds_test, name in feeds_equality)
        for sources in sources_of.values()
        for name in sources
    }


def _flow(statement: Any, typemap: Any) -> Flow:
    kind = type(statement).__name__
    if kind != "Assign":
        sources = [] if kind == "Del" else [variable.name for variable in statement.list_vars()]
        return Flow(None, sources, tests=kind == "Branch")
    value, target = statement.value, statement.target.name
    sources = [variable.name for variable in statement.list_vars() if variable.name != target]
    operation = getattr(value, "op", None)
    if operation in ("getitem", "static_getitem") and isinstance(
        typemap[value.value.name], types.Array
    ):
        return Flow(None, sources)  # An index picks the element; it does not flow into it.
    called = str(typemap[value.func.name]) if operation == "call" else ""
    swaps = "atomic.cas" in called or "compare_and_swap" in called
    equates = operation == "binop" and value.fn.__name__ in ("eq", "ne")
    return Flow(target, sources, swaps, equates)


def _loop_ends(blocks: dict[int, Any], graph: Any) -> dict[int, int]:
    """For the id of each statement in a loop, the last line of the outermost one."""
    ends: dict[int, int] = {}
    for loop in graph.loops().values():
        # A branch that returns is written inside the loop, though it is no part of the cycle.
        inside = loop.body | {
            label
            for label, above in graph.dominators().items()
            if above & loop.body - {loop.header}
        }
        statements = [s for label in inside for s in blocks[label].body]
        end = max(statement.loc.line for statement in statements)
        ends.update({id(s): max(end, ends.get(id(s), 0)) for s in statements})
    return ends


def _counts(value: Any, typemap: Any) -> bool:
    if getattr(value, "op", None) not in ("getiter", "iternext"):
        return False
    kind = typemap[value.value.name]
    if isinstance(kind, types.EnumerateType):
        kind = kind.source_type
    return isinstance(
        kind, types.RangeType | types.RangeIteratorType | types.BaseTuple | types.UniTupleIter
    )


def _is_copy(statement: Any) -> bool:
    return type(statement).__name__ == "Assign" and type(statement.value).__name__ == "Var"


def _is_shuffle(statement: Any, typemap: Any) -> bool:
    if type(statement).__name__ != "Assign" or getattr(statement.value, "op", None) != "call":
        return False
    return bool(_SHUFFLE.search(str(typemap[statement.value.func.name])))


def _shuffled(statements: list[Any], typemap: Any) -> dict[str, int]:
    """For each variable that can hold the result of a shuffle, the bits of those shuffles."""
    bits = {s.target.name: next(_shuffle_bits) for s in statements if _is_shuffle(s, typemap)}
    copies = [(s.value.name, s.target.name) for s in statements if _is_copy(s)]
    pending = list(bits)
    while pending:
        name = pending.pop()
        for source, target in copies:
            if source == name and bits[name] & ~bits.get(target, 0):
                bits[target] = bits.get(target, 0) | bits[name]
                pending.append(target)
    return bits


def _source_name(name: str) -> str | None:
    """A variable's name without its SSA suffix; None for a temporary."""
    name = name.partition(".")[0]
    return name if name.isidentifier() else None


class NotingBuilder(ir.IRBuilder):
    refcheck_origin = Origin()
    _typemap: Any
    _usages: dict[str, Usage]
    _loop_ends: dict[int, int]
    _shuffled: dict[str, int]

    @classmethod
    def adopt(cls, builder: Any, blocks: dict[int, Any], graph: Any, typemap: Any) -> None:
        """Makes the builder that Numba is using into one of these."""
        builder.__class__ = cls
        builder._typemap = typemap
        statements = [statement for block in blocks.values() for statement in block.body]
        builder._usages = _usages(_flow(statement, typemap) for statement in statements)
        builder._shuffled = _shuffled(statements, typemap)
        builder._loop_ends = _loop_ends(blocks, graph)

    @contextlib.contextmanager
    def lowering(self, statement: Any, is_users: bool) -> Iterator[None]:
        self._move_to(statement, is_users)
        follows_shuffles = is_users and self._shuffled
        if follows_shuffles:
            self._note_shuffles_used(statement)
        yield
        if follows_shuffles and _is_shuffle(statement, self._typemap):
            markers.note_shuffles(self, markers.SHUFFLED, self._shuffled[statement.target.name])

    def _move_to(self, statement: Any, is_users: bool) -> None:
        # Library code that was inlined into the user's counts as the line that called it.
        location = (statement.loc.filename, statement.loc.line)
        file, line = location if is_users else self.refcheck_origin[:2]
        origin = Origin(file, line, loop_end=self._loop_ends.get(id(statement), 0))
        if type(statement).__name__ == "Assign":
            target = statement.target.name
            name = getattr(statement.value, "__dict__", {}).get("name", target)
            usage = self._usages.get(target, Usage(used=False))
            origin = origin._replace(
                usage=usage,
                variable=_source_name(name),
                counts=_counts(statement.value, self._typemap),
            )
        self.refcheck_origin = origin

    def _note_shuffles_used(self, statement: Any) -> None:
        """A lane that is absent from a shuffle harms only a thread that goes on to use it."""
        if type(statement).__name__ != "Del" and not _is_copy(statement):
            is_assignment = type(statement).__name__ == "Assign"
            bits = 0
            for variable in statement.list_vars():
                if not (is_assignment and variable is statement.target):
                    bits |= self._shuffled.get(variable.name, 0)
            markers.note_shuffles(self, markers.USES_SHUFFLED, bits)

    def _insert(self, instruction: Any) -> None:
        instruction.refcheck_origin = self.refcheck_origin
        super()._insert(instruction)
