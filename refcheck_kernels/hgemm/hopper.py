"""The Hopper instructions of the tuned product. Addresses in shared memory are 32 bits wide."""

from typing import Any

from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from refcheck_kernels.tuning.ptx import assembly


@intrinsic
def launch_in_clusters(typing: Any, blocks: Any) -> Any:
    """Declares the cluster size of the kernel that calls it. Numba's launch has no such option."""
    if not isinstance(blocks, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for axis, size in zip("xyz", (blocks.literal_value, 1, 1), strict=True):
            note = [builder.function, f"cluster_dim_{axis}", ir.Constant(cgutils.int32_t, size)]
            builder.module.add_named_metadata("nvvm.annotations", note)

    return types.void(blocks), emit


sync_cluster = assembly("barrier.cluster.arrive; barrier.cluster.wait;")

# (barrier, arrivals): a barrier's phase ends when all have arrived and all expected bytes are in.
init_barrier = assembly(
    "mbarrier.init.shared::cta.b64 [@0], @1; fence.mbarrier_init.release.cluster;", "r", "r"
)
# (barrier, bytes)
arrive_and_expect = assembly("mbarrier.arrive.expect_tx.shared::cta.b64 _, [@0], @1;", "r", "r")
# (barrier, block of the cluster)
arrive_at_block = assembly(
    """{ .reg .u32 remote; mapa.shared::cluster.u32 remote, @0, @1;
    mbarrier.arrive.shared::cluster.b64 _, [remote]; }""",
    "r",
    "r",
)
# (barrier, parity of the phase)
wait_for_phase = assembly(
    """{ .reg .pred done; again:
    mbarrier.try_wait.parity.shared::cta.b64 done, [@0], @1; @!done bra again; }""",
    "r",
    "r",
)

# (map): the host wrote it, and an earlier map may have had its address.
acquire_map = assembly("fence.proxy.tensormap::generic.acquire.sys [@0], 128;", "l")
_LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
# (target, map, column, line, barrier): what lies outside the matrix arrives as zeros.
load_box = assembly(_LOAD + " [@0], [@1, {@2, @3}], [@4];", *"rlrrr")
# The same, to each block of the cluster whose bit is set in a last argument.
broadcast_box = assembly(
    "{ .reg .u16 blocks; cvt.u16.u32 blocks, @5;"
    + _LOAD
    + ".multicast::cluster [@0], [@1, {@2, @3}], [@4], blocks; }",
    *"rlrrrr",
)
# (map, column, line, source): what lies outside the matrix is dropped.
store_box = assembly(
    """cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [@0, {@1, @2}], [@3];
    cp.async.bulk.commit_group;""",
    *"lrrr",
)
wait_for_all_stores_but_one = assembly("cp.async.bulk.wait_group.read 1;")
wait_for_all_stores = assembly("cp.async.bulk.wait_group 0;")
# (each lane's row, words, first): four 8 x 8 matrices, from the layout that the sums have.
store_matrices = assembly("stmatrix.sync.aligned.m8n8.x4.shared.b16 [@0], @1;", "r", "4r")
show_to_copy_engine = assembly("fence.proxy.async.shared::cta;")

start_products = assembly("wgmma.fence.sync.aligned;")
# (sums, first, a, b, whether to add): 64 x 16 by 16 x 256, each given by a descriptor. Their
# constant upper half says that lines are swizzled over 128 bytes, and that 8 take 1024 bytes.
multiply = assembly(
    """{ .reg .pred add; .reg .b64 a, b; setp.ne.b32 add, @3, 0;
    mov.b64 a, {@1, 0x40000040}; mov.b64 b, {@2, 0x40000040};
    wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 @0, a, b, add, 1, 1, 0, 0; }""",
    "+128f",
    *"rrr",
)
wait_for_earlier_products = assembly(
    "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;"
)
# (sums, first): naming them keeps the compiler from reading them sooner.
wait_for_all_products = assembly("wgmma.wait_group.sync.aligned 0;", "+128f")


@cuda.jit(device=True, forceinline=True)
def descriptor(address: int) -> int:
    """It counts in 16 bytes, and has no room for the bits that name a block of the cluster."""
    return 1 << 16 | (address & 0x3FFFF) >> 4
