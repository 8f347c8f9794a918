"""Outputs that are the indices of an argmax, a sort or a top-k, where any true tie may stand."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from refcheck.tolerance.noise import Ranking
from refcheck.tracing import arrays


def _rows(rankings: Sequence[Ranking]) -> tuple[arrays.Array, arrays.Array]:
    """The keys and the indices, a row for each ranking. A loop over rows makes many calls."""

    def stacked(tables: list[arrays.Array]) -> np.ndarray:
        return np.concatenate([arrays.to_host(t).reshape(-1, t.shape[-1]) for t in tables])

    keys = [arrays.wide(r.keys) if arrays.is_floating(r.keys) else r.keys for r in rankings]
    return stacked(keys), stacked([ranking.indices for ranking in rankings]).astype(np.int64)


class Ties:
    """One way in which an output may come from the rankings. Each noisy run can refute it."""

    def __init__(self, calls: slice, rankings: Sequence[Ranking], output: np.ndarray, axis: int):
        self._calls, self._axis, self._shape = calls, axis, output.shape
        self._keys, indices = _rows(rankings[calls])
        rows = self._arranged(output)
        self._columns = np.broadcast_to(np.arange(indices[0].size), indices.shape)
        if rows.shape != indices.shape:
            # A slice of a sort, perhaps reversed.
            places = np.zeros(self._keys.shape, np.int64)
            np.put_along_axis(places, indices, self._columns, 1)
            self._columns = np.take_along_axis(places, rows.clip(0, places.shape[1] - 1), 1)
        self._expected = np.take_along_axis(indices, self._columns, 1)
        # As in a flat index into a whole batch.
        self._offsets = rows - self._expected
        self.is_refuted = bool((self._offsets != self._offsets[:, :1]).any())
        self._noise = np.zeros(self._keys.shape)

    @classmethod
    def candidates(cls, rankings: Sequence[Ranking], output: np.ndarray) -> Iterator["Ties"]:
        groups = [slice(at, at + 1) for at in range(len(rankings))][-8:]
        if len({(r.keys.shape, r.indices.shape) for r in rankings}) == 1 < len(rankings):
            groups = [slice(None), groups[-1]]
        for calls in groups:
            count = sum(math.prod(r.indices.shape[:-1]) for r in rankings[calls])
            width = rankings[calls][0].indices.shape[-1]
            if not output.size or output.size % count or output.size > count * width:
                continue
            taken = output.size // count
            axes = [at for at, n in enumerate(output.shape) if n == taken > 1]
            for axis in axes or [-1]:
                yield cls(calls, rankings, output, axis)

    def _arranged(self, output: np.ndarray) -> np.ndarray:
        moved = np.moveaxis(np.atleast_1d(output), self._axis, -1)
        return moved.reshape(len(self._keys), -1).astype(np.int64)

    def add(self, rankings: Sequence[Ranking], output: np.ndarray) -> None:
        keys, indices = _rows(rankings[self._calls]) if rankings[self._calls] else (None, None)
        if keys is None or indices is None or keys.shape != self._keys.shape:
            self.is_refuted = True
            return
        picked = np.take_along_axis(indices, self._columns, 1)
        self.is_refuted |= not np.array_equal(picked + self._offsets, self._arranged(output))
        if keys.dtype.kind == "f":
            self._noise = np.fmax(self._noise, arrays.finite_or_zero(abs(keys - self._keys)))

    def accepts(self, actual: np.ndarray) -> np.ndarray:
        """For each element: whether it picks a key that ties with the expected one, once only."""
        given = self._arranged(actual) - self._offsets
        picked = given.clip(0, self._keys.shape[1] - 1)
        mine, wanted = (np.take_along_axis(self._keys, at, 1) for at in (picked, self._expected))
        passing = (mine == wanted) | ((mine != mine) & (wanted != wanted))
        if self._noise.any():
            noise = sum(np.take_along_axis(self._noise, at, 1) for at in (picked, self._expected))
            passing |= abs(mine - wanted) <= noise
        order = np.argsort(given, 1, kind="stable")
        ascending = np.take_along_axis(given, order, 1)
        repeated = np.zeros(given.shape, bool)
        np.put_along_axis(repeated, order[:, 1:], ascending[:, 1:] == ascending[:, :-1], 1)
        passing &= (given == picked) & ~repeated
        moved = np.moveaxis(np.empty(self._shape or 1, bool), self._axis, -1).shape
        return np.moveaxis(passing.reshape(moved), -1, self._axis).reshape(self._shape)
