"""A sweep's report for a notebook or a page."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from refcheck.report.html.body import body_of
from refcheck.report.html.markup import badge, section, sentence, text
from refcheck.sweeping.picture import Scatter, Strip
from refcheck.sweeping.text import MEANINGS, headline, history, labelled, own_warnings

if TYPE_CHECKING:
    from refcheck.sweeping.report import SweepReport

_CELL, _LETTER = 12, 7
_WIDTH, _HEIGHT, _LEFT, _BOTTOM = 560, 220, 70, 36
# Failures differ from passes in lightness and in size, so that they need no colour vision.
_PAINTS = {
    "passed": "fill:var(--rc-bar)",
    "failed": "fill:var(--rc-far)",
    "other": "fill:none;stroke:var(--rc-far);stroke-width:1.5",
    "skipped": "fill:none;stroke:var(--rc-rule)",
    "error": "fill:none;stroke:var(--rc-ink);stroke-dasharray:2 2",
}


def _square(x: float, y: float, mark: str, title: str, size: float = 10) -> str:
    size *= 0.6 if mark == "passed" else 1
    return (
        f'<rect x="{x - size / 2:.1f}" y="{y - size / 2:.1f}" width="{size:g}" height="{size:g}" '
        f'style="{_PAINTS[mark]}"><title>{text(title)}: {MEANINGS[mark]}</title></rect>'
    )


def _label(x: float, y: float, words: object, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text(words, 40)}</text>'


def _svg(width: float, height: float, title: str, parts: Iterable[str]) -> str:
    return (
        f'<svg width="{width:g}" height="{height:g}" viewBox="0 0 {width:g} {height:g}" role="img" '
        f'aria-label="{text(title)}">{"".join(parts)}</svg>'
    )


def _ring(x: float, y: float) -> str:
    return f'<rect class="rc-ring" x="{x - 7:.1f}" y="{y - 7:.1f}" width="14" height="14"/>'


def _strip(strip: Strip, left: int) -> str:
    longest = min(max(map(len, strip.labels)), 40) * _LETTER
    step = _CELL if strip.is_range else longest + _CELL
    start = left + (_CELL if strip.is_range else step / 2)
    parts = [_label(0, 14, strip.name, "start"), _ring(start + step * strip.smallest, 10)]
    for position, (label, mark) in enumerate(zip(strip.labels, strip.marks, strict=True)):
        if mark:
            parts.append(_square(start + step * position, 10, mark, f"{strip.name}={label}"))
    numbered = labelled(strip, longest // _CELL + 1) if strip.is_range else range(len(strip.labels))
    parts += [_label(start + step * at, 30, strip.labels[at]) for at in numbered]
    return _svg(start + step * len(strip.labels), 40, f"Passes and failures by {strip.name}", parts)


def _share(value: int, bounds: tuple[int, int]) -> float:
    """How far along a logarithmic axis a value lies."""
    low, high = bounds
    shift = max(1 - low, 0)
    return math.log1p((value - low) / (low + shift)) / math.log1p((high - low) / (low + shift))


def _ticks(bounds: tuple[int, int], gap: float) -> list[int]:
    low, high = bounds
    ticks = [low]
    for power in (2**n for n in range(62) if low < 2**n < high):
        if _share(ticks[-1], bounds) + gap <= _share(power, bounds) <= 1 - gap:
            ticks.append(power)
    return [*ticks, high]


def _scatter(scatter: Scatter, smallest: tuple[int, ...] | None) -> str:
    # The last size runs across, as an array's last axis does.
    is_flat = len(scatter.names) == 1
    height = 20 if is_flat else _HEIGHT

    def x_of(value: int) -> float:
        return _LEFT + 10 + _WIDTH * _share(value, scatter.bounds[-1])

    def y_of(value: int) -> float:
        return 20 if is_flat else 10 + height * (1 - _share(value, scatter.bounds[0]))

    base = height + 20
    parts = [f'<path class="rc-axis" d="M{_LEFT} 0V{base}h{_WIDTH + 20}"/>']
    gap = (len(str(scatter.bounds[-1][1])) + 2) * _LETTER / _WIDTH
    parts += [_label(x_of(tick), base + 14, tick) for tick in _ticks(scatter.bounds[-1], gap)]
    parts.append(_label(_LEFT + 10 + _WIDTH / 2, base + 30, scatter.names[-1]))
    if not is_flat:
        ticks = _ticks(scatter.bounds[0], 0.08)
        parts += [_label(_LEFT - 5, y_of(tick) + 4, tick, "end") for tick in ticks]
        name = _label(0, 0, scatter.names[0])
        parts.append(f'<g transform="translate(10 {base / 2:g}) rotate(-90)">{name}</g>')
    for place, mark in sorted(scatter.dots, key=lambda dot: dot[1] != "passed"):
        title = ", ".join(map("{}={}".format, scatter.names, place))
        parts.append(_square(x_of(place[-1]), y_of(place[0]), mark, title, 7))
    if smallest:
        parts.append(_ring(x_of(smallest[-1]), y_of(smallest[0])))
    return _svg(_LEFT + _WIDTH + 40, base + _BOTTOM, "The cases that ran", parts)


def _key(marks: set[str | None]) -> str:
    entries = (
        f'<span style="display:inline-flex;gap:4px;align-items:center;margin-right:14px">'
        f"{_svg(12, 12, words, [_square(6, 6, mark, 'key')])}{words}</span>"
        for mark, words in MEANINGS.items()
        if mark in marks
    )
    return f'<p class="rc-note">{"".join(entries)}</p>'


def _figure(caption: str, markup: str) -> str:
    return f"<figure><figcaption>{caption}</figcaption>{markup}</figure>"


def _pictures(report: "SweepReport") -> str:
    figures, marks = "", {mark for strip in report.strips for mark in strip.marks}
    if report.strips:
        left = _LETTER * min(max(len(strip.name) for strip in report.strips), 40) + _CELL
        strips = "".join(_strip(strip, left) for strip in report.strips)
        figures += _figure("The smallest case, framed, with one size changed at a time", strips)
    if (scatter := report._scatter) and scatter.dots:
        case = report.smallest
        smallest = tuple(case.sizes[name] for name in scatter.names) if case else None
        figures += _figure("The cases that ran, on logarithmic axes", _scatter(scatter, smallest))
        marks |= {mark for _, mark in scatter.dots}
    return figures and _key(set(marks)) + figures


def _list(items: Iterable[str]) -> str:
    entries = "".join(f"<li>{sentence(item)}</li>" for item in items)
    return entries and f"<ul>{entries}</ul>"


def body_of_sweep(report: "SweepReport") -> str:
    verdict = badge("passed" if report.passed else "failed")
    parts = [f"<h2>{verdict} {text(headline(report), 400)}</h2>"]
    case = report.smallest
    if case is not None:
        line = f'<div class="rc-code" style="padding:6px 10px">{text(case.reproduce, 4000)}</div>'
        parts += [_list([history(report), *report.notes])]
        parts += [section("To run this case alone", "reproduce", line)]
    parts.append(section("Sizes", "sizes", _pictures(report)))
    parts.append(section("Warnings", "warnings", _list(own_warnings(report))))
    if case is None or case.report is None:
        parts.append(section("Not checked", "not-checked", _list(report.not_checked)))
    else:
        body = report._smallest_html or body_of(case.report)
        parts.append(f"<details open><summary>{text(case, 400)}</summary>{body}</details>")
    return "".join(parts)
