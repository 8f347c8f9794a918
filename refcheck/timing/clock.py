"""What times one call."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol


class Reading(NamedTuple):
    # For how long the device was at work, on any stream.
    seconds: float
    # The part of that time that went to copies between the host and the device.
    host_copy_seconds: float = 0.0
    # False if the clock could not keep the host's own time out, as when the call waits for the GPU.
    excludes_host: bool = True


class Clock(Protocol):
    # Completes "timed by ...".
    method: str

    def measure(self, call: Callable[[], Any]) -> tuple[Any, Reading]:
        """What `call` returns, and its time. The device is idle before it and afterwards."""
