"""Fresh copies of a kernel's arrays between redzones, and the corruption that a run leaves."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from refcheck.arrays.spans import Span, are_intact, write_spans
from refcheck.arrays.transfer import ALIGNMENT, allocate, constant, copy, on_device, to_numpy
from refcheck.arrays.view import Array, View
from refcheck.backends.bitwise import equal_mask, identical
from refcheck.backends.pages import FENCE, allocate_fenced
from refcheck.backends.poison import FillPatterns, Side, guard_pattern, poison
from refcheck.errors import UsageError
from refcheck.findings import Finding, Region
from refcheck.plan.arguments import Argument, Arguments
from refcheck.wording import count_of, first_true, listing, subscript

Mode = Literal["bands", "page-front", "page-back", "pages", "off"]

_SIDES: dict[str, tuple[Side, ...]] = {
    "page-front": ("front",),
    "page-back": ("back",),
    "pages": ("back", "front"),
}
_ALIGNMENTS = [2**power for power in range(13)]


@dataclass(frozen=True)
class InvalidRegion:
    """Given as `guard=`: nothing outside the arrays may be touched.

    "bands" fills the memory before and after each array, and the gaps between its strides, and
    checks it after the run. "page-front" and "page-back" also put that end of each array against
    memory that faults, so that even a read shows; "pages" does both in turn. "off" checks nothing.

    An array ends flush against a back page, unless its start must be a multiple of `align` bytes.
    """

    mode: Mode = "bands"
    _: KW_ONLY
    align: int = 1

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            choices = ", ".join(map(repr, get_args(Mode)))
            raise UsageError(f"InvalidRegion's mode={self.mode!r} must be one of {choices}")
        if self.align not in _ALIGNMENTS:
            raise UsageError(f"align={self.align!r} must be a power of two, up to 4096")


def paged_sides(guard: InvalidRegion) -> tuple[Side, ...]:
    return _SIDES.get(guard.mode, ())


# A band takes two steps of the slowest axis, so that one row too many lands in it.
_LEAST_BAND, _LARGEST_BAND = 2**15, 2**24


@dataclass(frozen=True, eq=False)
class Buffer:
    """One allocation: a band, then arrays that overlap each other or just one, then a band."""

    memory: View
    # By the argument's number, in order of address.
    members: dict[int, View]
    low: int
    high: int
    # Repeats through all the memory that is no element's, with a period that starts at `low`.
    pattern: Array

    @cached_property
    def has_gaps(self) -> bool:
        return any(view.has_gaps for view in self.members.values())

    def redzone(self, low: int, high: int) -> Span:
        """The memory between two addresses, and the pattern that it has outside the elements."""
        period = self.pattern.tobytes()
        phase = (low - self.low) % len(period)
        return Span(self.memory.bytes_between(low, high), period[phase:] + period[:phase])

    @cached_property
    def bands(self) -> list[Span]:
        start, end = self.memory.bounds
        return [self.redzone(start, self.low), self.redzone(self.high, end)]


def _skew(first: Argument, device: int | None) -> int:
    """How far past an aligned address the lowest byte goes: as far as it was in the original."""
    low = first.view.bounds[0]
    if not first.has_values:
        # Zero, unless a sweep has offset the layout.
        return first.view.address
    if first.view.device is not None or first.offset_in_base is None:
        return low % ALIGNMENT
    # The host aligns an allocation to 16 bytes and a GPU to 256, so only a slice's offset counts.
    address = first.view.address
    if device is None and (address - first.offset_in_base) % 16:
        return low % ALIGNMENT
    offset = max(address, first.offset_in_base, key=lambda at: np.gcd(at, ALIGNMENT))
    return (offset - (address - low)) % ALIGNMENT


def _band(views: list[View], guard: InvalidRegion) -> int:
    if guard.mode == "off":
        return 0
    steps = [abs(stride) for view in views for stride in view.strides]
    # A kernel that takes a broadcast array for a dense one stays in the band.
    dense = [view.size * view.dtype.itemsize for view in views if 0 in view.strides]
    size = min(max(_LEAST_BAND, 2 * max(steps, default=0), *dense), _LARGEST_BAND)
    return size + -size % ALIGNMENT


def _at_page_edge(
    size: int, band: int, skew: int, align: int, side: Side, is_fenced: bool, device: int | None
) -> tuple[View, int]:
    """Memory with a fence, or else a band, at one end; and where the arrays start in it."""
    # At the front a misaligned slice stays so, by as much as a vector load could notice.
    before = skew % 16 // align * align if side == "front" else band
    after = -size % align if side == "back" else band
    # A band as wide as the fence that it replaces, and as much memory again at the other end: so
    # an access that a fence would stop is always this fence's, and never faults without it.
    beyond = 0 if is_fenced else FENCE
    pages = allocate_fenced(FENCE + before + size + after + beyond, device)
    start, end = pages.bounds
    if side == "front":
        return pages.bytes_between(start, start + beyond + before + size + after), beyond + before
    return pages.bytes_between(end - beyond - after - size - before, end), before


def _lay_out(
    arguments: Arguments,
    group: list[int],
    device: int | None,
    guard: InvalidRegion,
    fill: FillPatterns,
) -> Buffer:
    first = arguments.arrays[group[0]]
    views = [arguments.arrays[number].view for number in group]
    low, high = first.view.bounds[0], max(view.bounds[1] for view in views)
    band, skew = _band(views, guard), _skew(first, device)
    if fill.side is None:
        front = band + skew
        memory = allocate(front + high - low + band, device)
    else:
        is_fenced = bool(fill.fenced >> group[0] & 1)
        # Flush, the end is as aligned as the size is; arrays of several types need more.
        align = max(guard.align, *(view.word_size for view in views))
        memory, front = _at_page_edge(high - low, band, skew, align, fill.side, is_fenced, device)
    members = {
        number: view.moved(memory, front + view.address - low)
        for number, view in zip(group, views, strict=True)
    }
    start = memory.address + front
    pattern = guard_pattern(first.view.dtype, fill, group[0])
    return Buffer(memory, members, start, start + high - low, pattern)


class Placement:
    """Makes the buffers of each run. `devices` has one entry for each array."""

    def __init__(self, arguments: Arguments, devices: list[int | None], guard: InvalidRegion):
        self.arguments = arguments
        self.devices = devices
        self.guard = guard
        # Each input crosses to its device once, however many runs there are.
        self.originals = {
            number: on_device(array.view, device)
            for number, (array, device) in enumerate(zip(arguments.arrays, devices, strict=True))
            if array.has_values
        }

    def fresh(self, fill: FillPatterns) -> list[Buffer]:
        buffers = [
            _lay_out(self.arguments, group, self.devices[group[0]], self.guard, fill)
            for group in self.arguments.groups
        ]
        spans, others = [], list[tuple[int, View]]()
        for buffer in buffers:
            spans += buffer.bands
            if contents := self._contents(buffer, fill):
                spans.append(contents)
                continue
            spans += [buffer.redzone(buffer.low, buffer.high)] if buffer.has_gaps else []
            others += buffer.members.items()
        write_spans(spans)
        for number, view in others:
            self.reset(number, view, fill)
        return buffers

    def _contents(self, buffer: Buffer, fill: FillPatterns) -> Span | None:
        """Those of one dense array on a GPU, which the launch for the bands can write too."""
        (number, view), *more = buffer.members.items()
        if more or view.device is None or buffer.has_gaps:
            return None
        if (source := self.originals.get(number)) is None:
            return Span(view.span(), poison(view.dtype, fill, number).tobytes())
        return Span(view.span(), source.span()) if source.strides == view.strides else None

    def reset(self, number: int, view: View, fill: FillPatterns) -> None:
        """Give an argument what it holds before a run: its values, or else poison."""
        source = self.originals.get(number)
        copy(view, source or constant(poison(view.dtype, fill, number), view.shape, view.device))


MOST_OFFSETS = 1024
_PLACES = {
    "before": "before the start of {}",
    "gap": "in the gaps between the strides of {}",
    "after": "past the end of {}",
}


def _bytes_of(member: View, flags: Array, low: int) -> Array:
    """Of one flag for each byte from address `low` on, those of an array, along a new last axis."""
    return member.moved(View.of(flags), member.address - low).as_words(1).numpy()


def _stray_writes(buffer: Buffer, region: Region, names: list[str], owner: int) -> Finding | None:
    start, end = buffer.memory.bounds
    low, high = {
        "before": (start, buffer.low),
        "gap": (buffer.low, buffer.high),
        "after": (buffer.high, end),
    }[region]
    redzone = buffer.redzone(low, high)
    changed = to_numpy(redzone.memory) != redzone.expected()
    if region == "gap":
        for member in buffer.members.values():
            _bytes_of(member, changed, low)[...] = 0
    if not changed.any():
        return None
    view = buffer.members[owner]
    offsets = (np.flatnonzero(changed) + (low - view.address)) // view.dtype.itemsize
    offsets = offsets[np.append(True, offsets[1:] != offsets[:-1])]
    message = (
        f"{count_of(offsets.size, 'element')} written {_PLACES[region].format(names[owner])}, "
        f"at offset{'s' * (offsets.size > 1)} {listing(offsets)} from its first element"
    )
    return Finding(
        "out-of-bounds-write",
        message,
        names[owner],
        count=offsets.size,
        region=region,
        offsets=tuple(offsets[:MOST_OFFSETS].tolist()),
    )


def _corrupted_redzones(buffer: Buffer, writable: list[int], names: list[str]) -> Iterator[Finding]:
    # Among arrays that overlap, a stray write is most likely meant for a writable one.
    suspects = writable or list(buffer.members)
    owners: dict[Region, int] = {
        "before": min(suspects, key=lambda number: buffer.members[number].bounds[0]),
        "gap": suspects[0],
        "after": max(suspects, key=lambda number: buffer.members[number].bounds[1]),
    }
    for region, owner in owners.items():
        if region != "gap" or buffer.has_gaps:
            yield from filter(None, [_stray_writes(buffer, region, names, owner)])


def _changed_input(
    buffer: Buffer, number: int, original: View, writable: list[int], name: str
) -> Finding | None:
    view = buffer.members[number]
    if identical(view, original):
        return None
    changed = ~equal_mask(view, original)
    if writable:
        may_change = np.zeros(buffer.high - buffer.low, np.uint8)
        for other in writable:
            _bytes_of(buffer.members[other], may_change, buffer.low)[...] = 1
        changed &= ~_bytes_of(view, may_change, buffer.low).any(-1)
    count = int(np.count_nonzero(changed))
    if not count:
        return None
    index = first_true(changed)
    message = (
        f"{count:,} of {count_of(view.size, 'element')} of the input {name} changed, first "
        f"{subscript(name, index)}; if that is meant, mark it with inout()"
    )
    return Finding("input-modified", message, name, count=count, index=index)


def _unchanged(buffer: Buffer, inputs: dict[int, View]) -> list[Span]:
    """What a right kernel leaves in a buffer. `inputs` are its read-only arrays' originals."""
    pairs = [(buffer.members[number], original) for number, original in inputs.items()]
    if not buffer.has_gaps and all(view.strides == given.strides for view, given in pairs):
        return [*buffer.bands, *(Span(view.span(), given.span()) for view, given in pairs)]
    inside = buffer.redzone(buffer.low, buffer.high)
    image = allocate(ALIGNMENT + inside.memory.size, inside.memory.device)
    skew = buffer.low % ALIGNMENT
    within = inside.memory.moved(image, skew)
    write_spans([Span(within, inside.content)])
    writable = [(view, view) for number, view in buffer.members.items() if number not in inputs]
    for view, values in (*writable, *pairs):
        copy(view.moved(within, view.address - buffer.low), values)
    return [*buffer.bands, Span(inside.memory, within)]


def _is_clean_on_gpu(placement: Placement, buffers: list[Buffer]) -> bool:
    """One launch tells that. To say what is wrong takes copies to the host."""
    spans = []
    for buffer in buffers:
        inputs = [n for n in buffer.members if placement.arguments.arrays[n].role == "in"]
        spans += _unchanged(buffer, {n: placement.originals[n] for n in inputs})
    return are_intact(spans)


def find_corruption(placement: Placement, buffers: list[Buffer], names: list[str]) -> list[Finding]:
    findings: list[Finding] = []
    if _is_clean_on_gpu(placement, [each for each in buffers if each.memory.device is not None]):
        buffers = [each for each in buffers if each.memory.device is None]
    for buffer in buffers:
        writable = [n for n in buffer.members if placement.arguments.arrays[n].role != "in"]
        if placement.guard.mode != "off":
            findings += _corrupted_redzones(buffer, writable, names)
        for number in buffer.members:
            if number not in writable:
                original = placement.originals[number]
                changed = _changed_input(buffer, number, original, writable, names[number])
                findings += filter(None, [changed])
    return findings
