"""The runtime's record of faults. A repeat only counts."""

from refcheck.emulator.engine.state import (
    CRASHED,
    OUT_OF_MEMORY,
    SITE_SHIFT,
    Fault,
    Launch,
    NativeOp,
    Subscript,
    Warp,
)
from refcheck.emulator.engine.vectors import thread_of
from refcheck.emulator.native.dialect import calloc, copy, rare


@rare
def record(launch: Launch, kind: int, site: int, other_site: int, key: int) -> Fault:
    """The caller fills in the rest if `count` is 1."""
    site, other_site = site >> SITE_SHIFT, other_site >> SITE_SHIFT
    bucket = (site * 31 + other_site * 7 + kind) & 255
    fault = Fault.at(launch.buckets[bucket])
    while fault and (
        fault.kind != kind
        or fault.site != site
        or fault.other_site != other_site
        or fault.key != key
    ):
        fault = fault.next_in_bucket
    if not fault:
        fault = Fault.at(calloc(1, Fault.BYTES))
        fault.kind, fault.site, fault.other_site, fault.key = kind, site, other_site, key
        fault.next, fault.next_in_bucket = launch.faults, Fault.at(launch.buckets[bucket])
        launch.faults, launch.buckets[bucket] = fault, fault.address
    fault.count += 1
    return fault


@rare
def report(warp: Warp, op: NativeOp, lane: int, kind: int, value: int) -> None:
    """A fault of one thread."""
    report_at(warp, op.site, lane, kind, value)


@rare
def report_at(warp: Warp, site: int, lane: int, kind: int, value: int) -> None:
    fault = record(warp.launch, kind, site, 0, 0)
    if fault.count == 1:
        fault.thread, fault.address_or_value = thread_of(warp, lane), value


@rare
def report_subscript(warp: Warp, op: NativeOp, lane: int, kind: int, subscript: Subscript) -> None:
    fault = record(warp.launch, kind, op.site, 0, 1)
    if fault.count == 1:
        fault.thread, fault.address_or_value = thread_of(warp, lane), subscript.data
        copy(fault.subscript.address, subscript.address, Subscript.BYTES)


@rare
def report_pair(
    launch: Launch, kind: int, site: int, thread: int, other_site: int, other: int, address: int
) -> None:
    # The remedy depends on how far apart the two are.
    distance = (thread >> 5 != other >> 5) + (thread >> 10 != other >> 10)
    fault = record(launch, kind, site, other_site, distance)
    if fault.count == 1:
        fault.thread, fault.other_thread, fault.address_or_value = thread, other, address


def stop(warp: Warp, reason: int) -> None:
    """Python gets control after this instruction."""
    warp.limit = 0
    if warp.launch.stop != CRASHED and warp.launch.stop != OUT_OF_MEMORY:
        warp.launch.stop = reason


@rare
def crash(warp: Warp, op: NativeOp, lane: int, kind: int, value: int) -> None:
    report(warp, op, lane, kind, value)
    stop(warp, CRASHED)
