"""The state of lowering a function, and the operations that instructions are made of."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from refcheck.emulator.engine import form
from refcheck.emulator.engine.form import (
    Constant,
    Location,
    Op,
    Program,
    Routine,
    Site,
    Value,
    Word,
)
from refcheck.emulator.engine.runtime import control, loads, stores
from refcheck.emulator.engine.state import LOCAL_WINDOW, POLLS, SHARED_WINDOW
from refcheck.emulator.ptx import syntax
from refcheck.emulator.ptx.instructions import conversion, floating, integer, selection, video
from refcheck.emulator.ptx.instructions.form import (
    MEANINGS,
    Form,
    Malformed,
    NotEmulated,
    Shape,
    is_floating,
    slot_width,
)
from refcheck.emulator.ptx.syntax import TYPE_BITS, Float, Function, Group, Operand, Variable
from refcheck.emulator.ptx.variables import Variables, literal_bits

# Importing a family fills the table of meanings.
_FAMILIES = conversion, floating, integer, selection, video
WINDOWS = {"shared": SHARED_WINDOW, "local": LOCAL_WINDOW}
_CLOCKS = {"%clock": 0, "%clock64": 0, "%clock_hi": 32}
_CLOCKS |= {"%globaltimer": 0, "%globaltimer_lo": 0, "%globaltimer_hi": 32}

Source = Operand | Value


class Place(NamedTuple):
    """Where a memory operation goes."""

    base: Value
    displacement: int
    space: str | None

    def moved(self, offset: int) -> "Place":
        return self._replace(displacement=self.displacement + offset)


@dataclass(eq=False)
class Frame:
    """One copy of a function: each call that is inlined has its own."""

    function: Function
    caller: "Frame | None"
    call: Location
    end: form.Label = field(default_factory=form.Label)
    registers: dict[syntax.PtxRegister, Any] = field(default_factory=dict)
    labels: dict[syntax.PtxLabel, form.Label] = field(default_factory=dict)
    places: dict[Variable, Place] = field(default_factory=dict)
    # Parameters that are kept in registers.
    scalars: dict[Variable, form.Register] = field(default_factory=dict)
    # Its local arrays: their offsets in its stack frame, and what an address adds to name them.
    array_tags: list[tuple[range, int]] = field(default_factory=list)

    def tagged(self, base: Operand, offset: int) -> int:
        """A debug build reaches a local array as `%SP` plus an offset."""
        if self.array_tags and getattr(base, "name", "") in ("%SP", "%SPL"):
            return offset + next((tag for extent, tag in self.array_tags if offset in extent), 0)
        return offset


@cache
def _form(opcode: str, modifiers: tuple[str, ...], shapes: tuple[Shape, ...]) -> Form:
    built = Form(opcode, modifiers, shapes)
    function = MEANINGS.get((opcode, bool(built.types) and is_floating(built.types[-1])))
    if function is None or ("b128" in built.types and opcode != "mov"):
        raise NotEmulated
    try:
        if (result := function(built)) is not None:
            built.write(0, result)
    except KeyError:
        # A type that only some other instruction has.
        raise NotEmulated from None
    built.require_all_read()
    built.handler.is_mask = opcode == "and" and not all(shape.width for shape in shapes)
    if any(shape not in built.used for shape in shapes):
        raise NotEmulated
    return built


class LoweringContext:
    def __init__(self, program: Program, variables: Variables, shared: dict[Variable, int]) -> None:
        self.program, self.variables, self.shared = program, variables, shared
        self.routine: Routine = []
        self.frame: Frame
        self.location = Location()
        self.guard: tuple[form.Register | None, bool] = None, False
        self.count = 0
        self._carry = form.Register(1)
        # What instructions of one form have in common, and need only once.
        self.common: dict[Hashable, Any] = {}

    def emit(
        self,
        handler: Callable[..., Any],
        operands: Sequence[Word] = (),
        writes: Sequence[form.Register] = (),
        **details: Any,
    ) -> Op:
        """Under the guard of the instruction at hand. A register is read unless it is written."""
        reads = [word for word in operands if isinstance(word, form.Register)]
        for register in writes:
            reads.remove(register)
        return self.add(Op(handler, list(operands), tuple(reads), tuple(writes), **details))

    def add(self, op: Op) -> Op:
        (op.guard, op.is_negated), op.location = self.guard, self.location
        self.routine.append(op)
        self.count += 1
        return op

    @contextlib.contextmanager
    def only_if(self, test: form.Register) -> Iterator[None]:
        """Narrows the guard."""
        outer = register, is_negated = self.guard
        if register is not None:
            self.guard = None, False
            other: Any = syntax.Negated(register) if is_negated else register  # type: ignore[arg-type]
            test = self.compute("and.pred", test, other)
        self.guard = test, False
        yield
        self.guard = outer

    def site(self, action: str, **details: Any) -> Site:
        return Site(action, self.location, **details)

    def label(self, operand: Operand) -> form.Label:
        if not isinstance(operand, syntax.PtxLabel) or len(operand.targets) != 1:
            raise Malformed("it needs a label")
        if operand.targets[0].targets:
            raise Malformed("it needs a label, not a list of them")
        return self.frame.labels.setdefault(operand.targets[0], form.Label())

    def resolved(self, operand: Source) -> Any:
        """A register, a literal, or a group of them."""
        if type(operand) is syntax.PtxRegister:
            known = self.frame.registers.get(operand)
            if known is None:
                known = self.frame.registers[operand] = _new_register(operand.type)
            return known
        if type(operand) is Group and operand.bracket == "(" and len(operand.parts) == 1:
            return self.resolved(operand.parts[0])
        if type(operand) is syntax.Special:
            return self._special(operand.name)
        if type(operand) is syntax.Symbol and isinstance(operand.target, Function):
            return self.variables.address_of(operand.target)
        if type(operand) is syntax.Symbol:
            base, displacement, _ = self.place_of(operand)
            address = self._sum(base, displacement)
            is_narrow = isinstance(address, form.Register) and address.width == 32
            return self.compute("cvt.u64.u32", address) if is_narrow else address
        if type(operand) is syntax.Sum:
            return self._sum(self.value(operand.base), operand.offset)
        if type(operand) in (syntax.Address, syntax.PtxLabel):
            raise Malformed("it takes no address or label there")
        return operand

    def _sum(self, base: Value, offset: int) -> form.Register | int:
        if isinstance(base, Constant):
            return base.bits + offset
        return self.compute(f"add.u{base.width}", base, offset) if offset else base

    def _special(self, name: str) -> form.Register:
        family, _, axis = name.partition(".")
        if family == "%cluster_ctaid":
            rank = self._special("%cluster_ctarank")
            for inner in "xyz"[: "xyzw".index(axis or "x")]:
                rank = self.compute("div.u32", rank, self._special(f"%cluster_nctaid.{inner}"))
            return self.compute("rem.u32", rank, self._special(f"%cluster_nctaid.{axis or 'x'}"))
        if name in _CLOCKS:
            ticks = form.Register(64)
            only_paces = self.location.is_in_library and name == "%globaltimer"
            self.emit(control.read_clock, [ticks], [ticks], flags=only_paces)
            return self.compute("shr.u64", ticks, _CLOCKS[name])
        width = {"%is_explicit_cluster": 1, "%gridid": 64, "%current_graph_exec": 64}.get(name, 32)
        return self.program.presets.setdefault(name, form.Register(width))

    def place_of(self, symbol: syntax.Symbol) -> Place:
        variable = symbol.target
        if not isinstance(variable, Variable):
            raise Malformed("a function is no memory")
        if variable in self.frame.places:
            return self.frame.places[variable].moved(symbol.offset)
        if variable in self.shared:
            return Place(Constant(0, 32), self.shared[variable] + symbol.offset, "shared")
        return self.preset_place(self.variables.in_global_memory(variable)).moved(symbol.offset)

    def preset_place(self, allocation: form.Allocation) -> Place:
        base = self.program.presets.setdefault(allocation, form.Register(64))
        return Place(base, 0, allocation.space)

    def parameters(self) -> Place:
        return self.preset_place(self.program.parameter_memory)

    def parameter_address(self, address: Source) -> form.Register:
        """A compiler may keep only the low half of one."""
        return self.compute(
            "bfi.b64", self.compute("cvt.u64.u32", address), self.parameters().base, 0, 32
        )

    def place(self, operand: Operand, space: str | None) -> Place:
        if type(operand) is not syntax.Address or operand.more:
            raise Malformed("it needs an address in brackets")
        if type(operand.base) is syntax.Symbol:
            return self.place_of(operand.base).moved(operand.offset)
        base = self.value(operand.base, "u64")
        if base.width == 32 and space == "parameter":
            base = self.parameter_address(base)
        if base.width == 1 or (base.width == 32 and space not in WINDOWS):
            raise Malformed("its address needs a 64-bit register")
        return Place(base, self.frame.tagged(operand.base, operand.offset), space)

    def generic(self, place: Place) -> form.Register:
        address = self.compute(f"add.u{place.base.width}", place.base, place.displacement)
        if place.space not in WINDOWS:
            return address
        return self.compute("add.u64", self.compute("cvt.s64.s32", address), WINDOWS[place.space])

    def until_done(self, handler: Callable[..., Any], words: Sequence[Word], action: str) -> None:
        """Repeats a test, whose first word is a predicate for the lanes that must try again."""
        again, start = form.Register(1), form.Label()
        self.routine.append(start)
        self.emit(handler, [again, *words], [again], site=self.site(action), flags=POLLS)
        with self.only_if(again):
            self.emit(control.branch, [start])

    @contextlib.contextmanager
    def inner_operations(self) -> Iterator[list[Op]]:
        """What is lowered here is for a handler to run itself, on registers of its own."""
        saved, ops = (self.routine, self.guard), list[Any]()
        self.routine, self.guard = ops, (None, False)
        yield ops
        self.routine, self.guard = saved
        for register in (r for op in ops for r in (*op.reads, *op.writes)):
            register.is_pinned = True

    def value(self, operand: Source, kind: str | None = None) -> Value:
        """Of any width that holds `kind`; but for addresses, which may be narrow."""
        found = self.resolved(operand)
        if isinstance(found, form.Register | Constant):
            if (found.width == 1) != (kind == "pred"):
                raise Malformed("a register does not fit its type")
            return found
        if not isinstance(found, int | Float):
            raise Malformed("it takes a register or a number there")
        return _constant(found, kind or "u64")

    def exactly(self, operand: Source, kind: str) -> Value:
        found = self.value(operand, kind)
        if found.width != slot_width(kind):
            raise Malformed("a register does not fit its type")
        return found

    def predicate(self, operand: Operand) -> tuple[Value, bool]:
        is_negated = type(operand) is syntax.Negated
        return self.value(
            operand.operand if type(operand) is syntax.Negated else operand, "pred"
        ), is_negated

    def result(self, operand: Source, kind: str) -> form.Register:
        if operand is None:
            return form.Register(slot_width(kind))
        if isinstance(operand, syntax.PtxRegister | form.Register):
            found = self.exactly(operand, kind)
            assert isinstance(found, form.Register)
            return found
        raise Malformed("its result needs a register")

    def scalars(self, operand: Source) -> list[Source]:
        found = self.resolved(operand)
        if type(found) is not Group:
            return [found]
        return [scalar for part in found.parts for scalar in self.scalars(part)]

    def lanewise(self, opcode: str, modifiers: tuple[str, ...], operands: Sequence[Source]) -> Op:
        """An arithmetic operation, not yet added to the routine."""
        flat: list[Any] = []
        if (opcode, False) not in MEANINGS and (opcode, True) not in MEANINGS:
            raise NotEmulated

        def shape_of(operand: Source) -> Shape:
            found = self.resolved(operand)
            kind = type(found)
            if kind is Group:
                return Shape(parts=tuple(map(shape_of, found.parts)))
            if kind is syntax.Negated:
                return shape_of(found.operand)._replace(is_negated=True)
            if kind is syntax.Selected:
                return shape_of(found.register)._replace(selector=found.selector)
            if found is None:
                return Shape()
            flat.append(found)
            return Shape(len(flat) - 1, found.width if kind in (form.Register, Constant) else 0)

        if integer.uses_carry(opcode, modifiers):
            operands = [*operands, self._carry]
        built = _form(opcode, modifiers, tuple(map(shape_of, operands)))
        if len(flat) != len({*built.read_as, *built.written}):
            raise Malformed("it has an operand too many")
        words: list[Any] = [
            _constant(word, built.read_as[n]) if type(word) in (int, Float) else word
            for n, word in enumerate(flat)
        ]
        reads = tuple(words[n] for n in built.read_as if type(words[n]) is form.Register)
        writes = tuple(words[n] for n in built.written)
        if any(type(word) is Constant for word in writes) or isinstance(
            operands[0], syntax.Special | syntax.Symbol
        ):
            raise Malformed("its result needs a register")
        return Op(built.handler, words, reads, writes)

    def assign(self, name: str, *operands: Source) -> None:
        opcode, *modifiers = name.split(".")
        self.add(self.lanewise(opcode, tuple(modifiers), operands))

    def compute(self, name: str, *sources: Source) -> form.Register:
        """Into a new register. An instruction's first type is its result's."""
        kind = next(word for word in name.split(".") if word in TYPE_BITS)
        result = form.Register(1 if name.startswith("setp") else slot_width(kind))
        self.assign(name, result, *sources)
        return result

    def access(
        self,
        handler: Callable[..., Any],
        place: Place,
        kind: str,
        values: Sequence[Value],
        site: Site,
        is_checked: bool = True,
        **details: Any,
    ) -> Op:
        """A load, a store or an atomic. An atomic has registers for old values, then for new."""
        element, widths = TYPE_BITS[kind] // 8, {value.width for value in values}
        count = len(values) // (2 if handler is stores.atomic else 1)
        if len(widths) != 1 or not 8 <= 8 * element <= min(widths):
            raise Malformed("a register does not fit its type")
        if count.bit_count() != 1 or element * count > 32:
            raise Malformed("no vector has this length")
        base, displacement, space = place
        address = [base, base.width // 8, displacement, WINDOWS.get(space or "", 0)]
        layout = [element * count, element, count, min(widths) // 8, kind[0] == "s"]
        writes: Any = values[:count] if handler in (loads.load, stores.atomic) else ()
        if not all(isinstance(value, form.Register) for value in writes):
            raise Malformed("its result needs a register")
        site = site._replace(size=element * count)
        words: list[Any] = [*address, *layout, (2**count - 1) * is_checked, *values]
        return self.emit(handler, words, writes, site=site, space=space, **details)


def _new_register(kind: str) -> form.Register | Group:
    if kind == "b128":
        halves: Any = form.Register(64), form.Register(64)
        return Group("{", halves)
    return form.Register(slot_width(kind))


def _constant(value: int | Float, kind: str) -> Constant:
    width = slot_width(kind)
    return Constant(literal_bits(value, kind) % 2**width, width)
