"""Times as HTML, with a chart."""

from collections.abc import Sequence

from refcheck.report.html.body import body_of
from refcheck.report.html.markup import badge, sentence, text
from refcheck.report.html.page import Entry, framed
from refcheck.report.html.paints import box, drawing, label
from refcheck.timing import text as words
from refcheck.timing.result import Benchmark

_LEFT, _WIDTH, _RIGHT, _ROW, _BAR = 230, 520, 110, 22, 14
_LONGEST_NAME, _MOST_DOTS = 36, 200
CAPTION = "Bars are medians, from zero, and dots are single runs. Shorter is faster."


def _bar(result: Benchmark, y: float, longest: float, colour: str) -> str:
    def x_of(seconds: float) -> float:
        return _WIDTH * min(seconds / longest, 1)

    samples = result.samples[:: -(-len(result.samples) // _MOST_DOTS)]
    dots = "".join(
        f"M{x_of(seconds):.1f} {y + 3 + number % 5 * 2}h0" for number, seconds in enumerate(samples)
    )
    return (
        label(-8, y + 11, text(result.kernel, _LONGEST_NAME), "end")
        + f'<path style="fill:var(--rc-{colour})" d="{box(0, y, x_of(result.median), _BAR)}"/>'
        + '<path style="stroke:var(--rc-ink);stroke-width:2.5;stroke-linecap:round;opacity:.55" '
        + f'd="{dots}"/>'
        + label(x_of(max(samples)) + 8, y + 11, words.duration(result.median), "start")
    )


def chart(result: Benchmark, target: float | None = None) -> str:
    """`target` is how many times as fast as the baseline the kernel should be."""
    shown = [result] if result.baseline is None else [result, result.baseline]
    goal = result.baseline.median / target if result.baseline and target else None
    # A stray run must not shrink the bars: it sits at the edge.
    longest = max(goal or 0, *(min(max(each.samples), 1.5 * each.median) for each in shown))
    height = _ROW * len(shown)
    parts = [
        _bar(each, _ROW * row + 4, longest, colour)
        for row, (each, colour) in enumerate(zip(shown, ("over", "bar"), strict=False))
    ]
    parts.append(f'<path class="rc-axis" d="M0 0V{height}"/>')
    if goal is not None:
        x = _WIDTH * goal / longest
        parts += [f'<path class="rc-bound" d="M{x:.1f} 0v{_ROW}"/>', label(x, -3, "target")]
    top = 2 if goal is None else 14
    return drawing(_LEFT, top, _WIDTH + _RIGHT, height + 2, "Time of each run", "".join(parts))


def warnings_list(warnings: Sequence[str]) -> str:
    items = (f'<li><span class="rc-kind">warning</span> {sentence(w)}</li>' for w in warnings)
    return f"<ul>{''.join(items)}</ul>" if warnings else ""


def _body(result: Benchmark) -> str:
    facts = "".join(f"<li>{sentence(fact)}</li>" for fact in words.facts(result))
    validation = ""
    if result.report is not None:
        validation = f"<details><summary>Validation</summary>{body_of(result.report)}</details>"
    return (
        f"<h2>{badge('passed')} {text(result.kernel)}: {words.duration(result.median)} "
        f"<small>on {text(words.place(result))}</small></h2>"
        f"<figure>{chart(result)}<figcaption>{CAPTION}</figcaption></figure>"
        f"<ul>{facts}</ul>{warnings_list(result.warnings)}{validation}"
    )


def to_html(result: Benchmark) -> str:
    """A fragment for a notebook."""
    return framed(_body(result))


def entry_of(result: Benchmark) -> Entry:
    remark = f"{words.duration(result.median)} on {words.place(result)}"
    return Entry(result.kernel, "passed", remark, _body(result))
