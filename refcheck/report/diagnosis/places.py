"""Where the mismatches lie, at an edge or at a regular step, and whether chance would do that."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from refcheck.arrays.view import Array
from refcheck.report.diagnosis.statistics import MOST_READ, ErrorStatistics
from refcheck.wording import listing


def log_choices(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)


def log_chance(count: int, inside: int, total: int) -> float:
    """That `count` places, drawn from `total`, are all among a given `inside` of them."""
    return log_choices(inside, count) - log_choices(total, count)


def distinct(indices: Array) -> Array:
    """As `np.unique`, but faster for the indices of an axis."""
    if len(indices) and indices.max() < 4 * MOST_READ:
        return np.flatnonzero(np.bincount(indices))
    return np.unique(indices)


def longest_gap(seen: Array, wrong: Array) -> int:
    """The most of `seen` in a row that are not in `wrong`. Both ascend."""
    return int(np.diff(np.searchsorted(seen, wrong), prepend=-1, append=len(seen)).max()) - 1


def nouns(shape: tuple[int, ...], axis: int, *, is_flat: bool = False) -> tuple[str, str, str]:
    """What to call one index of an axis and several, and what to say after them."""
    if is_flat:
        return "flat index", "flat indices", ""
    if len(shape) == 1:
        return "element", "elements", ""
    if len(shape) == 2:
        return ("row", "rows", "") if axis == 0 else ("column", "columns", "")
    return "index", "indices", f" of axis {axis}"


@dataclass(frozen=True, eq=False)
class Places:
    """The indices that were read, in the output's shape, or in that shape flattened."""

    stats: ErrorStatistics
    shape: tuple[int, ...]

    @property
    def is_flat(self) -> bool:
        return self.shape != self.stats.output.shape

    @property
    def axes(self) -> list[int]:
        return [axis for axis, extent in enumerate(self.shape) if extent > 1]

    @cached_property
    def seen(self) -> tuple[Array, ...]:
        flat = self.stats.seen.flat
        return (flat,) if len(self.shape) == 1 else np.unravel_index(flat, self.shape)

    @cached_property
    def wrong(self) -> tuple[Array, ...]:
        return tuple(indices[self.stats.is_wrong] for indices in self.seen)

    def nouns(self, axis: int) -> tuple[str, str, str]:
        return nouns(self.shape, axis, is_flat=self.is_flat)

    def spans_others(self, axis: int, inside: Array) -> bool:
        """Whether the mismatches among `inside` reach along every other axis, unlike a blot."""
        wrong = inside & self.stats.is_wrong
        for other in self.axes:
            if other != axis:
                seen = distinct(self.seen[other][inside])
                if longest_gap(seen, distinct(self.seen[other][wrong])) > len(seen) / 4:
                    return False
        return True

    def subject(self, chosen: dict[int, Array | None]) -> str | None:
        """How to speak of mismatches seen only at the `chosen` indices, of any of those axes.

        A sample can mislead, so a small region is read whole and held against the exact count.
        None if that shows mismatches elsewhere. None for an axis means too many to list.
        """
        stats, size = self.stats, math.prod(self.shape)
        if stats.is_complete or stats.ignores_noise or not stats.evidence.pair.is_whole:
            return stats.mismatches()
        slabs, total = [], 0
        for axis, indices in chosen.items():
            if indices is None:
                return stats.mismatches()
            total += len(indices) * size // self.shape[axis]
            if total > MOST_READ:
                return stats.mismatches()
            inner = math.prod(self.shape[axis + 1 :])
            outer = np.arange(0, size, inner * self.shape[axis])
            slabs.append(
                (outer[:, None, None] + indices[:, None] * inner + np.arange(inner)).ravel()
            )
        flat = np.sort(np.concatenate(slabs))
        count = stats.evidence.at(flat[np.append(True, flat[1:] != flat[:-1])]).wrong.sum()
        return stats.mismatches(counted=True) if count == stats.output.mismatches else None


