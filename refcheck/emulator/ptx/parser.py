"""PTX text to a `Module`. Every error has its line and column."""

import math
import re
from collections.abc import Callable
from typing import TypeVar

from refcheck.emulator.ptx.syntax import (
    TYPE_BITS,
    Address,
    Function,
    Group,
    Instruction,
    Module,
    Named,
    Negated,
    Operand,
    PtxLabel,
    PtxRegister,
    Selected,
    SourceLine,
    Special,
    Sum,
    Symbol,
    Variable,
)
from refcheck.emulator.ptx.tokens import END, Tokens
from refcheck.errors import UnsupportedError
from refcheck.toolchain.toolkit import unescaped

MAX_CHARACTERS = 2**25

T = TypeVar("T")

_SPACES = (".reg", ".param", ".local", ".shared", ".global", ".const", ".tex")
_LINKAGES = (".visible", ".extern", ".weak", ".common")
_OPAQUE = ("texref", "samplerref", "surfref")
_VECTORS = {"v2": 2, "v4": 4, "v8": 8}
_COMPONENTS = {letter: n for letters in ("xyzw", "rgba") for n, letter in enumerate(letters)}
_SPECIAL = re.compile(
    r"%(n?(tid|ctaid|clusterid|warpid|smid)|cluster_n?cta(id|rank)|laneid|lanemask_\w+|gridid"
    r"|clock\w*|globaltimer\w*|envreg\d+|pm\d\w*|is_explicit_cluster|current_graph_exec"
    r"|(dynamic|total|aggr)_smem_size|reserved_smem_offset\w*)(\.[xyzw])?"
)
_LOC = re.compile(
    r"\.loc\s+(\d{1,9})\s+(\d{1,9})\s+(\d{1,9})\s*"
    r"(?:,\s*function_name\s[^,]+,\s*inlined_at\s+(\d{1,9})\s+(\d{1,9})\s+(\d{1,9})\s*)?"
)
_SECTION = re.compile(r"\.section\s+([\w.]+)\s*\{(.*)\}", re.DOTALL)
_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d{0,9})")


def parse(text: str) -> Module:
    if len(text) > MAX_CHARACTERS:
        raise UnsupportedError(
            f"the PTX has {len(text):,} characters, and the emulator reads {MAX_CHARACTERS:,} at "
            "most; put the kernel in a smaller module"
        )
    return _Parser(Module(text)).module()


class _Scope:
    def __init__(self, outer: "_Scope | None") -> None:
        self.outer = outer
        self.names: dict[str, Named] = {}
        # `%r<9>` by its prefix: the count, the type and the vector's length.
        self.families: dict[str, tuple[int, str, int]] = {}
        self.labels: dict[str, PtxLabel] = {}
        # Labels may be used before they stand, so each use is a label of its own until the end.
        self.uses: list[tuple[PtxLabel, int]] = []

    def find(self, name: str) -> Named | None:
        if name in self.names:
            return self.names[name]
        if self.families and (match := _NUMBERED.fullmatch(name)):
            # A prefix may itself end in digits.
            for split in range(len(match[1]), len(name)):
                count, kind, length = self.families.get(name[:split], (0, "", 0))
                if int(name[split:]) < count:
                    self.names[name] = _register(name, kind, length)
                    return self.names[name]
        return self.outer.find(name) if self.outer else None


def _register(name: str, kind: str, length: int) -> PtxRegister | Group:
    if length == 1:
        return PtxRegister(name, kind)
    return Group("{", tuple(PtxRegister(f"{name}.{n}", kind) for n in range(length)))


