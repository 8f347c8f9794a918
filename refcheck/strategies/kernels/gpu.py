"""A scan on the GPU: one kernel reads the arrays, and a second merges its rows into host memory."""

import ctypes
from functools import cache

from refcheck.arrays.transfer import on_device, upload_table
from refcheck.arrays.view import View, axis_table
from refcheck.gpu import driver
from refcheck.gpu.programs import GpuProgram, loaded
from refcheck.strategies.kernels.operands import ROW, TABLE, Operands, Rule, Walk, value_table

THREADS = 256
UNROLL = 8
# Below this size the specialised kernel saves less than it takes to build.
DIRECT_FROM = 2**22
_MOST_BLOCKS = 2048
_KERNELS = "refcheck.strategies.kernels.gpu_kernels"
MERGE = GpuProgram(_KERNELS, "merge_kernel")


@cache
def direct_program(actual_format: int, expected_format: int) -> GpuProgram:
    return GpuProgram(_KERNELS, "direct_kernel", (actual_format, expected_format))


def general_program(is_complex: bool) -> GpuProgram:
    return GpuProgram(_KERNELS, "general_kernel", (int(is_complex),))


class _Workspace:
    def __init__(self, context: driver.PrimaryContext) -> None:
        self.rows = driver.DeviceMemory(context.ordinal, ROW.size * _MOST_BLOCKS)
        self.result = driver.pinned_bytes(ROW.size)
        self.merge = loaded(MERGE, context)


def _operand(
    view: View | None, code: int | None, context: driver.PrimaryContext
) -> tuple[int, int, int]:
    if view is None or code is None:
        return 0, 0, 0
    if code != TABLE:
        return code, view.address, 0
    if view.dtype not in context.resources:
        values = View.of(value_table(view.dtype))
        context.resources[view.dtype] = on_device(values, context.ordinal)
    return code, view.address, context.resources[view.dtype].address


def scan(operands: Operands, walk: Walk, rule: Rule, device: int) -> bytes:
    with driver.context(device) as context:
        # The arrays may still be in the making, on any stream.
        driver.wait()
        if walk.direct and walk.is_in_c_order and walk.size >= DIRECT_FROM:
            kernel = loaded(direct_program(*walk.direct), context)
            head: tuple[int, ...] = (operands.actual.address, operands.expected.address)
        else:
            kernel = loaded(general_program(walk.is_complex), context)
            head = ()
            for view, code in zip(operands, walk.formats, strict=True):
                head += _operand(view, code, context)
            head += (upload_table(axis_table(walk.axes), context), len(walk.axes))
        resident = kernel.resident_blocks(THREADS) * context.multiprocessors
        blocks = min(-(-walk.size // THREADS), resident, _MOST_BLOCKS)
        space = context.resources.get(_Workspace)
        if space is None:
            space = context.resources[_Workspace] = _Workspace(context)
        kernel.launch(blocks, THREADS, (*head, walk.size, space.rows.address), rule)
        space.merge.launch(1, THREADS, (space.rows.address, blocks, ctypes.addressof(space.result)))
        driver.wait()
        return bytes(space.result)
