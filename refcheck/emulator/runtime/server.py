"""Serves the requests of the stand-in runtime, for one program or one library."""

import math
import signal
import struct
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from refcheck.emulator import streams
from refcheck.emulator.engine import limits, state
from refcheck.emulator.engine.worker import Shape
from refcheck.emulator.memory import Footprint, Span, Tracked
from refcheck.emulator.places import at_place
from refcheck.emulator.ptx.cpp_source import qualified_name
from refcheck.emulator.ptx.execution import PtxLaunch, checked_shape
from refcheck.emulator.runtime.allocations import Allocations, Kind, Rows
from refcheck.emulator.runtime.calls import (
    BadAddress,
    Call,
    Error,
    NativeHost,
    Refused,
    text_at,
    words_at,
)
from refcheck.emulator.runtime.image import Image
from refcheck.emulator.runtime.kernels import Kernel, padding_of
from refcheck.emulator.runtime.queues import Queues
from refcheck.emulator.session import Session
from refcheck.emulator.streams import Stream, Work
from refcheck.emulator.tensor_maps import encode_tiled
from refcheck.errors import UnsupportedError
from refcheck.findings import Finding

_PORTABLE_CLUSTER_BLOCKS = 8
# A launch gets one such part of its time limit before its length is judged.
_TRIAL_PARTS = 60
# Of `cudaMemoryType`, by `Kind`.
_MEMORY_TYPES = {Kind.DEVICE: 2, Kind.PINNED: 1, Kind.MANAGED: 3, Kind.REGISTERED: 1, None: 2}
# The `si_code` of a fault at an address that no x86 process can have.
_NOT_CANONICAL = 0x80


