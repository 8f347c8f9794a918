"""Vector clocks, and the order that barriers, fences, acquires and releases give.

A clock maps a thread, a warp or a whole block to a time: all that it did earlier is known. Clocks
are persistent tries, so a join costs only where two differ. Most kernels never make one, since
whole barriers need only the `synced` times.
"""

from refcheck.emulator.engine.sanitizer.heap import Clock, Release, ShadowAccess, at, node
from refcheck.emulator.engine.state import (
    ACQUIRES,
    BLOCK_SCOPE,
    CLUSTER_SCOPE,
    COPY_TIME,
    GPU_SCOPE,
    LANE_CLOCKS,
    LANES,
    MAX_CLUSTER,
    MAX_COPIES,
    MAX_WARPS,
    OPERATION_TIME,
    PENDING,
    RELEASES,
    ROLE_SHIFT,
    SCOPE_SHIFT,
    SEQUENTIAL,
    WRITES,
    Launch,
    NativeOp,
    Warp,
)
from refcheck.emulator.engine.vectors import executing, put32
from refcheck.emulator.native.dialect import inline, leading_zeros, set_bits, trailing_zeros

_SCOPE_BITS = 2
_BLOCK_SHIFT = 16
# Within a block, the keys after its threads: its warps, itself, and each thread's `cp.async`.
_WARPS, _WHOLE_BLOCK, _COPIES = 1024, 2047, 2048
# The reads alone of each warp, and after those of the block.
_READS = _WARPS + MAX_WARPS
# The fences that acquire tensor maps, by the map's address.
MAP_FENCES, MAP_FENCE_KEYS = 1536, 256
# The actors of the async proxy: each warpgroup's products, the reads and the writes of each
# thread's bulk groups, and each `mbarrier` by its place. Their times count groups or phases.
PRODUCTS, BULK_READS, BULK_WRITES, MBARRIERS = 1280, 3072, 4096, 8192
# In block 0: the streams whose earlier work may still be running.
PREDECESSORS = MAP_FENCES + MAP_FENCE_KEYS
MAX_PREDECESSORS = _WHOLE_BLOCK - PREDECESSORS
_ACTOR_SHIFT, _ACTOR_BLOCK_SHIFT = 5, 5 + _BLOCK_SHIFT
# A root with this key has a second clock on its right: what has passed a proxy fence.
_FENCED = 2**60


def _branch(launch: Launch, key: int, left: int, right: int) -> int:
    return node(launch, key, left | right << 32)


def join(launch: Launch, a: int, b: int) -> int:
    if not a or not b or a == b:
        return a if a else b
    x, y = Clock.at(at(launch, a)), Clock.at(at(launch, b))
    left, right, reach = x.left_or_time, x.right, x.key & -x.key
    if reach < y.key & -y.key:
        return join(launch, b, a)
    if x.key == y.key and reach == 1:
        return a if left >= y.left_or_time else b
    if x.key == y.key:
        left, right = join(launch, left, y.left_or_time), join(launch, right, y.right)
        if left == y.left_or_time and right == y.right:
            return b
    elif x.key ^ y.key >= 2 * reach:
        split = 1 << 63 - leading_zeros(x.key ^ y.key)
        key = (x.key | split) & -split
        return _branch(launch, key, a, b) if x.key < y.key else _branch(launch, key, b, a)
    elif y.key < x.key:
        left = join(launch, left, b)
    else:
        right = join(launch, right, b)
    return a if left == x.left_or_time and right == x.right else _branch(launch, x.key, left, right)


def known_time(launch: Launch, clock: int, block: int, part: int) -> int:
    if not clock:
        return 0
    key, entry = 2 * (block << _BLOCK_SHIFT | part) + 1, Clock.at(at(launch, clock))
    while not entry.key & 1:
        entry = Clock.at(at(launch, entry.left_or_time if key < entry.key else entry.right))
    return entry.left_or_time if entry.key == key else 0


