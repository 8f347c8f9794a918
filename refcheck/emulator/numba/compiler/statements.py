"""Reads Numba's IR, to tag each LLVM instruction with the statement that it comes from."""

import contextlib
import linecache
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import types

from refcheck.emulator.engine.runtime.language import NEVER_ASSIGNED
from refcheck.emulator.numba.compiler.markers import WORD, mark
from refcheck.emulator.numba.compiler.origins import Origin

_SHUFFLE = re.compile(r"shfl_\w*sync")


def _kind(node: Any) -> str:
    return type(node).__name__


def _operation(statement: Any) -> str | None:
    """Of an assignment: its expression's, or else the class of its value."""
    is_assignment = _kind(statement) == "Assign"
    return getattr(statement.value, "op", _kind(statement.value)) if is_assignment else None


def _sources(statement: Any) -> list[str]:
    target = statement.target if _kind(statement) == "Assign" else None
    variables = [] if _kind(statement) == "Del" else statement.list_vars()
    return [variable.name for variable in variables if variable is not target]


def _closure(names: Iterable[str], following: dict[str, list[str]]) -> set[str]:
    found, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += following.get(name, [])
    return found


def _tested(statements: list[Any], typemap: Any) -> set[str]:
    """The variables that decide a branch."""
    made_of = defaultdict[str, list[str]](list)
    for statement in filter(_operation, statements):
        # An index picks the element; it does not flow into it.
        is_subscript = _operation(statement) in ("getitem", "static_getitem")
        if not (is_subscript and isinstance(typemap[statement.value.value.name], types.Array)):
            made_of[statement.target.name] += _sources(statement)
    tests = (name for each in statements if _kind(each) == "Branch" for name in _sources(each))
    return _closure(tests, made_of)


def _counts(value: Any, typemap: Any) -> bool:
    if getattr(value, "op", None) not in ("getiter", "iternext"):
        return False
    kind = typemap[value.value.name]
    if isinstance(kind, types.EnumerateType):
        kind = kind.source_type
    return isinstance(
        kind, types.RangeType | types.RangeIteratorType | types.BaseTuple | types.UniTupleIter
    )


def _is_shuffle(statement: Any, typemap: Any) -> bool:
    is_call = _operation(statement) == "call"
    return is_call and bool(_SHUFFLE.search(str(typemap[statement.value.func.name])))


def _doubtful(statements: list[Any], typemap: Any) -> set[str]:
    """The variables that may be undefined: unassigned on some path, or from an absent lane."""
    copies = defaultdict(list)
    for statement in statements:
        if _operation(statement) == "Var":
            copies[statement.value.name].append(statement.target.name)
    origins = (s for s in statements if _operation(s) == "null" or _is_shuffle(s, typemap))
    return _closure((statement.target.name for statement in origins), copies)


def _is_written(statement: Any, keyword: str) -> bool:
    """Python adds returns and jumps of its own. With no source, any may be the user's."""
    text = linecache.getline(statement.loc.filename, statement.loc.line)
    return not text or bool(re.search(rf"\b({keyword})\b", text.partition("#")[0]))


def _own_statements(block: Any) -> list[Any]:
    """Without those that the compiler adds, which have some other statement's line."""
    body = [statement for statement in block.body if _kind(statement) != "Del"]
    if _kind(body[-1]) == "Return" and not _is_written(body[-1], "return"):
        body = body[:-3]
    elif _kind(body[-1]) == "Jump" and not _is_written(body[-1], "break|continue|pass"):
        body = body[:-1]
    return [
        statement
        for statement in body
        if _operation(statement) not in ("Arg", "null")
        and not (_operation(statement) == "Var" and statement.loc == statement.value.loc)
    ]


def _source_name(name: str) -> str | None:
    """A variable's name without its SSA suffix; None for a temporary."""
    name = name.partition(".")[0]
    return name if name.isidentifier() else None


class NotingBuilder(ir.IRBuilder):
    refcheck_origin = Origin()
    _typemap: Any
    _tested: set[str]
    # For each doubtful variable, a slot that is not 0 while its value is undefined.
    _flags: dict[str, Any]
    # The blocks by the id of their first statements.
    _starts: dict[int, Any]

    @classmethod
    def adopt(cls, builder: Any, blocks: dict[int, Any], typemap: Any) -> None:
        """Makes the builder that Numba is using into one of these."""
        builder.__class__ = cls
        statements = [statement for block in blocks.values() for statement in block.body]
        builder._typemap, builder._tested = typemap, _tested(statements, typemap)
        builder._starts = {id(block.body[0]): block for block in blocks.values()}
        with builder.goto_entry_block():
            names = sorted(_doubtful(statements, typemap))
            builder._flags = {name: builder.alloca(WORD) for name in names}
            for flag in builder._flags.values():
                builder.store(WORD(0), flag)

    @contextlib.contextmanager
    def lowering(
        self, lower: Any, statement: Any, is_users: Callable[[str], bool]
    ) -> Iterator[None]:
        is_own = is_users(statement.loc.filename)
        self._move_to(statement, is_own)
        if block := self._starts.get(id(statement)):
            places = {(each.loc.filename, each.loc.line) for each in _own_statements(block)}
            if lines := {place for place in places if is_users(place[0])}:
                mark(self, "lines", about=lines)
        if _kind(statement) == "Return" and _is_written(statement, "return"):
            mark(self, "return")
        if is_own and _operation(statement) != "Var":
            self._check_sources(statement)
        yield
        if _operation(statement) and statement.target.name in self._flags:
            self._note_target(lower, statement, is_own)

    def _move_to(self, statement: Any, is_users: bool) -> None:
        # Library code that was inlined into the user's counts as the line that called it.
        location = (statement.loc.filename, statement.loc.line)
        origin = Origin(*(location if is_users else self.refcheck_origin[:2]))
        if _operation(statement):
            target = statement.target.name
            name = getattr(statement.value, "__dict__", {}).get("name", target)
            origin = origin._replace(
                is_tested=target in self._tested,
                variable=_source_name(name),
                counts=_counts(statement.value, self._typemap),
            )
        self.refcheck_origin = origin

    def _check_sources(self, statement: Any) -> None:
        """To hand a value to a shuffle is no use of it, since no lane need take it."""
        passes = _is_shuffle(statement, self._typemap)
        for name in dict.fromkeys(_sources(statement)):
            if name in self._flags and not passes:
                flag = self.load(self._flags[name])
                with self.if_then(self.icmp_unsigned("!=", flag, WORD(0))):
                    mark(self, "use_undefined", flag, about=_source_name(name))

    def _note_target(self, lower: Any, statement: Any, is_users: bool) -> None:
        name, flag = statement.target.name, WORD(0)
        if _operation(statement) == "Var" and statement.value.name in self._flags:
            flag = self.load(self._flags[statement.value.name])
        elif _is_shuffle(statement, self._typemap) and is_users:
            flag = mark(self, "take_absent")
        elif _operation(statement) == "null" and is_users:
            flag, kind = WORD(NEVER_ASSIGNED), self._typemap[name]
            if isinstance(kind, types.Integer | types.Float):
                word, llvm = mark(self, "undefined"), lower.context.get_value_type(kind)
                lower.storevar(
                    self.bitcast(self.trunc(word, ir.IntType(kind.bitwidth)), llvm), name
                )
        self.store(flag, self._flags[name])

    def _insert(self, instruction: Any) -> None:
        instruction.refcheck_origin = self.refcheck_origin
        super()._insert(instruction)
