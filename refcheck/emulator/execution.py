"""One launch from end to end: arguments, limits, compiling, running, judging."""

from typing import Any

from refcheck.emulator import launcher, limits
from refcheck.emulator.arguments import LaunchArguments
from refcheck.emulator.compiler.layout import CompileError
from refcheck.emulator.compiler.program import program_for
from refcheck.emulator.engine.limits import PORTABLE_SHARED_BYTES, LaunchError
from refcheck.emulator.memory import Memory, Tracked
from refcheck.emulator.naming import Names
from refcheck.emulator.native.dialect import WORD
from refcheck.emulator.numba_internals import is_library_file
from refcheck.emulator.verdicts import Caution, Judge, Verdict
from refcheck.errors import UnsupportedError
from refcheck.findings import Finding
from refcheck.gpu.numba_target import Launch


def execute(launch: Launch, given: tuple[Any, ...], memory: Memory) -> list[Verdict]:
    name = launch.function.__name__
    try:
        arguments = LaunchArguments(launch.dispatcher, given)
        limits.check_shape(launch)
        program = program_for(launch.dispatcher, arguments.types)
        limits.check_memory(launch, program.layout)
        arguments.pack()
    except LaunchError as error:
        return [Finding("launch", f"A GPU would refuse to launch {name}: {error}.")]
    except CompileError as error:
        message = f"The kernel {name} does not compile for CUDA. {error}"
        return [Finding("compile", message, line=error.origin.line, file=error.origin.file)]
    if len(arguments.words) != WORD * program.argument_words:
        raise UnsupportedError(f"The emulator cannot pass {arguments.types} to {name}.")

    arrays = arguments.arrays + [(None, a.host_array) for a in program.layout.device_arrays]
    visible = memory.view_for(arrays)
    names = Names(launch, program.layout, visible, [Tracked.of(*pair) for pair in arrays])
    judge = Judge(names)
    outcome = launcher.run(program, launch, bytes(arguments.words), visible.spans, judge.fails)
    verdicts = judge.verdicts(outcome.faults)
    if is_library_file(launch.function.__code__.co_filename):
        # The user cannot act on a warning about Numba's own kernels, such as `cuda.reduce`.
        verdicts = [verdict for verdict in verdicts if isinstance(verdict, Finding)]
    if (static := program.layout.static_shared_bytes) > PORTABLE_SHARED_BYTES:
        message = (
            f"The shared arrays of {name} take {static} bytes. Hopper allows that, but for "
            f"earlier GPUs a kernel with more than {PORTABLE_SHARED_BYTES} does not compile."
        )
        verdicts.append(Caution(("shared", name), message))
    if outcome.abandoned:
        message = (
            f"The launch of {name} was stopped after its fault, so its outputs are incomplete."
        )
        verdicts.append(Caution(("abandoned", name), message))
    return verdicts
