"""Keep a long run on the emulator from looking like a hang."""

import argparse
import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from refcheck_kernels.driving.options import on_emulator

LONG_SECONDS = 20.0


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def _interval(estimate: float) -> float:
    """Seconds between lines of progress. A run of hours gets 50 of them, not thousands."""
    return max(10, min(estimate / 50, 600))


def _say(text: str) -> None:
    print(f"refcheck: {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def announcing(options: argparse.Namespace, work: float, rate: float, what: str) -> Iterator[None]:
    """If `work` at `rate` a second is long on the emulator, say so, and show progress.

    `what` is a noun, such as "attention of 8x1024x12x64". The progress is by the clock.
    """
    estimate = work / rate
    if estimate < LONG_SECONDS or not on_emulator(options):
        yield
        return
    _say(
        f"{what} will take about {_duration(estimate)} on the emulator, which checks every "
        "access; a smaller size or a GPU is quicker"
    )
    start, finished = time.monotonic(), threading.Event()

    def show_progress() -> None:
        while not finished.wait(_interval(estimate)):
            spent = time.monotonic() - start
            share = f"about {spent / estimate:.0%}" if spent < estimate else "past the estimate"
            _say(f"{what}: {_duration(spent)} so far, {share}")

    thread = threading.Thread(target=show_progress, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
    _say(f"{what}: done in {_duration(time.monotonic() - start)}")
