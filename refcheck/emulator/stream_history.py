"""What unfinished work on each stream has done to some memory, and what it found in flags."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from refcheck.emulator.memory import Footprint, bytes_at
from refcheck.emulator.streams import Clock, Stream, Use

# Of the old values of flags: how many bytes are kept, and for how many uses of them.
_MOST_FOUND_BYTES, _MOST_FOUND = 2**16, 8


@dataclass
class UseHistory:
    """For each stream, its uses of some memory that the host has not waited for, oldest first."""

    uses: dict[Stream, dict[object, Use]] = field(default_factory=dict)

    def add(self, use: Use) -> None:
        own, key = self.uses.setdefault(use.work.stream, {}), (use.action, hash(use.runs.tobytes()))
        # Whatever is unordered with the older of two equal uses is so with the newer.
        if (older := own.pop(key, None)) and use.found:
            use = use._replace(found=(*older.found, *use.found)[-_MOST_FOUND:])
        own[key] = use

    def after(self, clock: Clock) -> Iterator[Use]:
        for stream, uses in self.uses.items():
            for use in reversed(uses.values()):
                if use.work.time <= clock.get(stream, 0):
                    break
                if len((rest := use.beyond(clock)).runs):
                    yield rest

    def keep_after(self, clock: Clock) -> None:
        for stream, uses in list(self.uses.items()):
            if next(reversed(uses.values())).work.time <= clock.get(stream, 0):
                del self.uses[stream]


def with_found(use: Use, footprint: Footprint, is_done: bool) -> Use:
    low, high = (int(use.runs[0, 0]), int(use.runs[-1, 1])) if len(use.runs) else (0, 0)
    if not (0 < high - low <= _MOST_FOUND_BYTES and use.may_be_flag):
        return use
    if not is_done:
        values = bytes_at(low, high - low)
    elif use.action == "atomic" and footprint.other_values:
        start, before = footprint.other_values
        values = before[low - start : high - start]
    else:
        return use
    return use._replace(found=((use.work.time, values.copy()),))
