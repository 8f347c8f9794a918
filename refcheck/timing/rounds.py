"""The runs of a benchmark. In each round every contender runs once, on inputs new to it."""

import contextlib
import random
import time
from collections.abc import Iterator, Sequence

from refcheck.backends.redzones import Placement
from refcheck.timing.changes import Change
from refcheck.timing.clock import Clock
from refcheck.timing.recheck import Outputs, outputs_of
from refcheck.timing.request import Request
from refcheck.timing.samples import Contender

# Where the caller gives no number: the seconds to fill, and the fewest and the most rounds.
_WARMUP_SECONDS, _WARMUPS = 0.1, (1, 10)
_TIMED_SECONDS, _RUNS = 0.5, (5, 100)


class Rounds:
    """The first contender is the kernel. `inputs` has a change, or None, for each round."""

    def __init__(
        self, contenders: Sequence[Contender], inputs: Iterator[Change | None], request: Request
    ) -> None:
        self._contenders, self._inputs, self._request = contenders, inputs, request

    def warm_up(self) -> int:
        """Returns the number of runs to time."""
        asked = self._request.warmups
        fewest, most = _WARMUPS if asked is None else (asked, asked)
        took: list[float] = []
        while len(took) < fewest or (len(took) < most and sum(took) < _WARMUP_SECONDS):
            start = time.perf_counter()
            self._by_the_wall(self._contenders)
            took.append(time.perf_counter() - start)
        if self._request.runs is not None:
            return int(self._request.runs)
        fitting = int(_TIMED_SECONDS / min(took, default=_TIMED_SECONDS))
        return min(max(fitting, _RUNS[0]), _RUNS[1])

    def take_wall_times(self, runs: int) -> None:
        """On a GPU they need runs of their own, since tracing slows each launch."""
        on_gpu = [each for each in self._contenders if each.stage.meter.device == "cuda"]
        for _ in range(runs if on_gpu else 0):
            for contender, seconds in zip(on_gpu, self._by_the_wall(on_gpu), strict=True):
                contender.wall.append(seconds)

    def take_times(self, runs: int, judged: Placement) -> Outputs:
        """One run, which the kernel cannot foresee, has `judged`. Returns that run's outputs."""
        chosen, outputs = random.SystemRandom().randrange(runs), {}
        with contextlib.ExitStack() as stack:
            clocks: dict[int | None, Clock] = {}
            for meter in (contender.stage.meter for contender in self._contenders):
                if meter.ordinal not in clocks:
                    clocks[meter.ordinal] = stack.enter_context(meter.clock())
            for run in range(runs):
                change = next(self._inputs)
                for contender in self._contenders:
                    stage, clock = contender.stage, clocks[contender.stage.meter.ordinal]
                    is_judged = run == chosen and contender is self._contenders[0]
                    stage.load(judged if is_judged else change)
                    result, reading = stage.run(clock, cold=self._request.cold)
                    contender.readings.append(reading)
                    contender.method = clock.method
                    if is_judged:
                        outputs = outputs_of(stage, result)
                    del result
        return outputs

    def _by_the_wall(self, contenders: Sequence[Contender]) -> list[float]:
        change, seconds = next(self._inputs), []
        for stage in (contender.stage for contender in contenders):
            stage.load(change)
            seconds.append(stage.run(stage.meter.wall_clock(), cold=self._request.cold)[1].seconds)
        return seconds
