"""Render the templates. Jinja2 is imported with the first page."""

import math
import re
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from refcheck.report.text import number
from refcheck.wording import count_of

if TYPE_CHECKING:
    from jinja2 import Environment

Item = TypeVar("Item")
# Control codes, and the halves of surrogate pairs, which UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def _text(value: object, longest: int = 200) -> str:
    """A plain string, which is escaped even if `value` claims to be markup."""
    words = str(value)
    return _UNPRINTABLE.sub("\ufffd", words[:longest]) + "…" * (len(words) > longest)


def box(x: float, y: float, width: float, height: float) -> str:
    """A rectangle, as the data of an SVG path."""
    return f"M{x:.5g} {y:.5g}h{width:.4g}v{height:.4g}H{x:.5g}z"


def _fitted(items: Sequence[Item], macro: Callable[[Item], str], room: int) -> tuple[str, int]:
    """The markup of as many items as fit in `room` bytes, and how many are left out."""
    from markupsafe import Markup

    parts: list[str] = []
    for markup in map(macro, items):
        room -= len(markup.encode())
        if room < 0:
            break
        parts.append(markup)
    return Markup().join(parts), len(items) - len(parts)


def _or_excuse(macro: Callable[[], str]) -> str:
    """A part that fails, as when a fault has ruined the GPU, must not take the verdict with it."""
    try:
        return macro()
    except Exception as error:
        return part("note", f"This cannot be shown: {type(error).__name__}: {_text(error, 2000)}")


@cache
def _environment() -> "Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("refcheck.report.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters.update(
        text=_text,
        sentence=lambda value: _text(value, 2000),
        number=number,
        grouped="{:,}".format,
    )
    environment.tests["finite"] = lambda value: value is not None and math.isfinite(value)
    environment.globals.update(
        box=box,
        count_of=count_of,
        fitted=_fitted,
        or_excuse=_or_excuse,
        # The same for the same picture, so that a page can be reproduced.
        id_of=lambda *subject: f"rc-{zlib.crc32(ascii(subject).encode()):08x}",
    )
    return environment


def render(template: str, **context: object) -> str:
    return _environment().get_template(template).render(context)


def part(macro: str, *arguments: object) -> str:
    """A macro of parts.html. What it returns escapes any plain string that is added to it."""
    return getattr(_environment().get_template("parts.html").module, macro)(*arguments)


def fragment(body: str) -> str:
    """For a notebook."""
    return render("fragment.html", body=body)


def document(title: str, passed: bool, body: str) -> str:
    return render("document.html", title=title, passed=passed, body=body) + "\n"
