"""Makes a launch of a Numba kernel into one of the engine's."""

import math
from functools import partial
from typing import Any

from refcheck.emulator.engine import limits
from refcheck.emulator.engine.limits import PORTABLE_SHARED_BYTES, LaunchError
from refcheck.emulator.engine.worker import LaunchShape, Three
from refcheck.emulator.numba.arguments import LaunchArguments, MisreadArguments
from refcheck.emulator.numba.compiler.layout import CompileError
from refcheck.emulator.numba.compiler.program import program_for
from refcheck.emulator.numba.diagnostics import NumbaDiagnosis
from refcheck.emulator.ptx.execution import PtxLaunch
from refcheck.errors import UnsupportedError
from refcheck.findings import Finding
from refcheck.gpu.numba_target import NumbaLaunch, most_threads


def _three(shape: tuple[int, ...]) -> Three:
    x, y, z = (*map(int, shape), 1, 1)[:3]
    return x, y, z


def _check_shape(launch: NumbaLaunch) -> None:
    limits.check_shape(launch.grid, launch.block)
    if (threads := math.prod(launch.block)) > (most := most_threads(launch.dispatcher)):
        raise LaunchError(f"a block has {threads} threads, but launch_bounds allows {most}")
    if launch.dispatcher.targetoptions.get("device"):
        raise LaunchError(f"{launch.function.__name__} is a device function, not a kernel")


def _check_dynamic_bytes(dynamic: int, static: int) -> None:
    """Numba cannot opt in to more."""
    if dynamic and static + dynamic > PORTABLE_SHARED_BYTES:
        raise LaunchError(
            f"a block asks for {dynamic} bytes of dynamic shared memory beside "
            f"{static} static ones; the most for both is {PORTABLE_SHARED_BYTES}"
        )


def prepared(launch: NumbaLaunch, given: tuple[Any, ...]) -> PtxLaunch | Finding:
    """Compiles the kernel, and packs its arguments."""
    name = launch.function.__name__
    try:
        arguments = LaunchArguments(launch.dispatcher, given)
        _check_shape(launch)
        program = program_for(launch.dispatcher, arguments.types)
        executable = program.executable(_three(launch.block))
        _check_dynamic_bytes(launch.shared_bytes, executable.program.static_shared_bytes)
        arguments.pack()
    except MisreadArguments as error:
        return Finding("launch", f"A GPU would run {name} on bytes that it misreads: {error}.")
    except LaunchError as error:
        return Finding("launch", f"A GPU would refuse to launch {name}: {error}.")
    except CompileError as error:
        message = f"The kernel {name} does not compile for CUDA. {error}"
        return Finding("compile", message, line=error.origin.line, file=error.origin.file)
    layout = program.layout
    if len(arguments.words) != 8 * layout.argument_words:
        raise UnsupportedError(f"The emulator cannot pass {arguments.types} to {name}.")
    for captured in layout.device_arrays:
        arguments.add_pointer(captured.name, captured.array)
    return PtxLaunch(
        executable,
        LaunchShape(_three(launch.grid), _three(launch.block), int(launch.shared_bytes)),
        bytes(arguments.words),
        arguments.pointers,
        is_cooperative=layout.is_cooperative,
        diagnosis=partial(NumbaDiagnosis, launch, layout),
        stream=launch.stream,
    )