class Server:
    _session: Session

    def __init__(self, image: Image, host: NativeHost) -> None:
        self._image, self._host = image, host
        self.allocations, self._queues = Allocations(host), Queues()
        self._kernels: dict[tuple[int, int], Kernel] = {}
        self._most_dynamic_bytes: dict[Kernel, int] = {}
        self._has_large_clusters: dict[Kernel, bool] = {}
        # What the next wait returns, after a kernel has trapped.
        self._error: Error | None = None
        # Why the host code cannot go on, once it cannot.
        self.end: Finding | None = None
        self.exit_call: Call | None = None
        # A launch that would take longer is refused.
        self.most_seconds = math.inf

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
        serve = getattr(self, "_" + call.request, None) or getattr(self._queues, call.request)
        try:
            with self._session.order.inside_cuda():
                return 0, (serve(call, *call.words) or 0) % 2**64
        except BadAddress:
            text = f"The {call.name}{{at}} uses host memory that the process does not have."
            self._session.note([self._image.with_source(call.finding("crash", text))])
            return Error.INVALID_VALUE, 0
        except Refused as refusal:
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
        error, self._error = self._error, None
        if error:
            raise Refused(error)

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
        def run(stream: Stream) -> None:
            # It may tell the host that the stream has come so far.
            self._session.order.synchronize(stream)
            with self._session.order.outside_cuda():
                self._host.call(function, *words)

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
        return self.allocations.allocate(call, Kind(kind), size)

    def _claim(self, call: Call, stream: Stream, span: Span) -> None:
        """Work that uses all of an allocation, so that other streams must wait for it."""
        work = Work(f"the {call.name}", stream, call.place)
        whole = Footprint.of(span, "write", span.bytes())
        self._session.note(self._session.order.submit(work, [whole]))

    def _allocate_on_stream(self, call: Call, size: int, stream: Stream) -> int:
        def run(stream: Stream) -> None:
            if allocation.is_in_graph:
                self.allocations.renew(allocation)
            self._claim(call, stream, allocation.span)

        if address := self.allocations.allocate(call, Kind.DEVICE, size):
            allocation = self.allocations.freeable(call, address, Kind.DEVICE)
            allocation.is_in_graph = self._queues.is_capturing(call, stream)
            self._queues.submit(call, stream, run)
        return address

    def _free_on_stream(self, call: Call, address: int, stream: Stream) -> None:
        def run(stream: Stream) -> None:
            allocation = self.allocations.freeable(call, address, Kind.DEVICE)
            self._claim(call, stream, allocation.span)
            self.allocations.free(allocation)

        if address:
            self._queues.submit(call, stream, run)

    def _free(self, call: Call, address: int, kind: int) -> None:
        if address:
            kinds = [Kind.PINNED] if kind == Kind.PINNED else [Kind.DEVICE, Kind.MANAGED]
            allocation = self.allocations.freeable(call, address, *kinds)
            self._session.order.synchronize()
            self.allocations.free(allocation)

    def _register(self, call: Call, address: int, size: int) -> None:
        self.allocations.register(call, address, size)

    def _unregister(self, call: Call, address: int) -> None:
        self._session.order.synchronize()
        self.allocations.free(self.allocations.freeable(call, address, Kind.REGISTERED))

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
            task = self.allocations.copy(call, *sides, direction, bool(is_asynchronous))
            self._queues.submit(call, stream, task)

    def _fill(self, call: Call, *words: int) -> None:
        address, pitch, width, height, value, size, stream = words
        if width and height:
            rows = Rows(address, pitch if height > 1 else width, width, height)
            pattern = value.to_bytes(8, "little")[:size]
            self._queues.submit(call, stream, self.allocations.fill(call, rows, pattern))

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

    # Kernels.

    def _kernel(self, call: Call, unit: int, name: int) -> Kernel:
        if not unit:
            raise call.refused(Error.INVALID_FUNCTION, "its function is no kernel")
        if (unit, name) not in self._kernels:
            code = self._image.device_code[text_at(self._host, unit)]
            with self._session.compiling():
                self._kernels[unit, name] = code.kernel(text_at(self._host, name))
        return self._kernels[unit, name]

    def _dynamic_limit(self, kernel: Kernel) -> int:
        usual = limits.PORTABLE_SHARED_BYTES - kernel.program.static_shared_bytes
        return self._most_dynamic_bytes.get(kernel, max(usual, 0))

    def _kernel_attribute(self, call: Call, unit: int, name: int, which: int) -> int:
        kernel = self._kernel(call, unit, name)
        program, sizes = kernel.program, range(32, limits.MAX_THREADS + 1, 32)
        fitting = max(n for n in sizes if limits.resident_blocks(n, 0, kernel.registers))
        threads = min(fitting, program.max_threads or fitting)
        return (
            kernel.registers,
            threads,
            program.static_shared_bytes,
            self._dynamic_limit(kernel),
        )[which]

    def _allow_shared_bytes(self, call: Call, unit: int, name: int, size: int) -> None:
        kernel = self._kernel(call, unit, name)
        if size + kernel.program.static_shared_bytes > limits.MAX_SHARED_BYTES:
            raise Refused(Error.INVALID_VALUE)
        self._most_dynamic_bytes[kernel] = size

    def _allow_large_clusters(self, call: Call, unit: int, name: int, is_allowed: int) -> None:
        self._has_large_clusters[self._kernel(call, unit, name)] = bool(is_allowed)

    def _occupancy(self, call: Call, unit: int, name: int, threads: int, size: int) -> int:
        kernel = self._kernel(call, unit, name)
        if not 0 < threads <= limits.MAX_THREADS or size > self._dynamic_limit(kernel):
            return 0
        shared = size + kernel.program.static_shared_bytes
        return limits.resident_blocks(threads, shared, kernel.registers) // limits.MULTIPROCESSORS

    def _check_opt_ins(self, kernel: Kernel, shape: Shape) -> None:
        limit = self._dynamic_limit(kernel)
        if shape.dynamic_bytes > limit:
            raise limits.LaunchError(
                f"a block asks for {shape.dynamic_bytes} bytes of dynamic shared memory, and more "
                f"than {limit} need cudaFuncSetAttribute with "
                "cudaFuncAttributeMaxDynamicSharedMemorySize"
            )
        if shape.cluster_size > _PORTABLE_CLUSTER_BLOCKS and not self._has_large_clusters.get(
            kernel
        ):
            raise limits.LaunchError(
                f"a cluster has {shape.cluster_size} blocks, and more than "
                f"{_PORTABLE_CLUSTER_BLOCKS} need cudaFuncAttributeNonPortableClusterSizeAllowed"
            )

    def _launch(self, call: Call, unit: int, name: int, arguments: int, *words: int) -> None:
        kernel, host = self._kernel(call, unit, name), self._host
        stream, is_cooperative, dynamic_bytes, gx, gy, gz, bx, by, bz, cx, cy, cz, is_dependent = (
            words
        )
        shape = Shape((gx, gy, gz), (bx, by, bz), dynamic_bytes, (cx, cy, cz) if cx else None)
        places, parameters = (
            kernel.program.parameters,
            bytearray(kernel.program.parameter_memory.size),
        )
        for (offset, size), address in zip(
            places, words_at(host, arguments, len(places)), strict=True
        ):
            parameters[offset : offset + size] = host.read(address, size)
        launch = PtxLaunch(
            kernel.executable,
            shape,
            bytes(parameters),
            (),
            kernel.registers,
            bool(is_cooperative),
            describe_arrays=kernel.describe_arrays,
            place=call.place,
            has_grid_barrier=bool(is_cooperative),
            is_dependent=bool(is_dependent),
        )
        try:
            self._check_opt_ins(kernel, checked_shape(launch))
        except limits.LaunchError as error:
            self._session.launches += 1
            text = f"A GPU would refuse to launch {kernel.name}{{at}}: {error}."
            raise Refused(Error.INVALID_CONFIGURATION, call.finding("launch", text)) from None
        self._queues.submit(
            call, stream, lambda on: self._run(call, kernel, replace(launch, stream=on))
        )

    def _with_arrays(self, call: Call, kernel: Kernel, launch: PtxLaunch) -> PtxLaunch:
        """Names the memory that each pointer leads to, and gives an extension's their bounds."""
        parameters, arrays = bytearray(launch.parameters), []
        sizes: dict[Span, int] = {}
        for name, offset, kind in kernel.pointers:
            if located := self.allocations.locate(struct.unpack_from("Q", parameters, offset)[0]):
                span, address, _ = located
                size = max(kind.target.size if kind.target else 1, 1)
                length = max(span.end - address, 0) // size
                arrays.append(Tracked(name, address, (length,), (size,), size))
                if kind.target and kind.target.kind in ("float", "signed", "unsigned"):
                    self.allocations.note_numbers(span, address, size)
                elif kind.target and span.origin and span.marks is not None:
                    self.allocations.note_padding(span, address, padding_of(kind.target))
                if located[2] is None:
                    # A plain tensor's pointer is the host's, which has no room around it.
                    struct.pack_into(
                        "Q", parameters, offset, self.allocations.for_engine(span, address)
                    )
                sizes[span] = math.gcd(size, sizes.get(span, 0))
        for span, size in sizes.items():
            self.allocations.require_room(call, span, span.end - span.start)
            self.allocations.note_shape(span, launch.shape.blocks, launch.shape.threads)
            if span.origin:
                length = (span.end - span.start) // size
                span.arrays = [Tracked(None, span.start, (length,), (size,), size)]
        self.allocations.translate(np.frombuffer(parameters, np.uint8))
        return replace(launch, parameters=bytes(parameters), arrays=arrays)

    def _projection(self, call: Call, kernel: Kernel, shape: Shape) -> Callable[[float], None]:
        """By this thread's own time, so that a busy machine refuses no more than an idle one."""
        thread, started = threading.get_ident(), time.thread_time()

        def on_progress(share: float) -> None:
            spent = time.thread_time() - started if threading.get_ident() == thread else 0
            if spent > self.most_seconds / _TRIAL_PARTS and spent > self.most_seconds * share > 0:
                raise UnsupportedError(
                    f"the launch of {kernel.name}{at_place(call.place())} has {shape.blocks:,} "
                    f"blocks, which would take the emulator at least {spent / share:,.0f} seconds; "
                    "run a smaller problem, or raise --launch-limit"
                )

        return on_progress

    def _run(self, call: Call, kernel: Kernel, launch: PtxLaunch) -> None:
        session = self._session
        with session.compiling():
            launch = replace(launch, unoptimised=kernel.unoptimised)
        launch = self._with_arrays(call, kernel, launch)
        launch = replace(launch, on_progress=self._projection(call, kernel, launch.shape))
        for warning in kernel.warnings:
            session.warn(warning, warning)
        with self.allocations.for_kernel():
            found = session.run_ptx(launch, kernel.source.text)
        sys.stdout.flush()
        session.note_launch(
            [self._placed(call, kernel, launch, f) if isinstance(f, Finding) else f for f in found]
        )

    def _strays(self, kernel: Kernel, launch: PtxLaunch) -> str:
        """A sentence on a pointer among the parameters that is not the device's."""
        for name, offset, _ in kernel.pointers:
            (address,) = struct.unpack_from("Q", launch.parameters, offset)
            if address and not self.allocations.locate(address):
                return f" The parameter {name} is no device pointer; it may be the host's."
        return ""

    def _placed(self, call: Call, kernel: Kernel, launch: PtxLaunch, finding: Finding) -> Finding:
        if finding.kind == "crash":
            is_assertion = "the assertion" in finding.message
            self._error = Error.ASSERTION if is_assertion else Error.LAUNCH_FAILURE
            if kernel.has_grid_sync and not launch.is_cooperative and " traps " in finding.message:
                text = (
                    f"{kernel.name} has a grid sync, which traps unless it is launched by "
                    "cudaLaunchCooperativeKernel, as it is not{at}."
                )
                finding = call.finding("launch", text)
        if finding.kind.startswith("out-of-bounds") and finding.argument is None:
            finding = replace(finding, message=finding.message + self._strays(kernel, launch))
        if finding.line is None:
            text = f"{finding.message} That is in {kernel.name}, launched{{at}}."
            at_launch = call.finding(finding.kind, text)
            finding = replace(
                finding, message=at_launch.message, line=at_launch.line, file=at_launch.file
            )
        return self._image.with_source(finding)
