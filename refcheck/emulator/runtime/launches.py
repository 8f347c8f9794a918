"""Host code's launches, and its questions about kernels."""

import contextlib
import math
import struct
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from refcheck.emulator.engine import limits
from refcheck.emulator.engine.worker import LaunchShape
from refcheck.emulator.memory import ArrayExtent, Tracked
from refcheck.emulator.page_watch import Ended
from refcheck.emulator.places import at_place
from refcheck.emulator.ptx.execution import PtxLaunch, checked_shape
from refcheck.emulator.runtime.allocations import Allocations
from refcheck.emulator.runtime.calls import (
    Call,
    CallError,
    Error,
    NativeHost,
    text_at,
    words_at,
)
from refcheck.emulator.runtime.copies import Copies
from refcheck.emulator.runtime.image import Image
from refcheck.emulator.runtime.kernels import RegisteredKernel, padding_of
from refcheck.emulator.runtime.queues import Queues
from refcheck.emulator.session import Session
from refcheck.emulator.streams import Stream
from refcheck.errors import UnsupportedError
from refcheck.findings import Finding

_PORTABLE_CLUSTER_BLOCKS = 8
# A launch gets one such part of its time limit before its length is judged.
_TRIAL_PARTS = 60


class Launches:
    """Its public methods serve the requests of the same names."""

    def __init__(
        self,
        image: Image,
        host: NativeHost,
        allocations: Allocations,
        copies: Copies,
        queues: Queues,
    ) -> None:
        self._image, self._host, self._queues = image, host, queues
        self._allocations, self._copies = allocations, copies
        self._kernels: dict[tuple[int, int], RegisteredKernel] = {}
        self._most_dynamic_bytes: dict[RegisteredKernel, int] = {}
        self._has_large_clusters: dict[RegisteredKernel, bool] = {}
        # What the next wait returns, after a kernel has trapped.
        self.error: Error | None = None
        # A launch that would take longer is refused.
        self.most_seconds = math.inf

    @property
    def _session(self) -> Session:
        return self._allocations.session

    def _kernel(self, call: Call, unit: int, name: int) -> RegisteredKernel:
        if not unit:
            raise call.refused(Error.INVALID_FUNCTION, "its function is no kernel")
        if (unit, name) not in self._kernels:
            code = self._image.device_code[text_at(self._host, unit)]
            with self._session.compiling():
                self._kernels[unit, name] = code.kernel(text_at(self._host, name))
        return self._kernels[unit, name]

    def _dynamic_limit(self, kernel: RegisteredKernel) -> int:
        usual = limits.PORTABLE_SHARED_BYTES - kernel.program.static_shared_bytes
        return self._most_dynamic_bytes.get(kernel, max(usual, 0))

    def kernel_attribute(self, call: Call, unit: int, name: int, which: int) -> int:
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

    def allow_shared_bytes(self, call: Call, unit: int, name: int, size: int) -> None:
        kernel = self._kernel(call, unit, name)
        if size + kernel.program.static_shared_bytes > limits.MAX_SHARED_BYTES:
            raise CallError(Error.INVALID_VALUE)
        self._most_dynamic_bytes[kernel] = size

    def allow_large_clusters(self, call: Call, unit: int, name: int, is_allowed: int) -> None:
        self._has_large_clusters[self._kernel(call, unit, name)] = bool(is_allowed)

    def occupancy(self, call: Call, unit: int, name: int, threads: int, size: int) -> int:
        kernel = self._kernel(call, unit, name)
        if not 0 < threads <= limits.MAX_THREADS or size > self._dynamic_limit(kernel):
            return 0
        shared = size + kernel.program.static_shared_bytes
        return limits.resident_blocks(threads, shared, kernel.registers) // limits.MULTIPROCESSORS

    def _check_opt_ins(self, kernel: RegisteredKernel, shape: LaunchShape) -> None:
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

    def launch(self, call: Call, unit: int, name: int, arguments: int, *words: int) -> None:
        kernel, host = self._kernel(call, unit, name), self._host
        stream, is_cooperative, dynamic_bytes, gx, gy, gz, bx, by, bz, cx, cy, cz, is_dependent = (
            words
        )
        shape = LaunchShape((gx, gy, gz), (bx, by, bz), dynamic_bytes, (cx, cy, cz) if cx else None)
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
            raise CallError(Error.INVALID_CONFIGURATION, call.finding("launch", text)) from None

        def run(launch: PtxLaunch) -> None:
            with contextlib.suppress(Ended):
                self._run(call, kernel, launch)

        def task(stream: Stream) -> None:
            placed = replace(launch, stream=stream)
            # An extension that waits for its kernel's flag would hold the GIL.
            if host.is_this_process:
                run(placed)
            else:
                self._session.run_or_defer(placed, run, is_of_python=False)

        self._queues.submit(call, stream, task)

    def _with_arrays(self, call: Call, kernel: RegisteredKernel, launch: PtxLaunch) -> PtxLaunch:
        """Names the memory that each pointer leads to, and gives an extension's their bounds."""
        parameters, arrays = bytearray(launch.parameters), []
        sizes: dict[ArrayExtent, int] = {}
        for name, offset, kind in kernel.pointers:
            if located := self._allocations.locate(struct.unpack_from("Q", parameters, offset)[0]):
                span, address, _ = located
                size = max(kind.target.size if kind.target else 1, 1)
                length = max(span.end - address, 0) // size
                arrays.append(Tracked(name, address, (length,), (size,), size))
                if kind.target and kind.target.kind in ("float", "signed", "unsigned"):
                    self._copies.note_numbers(span, address, size)
                elif kind.target and span.origin and span.marks is not None:
                    self._allocations.note_padding(span, address, padding_of(kind.target))
                if located[2] is None:
                    # A plain tensor's pointer is the host's, which has no room around it.
                    struct.pack_into(
                        "Q", parameters, offset, self._allocations.for_engine(span, address)
                    )
                sizes[span] = math.gcd(size, sizes.get(span, 0))
        for span, size in sizes.items():
            self._allocations.require_room(call, span, span.end - span.start)
            self._copies.note_shape(span, launch.shape.blocks, launch.shape.threads)
            if span.origin:
                length = (span.end - span.start) // size
                span.arrays = [Tracked(None, span.start, (length,), (size,), size)]
        self._allocations.translate(np.frombuffer(parameters, np.uint8))
        # Of pointers into one allocation, a byte goes by the last one before it.
        arrays.sort(key=lambda array: -array.address)
        return replace(launch, parameters=bytes(parameters), arrays=arrays)

    def _projection(
        self, call: Call, kernel: RegisteredKernel, shape: LaunchShape
    ) -> Callable[[float], None]:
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

    def _run(self, call: Call, kernel: RegisteredKernel, launch: PtxLaunch) -> None:
        session = self._session
        with session.compiling():
            launch = replace(launch, unoptimised=kernel.unoptimised)
        launch = self._with_arrays(call, kernel, launch)
        launch = replace(launch, on_progress=self._projection(call, kernel, launch.shape))
        for warning in kernel.warnings:
            session.warn(warning, warning)
        with self._copies.for_kernel(kernel.executable.polls):
            found = session.run_ptx(launch, kernel.source.text)
        sys.stdout.flush()
        session.note_launch(
            [self._placed(call, kernel, launch, f) if isinstance(f, Finding) else f for f in found]
        )

    def _strays(self, kernel: RegisteredKernel, launch: PtxLaunch) -> str:
        """A sentence on a pointer among the parameters that is not the device's."""
        for name, offset, _ in kernel.pointers:
            (address,) = struct.unpack_from("Q", launch.parameters, offset)
            if address and not self._allocations.locate(address):
                return f" The parameter {name} is no device pointer; it may be the host's."
        return ""

    def _placed(
        self, call: Call, kernel: RegisteredKernel, launch: PtxLaunch, finding: Finding
    ) -> Finding:
        if finding.kind == "crash":
            is_assertion = "the assertion" in finding.message
            self.error = Error.ASSERTION if is_assertion else Error.LAUNCH_FAILURE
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
