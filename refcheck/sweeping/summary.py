"""Turn what a search found into a report, with a picture of the sizes that fail."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from refcheck.sweeping.cases import Recipe
from refcheck.sweeping.pool import Pool
from refcheck.sweeping.report import FailedCase, Scatter, SizeStrip, SweepReport
from refcheck.sweeping.reproducer import Reproducer, shown
from refcheck.sweeping.search import Mark, Search
from refcheck.sweeping.space import Point, is_whole, moved
from refcheck.sweeping.variations import AS_BUILT, LAYOUTS, VALUES
from refcheck.wording import count_of

# A warp to each side shows the commonest period.
_REACH = 32
# Each crash or timeout costs a process, so few are sought.
_COSTLY_REACH = 2
_MOST_SHOWN_CHOICES, _MOST_DOTS = 12, 2500

# A variant for each type or tile is no mistake.
_LEAST_NEW_KERNELS = 8


def _strip_places(search: Search) -> Iterator[tuple[int, Sequence[int]]]:
    point, mode = search.failed_at, search.mode
    assert point is not None and mode is not None
    is_costly = mode[0] == "timeout" or (mode[0] == "crash" and "raised" not in mode[2])
    for number, axis in enumerate(search.space.axes):
        at, reach = point[number], _REACH if axis.is_range else _MOST_SHOWN_CHOICES // 2
        end = at + 1 + (_COSTLY_REACH if is_costly else reach)
        if not axis.is_range and len(axis) <= _MOST_SHOWN_CHOICES and not is_costly:
            yield number, range(len(axis))
        else:
            yield number, range(max(at - reach, 0), min(end, len(axis)))


def points_around(search: Search) -> list[Point]:
    point = search.failed_at or ()
    return [moved(point, {number: at}) for number, places in _strip_places(search) for at in places]


def strips_of(search: Search) -> tuple[SizeStrip, ...]:
    point, strips = search.failed_at or (), []
    for number, places in _strip_places(search):
        axis = search.space.axes[number]
        marks = tuple(search.marks.get(moved(point, {number: at})) for at in places)
        if sum(mark is not None for mark in marks) > 1:
            values = (axis.values[at] for at in places)
            labels = tuple(value if isinstance(value, str) else shown(value) for value in values)
            strips.append(
                SizeStrip(axis.name, axis.is_range, labels, marks, places.index(point[number]))
            )
    return tuple(strips)


def scatter_of(search: Search) -> Scatter | None:
    space, smallest = search.space, search.failed_at
    # A size that could not shrink to its lowest is one that matters.
    numbers = sorted(sorted(space.ranges, key=lambda n: not (smallest and smallest[n]))[:2])
    if not numbers:
        return None
    dots: dict[tuple[int, ...], Mark] = {}
    for point, mark in search.marks.items():
        place = tuple(space.axes[n].values[point[n]] for n in numbers)
        has_room = len(dots) < _MOST_DOTS or mark == "failed"
        if mark in ("passed", "failed", "other") and has_room and dots.get(place) != "failed":
            dots[place] = mark
    axes = [space.axes[n] for n in numbers]
    bounds = tuple((axis.values[0], axis.values[-1]) for axis in axes)
    return Scatter(tuple(axis.name for axis in axes), bounds, tuple(dots.items()))


def reproducing_line(recipe: Recipe, point: Point, names: Mapping[str, Any], isolate: bool) -> str:
    """A sweep of one case, in the words of the caller, whose `names` these are."""
    reproducer = Reproducer(names)
    sizes, layout, values = recipe.space.case_at(point)
    chosen = (
        f"{name!r}: [{reproducer.source_of(size, f'sizes[{name!r}][{place}]')}]"
        for (name, size), place in zip(sizes.items(), point, strict=False)
    )
    own_name = str(getattr(recipe.build, "__name__", ""))
    arguments = [
        reproducer.source_of(recipe.build, own_name if own_name.isidentifier() else "build"),
        f"{{{', '.join(chosen)}}}",
        f"seed={recipe.seed}",
        *[f"layouts=[{layout!r}]"] * (layout != AS_BUILT),
        *[f"values=[{values!r}]"] * (values != AS_BUILT),
    ]
    options = recipe.options | ({"isolate": True} if isolate else {})
    arguments += [f"{name}={reproducer.source_of(value, name)}" for name, value in options.items()]
    line = f"{reproducer.of_package('sweep')}({', '.join(arguments)})"
    assumed = ", ".join(dict.fromkeys(text.partition("[")[0] for text in reproducer.assumed))
    return line + f"  # with {assumed} as in the sweep" * bool(assumed)


def _variant_notes(search: Search, point: Point) -> Iterator[str]:
    _, layout, values = search.space.case_at(point)
    if layout != AS_BUILT:
        yield (
            f"In the {layout} layout {LAYOUTS[layout]}. If the kernel need not take that, or build "
            "hands it the old strides as numbers, leave it out of layouts=."
        )
    if values != AS_BUILT:
        meaning = VALUES.get(values, "each floating input holds that fill")
        yield (
            f"With {values} values {meaning}. If the kernel or the reference need not take those, "
            "leave them out of values=."
        )
    for number in (len(point) - 2, len(point) - 1):
        axis = search.space.axes[number]
        if AS_BUILT in axis.values and axis.values[point[number]] != AS_BUILT:
            plain = moved(point, {number: axis.values.index(AS_BUILT)})
            if search.marks.get(plain) == "passed":
                yield f"The same sizes pass with the {axis.name} as built."


def _is_hollow(search: Search) -> bool:
    """Whether no case compared anything, although the caller did not ask for an empty one."""
    fixed = [axis.values[0] for axis in search.space.axes if len(axis) == 1]
    is_meant = search.space.total == 1 or any(is_whole(size) and size == 0 for size in fixed)
    return search.ran > 0 and not search.compared and not is_meant


def _warnings(search: Search, pool: Pool, cases: int, interrupted: bool) -> Iterator[str]:
    if search.first_error is not None:
        yield f"a case could not run {search.first_error}"
    if pool.has_lost_worker:
        broken = ", one at a time on this machine, since that broke the executor" * pool.is_broken
        yield f"a worker died, so the later cases ran with isolate=True{broken}"
    if search.new_kernels >= max(_LEAST_NEW_KERNELS, 0.75 * search.ran):
        yield (
            "build makes a different Numba kernel for nearly every case, and each must be "
            "compiled; define the kernel outside build, and pass it the sizes as arguments"
        )
    if search.failure is not None:
        return
    if search.overflowed:
        yield (
            f"values= made the right answer too large for its type in "
            f"{count_of(search.overflowed, 'skipped case')}"
        )
    if not search.ran and not interrupted:
        yield "no case ran, so nothing was shown to be right; give sizes that build accepts"
    elif search.ran < cases and len(search.marks) < search.space.total and not interrupted:
        yield (
            f"only {search.ran:,} of the {count_of(cases, 'case')} ran, since build skipped nearly "
            "all; give the valid sizes as a list, or as a range with a step"
        )
    for warning in search.warnings.values():
        share = f"{warning.count:,} of {count_of(search.ran, 'case')}"
        first = search.recipe.describe(warning.point)
        yield warning.text + f" (in {share}, first {first})" * (warning.count < search.ran)


def summarise(
    search: Search,
    pool: Pool,
    cases: int,
    notes: list[str],
    names: Mapping[str, Any],
    *,
    interrupted: bool,
) -> SweepReport:
    warnings = tuple(_warnings(search, pool, cases, interrupted))
    common: dict[str, Any] = {
        "seed": search.recipe.seed,
        "cases": search.ran,
        "skipped": search.skipped,
        "interrupted": interrupted,
        "_scatter": scatter_of(search),
    }
    point, failure, last = search.failed_at, search.failure, search.last_pass
    if point is None or failure is None or failure.report is None:
        places = " and ".join(dict.fromkeys(place for _, place in search.devices))
        devices = {device for device, _ in search.devices}
        device: Any = "both" if len(devices) > 1 else next(iter(devices), "cpu")
        return SweepReport(
            findings=(),
            warnings=warnings,
            outputs=() if last is None else last.outputs,
            device=device,
            kernel="the kernel" if last is None else last.kernel,
            ran_on=f"{places or 'nowhere'}, in {count_of(search.ran, 'case')}",
            not_checked=tuple(search.not_checked),
            _is_hollow=_is_hollow(search),
            **common,
        )
    report = failure.report
    line = reproducing_line(search.recipe, point, names, pool.has_lost_worker or failure.ruined)
    smallest = FailedCase(*search.space.case_at(point), report, line)
    return SweepReport(
        findings=report.findings,
        warnings=(*report.warnings, *warnings),
        outputs=report.outputs,
        device=report.device,
        kernel=report.kernel,
        ran_on=f"{report.ran_on}, with {smallest}",
        not_checked=report.not_checked,
        smallest=smallest,
        first=FailedCase(*search.space.case_at(search.first_failed_at or point)),
        shrink_runs=search.later_runs,
        notes=(*notes, *_variant_notes(search, point)),
        strips=strips_of(search),
        _smallest_html=failure.html,
        **common,
    )
