"""What the noisy runs of a reference, in one precision, have shown so far."""

import math
import operator

from refcheck.precision import FLOAT32, Precision, Switch, narrowest
from refcheck.tolerance.envelope import Bound, Envelope
from refcheck.tolerance.noise import Noise
from refcheck.tolerance.ties import Ties
from refcheck.tracing import arrays
from refcheck.tracing.arrays import Array


class Series:
    def __init__(self, expected: list[Array], precision: Precision, is_gradient: bool) -> None:
        step = math.sqrt(narrowest(precision.coarsest, precision.accumulator).roundoff)
        self.envelopes = [Envelope(result, step, is_gradient) for result in expected]
        self._is_wide = narrowest(precision.storage, precision.accumulator).bits >= FLOAT32.bits
        self.bounds: dict[int, list[Bound]] = {}
        # The first stage's, as each further draw of the first run widens them.
        self.redrawn: list[list[Bound]] = []
        self.runs = self.failures = 0
        self.switches: set[Switch] = set()
        # The positions of the results that are products.
        self.products: set[int] = set()
        self.ties: dict[int, list[Ties]] = {}
        # Results that rest on another choice among tied elements, which is no noise.
        self.alternatives: dict[int, list[Array]] = {}
        # For each call of `sign`: where a run changed it. And the results if it is zero there.
        self.edges: list[Array] = []
        self.on_edges: list[Array] | None = None

    def add(self, noise: Noise, results: list[Array], signs: list[Array]) -> None:
        """A run that has ended. `signs` are those of the run with no noise."""
        self.switches |= noise.switches
        if signs and [each.shape for each in noise.signs] == [each.shape for each in signs]:
            changed = list(map(operator.ne, noise.signs, signs))
            self.edges = list(map(operator.or_, changed, self.edges or changed))
            self.on_edges = None
        if not noise.number and len(noise.returned) == len(results):
            self.products = {at for at, y in enumerate(noise.returned) if y.is_product}
        for position, y in enumerate(results):
            if not self.envelopes[position].add(y, noise.is_retied):
                self.alternatives.setdefault(position, []).append(arrays.copy(y))
            for ties in self.ties.get(position, ()):
                ties.add(noise.rankings, arrays.to_host(y))

    def current_bounds(self, scale: float) -> list[Bound]:
        is_wide = self._is_wide and not self.switches
        return [
            envelope.bound(scale, position in self.products, is_wide)
            for position, envelope in enumerate(self.envelopes)
        ]