def knows_block(launch: Launch, clock: int, block: int) -> bool:
    """Whether it has any key of that block's."""
    key, entry = 2 * (block << _BLOCK_SHIFT) + 1, Clock.at(at(launch, clock))
    while entry.key & -entry.key > 1 << _BLOCK_SHIFT:
        entry = Clock.at(at(launch, entry.left_or_time if key < entry.key else entry.right))
    return clock != 0 and entry.key >> _BLOCK_SHIFT + 1 == block


def with_key(launch: Launch, clock: int, block: int, part: int, time: int) -> int:
    return join(launch, clock, node(launch, 2 * (block << _BLOCK_SHIFT | part) + 1, time))


@inline
def _with_time(warp: Warp, clock: int, part: int, time: int) -> int:
    return with_key(warp.launch, clock, warp.block.number, part, time)


def learn(warp: Warp, lane: int, part: int, time: int) -> None:
    warp.clocks[lane], warp.block.has_clocks = _with_time(warp, warp.clocks[lane], part, time), True


def with_copies(warp: Warp, lane: int, clock: int) -> int:
    """Adds the asynchronous copies that a lane has issued so far."""
    time = COPY_TIME | warp.launch.copies % MAX_COPIES + 1
    return _with_time(warp, clock, _COPIES + warp.index * LANES + lane, time)


def with_reads(warp: Warp, clock: int) -> int:
    """Adds the reads that a warp has made or seen settled. The caller has ticked."""
    clock = _with_time(warp, clock, _READS + MAX_WARPS, warp.block.synced)
    warp.block.last_release = warp.block.time
    return _with_time(warp, clock, _READS + warp.index, warp.time)


@inline
def actor_lanes(lane: int, distance: int, actor: int) -> int:
    """For an access's `lanes`. The actor's block is this far from its own, in one cluster."""
    return lane | actor << _ACTOR_SHIFT | distance + MAX_CLUSTER << _ACTOR_BLOCK_SHIFT


def covers(launch: Launch, clock: int, access: ShadowAccess) -> bool:
    """Whether a clock has an access, whichever lanes made it."""
    block, warp, time = access.block, access.site & 31, access.time
    if time >= OPERATION_TIME:
        block += (access.lanes >> _ACTOR_BLOCK_SHIFT) - MAX_CLUSTER
        actor = access.lanes >> _ACTOR_SHIFT & (1 << _BLOCK_SHIFT) - 1
        return known_time(launch, clock, block, actor) > time - OPERATION_TIME
    return (
        known_time(launch, clock, block, _WHOLE_BLOCK) > time
        or known_time(launch, clock, block, _WARPS + warp) > time
        or (
            not access.site >> ROLE_SHIFT & WRITES
            and (
                known_time(launch, clock, block, _READS + warp) > time
                or known_time(launch, clock, block, _READS + MAX_WARPS) > time
            )
        )
    )


def unknown(launch: Launch, clock: int, access: ShadowAccess, lanes: int) -> int:
    """Those lanes of an access that a clock does not cover."""
    if not clock or not lanes:
        return lanes
    if covers(launch, clock, access):
        return 0
    first = (access.site & 31) * LANES + (_COPIES if access.site & PENDING else 0)
    for lane in set_bits(lanes if access.time < OPERATION_TIME else 0):
        if known_time(launch, clock, access.block, first + lane) > access.time:
            lanes &= ~(1 << lane)
    return lanes


def unordered(warp: Warp, lane: int, access: ShadowAccess, lanes: int) -> int:
    """Those lanes of an earlier access that nothing orders before what `lane` does now."""
    if access.block == warp.block.number:
        if access.time < warp.block.synced:
            return 0
        if access.site & (PENDING | 31) == warp.index:
            if access.time < warp.synced:
                return 0
            lanes &= ~(1 << lane)
            # A shuffle is no fence, but it waits for the loads that came before it.
            if not access.site >> ROLE_SHIFT & WRITES:
                if access.time < warp.shuffled:
                    return 0
                if access.time < warp.shuffled_at[lane]:
                    lanes &= ~warp.shuffled_with[lane]
    return unknown(warp.launch, warp.clocks[lane], access, lanes)


