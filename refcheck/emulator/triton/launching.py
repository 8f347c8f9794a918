"""Runs a kernel that Triton compiled, in place of the launcher that Triton would build."""

import contextlib
import copy
import os
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import triton
from triton.runtime import _allocation
from triton.runtime.errors import OutOfResources

from refcheck.compiling import without_collections
from refcheck.emulator.current import hosting_session
from refcheck.emulator.engine import limits
from refcheck.emulator.engine.address_space import ALIGNMENT
from refcheck.emulator.engine.assembler import Executable
from refcheck.emulator.engine.worker import LaunchShape, Three
from refcheck.emulator.memory import Memory
from refcheck.emulator.ptx.execution import Pointer, PtxLaunch
from refcheck.emulator.ptx.module import PtxModule
from refcheck.emulator.ptx.syntax import Function
from refcheck.emulator.triton.arguments import TritonArguments
from refcheck.emulator.triton.diagnostics import GluonDiagnosis, TritonDiagnosis, naming_trial
from refcheck.emulator.triton.replicas import drop_unused_replicas
from refcheck.emulator.triton.run import TF32_DOT, Trial
from refcheck.emulator.triton.scatters import group_stores, shares_by_line

_SCRATCH = "the scratch memory"
_TRITON = os.path.dirname(triton.__file__)
_LIBRARY = tuple(os.path.join(_TRITON, part, "") for part in ("language", "experimental"))
# The attribute EIATTR_REGCOUNT of a cubin: its tag and size, the kernel's symbol, and the count.
_REGISTER_COUNT = re.compile(rb"\x04\x2f\x08\x00..\0\0(.)\0\0\0", re.DOTALL)
# Since Triton 3.9, each line of inline assembly claims the next line of Python.
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)
_LOCATION = re.compile(r"^\s*\.loc\s.*", re.MULTILINE)


@lru_cache(maxsize=128)
@without_collections()
def _executable(
    ptx: str, ttgir: str, name: str, threads: int, blocks: int
) -> tuple[Executable, Function]:
    ptx = _INLINE_ASSEMBLY.sub(lambda found: _LOCATION.sub("", found[0]), ptx)
    module = PtxModule(ptx, name_file=lambda path: (path, path.startswith(_LIBRARY)))
    for function in module.syntax.functions.values():
        if function.body:
            drop_unused_replicas(function, threads, blocks)
    program = module.program(name, name)
    program.loads_tiles = True
    group_stores(program, shares_by_line(ttgir, threads * blocks))
    return Executable(program), module.entries[name]


def load(kernel: Any) -> None:
    """Checks what a GPU does on loading. It sets no handle, so a real driver can still load it."""
    threads = 32 * kernel.metadata.num_warps
    if kernel.metadata.shared > limits.MAX_SHARED_BYTES:
        raise OutOfResources(kernel.metadata.shared, limits.MAX_SHARED_BYTES, "shared memory")
    if threads > limits.MAX_THREADS:
        raise OutOfResources(threads, limits.MAX_THREADS, "threads")
    if not hasattr(kernel, "n_regs"):
        counts = [count[0] for count in _REGISTER_COUNT.findall(kernel.kernel)]
        kernel.n_regs, kernel.n_spills = max(counts, default=1), 0
        kernel.n_max_threads = limits.MAX_THREADS


def _scratch(metadata: Any, blocks: int) -> np.ndarray | None:
    """The user's allocator must serve it, but on the CPU that cannot align it as a GPU does."""
    if not (size := blocks * metadata.global_scratch_size):
        return None
    _allocation._allocator.get()(size, metadata.global_scratch_align, 0)
    memory = np.zeros(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


@contextlib.contextmanager
def _recorded(trial: Trial | None, pointers: list[Pointer], memory: Memory) -> Iterator[None]:
    if trial is None or trial.changed is None:
        yield
        return
    arrays = {name: array for _, name, array in pointers if name and name != _SCRATCH}
    spans = {span for array in arrays.values() if (span := memory.span_of(array))}
    saved = [(span, span.bytes().copy(), copy.copy(span.marks)) for span in spans]
    before = {name: array.tobytes() for name, array in arrays.items()}
    yield
    trial.changed |= {
        n: array.copy() for n, array in arrays.items() if array.tobytes() != before[n]
    }
    for span, data, marks in saved if trial.is_undone else ():
        span.bytes()[:], span.marks = data, marks


def _run(kernel: Any, grid: Three, stream: int, values: Sequence[Any]) -> None:
    session, metadata = hosting_session(), kernel.metadata
    with session.compiling():
        code = kernel.asm["ptx"], kernel.asm.get("ttgir", "")
        executable, entry = _executable(
            *code, kernel.name, 32 * metadata.num_warps, metadata.num_ctas
        )
    blocks = (grid[0] * metadata.num_ctas, *grid[1:])
    shape = LaunchShape(
        blocks, (32 * metadata.num_warps, 1, 1), metadata.shared, (metadata.num_ctas, 1, 1)
    )
    arguments = TritonArguments(executable.program, session.memory)
    arguments.add_all(kernel, values)
    arguments.add_pointer(_SCRATCH, _scratch(metadata, shape.blocks))
    launch = PtxLaunch(
        executable,
        shape,
        bytes(arguments.words),
        arguments.pointers,
        registers=kernel.n_regs,
        is_cooperative=metadata.launch_cooperative_grid,
        diagnosis=partial(
            GluonDiagnosis if "ttir" not in kernel.asm else TritonDiagnosis,
            entry,
            metadata.num_ctas,
        ),
        stream=stream,
        is_dependent=metadata.launch_pdl,
    )
    run = session.triton
    run.has_tf32_dot = run.has_tf32_dot or bool(TF32_DOT.search(kernel.asm.get("ttir", "")))
    with _recorded(run.trial, arguments.pointers, session.memory):
        found = session.run_ptx(launch)
    session.note_launch([naming_trial(each, run.trial) for each in found])


def launch(kernel: Any, x: int, y: int, z: int, *rest: Any) -> None:
    """Takes what `CompiledKernel.run` does."""
    stream, _function, _packed, launch_metadata, on_enter, on_exit, *values = rest
    if on_enter is not None:
        on_enter(launch_metadata)
    if x * y * z > 0:
        _run(kernel, (int(x), int(y), int(z)), stream or 0, values)
    if on_exit is not None:
        on_exit(launch_metadata)
