"""Serves the requests of the stand-in runtime, for one program or one library."""

import signal
import struct

from refcheck.emulator import streams
from refcheck.emulator.engine import state
from refcheck.emulator.engine.diagnostics import Caution
from refcheck.emulator.memory import ArrayExtent, Footprint
from refcheck.emulator.page_watch import Ended
from refcheck.emulator.ptx.cpp_source import qualified_name
from refcheck.emulator.runtime.allocations import Allocations, MemoryKind
from refcheck.emulator.runtime.calls import (
    BadAddress,
    Call,
    CallError,
    Error,
    NativeHost,
    text_at,
    words_at,
)
from refcheck.emulator.runtime.copies import Copies, Rows
from refcheck.emulator.runtime.image import Image
from refcheck.emulator.runtime.launches import Launches
from refcheck.emulator.runtime.queues import Queues
from refcheck.emulator.session import Session
from refcheck.emulator.streams import Stream, Work
from refcheck.emulator.tensor_maps import encode_tiled
from refcheck.errors import UnsupportedError
from refcheck.findings import Finding

# Of `cudaMemoryType`, by `MemoryKind`.
_MEMORY_TYPES = {
    MemoryKind.DEVICE: 2,
    MemoryKind.PINNED: 1,
    MemoryKind.MANAGED: 3,
    MemoryKind.REGISTERED: 1,
    None: 2,
}
# The `si_code` of a fault at an address that no x86 process can have.
_NOT_CANONICAL = 0x80


