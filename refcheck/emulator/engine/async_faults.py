"""What to say of faults in asynchronous operations and in clusters."""

from refcheck.emulator.engine import state
from refcheck.emulator.engine.form import Site
from refcheck.emulator.engine.runtime import bulk_copies, mbarriers
from refcheck.findings import Kind
from refcheck.wording import count_of

_USE = "{thread} {verb} {element} {at}"
# The fields are the two threads, what each does and where, the element, and the fault's value.
TEMPLATES: dict[int, tuple[Kind | None, str]] = {
    state.UNFENCED_PROXY: (
        "race",
        _USE + ", but the write by {other_thread} {other_at} has passed no proxy fence, so it may "
        "not see it. Put a fence.proxy.async after the write, and before the barrier between them.",
    ),
    state.UNFENCED_MAP: (
        "race",
        "{thread} uses a tensor map {at} that this launch wrote, so a cache may hold an older one. "
        "It needs a fence.proxy.tensormap::generic.acquire of that map first.",
    ),
    state.UNFENCED_HOST_MAP: (
        None,
        "{thread} uses a tensor map in global memory {at}, with no "
        "fence.proxy.tensormap::generic.acquire before it. If another map was ever at that "
        "address, a cache may still hold it. A __grid_constant__ parameter needs no fence.",
    ),
    state.UNFENCED_REGISTER: (
        "race",
        "{thread} starts {at} with no wgmma.fence since its registers were last used. Put one "
        "before the first wgmma of each group.",
    ),
    state.OWNED_REGISTER: (
        "race",
        "{thread} uses a register {at} that belongs to the wgmma {other_at}, which may still be "
        "running. First wait for its group with wgmma.wait_group.",
    ),
    state.PARTIAL_WARPGROUP: (
        "barrier",
        "{thread} comes to a wgmma instruction {at} without all of its warpgroup. That takes the "
        "128 threads from a multiple of 128 on.",
    ),
    state.BAD_ARRIVAL: (
        "barrier",
        "{thread} arrives at a barrier {at}, more often than its phase counts on.",
    ),
    state.BAD_RANK: (
        "crash",
        "{thread} {verb} the shared memory of the block of rank {value} {at}, but its cluster has "
        "no such block.",
    ),
    state.BEFORE_START: (
        "race",
        _USE + ", in another block of its cluster that may not have started. The cluster must "
        "pass its barrier first.",
    ),
    state.AFTER_END: (
        "race",
        _USE + ", but {other_block}, whose memory that is, may have ended by then. {ending}",
    ),
}
COPY_PROBLEMS = {
    bulk_copies.ODD_SIZE: "has a size that is no multiple of 16 bytes",
    bulk_copies.ODD_ADDRESS: "has an address that is no multiple of 16",
    bulk_copies.ODD_BOX_ADDRESS: "has its box at an address that is no multiple of 128",
    bulk_copies.ODD_MAP_ADDRESS: "has its tensor map at an address that is no multiple of 64",
    bulk_copies.ODD_COORDINATE: "starts at a column that is no multiple of 16 bytes",
    bulk_copies.NEGATIVE_COORDINATE: "stores at a negative coordinate",
    bulk_copies.NO_BARRIER: "has its mbarrier at no multiple of 8 in shared memory",
    bulk_copies.NO_MAP: "has no valid tensor map, whose base and strides are multiples of 16 bytes",
    bulk_copies.OTHER_RANK: "has another number of axes than its tensor map",
    bulk_copies.OTHER_BLOCK: "has its mbarrier in another block than its target",
    bulk_copies.NO_REDUCTION: "has no such operation for its tensor map's type",
}
UNKNOWN_LAYOUT = "a tensor map that is interleaved, or whose box is narrower than its swizzle"


def ending_advice(site: Site) -> str:
    if site.operation:
        return f"A thread of that block must wait with {site.operation[1]} before it exits."
    return "End the kernel with the cluster's barrier."


def mbarrier_state(word: int) -> str:
    parity, pending, expected, size = mbarriers.decoded(word)
    if expected == 2**mbarriers.COUNT_BITS - 1:
        return "which nothing has initialized"
    lacks = [f"{pending} of its {count_of(expected, 'arrival')}"] * bool(pending)
    lacks += [count_of(size, "byte")] * (size > 0)
    parts = [f"lacks {' and '.join(lacks)}"] * bool(lacks)
    parts += [f"has had {count_of(-size, 'byte')} more than it expects"] * (size < 0)
    return f"whose phase of parity {parity} {' and '.join(parts) or 'expects nothing'}"