@inline
def tick(warp: Warp) -> int:
    warp.block.time += 1
    warp.time = warp.block.time
    return warp.time


def new_epoch(warp: Warp, op: NativeOp) -> NativeOp:
    tick(warp)
    return op.next


@inline
def scope_of(site: int) -> int:
    return site >> ROLE_SHIFT + SCOPE_SHIFT & 3


@inline
def scoped(scope: int, lane: int) -> int:
    """A lane's place in a warp's `observed` and `released`."""
    return (scope - BLOCK_SCOPE) * LANES + lane


@inline
def _audience(warp: Warp, scope: int) -> int:
    first = warp.block.number - (warp.block.rank if scope == CLUSTER_SCOPE else 0)
    return GPU_SCOPE if scope == GPU_SCOPE else first << _SCOPE_BITS | scope


def share_clocks(warp: Warp, lanes: int, source: Warp) -> None:
    """The lowest of `lanes` learns what the live lanes of `source` know, observed and fenced."""
    for array in range(LANE_CLOCKS):
        own, last = array * LANES + trailing_zeros(lanes), 0
        for lane in set_bits(source.live if source.address != warp.address else lanes):
            # Most lanes have one clock, and a join with an old one visits every block.
            if source.clocks[array * LANES + lane] != last:
                last = source.clocks[array * LANES + lane]
                warp.clocks[own] = join(warp.launch, warp.clocks[own], last)


def spread_clocks(warp: Warp, lanes: int, source: Warp, lane: int) -> None:
    for array in range(LANE_CLOCKS):
        put32(warp.clocks.address + 4 * LANES * array, lanes, source.clocks[array * LANES + lane])


def synchronize_lanes(warp: Warp, lanes: int) -> None:
    """`__syncwarp(lanes)`."""
    first, now = trailing_zeros(lanes), tick(warp)
    if warp.block.has_clocks:
        share_clocks(warp, lanes, warp)
    if lanes == warp.live:
        warp.synced = now
    else:
        warp.block.has_clocks = True
        for lane in set_bits(lanes):
            warp.clocks[first] = _with_time(
                warp, warp.clocks[first], warp.index * LANES + lane, now
            )
    if warp.block.has_clocks:
        spread_clocks(warp, lanes, warp, first)


def clock_of_warp(warp: Warp) -> int:
    """All that a warp knows and has done, for a barrier that only some warps take."""
    synchronize_lanes(warp, warp.live)
    clock = warp.clocks[trailing_zeros(warp.live)]
    return _with_time(warp, clock, _WARPS + warp.index, warp.synced)


def snapshot(warp: Warp, lane: int) -> int:
    """What a lane releases now. The caller has ticked."""
    block, clock = warp.block, warp.clocks[lane]
    if block.synced:
        clock = _with_time(warp, clock, _WHOLE_BLOCK, block.synced)
    if warp.synced > block.synced:
        clock = _with_time(warp, clock, _WARPS + warp.index, warp.synced)
    block.last_release, block.has_clocks = block.time, True
    return _with_time(warp, clock, warp.index * LANES + lane, warp.time)


def _released_to(launch: Launch, releases: int, audience: int, clock: int) -> int:
    if not clock:
        return releases
    if not releases:
        return node(launch, audience, clock)
    entry = Release.at(at(launch, releases))
    if entry.audience == audience:
        return node(launch, audience, join(launch, entry.clock, clock) | entry.next << 32)
    rest = _released_to(launch, entry.next, audience, clock)
    if entry.audience != GPU_SCOPE and launch.horizons[entry.audience >> _SCOPE_BITS]:
        return rest
    return node(launch, entry.audience, entry.clock | rest << 32)


def release(warp: Warp, lane: int, op: NativeOp, releases: int) -> int:
    """What a strong write releases. `releases` is the sequence that it continues."""
    own = snapshot(warp, lane) if op.flags & RELEASES else 0
    for step in range(GPU_SCOPE):
        scope = GPU_SCOPE - step
        if scope != CLUSTER_SCOPE or warp.launch.cluster_size > 1:
            clock = (
                own if own and scope <= scope_of(op.site) else warp.released[scoped(scope, lane)]
            )
            releases = _released_to(warp.launch, releases, _audience(warp, scope), clock)
    return releases