class Server:
    _session: Session

    def __init__(self, image: Image, host: NativeHost) -> None:
        self._image, self._host = image, host
        self.allocations, self._queues = Allocations(host), Queues()
        self._copies = Copies(self.allocations, host)
        self.launches = Launches(image, host, self.allocations, self._copies, self._queues)
        # Why the host code cannot go on, once it cannot.
        self.end: Finding | None = None
        self.exit_call: Call | None = None

    def attach(self, session: Session) -> None:
        """A library goes from session to session, and its variables keep their values."""
        if hasattr(self, "_session"):
            codes, known = self._image.device_code.values(), self._session.address_space.variables
            own = (each for code in codes for each in code.linkage.variables.values())
            session.address_space.variables |= {each: known[each] for each in own if each in known}
        self._session, self._queues.order = session, session.order
        self.allocations.attach(session)

    def serve(self, data: bytes) -> tuple[int, int]:
        """An error and a value."""
        call = Call.of(data, self._image.place_of)
        if call.request == "signal":
            return 0, self._signal(call, *call.words)
        other = self.launches if hasattr(self.launches, call.request) else self._queues
        serve = getattr(self, "_" + call.request, None) or getattr(other, call.request)
        try:
            with self._session.order.inside_cuda():
                return 0, (serve(call, *call.words) or 0) % 2**64
        except BadAddress:
            text = f"The {call.name}{{at}} uses host memory that the process does not have."
            self._session.note([self._image.with_source(call.finding("crash", text))])
            return Error.INVALID_VALUE, 0
        except CallError as refusal:
            if refusal.finding:
                self._session.note([self._image.with_source(refusal.finding)])
            return refusal.error, 0

    # How host code ends.

    def _crash(self, call: Call, text: str) -> None:
        self.end = self._image.with_source(call.finding("crash", f"The host code {text}"))

    def _signal(self, call: Call, number: int, info: int, context: int) -> bool:
        """Whether the host may go on."""
        if self._session.order.watch.on_signal(self._host, number, info, context, call.place):
            return True
        code, address = struct.unpack("8xi4xQ", self._host.read(info, 24))
        text = f"dies of {signal.Signals(number).name} ({signal.strsignal(number)}){{at}}."
        if number in (signal.SIGSEGV, signal.SIGBUS):
            allocation = self.allocations.holding(address)
            if code == _NOT_CANONICAL or address >> state.TAG_SHIFT >= state.FIRST_GLOBAL_TAG:
                text += " It seems to use a device pointer, which only kernels and copies can."
            elif allocation and self.allocations.is_freed(allocation):
                text += f" It uses {allocation.span.origin}, which is freed."
            elif address < 2**16:
                text += " It uses a null pointer."
        self._crash(call, text)
        return False

    def _uncaught(self, call: Call, kind: int, what: int) -> None:
        name, message = (text_at(self._host, each) for each in (kind, what))
        text = f"throws {name}{{at}}, and nothing catches it" if name else "terminates{at}"
        self._crash(call, text + (f": {message}" if message else "."))

    def _assertion(self, call: Call, text: int) -> None:
        self._crash(call, f"fails the assertion `{text_at(self._host, text)}`{{at}}.")

    def _exit(self, call: Call, code: int) -> None:
        self.exit_call = call
        if self._host.is_this_process:
            self._crash(call, f"calls exit({code % 256}){{at}}.")

    def _unsupported(self, call: Call, name: int) -> None:
        (file, line), function = call.place(), qualified_name(text_at(self._host, name))
        raise UnsupportedError(
            f"the emulator's CUDA runtime has no {function}, which the host code calls"
            + f" at line {line}" * bool(line)
            + f" of {file}" * bool(file)
        )

    def _error_text(self, call: Call, code: int, is_name: int, address: int, size: int) -> None:
        from cuda.bindings import runtime

        text = b"unrecognized error code"
        if code in map(int, runtime.cudaError_t):
            describe = runtime.cudaGetErrorName if is_name else runtime.cudaGetErrorString
            text = describe(runtime.cudaError_t(code))[1]
        self._host.write(address, text[:size])

    # Waits.

    def _after_wait(self) -> None:
        error, self.launches.error = self.launches.error, None
        if error:
            raise CallError(error)

    def _synchronize(self, call: Call) -> None:
        self._queues.require_no_capture(call)
        self._session.order.synchronize()
        self._after_wait()

    def _synchronize_stream(self, call: Call, stream: Stream) -> None:
        self._queues.require_no_capture(call, stream)
        self._session.order.synchronize(stream)
        self._after_wait()

    def _query_stream(self, call: Call, stream: Stream) -> bool:
        self._queues.require_no_capture(call, stream)
        if is_complete := self._session.order.query(stream):
            self._after_wait()
        return is_complete

    def _current_stream(self, call: Call) -> Stream:
        return streams.current_stream()

    def _set_current_stream(self, call: Call, stream: Stream) -> None:
        streams.set_current_stream(stream)

    def _call_back(self, call: Call, stream: Stream, function: int, *words: int) -> None:
        def call_host() -> None:
            try:
                self._host.call(function, *words)
            except Ended:
                text = f"The host code ends before the {call.name}{{at}} has run. Wait for it."
                lost = call.finding("race", text)
                self._session.note([self.end or Caution(("lost", lost.line), lost.message)])

        def run(stream: Stream) -> None:
            order = self._session.order
            order.call_back(stream, call_host, is_of_python=False)
            # An extension that waits for it would hold the GIL.
            if self._host.is_this_process:
                order.make_ready(stream)

        self._queues.submit(call, stream, run)

    def _reset(self, call: Call) -> None:
        self._session.order.synchronize()
        self.allocations.free_all()

    def _nodes(self, call: Call, graph: int, address: int, room: int) -> int:
        nodes = self._queues.nodes_of(call, graph)[: room if address else None]
        if address:
            self._host.write(address, struct.pack(f"{len(nodes)}Q", *nodes))
        return len(nodes)

    def _begin_node(self, call: Call, graph: int, after: int, count: int) -> Stream:
        return self._queues.begin_node_after(call, graph, words_at(self._host, after, count))

    # Memory.

    def _allocate(self, call: Call, kind: int, size: int) -> int:
        self._queues.require_safe(call)
        return self.allocations.allocate(call, MemoryKind(kind), size)

    def _claim(self, call: Call, stream: Stream, span: ArrayExtent) -> None:
        """Work that uses all of an allocation, so that other streams must wait for it."""
        work = Work(f"the {call.name}", stream, call.place)
        whole = Footprint.of(span, "write", span.bytes())
        self._session.note(self._session.order.submit(work, [whole]))

    def _allocate_on_stream(self, call: Call, size: int, stream: Stream) -> int:
        def run(stream: Stream) -> None:
            if allocation.is_in_graph:
                self.allocations.renew(allocation)
            self._claim(call, stream, allocation.span)

        if address := self.allocations.allocate(call, MemoryKind.DEVICE, size):
            allocation = self.allocations.freeable(call, address, MemoryKind.DEVICE)
            allocation.is_in_graph = self._queues.is_capturing(call, stream)
            self._queues.submit(call, stream, run)
        return address

    def _free_on_stream(self, call: Call, address: int, stream: Stream) -> None:
        def run(stream: Stream) -> None:
            allocation = self.allocations.freeable(call, address, MemoryKind.DEVICE)
            self._claim(call, stream, allocation.span)
            self.allocations.free(allocation)

        if address:
            self._queues.submit(call, stream, run)

    def _free(self, call: Call, address: int, kind: int) -> None:
        if address:
            self._queues.require_safe(call)
            kinds = (
                [MemoryKind.PINNED]
                if kind == MemoryKind.PINNED
                else [MemoryKind.DEVICE, MemoryKind.MANAGED]
            )
            allocation = self.allocations.freeable(call, address, *kinds)
            self._session.order.synchronize()
            self.allocations.free(allocation)

    def _register(self, call: Call, address: int, size: int) -> None:
        self.allocations.register(call, address, size)

    def _unregister(self, call: Call, address: int) -> None:
        self._session.order.synchronize()
        self.allocations.free(self.allocations.freeable(call, address, MemoryKind.REGISTERED))

    def _device_pointer(self, call: Call, address: int) -> int:
        if (located := self.allocations.locate(address)) is None:
            raise call.refused(Error.INVALID_VALUE, "its memory is neither pinned nor registered")
        if (allocation := self.allocations.holding(address)) and allocation.is_mirror:
            allocation.is_mapped = True
            return self.allocations.device_address(*located[:2])
        return address

    def _bytes_in_use(self, call: Call) -> int:
        return self.allocations.bytes_in_use

    def _memory_type(self, call: Call, address: int) -> int:
        located = self.allocations.locate(address)
        return _MEMORY_TYPES[located[2]] if located else 0

    def _set_heap_size(self, call: Call, size: int) -> None:
        self._session.address_space.heap_limit = size

    def _variable(self, call: Call, unit: int, name: int, is_managed: int) -> int:
        code = self._image.device_code.get(text_at(self._host, unit))
        with self._session.compiling():
            variable = code and code.variable(text_at(self._host, name))
        if not variable:
            reason = (
                "its symbol is no __device__ or __constant__ variable; give the variable itself"
            )
            raise call.refused(Error.INVALID_SYMBOL, reason)
        span = self._session.address_space.variable(variable).span
        if not is_managed:
            return self.allocations.device_address(span, span.start)
        is_shared = self.allocations.holding(span.start)
        return span.start if is_shared else self.allocations.share_variable(call, span)

    def _copy(self, call: Call, *words: int) -> None:
        target, target_pitch, source, source_pitch, width, height, *rest = words
        direction, is_asynchronous, stream, target_room, source_room = rest
        if width and height:
            sides = (
                Rows(target, target_pitch, width, height, target_room),
                Rows(source, source_pitch, width, height, source_room),
            )
            task = self._copies.copy(call, *sides, direction, bool(is_asynchronous))
            self._queues.submit(call, stream, task)

    def _fill(self, call: Call, *words: int) -> None:
        address, pitch, width, height, value, size, stream = words
        if width and height:
            rows = Rows(address, pitch if height > 1 else width, width, height)
            pattern = value.to_bytes(8, "little")[:size]
            self._queues.submit(call, stream, self._copies.fill(call, rows, pattern))

    def _encode_tensor_map(self, call: Call, *words: int) -> None:
        target, data_type, rank, address, lengths, strides, box, steps, *modes = words
        host, count = self._host, min(rank, 8)
        if located := self.allocations.locate(address):
            address = self.allocations.for_engine(*located[:2])
        arrays = (
            *(words_at(host, lengths, count), words_at(host, strides, max(count - 1, 0))),
            *(words_at(host, each, count, "I") for each in (box, steps)),
        )
        try:
            host.write(target, encode_tiled(data_type, address, *arrays, *modes))  # type: ignore[arg-type]
        except ValueError as error:
            raise call.refused(Error.INVALID_VALUE, str(error)) from None
