"""A stand-in for a GPU's timer, so that the logic around it runs on any machine."""

import contextlib

from refcheck.run.target import Target
from refcheck.timing import stage, timers
from refcheck.timing.clocks import Reading, WallClock


class PretendedGpu:
    """Its clock gives `reading(result)`. `events` has what was asked of it, in order."""

    device, name, ordinal, method = "cuda", "a pretended GPU", 0, "a pretended clock"

    def __init__(self, monkeypatch, reading=lambda result: Reading(2e-5)):
        self.events, self._reading = [], reading
        monkeypatch.setattr(timers, "timer_for", lambda ordinal: self)
        monkeypatch.setattr(stage, "choose_target", self._on_host)

    def _on_host(self, kernel, arguments, device):
        return Target(False, [None] * len(arguments.arrays))

    def wall_clock(self):
        return WallClock()

    @contextlib.contextmanager
    def clock(self):
        self.events.append("trace")
        yield self
        self.events.append("end of trace")

    def measure(self, call):
        self.events.append("start")
        result = call()
        self.events.append("stop")
        return result, self._reading(result)

    def flush_cache(self):
        self.events.append("flush")

    def copy_bandwidth(self):
        return 4e12