class _Parser:
    def __init__(self, module: Module) -> None:
        self._module, self._tokens = module, Tokens(module)
        self._scope = _Scope(None)
        self._source: SourceLine | None = None
        # The latest `.loc` at each place, which is what an `inlined_at` means.
        self._latest: dict[tuple[int, ...], SourceLine] = {}

    def module(self) -> Module:
        module, tokens = self._module, self._tokens
        tokens.expect(".version")
        if not re.fullmatch(r"\d+\.\d+", tokens.next):
            raise tokens.expected("a version, such as 8.0")
        module.version = tokens.take()
        tokens.expect(".target")
        module.target, *options = self._list(tokens.name)
        module.options = tuple(options)
        if tokens.accept(".address_size") and not tokens.accept("64"):
            tokens.expect("32")
            raise UnsupportedError("the emulator runs only PTX with `.address_size 64`")
        while tokens.next != END:
            self._top_level()
        return module

    def _list(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self._tokens.accept(","):
            items.append(item())
        return items

    def _enclosed(self, item: Callable[[], T], closing: str) -> list[T]:
        with self._tokens:
            items = [] if self._tokens.next == closing else self._list(item)
        self._tokens.expect(closing)
        return items

    def _string(self) -> str:
        if len(self._tokens.next) < 2 or self._tokens.next[0] != '"':
            raise self._tokens.expected("text in quotes")
        return unescaped(self._tokens.take()[1:-1])

    def _top_level(self) -> None:
        tokens, module = self._tokens, self._module
        if self._annotation():
            return
        is_extern = tokens.next == ".extern"
        while tokens.next in _LINKAGES:
            tokens.take()
        if tokens.next in (".entry", ".func"):
            self._function(tokens.take() == ".entry")
        elif tokens.next in _SPACES:
            module.variables += self._declaration(is_extern)
        elif tokens.accept(".alias"):
            alias = tokens.name()
            tokens.expect(",")
            if (target := module.functions.get(tokens.name())) is None:
                raise tokens.error("no function has this name")
            tokens.expect(";")
            vars(module.functions.setdefault(alias, target)).update(vars(target))
        else:
            raise tokens.expected("a kernel, a function or a variable")

    def _annotation(self) -> bool:
        """Reads a directive that may stand anywhere, if one is next."""
        tokens = self._tokens
        if tokens.accept(".pragma"):
            self._list(self._string)
            tokens.expect(";")
        elif tokens.accept(".file"):
            number = tokens.count()
            self._module.files[number] = self._string()
            while tokens.accept(","):
                tokens.count()
        elif tokens.next.startswith(".section"):
            if not (section := _SECTION.fullmatch(tokens.take())):
                raise tokens.error("this section has no name, or no closing brace")
            sections = self._module.sections
            sections[section[1]] = sections.get(section[1], "") + section[2]
        elif tokens.next.startswith(".loc") and tokens.next != ".local":
            if not (match := _LOC.fullmatch(tokens.take())):
                raise tokens.error("a .loc needs a file, a line and a column")
            file, line, column, *call = (int(group) for group in match.groups() if group)
            caller = self._latest.get(tuple(call))
            if call and caller is None:
                caller = SourceLine(call[0], call[1], call[2], None)
            self._source = self._latest[file, line, column] = SourceLine(file, line, column, caller)
        else:
            return False
        return True

    def _declaration(self, is_extern: bool = False) -> list[Variable]:
        declared = self._declarators(is_extern, many=True)
        self._tokens.expect(";")
        return [each for each in declared if isinstance(each, Variable)]

    def _parameter(self) -> Named:
        if self._tokens.next not in (".param", ".reg"):
            raise self._tokens.expected("a parameter")
        declared = self._declarators(False, many=False)
        if not declared:
            raise self._tokens.error("a parameter is no family of registers")
        return declared[0]

    def _declarators(self, is_extern: bool, many: bool) -> list[Named]:
        tokens = self._tokens
        space, kind, length, alignment, is_pointer = tokens.take()[1:], "", 1, 0, False
        while tokens.next.startswith("."):
            word = tokens.take()[1:]
            if word == "align":
                bytes_ = tokens.count()
                if bytes_.bit_count() != 1:
                    raise tokens.error("an alignment is a power of two")
                # After `.ptr` it speaks of what is pointed at.
                alignment = alignment if is_pointer else bytes_
            elif word == "attribute":
                self._skip_brackets()
            elif word in _VECTORS:
                length = _VECTORS[word]
            elif word in TYPE_BITS or word in _OPAQUE:
                kind = word if word in TYPE_BITS else "u64"
            elif word == "ptr" or (is_pointer and "." + word in _SPACES):
                is_pointer = True
            else:
                raise tokens.error(f"'.{word}' is no type")
        if not kind:
            raise tokens.expected("a type")
        alignment = alignment or max(TYPE_BITS[kind] // 8, 1) * length
        declared: list[Named] = []
        while True:
            position, name = tokens.position, "_" if tokens.accept("_") else tokens.name()
            if space == "reg" and tokens.accept("<"):
                self._scope.families[name] = tokens.count(), kind, length
                tokens.expect(">")
            elif space == "reg":
                declared.append(self._declare(name, _register(name, kind, length)))
            else:
                shape = (*self._axes(), *[length] * (length > 1))
                variable = Variable(name, space, kind, shape, alignment, position, is_extern)
                declared.append(self._declare(name, variable))
                if tokens.accept("="):
                    self._initialize(variable)
            if not (many and tokens.accept(",")):
                return declared

    def _declare(self, name: str, named: Named) -> Named:
        known = self._scope.names.get(name)
        if isinstance(known, Variable) and known.is_extern and isinstance(named, Variable):
            vars(known).update(vars(named))
            return known
        if known is not None and name != "_":
            raise self._tokens.error(f"{name} is declared twice")
        self._scope.names[name] = named
        return named

    def _axes(self) -> list[int]:
        axes = []
        while self._tokens.accept("["):
            axes.append(0 if self._tokens.next == "]" else self._tokens.integer())
            if axes[-1] < 0 or len(axes) > 32:
                raise self._tokens.error("no array has this shape")
            self._tokens.expect("]")
        return axes

    def _skip_brackets(self) -> None:
        self._tokens.expect("(")
        with self._tokens:
            while not self._tokens.accept(")"):
                if self._tokens.next == "(":
                    self._skip_brackets()
                elif self._tokens.take() == END:
                    raise self._tokens.expected("')'")

    def _initialize(self, variable: Variable) -> None:
        tokens = self._tokens

        def fill(start: int, shape: tuple[int, ...]) -> int:
            if not tokens.accept("{"):
                variable.initial[start] = self._initial_value()
                return start + 1
            cursor, inner = start, math.prod(shape[1:])

            def item() -> None:
                nonlocal cursor
                least = cursor + inner if tokens.next == "{" else 0
                cursor = max(fill(cursor, shape[1:]), least)

            self._enclosed(item, "}")
            return cursor

        count = fill(0, variable.shape)
        if variable.shape[:1] == (0,):
            rows = -(-count // max(math.prod(variable.shape[1:]), 1))
            variable.shape = (rows, *variable.shape[1:])
        if count > math.prod(variable.shape):
            raise tokens.error(f"{variable.name} has fewer elements than values")

    def _initial_value(self) -> Operand:
        tokens = self._tokens
        if not tokens.is_at_name:
            value = tokens.constant()
            if not (isinstance(value, int) and tokens.accept("(")):
                return value
            with tokens:
                whole, byte = self._initial_value(), max(value.bit_length() - 1, 0) // 8
            tokens.expect(")")
            if isinstance(whole, Symbol):
                return whole._replace(byte=byte)
            return whole >> 8 * byte & 0xFF if isinstance(whole, int) else whole
        if is_generic := tokens.accept("generic"):
            tokens.expect("(")
        name = tokens.name()
        target = self._scope.find(name) or self._module.functions.get(name)
        if not isinstance(target, Variable | Function):
            raise tokens.error(f"{name} is not declared")
        if is_generic:
            tokens.expect(")")
        return Symbol(target, self._offset(), is_generic)

    def _offset(self) -> int:
        return self._tokens.integer() if self._tokens.next in ("+", "-") else 0

    def _function(self, is_entry: bool) -> None:
        tokens, outer = self._tokens, self._scope
        self._scope, self._source = _Scope(outer), None
        if tokens.accept(".attribute"):
            self._skip_brackets()
        results = self._enclosed(self._parameter, ")") if tokens.accept("(") else []
        position, name = tokens.position, tokens.name()
        function = self._module.functions.setdefault(name, Function(name, is_entry, position))
        parameters = self._enclosed(self._parameter, ")") if tokens.accept("(") else []
        while tokens.next.startswith("."):
            if not self._annotation():
                word = tokens.take()[1:]
                numbers = self._list(tokens.count) if tokens.next[:1].isdigit() else []
                function.directives[word] = tuple(numbers)
        if function.body is None:
            function.results, function.parameters = results, parameters
        if tokens.next == "{" or not tokens.accept(";"):
            tokens.expect("{")
            if function.body is not None:
                raise self._module.error(f"{name} is defined twice", position)
            function.body, function.position = [], position
            self._block(function, function.body)
            for label, position in self._scope.uses:
                raise self._module.error(f"{label.name} is not declared", position)
        self._scope = outer

    def _block(self, function: Function, body: list[Instruction | PtxLabel]) -> None:
        tokens, outer = self._tokens, self._scope
        scope = self._scope = _Scope(outer)
        while not tokens.accept("}"):
            if tokens.accept("{"):
                with tokens:
                    self._block(function, body)
            elif tokens.next in _SPACES or tokens.next == ".extern":
                function.variables += self._declaration(tokens.accept(".extern"))
            elif not (tokens.next.startswith(".") and self._annotation()):
                self._statement(body)
        for use, position in scope.uses:
            if use.name in scope.labels:
                use.targets = (scope.labels[use.name],)
            else:
                outer.uses.append((use, position))
        self._scope = outer

    def _statement(self, body: list[Instruction | PtxLabel]) -> None:
        tokens = self._tokens
        guard = self._operand() if tokens.accept("@") else None
        if not tokens.is_at_name:
            raise tokens.expected("an instruction or '}'")
        position, word = tokens.position, tokens.take()
        if guard is None and tokens.accept(":"):
            self._label(word, body)
            return
        opcode, *modifiers = word.split(".")
        while tokens.next.startswith("."):
            modifiers.append(tokens.take()[1:])
        operands = [] if tokens.next == ";" else self._list(self._paired)
        tokens.expect(";")
        body.append(
            Instruction(opcode, tuple(modifiers), tuple(operands), guard, position, self._source)
        )

    def _label(self, name: str, body: list[Instruction | PtxLabel]) -> None:
        tokens = self._tokens
        if name in self._scope.labels:
            raise tokens.error(f"the label {name} stands twice")
        label = self._scope.labels[name] = PtxLabel(name)
        if tokens.accept(".branchtargets"):
            label.targets = tuple(self._list(lambda: self._use(tokens.name())))
            tokens.expect(";")
        elif tokens.next in (".callprototype", ".calltargets"):
            # The call's own arguments say as much.
            while not tokens.accept(";"):
                if tokens.take() == END:
                    raise tokens.expected("';'")
        else:
            body.append(label)

    def _use(self, name: str) -> PtxLabel:
        """A label whose one target will be the label that it names."""
        label = PtxLabel(name)
        self._scope.uses.append((label, self._tokens.last_position))
        return label

    def _paired(self) -> Operand:
        first = self._operand()
        return Group("|", (first, self._operand())) if self._tokens.accept("|") else first

    def _operand(self) -> Operand:
        tokens = self._tokens
        if tokens.is_at_name and tokens.next != "WARP_SZ":
            named = self._named(tokens.take())
            if not (offset := self._offset()):
                return named
            return named._replace(offset=offset) if type(named) is Symbol else Sum(named, offset)
        if tokens.accept("_"):
            return None
        if tokens.accept("["):
            parts = self._enclosed(self._operand, "]")
            if not parts:
                raise tokens.error("an address is missing")
            base, offset = parts[0] if type(parts[0]) is Sum else (parts[0], 0)
            return Address(base, offset, tuple(parts[1:]))
        if tokens.accept("{"):
            return Group("{", tuple(self._enclosed(self._operand, "}")))
        if tokens.accept("("):
            parts = self._enclosed(self._operand, ")")
            if len(parts) == 1 and isinstance(parts[0], int) and tokens.next not in ",;":
                return tokens.constant(left=parts[0])
            return Group("(", tuple(parts))
        if tokens.next in ("!", "-"):
            symbol = tokens.take()
            if tokens.is_at_name:
                return Negated(self._named(tokens.take()))
            return tokens.constant(left=tokens.unary(symbol))
        if not (tokens.next[:1].isdigit() or tokens.next in ("+", "~", "WARP_SZ")):
            raise tokens.expected("an operand")
        return tokens.constant()

    def _named(self, word: str) -> Operand:
        name, _, part = word.partition(".")
        found = self._scope.find(name) or self._module.functions.get(name)
        if found is None:
            return Special(word) if _SPECIAL.fullmatch(word) else self._use(word)
        if not part:
            return Symbol(found) if isinstance(found, Variable | Function) else found
        if isinstance(found, PtxRegister):
            return Selected(found, part)
        if isinstance(found, Group) and _COMPONENTS.get(part, 8) < len(found.parts):
            return found.parts[_COMPONENTS[part]]
        raise self._tokens.error(f"{name} has no part .{part}")