_TILES = (1024, 512, 256, 128, 64, 32, 16, 8, 4)


class Band(NamedTuple):
    """The indices from `start` up to `stop` of one axis."""

    axis: int
    start: int
    stop: int
    is_tail: bool

    def holds(self, places: Places) -> Array:
        indices = places.seen[self.axis]
        return (indices >= self.start) & (indices < self.stop)

    def tile(self, places: Places) -> int:
        """The largest usual tile of which this band is the ragged last one; else 0."""
        if not (self.is_tail and self.start and self.stop == places.shape[self.axis]):
            return 0
        fits = (t for t in _TILES if self.start % t == 0 and self.stop - self.start < t)
        return next(fits, 0)

    def describe(self, places: Places) -> tuple[str, str]:
        """Its indices, and what marks them out."""
        one, several, of_axis = places.nouns(self.axis)
        width = self.stop - self.start
        text = f"{one} {self.start}" if width == 1 else f"{several} {self.start} to {self.stop - 1}"
        if tile := self.tile(places):
            return text + of_axis, f"past the last multiple of {tile}"
        end = "last" if self.is_tail else "first"
        return text + of_axis, f"the {end}" + f" {width:,}" * (width > 1)


def _bands_around(places: Places, share: float) -> list[Band]:
    """What lies outside a box with no mismatch, grown from `share` of the way along each axis."""
    shape, wrong = places.shape, places.wrong
    seed = [int(share * (extent - 1) + 0.5) for extent in shape]
    box = [(at - extent // 8, at + extent // 8 + 1) for at, extent in zip(seed, shape, strict=True)]
    # The first round looks along a narrow beam, so that one axis's band cannot cut another's.
    for _ in range(2):
        beams = list(box)
        for axis in places.axes:
            within = np.ones(len(wrong[0]), bool)
            for other, (low, high) in enumerate(beams):
                if other != axis:
                    within &= (wrong[other] >= low) & (wrong[other] < high)
            indices = wrong[axis][within]
            if (indices == seed[axis]).any():
                return []
            low = int(indices[indices < seed[axis]].max(initial=-1)) + 1
            box[axis] = low, int(indices[indices > seed[axis]].min(initial=shape[axis]))
    bands = []
    for axis in places.axes:
        low, high = box[axis]
        bands += [Band(axis, 0, low, False)] * (low > 0)
        bands += [Band(axis, high, shape[axis], True)] * (high < shape[axis])
    return bands


def _hulls(places: Places) -> list[Band]:
    """For each axis, the narrower of the two bands that hold every mismatch."""
    bands = []
    for axis in places.axes:
        low, high = int(places.wrong[axis].min()), int(places.wrong[axis].max()) + 1
        extent = places.shape[axis]
        band = Band(axis, low, extent, True) if extent - low <= high else Band(axis, 0, high, False)
        bands += [band] * (band.stop - band.start < extent)
    return bands


def _is_even(places: Places, band: Band, inside: Array) -> bool:
    """Whether the mismatches fill the band to its end, but for gaps that chance would leave."""
    indices = places.seen[band.axis]
    seen, wrong = distinct(indices[inside]), distinct(indices[inside & places.stats.is_wrong])
    if len(wrong) == len(seen):
        return True
    if len(wrong) < max(3, 0.2 * len(seen)):
        return False
    per_miss = -math.log(1 - len(wrong) / len(seen))
    at_end = (seen > wrong[-1]).sum() if band.is_tail else (seen < wrong[0]).sum()
    longest = longest_gap(seen, wrong)
    return bool(at_end * per_miss <= 3.5 and longest * per_miss <= math.log(30 * len(wrong)))


def _is_edge(places: Places, bands: list[Band]) -> bool:
    stats = places.stats
    insides = [band.holds(places) for band in bands]
    region = np.logical_or.reduce(insides)
    count, inside, total = len(places.wrong[0]), int(region.sum()), len(region)
    if np.any(stats.is_wrong & ~region):
        return False
    fills = [float(stats.is_wrong[held].mean()) for held in insides]
    is_ragged = all(band.tile(places) >= 8 for band in bands)
    is_expected = is_ragged or stats.has_unwritten
    if min(fills) == 1 and len(bands) == 1:
        limit = 0.12 if is_expected else 0.04 if count > 1 else 0.02
    else:
        limit = 1e-3 if min(fills) >= 0.3 and is_expected else 1e-5
    if log_chance(count, inside, total) > math.log(limit):
        return False
    share = float(region[stats.is_fair].mean())
    if min(fills) < 0.3 and (len(bands) > 1 or share > 0.25):
        return False
    # Most of an array is an edge only if all of it is wrong, and nearly the whole only if the
    # work plainly stopped where a block does.
    stopped = len(bands) == 1 and bands[0].is_tail and bands[0].start % 16 == 0
    if share > (0.55 if len(bands) == 1 else 0.8) and min(fills) < 0.95:
        return False
    if share > 0.85 and not (stopped or is_expected):
        return False
    return all(
        _is_even(places, band, held) and places.spans_others(band.axis, held)
        for band, held in zip(bands, insides, strict=True)
    )


def _corner(places: Places, hulls: list[Band]) -> list[Band]:
    """Bands whose overlap is full of mismatches: the last tile of a grid, or its first cell."""
    is_ragged = [band.tile(places) >= 8 for band in hulls]
    is_thin = [band.stop - band.start == 1 for band in hulls]
    if len(hulls) < 2 or not all(np.logical_or(is_ragged, is_thin)):
        return []
    inside = int(np.logical_and.reduce([band.holds(places) for band in hulls]).sum())
    count = len(places.wrong[0])
    is_rare = log_chance(count, inside, len(places.seen[0])) + len(hulls) * math.log(2) < -6
    return hulls if count >= 0.8 * inside and is_rare else []


def _widened(places: Places, band: Band) -> Band:
    """A sample can miss where a tail begins: take a tile's start, if nothing was seen between."""
    indices = places.seen[band.axis]
    before = int(indices[indices < band.start].max(initial=0))
    starts = (band.start // tile * tile for tile in _TILES)
    start = next((start for start in starts if start > before), band.start)
    return band._replace(start=start) if band.is_tail else band


def _edge_message(places: Places, bands: list[Band], joint: str) -> str | None:
    bands = [_widened(places, band) for band in bands]
    chosen: dict[int, Array | None] = {}
    for axis in {band.axis for band in bands}:
        spans = [range(band.start, band.stop) for band in bands if band.axis == axis]
        is_small = sum(map(len, spans)) <= MOST_READ
        parts = (np.arange(span.start, span.stop) for span in spans)
        chosen[axis] = np.concatenate(list(parts)) if is_small else None
    if (subject := places.subject(chosen)) is None:
        return None
    advice = "check how the boundary is handled"
    if any(band.tile(places) for band in bands):
        advice = "check the grid size and the bounds of the last tile"
    form = "{}, {}" if len(bands) == 1 else "{} ({})"
    where = joint.join(form.format(*band.describe(places)) for band in bands)
    return f"{subject} in {where}; {advice}"


def edge(places: Places) -> str | None:
    hulls = _hulls(places)
    narrowest = sorted(hulls, key=lambda band: (band.stop - band.start) / places.shape[band.axis])
    for band in narrowest:
        if _is_edge(places, [band]):
            return _edge_message(places, [band], "")
    for share in (0.5, 0.15, 0.85):
        bands = _bands_around(places, share)
        if len(bands) > 1 and _is_edge(places, bands):
            return _edge_message(places, bands, " or ")
    corner = _corner(places, hulls)
    return _edge_message(places, corner, " and ") if corner else None


# The period is sought among this many indices, and then held against all.
_SEARCHED = 8192
_USUAL = (*range(2, 18), *(2**power for power in range(5, 13)))


class Pattern(NamedTuple):
    # The logarithm of the chance that random indices would show some pattern as plain.
    chance: float
    period: int
    residues: Array
    # The share of its indices that hold a mismatch, and how many periods do.
    fill: float
    repeats: int
    # Whether the residues are neighbours.
    is_run: bool

    def holds(self, indices: Array) -> Array:
        return np.isin(indices % self.period, self.residues)

    @property
    def is_seam(self) -> bool:
        """At the first or last index of tiles of a usual size."""
        ends = {0, self.period - 1}
        return self.period.bit_count() == 1 and set(self.residues.tolist()) <= ends


def _pattern(seen: Array, wrong: Array, period: int) -> Pattern | None:
    residues = distinct(wrong % period)
    if len(residues) == period or len(residues) == len(wrong):
        return None
    steps = np.diff(residues, append=residues[0] + period)
    is_run = int((steps > 1).sum()) == 1
    inside = int(np.isin(seen % period, residues).sum())
    choices = 2 * math.log(period)
    choices += math.log(len(residues)) if is_run else log_choices(period, len(residues))
    chance = log_chance(len(wrong), inside, len(seen)) + choices
    repeats = -(-len(wrong) // len(residues))
    return Pattern(chance, period, residues, len(wrong) / inside, repeats, is_run)


def _best_pattern(all_seen: Array, all_wrong: Array, rivals: list[int]) -> Pattern | None:
    if not 2 <= len(all_wrong) < len(all_seen):
        return None
    starts = all_wrong[np.diff(all_wrong, prepend=-2) > 1]
    periods = {*_USUAL, *rivals, int(np.gcd.reduce(np.diff(all_wrong)))}
    periods |= {*np.diff(starts[:6]).tolist(), *(starts[2:6] - starts[1:2]).tolist()}
    seen, wrong = all_seen, all_wrong
    if len(seen) > _SEARCHED and len(wrong) > 64:
        # A stretch with several runs of mismatches, thinned evenly if it is long.
        stop = max(seen[_SEARCHED], starts[min(len(starts) - 1, 32)])
        seen, wrong = seen[seen <= stop], wrong[wrong <= stop]
    if len(seen) > 16 * _SEARCHED:
        periods = {p for p in periods if p in rivals or 2 * len(distinct(wrong[:4096] % p)) <= p}
    found = [_pattern(seen, wrong, period) for period in sorted(periods) if 1 < period <= seen[-1]]
    best = min(filter(None, found), key=lambda pattern: pattern.chance, default=None)
    if best is None or any(best.period % rival == 0 for rival in rivals):
        return None
    return best if seen is all_seen else _pattern(all_seen, all_wrong, best.period)


def _is_periodic(pattern: Pattern, seen: Array, wrong: Array, *, in_slices: bool) -> bool:
    """`in_slices`: each wrong index stands for a row or a plane of mismatches, not for a stray."""
    if pattern.repeats < 2 or (pattern.repeats < 4 and not pattern.is_run):
        return False
    # Data that is itself periodic can leave a few elements right, at any odd step.
    is_odd = pattern.period > 32 and pattern.period.bit_count() > 1
    if is_odd and len(pattern.residues) > 0.8 * pattern.period:
        return False
    held = seen[pattern.holds(seen)]
    # A seam between tiles is missing at the array's own ends.
    inner = held[(held > seen[0]) & (held < seen[-1])]
    is_full = pattern.fill == 1 or (pattern.is_seam and bool(np.isin(inner, wrong).all()))
    if is_full and in_slices and pattern.is_run:
        if pattern.is_seam or (pattern.repeats >= 3 and len(wrong) <= 0.6 * len(seen)):
            return True
        is_half = 2 * len(pattern.residues) == pattern.period
        if pattern.period in (2, 4, 8, 16, 32, 64) and (len(pattern.residues) == 1 or is_half):
            return True
    if is_full and pattern.is_seam and pattern.chance < -0.5:
        return True
    if is_full:
        return pattern.repeats >= 3 and pattern.chance < -3.5
    if pattern.repeats < 4 or pattern.fill < 0.25 or pattern.chance > -10:
        return False
    is_even = longest_gap(held, wrong) * -math.log(1 - pattern.fill) <= math.log(100 * len(wrong))
    # Or it began late or ended early, and has no gap between.
    span = held[(held >= wrong[0]) & (held <= wrong[-1])]
    return is_even or (len(span) == len(wrong) and pattern.repeats >= 6)


def _describe(places: Places, axis: int, pattern: Pattern) -> str:
    _, several, of_axis = places.nouns(axis)
    return f"{several}{of_axis} that are {listing(pattern.residues)} modulo {pattern.period}"


def _periodic_message(places: Places, patterns: dict[int, Pattern]) -> str | None:
    chosen: dict[int, Array | None] = {}
    for axis, pattern in patterns.items():
        extent, chosen[axis] = places.shape[axis], None
        if extent // pattern.period * len(pattern.residues) <= MOST_READ:
            indices = (np.arange(0, extent, pattern.period)[:, None] + pattern.residues).ravel()
            chosen[axis] = indices[indices < extent]
    if (subject := places.subject(chosen)) is None:
        return None
    where = ", or ".join(_describe(places, *item) for item in patterns.items())
    advice = "check strides, and what each lane or unrolled step does"
    if all(pattern.is_seam and pattern.period >= 8 for pattern in patterns.values()):
        advice = "check the seams between tiles"
    return f"{subject} in {where}; {advice}"


def _along(places: Places, axis: int) -> Pattern | None:
    seen, wrong = distinct(places.seen[axis]), distinct(places.wrong[axis])
    # Flattened, a single column recurs with the length of a row. That is no pattern.
    shape = places.stats.output.shape
    rows = [math.prod(shape[at:]) for at in range(1, len(shape))] if places.is_flat else []
    pattern = _best_pattern(seen, wrong, [row for row in rows if row > 1])
    if pattern is None or (places.is_flat and not pattern.is_run):
        return None
    if any(row % pattern.period == 0 for row in rows) and pattern.fill < 0.9:
        return None
    inside = pattern.holds(places.seen[axis])
    spans = places.spans_others(axis, inside)
    count = len(places.wrong[axis])
    in_slices = spans and count >= 3 * len(wrong) and count >= 0.3 * inside.sum()
    if not (spans or (pattern.repeats >= 4 and pattern.chance < -12)):
        return None
    return pattern if _is_periodic(pattern, seen, wrong, in_slices=in_slices) else None


def _grid(places: Places) -> dict[int, Pattern]:
    """Lines along several axes. Each crosses every index of the others, so go by the rates."""
    patterns, covered = {}, np.zeros(len(places.wrong[0]), bool)
    for axis in places.axes:
        if places.shape[axis] > MOST_READ:
            continue
        counts = np.bincount(places.seen[axis])
        (seen,) = np.nonzero(counts)
        rates = np.bincount(places.wrong[axis], minlength=len(counts))[seen] / counts[seen]
        hot = seen[rates > (np.quantile(rates, 0.25) + rates.max()) / 2]
        pattern = _best_pattern(seen, hot, []) if rates.max() >= 0.5 else None
        if pattern and _is_periodic(pattern, seen, hot, in_slices=True):
            patterns[axis] = pattern
            covered |= pattern.holds(places.wrong[axis])
    is_plain = len(patterns) > 1 and len(covered) >= 16 and covered.all()
    return patterns if is_plain else {}


def periodic(places: Places) -> str | None:
    found = {axis: pattern for axis in places.axes if (pattern := _along(places, axis))}
    if found:
        axis = min(found, key=lambda axis: found[axis].chance)
        return _periodic_message(places, {axis: found[axis]})
    grid = _grid(places) if len(places.axes) > 1 else {}
    return _periodic_message(places, grid) if grid else None