def released_to_all(launch: Launch, releases: int) -> int:
    """The clock that another launch may acquire."""
    while releases and Release.at(at(launch, releases)).audience != GPU_SCOPE:
        releases = Release.at(at(launch, releases)).next
    return Release.at(at(launch, releases)).clock if releases else 0


def previous_value(launch: Launch, releases: int) -> int:
    """1 + what a flag held before its last change, or 0 if that was not noted."""
    audience = Release.at(at(launch, releases)).audience if releases else 0
    return audience >> _SCOPE_BITS if audience & (1 << _SCOPE_BITS) - 1 == GPU_SCOPE else 0


def without_previous(launch: Launch, releases: int) -> int:
    return Release.at(at(launch, releases)).next if previous_value(launch, releases) else releases


def with_previous(launch: Launch, releases: int, found: int, old: int, new: int) -> int:
    """Notes a flag's old word and what that released, as a first entry that nobody can acquire."""
    value, clock = old + 1, released_to_all(launch, found)
    if old == new and previous_value(launch, found):
        value, clock = previous_value(launch, found), Release.at(at(launch, found)).clock
    return node(launch, value << _SCOPE_BITS | GPU_SCOPE, clock | releases << 32)


def observe(warp: Warp, lane: int, releases: int, scope: int) -> None:
    """A strong read saw these releases. It acquires those within `scope`, and a fence the rest."""
    launch = warp.launch
    while releases:
        entry = Release.at(at(launch, releases))
        releases, warp.block.has_clocks = entry.next, True
        needed = entry.audience & (1 << _SCOPE_BITS) - 1
        if entry.audience != _audience(warp, needed):
            continue
        if scope >= needed:
            warp.clocks[lane] = join(launch, warp.clocks[lane], entry.clock)
        else:
            place = scoped(needed, lane)
            warp.observed[place] = join(launch, warp.observed[place], entry.clock)


def fence(warp: Warp, op: NativeOp) -> NativeOp:
    launch, lanes, scopes = warp.launch, executing(warp, op), scope_of(op.site)
    tick(warp)
    for lane in set_bits(lanes):
        for step in range(scopes if op.flags & ACQUIRES else 0):
            observed = warp.observed[scoped(BLOCK_SCOPE + step, lane)]
            warp.clocks[lane] = join(launch, warp.clocks[lane], observed)
        if op.flags & RELEASES:
            own = snapshot(warp, lane)
            for step in range(scopes):
                warp.released[scoped(BLOCK_SCOPE + step, lane)] = own
    if op.flags & SEQUENTIAL:
        warp.fenced |= lanes
    return op.next


def fenced_part(launch: Launch, clock: int) -> int:
    root = Clock.at(at(launch, clock))
    return root.right if clock and root.key == _FENCED else 0


def unfenced_part(launch: Launch, clock: int) -> int:
    return Clock.at(at(launch, clock)).left_or_time if fenced_part(launch, clock) else clock


def proxy_fence(warp: Warp, op: NativeOp) -> NativeOp:
    """What a lane knows now is visible to the async proxy, for all who come to know of this."""
    launch, lanes, last, result = warp.launch, executing(warp, op), -1, 0
    now, nothing = tick(warp), _with_time(warp, 0, _WHOLE_BLOCK, 0)
    settled = _with_time(warp, 0, _WHOLE_BLOCK, warp.block.synced)
    is_whole = lanes == warp.live
    settled = _with_time(warp, settled, _WARPS + warp.index, now if is_whole else warp.synced)
    for lane in set_bits(lanes):
        clock = warp.clocks[lane]
        if clock != last or not is_whole:
            known = join(launch, unfenced_part(launch, clock), settled)
            if not is_whole:
                known = _with_time(warp, known, warp.index * LANES + lane, now)
            last, result = clock, join(launch, clock, _branch(launch, _FENCED, nothing, known))
        warp.clocks[lane], warp.block.has_clocks = result, True
    return op.next
