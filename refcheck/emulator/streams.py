"""The emulator's streams and events, and the work that is put on them."""

import itertools
import threading
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from refcheck.emulator.memory import CHANNELS, Releases, Tracked, other_runs
from refcheck.emulator.places import Place, python_line
from refcheck.findings import Finding

# A stream is its handle, which also says whether it takes turns with the legacy default stream.
Stream = int
DEFAULT_STREAM, _LEGACY, _PER_THREAD = range(3)
_NON_BLOCKING = 8
_handles = itertools.count(2**32, 16)
_thread = threading.local()
# A negative key is no stream, but one channel of a launch's flags: see `Work.released_clock`.
Clock = dict[Stream, int]


def new_stream(is_blocking: bool = True) -> Stream:
    return next(_handles) + _NON_BLOCKING * (not is_blocking)


def exists(stream: Stream) -> bool:
    return stream <= _PER_THREAD or (2**32 <= stream < 2**36 and not stream % _NON_BLOCKING)


def is_blocking(stream: Stream) -> bool:
    return not stream & _NON_BLOCKING


def current_stream() -> Stream:
    """This thread's, in PyTorch's sense, which Triton and extensions launch on."""
    return getattr(_thread, "current", DEFAULT_STREAM)


def set_current_stream(stream: Stream) -> None:
    _thread.current = stream


def resolved(stream: Stream) -> Stream:
    if stream == _PER_THREAD:
        return int(vars(_thread).setdefault("stream", new_stream()))
    return DEFAULT_STREAM if stream == _LEGACY else stream


class StreamEvent:
    def __init__(self) -> None:
        self.clock: Clock = {}
        self.seconds: float | None = None
        self.stream: Stream | None = None


def waitable(value: Any) -> Stream | StreamEvent | None:
    """What a stream or an event of PyTorch's, or a plain handle, is here."""
    if type(value) is int:
        return value if value > _PER_THREAD and exists(value) else None
    if type(value).__module__.startswith("refcheck.emulator."):
        return value if isinstance(value, StreamEvent) else getattr(value, "cuda_stream", None)
    return None


@dataclass(eq=False)
class Work:
    """A launch, a copy or a fill."""

    # As in "the launch of scale".
    name: str
    stream: Stream
    # The host's line. Finding it may be slow.
    place: Callable[[], Place]
    # The arrays by the names that this work has for them.
    arrays: Iterable[Tracked] = ()
    time: int = 0
    # What its stream had waited for.
    after: Clock = field(default_factory=dict)
    # Of a kernel: whether the one before it may still be running when a dependent launch starts.
    is_kernel: bool = False
    is_transparent: bool = False
    # Of a launch: for each part of what it wrote, the channels that release it.
    channels: Collection[int] = ()
    # Whether some clock has only part of that.
    is_partly_seen: bool = False
    # Of a launch that spins: its finding, which stands unless later work could end the loop.
    hang: Finding | None = None

    def _keys(self) -> Iterable[tuple[int, int]]:
        return ((1 << n, -2 * CHANNELS * self.time - n) for n in range(2 * CHANNELS))

    def released_clock(self, seen: int = -1) -> Clock:
        """What is done once these channels of its flags are seen."""
        if all(each & seen for each in self.channels):
            return self.after | {self.stream: self.time}
        self.is_partly_seen = True
        return self.after | {key: 1 for bit, key in self._keys() if bit & seen}

    def channels_in(self, clock: Clock) -> int:
        return sum(bit for bit, key in self._keys() if key in clock) if self.is_partly_seen else 0

    @classmethod
    def from_python(cls, name: str, stream: Stream) -> "Work":
        return cls(name, stream, python_line())


class Polled(NamedTuple):
    """Another stream's work whose flag a launch read in a loop."""

    work: Work
    # Whether the loop needs that work to end, as one for a lock or a compare-and-swap does not.
    is_awaited: bool
    channels: int


class Use(NamedTuple):
    work: Work
    action: Literal["read", "write", "atomic"]
    runs: np.ndarray
    # Whether it was of a tensor that is freed, whose memory another may have now.
    is_of_freed: bool = False
    # As in `Footprint`.
    released: Releases | None = None
    after_trigger: np.ndarray | None = None
    # Where there may be a flag: for this work and some before it that used the same runs, its time
    # and the bytes that it found, from the first of them to the last.
    found: tuple[tuple[int, np.ndarray], ...] = ()

    @property
    def flags(self) -> np.ndarray:
        """The runs where it releases something."""
        return self.released.runs if self.action == "atomic" and self.released else self.runs[:0]

    def beyond(self, clock: Clock) -> "Use":
        """Without what a clock has by way of flags. These tell only plain writes apart."""
        if not (seen := self.work.channels_in(clock)):
            return self
        if self.action != "write" or not self.released:
            return self._replace(runs=self.runs[:0]) if all(self.work.channels) else self
        known = (runs for channels, runs in self.released.by_channels.items() if channels & seen)
        return self._replace(runs=reduce(other_runs, known, self.runs))

    @property
    def may_be_flag(self) -> bool:
        """Of strong writes, and of a copy or a fill of one word."""
        is_word = self.released is None and self.runs[-1, 1] - self.runs[0, 0] <= 8
        return self.action == "atomic" or (self.action == "write" and is_word)
