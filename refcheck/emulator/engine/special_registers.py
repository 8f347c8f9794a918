"""The predefined registers that do not change during a launch."""

import numpy as np

from refcheck.emulator.engine.form import Program
from refcheck.emulator.engine.limits import MULTIPROCESSORS, THREADS_PER_MULTIPROCESSOR
from refcheck.emulator.engine.state import (
    ALL_LANES,
    LANES,
    RESERVED_SHARED_BYTES,
    SHARED_ARRAY_SHIFT,
)
from refcheck.emulator.engine.worker import LaunchShape

_LANE_IDS = np.arange(LANES, dtype=np.uint64)
_LOWER = (1 << _LANE_IDS) - 1
_PER_LANE = {
    "%laneid": _LANE_IDS,
    "%lanemask_eq": _LOWER + 1,
    "%lanemask_lt": _LOWER,
    "%lanemask_le": 2 * _LOWER + 1,
    "%lanemask_ge": ALL_LANES - _LOWER,
    "%lanemask_gt": ALL_LANES - 2 * _LOWER - 1,
}


def special_value(
    name: str, shape: LaunchShape, program: Program, workspace: int
) -> int | np.ndarray:
    """Zero for one that the runtime sets, or that says nothing here, as a performance counter."""
    family, _, axis = name.partition(".")
    cluster = shape.cluster or (1, 1, 1)
    clusters = tuple(length // size for length, size in zip(shape.grid, cluster, strict=True))
    sizes: dict[str, tuple[int, ...]] = {"%ntid": shape.block, "%nctaid": shape.grid}
    sizes |= {"%cluster_nctaid": cluster, "%nclusterid": clusters}
    if family in sizes:
        return (*sizes[family], 0)["xyzw".index(axis or "x")]
    shared = program.shared[0].offset - RESERVED_SHARED_BYTES + shape.dynamic_bytes
    if name.startswith("%reserved_smem_offset") and (array := program.reserved):
        start = (program.shared.index(array) << SHARED_ARRAY_SHIFT) + array.offset
        return start + array.size * name.endswith(("end", "cap"))
    values: dict[str, int | np.ndarray] = {
        **_PER_LANE,
        "%nwarpid": THREADS_PER_MULTIPROCESSOR // LANES,
        "%nsmid": MULTIPROCESSORS,
        "%gridid": 1,
        "%cluster_nctarank": shape.cluster_size,
        "%is_explicit_cluster": ALL_LANES * bool(shape.cluster),
        "%dynamic_smem_size": shape.dynamic_bytes,
        "%total_smem_size": -(-shared // 128) * 128,
        "%aggr_smem_size": shared + RESERVED_SHARED_BYTES,
        "%envreg1": workspace >> 32,
        "%envreg2": workspace % 2**32,
    }
    return values.get(name, 0)
