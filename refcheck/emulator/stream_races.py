"""Whether two uses of memory that no stream orders conflict, and the finding that says so."""

from collections.abc import Callable, Collection, Iterable
from typing import Literal

import numpy as np

from refcheck.emulator.memory import ArrayExtent, Footprint, Tracked, common_runs
from refcheck.emulator.places import Place, at_place
from refcheck.emulator.streams import DEFAULT_STREAM, Polled, Use, Work
from refcheck.errors import UnsupportedError
from refcheck.findings import Access, Finding
from refcheck.wording import VERBS, subscript

_NO_THREAD = (0, 0, 0)


def element_at(
    span: ArrayExtent, named: Iterable[Tracked], address: int
) -> tuple[str, Tracked | None]:
    for array in (*span.arrays, *named):
        if array.name and (index := array.index_of(address)) is not None:
            return subscript(array.name, index) if index else array.name, array
    return f"byte {address - span.start} of {span.origin or 'an array'}", None


def _race(text: str, array: Tracked | None, address: int, *accesses: tuple[str, Place]) -> Finding:
    sites = [Access(verb, _NO_THREAD, _NO_THREAD, line, file) for verb, (file, line) in accesses]
    return Finding(
        "race",
        text[0].upper() + text[1:],
        array.name if array else None,
        sites[0].line,
        sites[0].file,
        index=array.index_of(address) if array else None,
        accesses=tuple(sites),
    )


def _recycling_race(use: Use, other: Use, address: int) -> Finding | None:
    if use.action == "read":
        return None
    place, other_place = use.work.place(), other.work.place()
    text = (
        f"{use.work.name}{at_place(place)} writes a new tensor, to which PyTorch may give the "
        f"memory of a freed one that {other.work.name}{at_place(other_place, place)} still "
        f"{VERBS[other.action]} on another stream. Call record_stream on that tensor, or keep it "
        "until the stream on which it was made has waited for the other."
    )
    return _race(text, None, address, (use.action, place), (other.action, other_place))


def polling_error(work: Work, setter: str) -> UnsupportedError:
    return UnsupportedError(
        f"{work.name}{at_place(work.place())} waits for a value that {setter} writes later, but "
        "the emulator cannot put off the rest of that launch; check this code on a GPU"
    )


def host_race(
    uses: Iterable[Use],
    action: Literal["read", "write"],
    runs: np.ndarray,
    locate: Callable[[], Place],
    describe: Callable[[Work, int], tuple[str, Tracked | None]],
) -> Finding | None:
    """Of the host's access with unfinished work. `describe` names the element at an address."""
    for use in uses:
        is_rival = use.action == "write" or (use.action == "read" and action == "write")
        if is_rival and len(common := common_runs(use.runs, runs)):
            address, place, other = int(common[0, 0]), locate(), use.work.place()
            element, array = describe(use.work, address)
            text = (
                f"The host {VERBS[action]} {element}{at_place(place)}, but "
                f"{use.work.name}{at_place(other, place if place[1] else None)}, which "
                f"{VERBS[use.action]} it, may not have finished. Synchronize its stream first."
            )
            accesses = [(action, place)] * bool(place[1]) + [(use.action, other)]
            return _race(text, array, address, *accesses)
    return None


def conflicts(action: str, other: str) -> bool:
    return action != other or action == "write"


def is_unchecked(footprint: Footprint, other: Use, polled: Collection[Polled]) -> bool:
    """The engine takes a copy of one word for a flag, and so lets atomics change it."""
    if other.work.hang or other.is_of_freed:
        return True
    if footprint.action != "atomic" or other.action != "write" or not other.may_be_flag:
        return False
    common = common_runs(footprint.runs, other.runs)
    is_needless = any(each.work is other.work and not each.is_awaited for each in polled)
    return len(common) > 0 and (is_needless or footprint.first_change(common) is not None)


def stream_race(
    footprint: Footprint, use: Use, other: Use, warn: Callable[[object, str], None]
) -> Finding | None:
    """Of new work with another stream's, which nothing orders."""
    if not (conflicts(use.action, other.action) or other.work.hang):
        return None
    if not len(common := common_runs(use.runs, other.runs)):
        return None
    if other.work.hang:
        if use.action != "read" and other.action != "write":
            other.work.hang = None
            raise polling_error(other.work, f"{use.work.name}{at_place(use.work.place())}")
        return None
    if other.is_of_freed:
        return _recycling_race(use, other, int(common[0, 0]))
    changed = footprint.first_change(common) if use.action == other.action else common[0, 0]
    address = int(common[0, 0] if changed is None else changed)
    element, array = element_at(footprint.span, [*use.work.arrays, *other.work.arrays], address)
    place, other_place = use.work.place(), other.work.place()
    first = f"{use.work.name}{at_place(place)} {VERBS[use.action]} {element}"
    second = f"{other.work.name}{at_place(other_place, place)}"
    if changed is None:
        warn(
            ("same value", place, other_place),
            f"On two streams, {first} and {second} writes the same value there, in no order. "
            "That is harmless only as long as the values agree.",
        )
        return None
    is_default = DEFAULT_STREAM in (use.work.stream, other.work.stream)
    text = (
        f"{first}, and {second} {VERBS[other.action]} it on another stream, with nothing to "
        "order the two. Use one stream, or record an event after the earlier and make the "
        "later one's stream wait for it."
    ) + " The default stream gives a non-blocking one no order." * is_default
    return _race(text, array, address, (use.action, place), (other.action, other_place))


def unjoined_race(span: ArrayExtent, use: Use, results: Collection[Tracked]) -> Finding:
    address, place = int(use.runs[0, 0]), use.work.place()
    element, array = element_at(span, [*use.work.arrays, *results], address)
    text = (
        f"{use.work.name}{at_place(place)} {VERBS[use.action]} {element} on a stream that "
        "the caller's does not wait for, so it races with what the caller does next. Before "
        "returning, make the caller's stream wait for that one. A stream that the caller "
        "waits for itself belongs in inputs or kwargs."
    )
    return _race(text, array, address, (use.action, place))
