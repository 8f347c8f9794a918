"""Reads Numba's IR, to tag each LLVM instruction with the statement that it comes from."""

import contextlib
import linecache
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import types

from refcheck.emulator.numba.compiler.markers import mark
from refcheck.emulator.numba.compiler.origins import Origin

_HEADING = re.compile(r"\s*(@|def\s.*:\s*$)")
# What Numba puts before the variables of a function that it inlines.
_INLINED = re.compile(r"^\w+_v\d+_")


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


def _text_of(statement: Any) -> str:
    return linecache.getline(statement.loc.filename, statement.loc.line)


def _is_written(statement: Any, keyword: str) -> bool:
    """Python adds returns and jumps of its own. With no source, any may be the user's."""
    text = _text_of(statement)
    return not text or bool(re.search(rf"(^|[:;])\s*({keyword})\b", text))


def _indentation(text: str) -> int:
    return len(text) - len(text.lstrip())


def _own_statements(block: Any, merged: set[str]) -> list[Any]:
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
        and not (_operation(statement) == "Var" and statement.target.name in merged)
        and not _HEADING.match(_text_of(statement))
    ]


def _source_name(name: str) -> str | None:
    """A variable's name without its SSA suffix; None for a temporary."""
    name = name.partition(".")[0]
    return name if name.isidentifier() else None


class NotingBuilder(ir.IRBuilder):
    refcheck_origin = Origin()
    _typemap: Any
    _tested: set[str]
    # The variables that stand for several others, where branches meet.
    _merged: set[str]
    # The blocks by the id of their first statements.
    _starts: dict[int, Any]
    # Of the statements that are in no branch or loop.
    _outer_indentation: int

    @classmethod
    def adopt(cls, builder: Any, blocks: dict[int, Any], typemap: Any) -> None:
        """Makes the builder that Numba is using into one of these."""
        builder.__class__ = cls
        statements = [statement for block in blocks.values() for statement in block.body]
        builder._typemap, builder._tested = typemap, _tested(statements, typemap)
        builder._starts = {id(block.body[0]): block for block in blocks.values()}
        targets = Counter(each.target.name for each in filter(_operation, statements))
        builder._merged = {name for name, count in targets.items() if count > 1}
        own = (s for _, block in sorted(blocks.items()) for s in _own_statements(block, set()))
        builder._outer_indentation = next(map(_indentation, map(_text_of, own)), 0)

    @contextlib.contextmanager
    def lowering(
        self, lower: Any, statement: Any, is_users: Callable[[str], bool]
    ) -> Iterator[None]:
        is_own = is_users(statement.loc.filename)
        self._move_to(statement, is_own)
        if block := self._starts.get(id(statement)):
            own = _own_statements(block, self._merged)
            if lines := {(s.loc.filename, s.loc.line) for s in own if is_users(s.loc.filename)}:
                mark(self, "lines", about=lines)
        if _kind(statement) == "Branch" and is_own:
            mark(self, "branch")
        if _kind(statement) == "Return" and self._returns_early(statement):
            mark(self, "return")
        yield
        if _operation(statement) == "null" and is_users(lower.func_ir.loc.filename):
            name = statement.target.name
            kind, shown = self._typemap[name], _INLINED.sub("", _source_name(name) or "")
            word = mark(self, "undefined", about=(shown, isinstance(kind, types.Number)))
            lower.storevar(self._filled(lower.context.get_value_type(kind), word), name)

    def _returns_early(self, statement: Any) -> bool:
        text = _text_of(statement)
        is_last = (
            text.lstrip().startswith("return") and _indentation(text) == self._outer_indentation
        )
        return _is_written(statement, "return") and not is_last

    def _filled(self, kind: Any, word: Any) -> Any:
        """A value of any type, with every part made of `word`."""
        if isinstance(kind, ir.Aggregate):
            value = kind(None)
            for number, part in enumerate(kind.elements):
                value = self.insert_value(value, self._filled(part, word), number)
            return value
        if isinstance(kind, ir.PointerType):
            return self.inttoptr(word, kind)
        bits = getattr(kind, "width", None) or {"half": 16, "float": 32}.get(str(kind), 64)
        resize = self.trunc if bits <= 64 else self.zext
        return self.bitcast(resize(word, ir.IntType(bits)), kind)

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

    def _insert(self, instruction: Any) -> None:
        instruction.refcheck_origin = self.refcheck_origin
        super()._insert(instruction)
