"""Puts names to the runtime's numbers: arrays, elements, threads and lines."""

from dataclasses import dataclass

from refcheck.emulator.compiler.layout import ACTIONS, Layout
from refcheck.emulator.compiler.origins import Declaration
from refcheck.emulator.launcher import FaultRecord, three
from refcheck.emulator.memory import Memory, Tracked
from refcheck.emulator.runtime.regions import LOCAL_KEY
from refcheck.emulator.runtime.scheduler import FIRST_SHARED_KEY
from refcheck.emulator.runtime.state import BLOCK_SPAN
from refcheck.findings import Access
from refcheck.gpu.numba_target import Launch

_ACTIONS = ("read", "write", "atomic")


@dataclass(frozen=True)
class Target:
    """The memory of a fault."""

    name: str | None = None
    space: str = "global"
    index: tuple[int, ...] | None = None
    shape: tuple[int, ...] | None = None

    @property
    def array(self) -> str:
        if self.space == "global":
            return self.name or "an array"
        return f"the {self.space} array {self.name}" if self.name else f"a {self.space} array"

    @property
    def element(self) -> str:
        if self.index is None:
            return self.array
        subscript = f"[{', '.join(map(str, self.index)) or '()'}]"
        return self.array + subscript if self.name else f"element {subscript} of {self.array}"


def _unravel(number: int, shape: tuple[int, int, int]) -> tuple[int, int, int]:
    return number % shape[0], number // shape[0] % shape[1], number // (shape[0] * shape[1])


def _declared(declaration: Declaration, address: int, dynamic_bytes: int) -> Tracked:
    shape = declaration.shape or (dynamic_bytes // declaration.itemsize,)
    return Tracked(declaration.name, address, shape, declaration.strides, declaration.itemsize)


class Names:
    def __init__(
        self, launch: Launch, layout: Layout, memory: Memory, arguments: list[Tracked]
    ) -> None:
        self.launch, self.layout, self.memory, self.arguments = launch, layout, memory, arguments

    def access(self, site: int, who: int) -> Access:
        place = self.layout.place(site)
        return Access(
            _ACTIONS[site % ACTIONS] if site % ACTIONS < len(_ACTIONS) else place.what or "index",
            _unravel(who % BLOCK_SPAN, three(self.launch.block)),
            _unravel(who // BLOCK_SPAN, three(self.launch.grid)),
            place.line,
            place.file,
        )

    def thread(self, access: Access) -> str:
        def brief(position: tuple[int, ...], shape: tuple[int, ...]) -> str:
            rank = max((n + 1 for n, length in enumerate(shape) if length > 1), default=1)
            return str(position[0] if rank == 1 else position[:rank])

        thread = brief(access.thread, self.launch.block)
        return f"thread {thread} of block {brief(access.block, self.launch.grid)}"

    def _candidates(self, fault: FaultRecord) -> tuple[str, int, list[Tracked]]:
        """The space, the address, and the arrays that could lie there."""
        spans, dynamic = self.memory.spans, self.launch.shared_bytes
        if fault.key == LOCAL_KEY:
            arrays = [_declared(*pair, 0) for pair in self.layout.local.items()]
            return "local", fault.offset, arrays
        if fault.key <= FIRST_SHARED_KEY:
            declarations = self.layout.shared[FIRST_SHARED_KEY - fault.key]
            return "shared", fault.offset, [_declared(d, 0, dynamic) for d in declarations]
        if fault.key > len(spans):
            constants = self.layout.constants[fault.key - len(spans) - 1 :][:1]
            start = sum(array.ctypes.data for _, array in constants)
            return "constant", start + fault.offset, [Tracked.of(*pair) for pair in constants]
        if fault.key == 0:
            empty = [a for a in self.memory.empty + self.arguments if a.address == fault.offset]
            return "global", fault.offset, empty
        span = spans[fault.key - 1]
        passed = [a for a in self.arguments if span.start <= a.address < span.end]
        return "global", span.start + fault.offset, [a for a in span.arrays if a.name] + passed

    def target(self, fault: FaultRecord) -> Target:
        space, address, arrays = self._candidates(fault)
        if not arrays:
            return Target(space=space)
        holding = [array for array in arrays if array.index_of(address) is not None]

        def fit(array: Tracked) -> tuple[bool, bool]:
            lengths = zip(fault.lengths, array.shape, strict=False)
            return all(seen in (-1, n) for seen, n in lengths), array.address == address

        # Of arrays that alias, an index belongs to the one with its shape and its start.
        array = max(holding or arrays, key=fit) if fault.lengths else (holding or arrays)[0]
        return Target(array.name, space, array.index_of(address), array.shape)
