"""From the bytes of a text to its headings and rows."""

import math
import re
from typing import NamedTuple

from refcheck.arrays.files.numerals import SPREADSHEET_ERROR, respelled
from refcheck.arrays.files.requests import MOST_AXES, FileOrigin, Shape, quoted

CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f\x7f]")
MISSING = re.compile(r"n/?a|null|none|\*+|\?+|-", re.I)
LEFT_OUT = "'...' stands for values left out; print them all"
# The minus sign, full-width forms, and marks that do not show.
_TO_ASCII = {0x2212: "-", **{0xFEE0 + code: chr(code) for code in range(0x21, 0x7F)}}
_TO_ASCII |= dict.fromkeys((0xFEFF, 0x200B, 0x200E, 0x200F, 0x2060), "")
# A terminal's colours, and the Ctrl-Z that ends a DOS file.
_TERMINAL_CODE = re.compile(r"\x1b\[[\d;]*m|\x1a")
# None starts in 1.#INF, #NUM!, "5 %" or out/*.bin. An open /* matches, so it is scanned just once.
_COMMENT = re.compile(
    rf"#(?<!\S#)(?!{SPREADSHEET_ERROR}).*|!(?<!\S!).*|//.*|\n[ \t]*(?:%|```).*"
    r"|%(?<=\s%) +[A-Za-z].*|/(?<![A-Za-z]/)\*(?s:.*?)(?:\*/|(?P<open>\Z))"
)
_WORD = re.compile(r'[^\s,;|"]+')
_STARTS_AS_NUMBER = re.compile(r"[-+($\u20ac\u00a3]*\.?\d")
_DATE_OR_TIME = re.compile(r"\d{4}-\d\d-\d\d\S*|\d\d?[./]\d\d?[./]\d{4}|\d\d?:\d\d(?::\d\d)?")
_RULE = re.compile(r"[\s|+:]*[-=_~]{3}[-=_~\s|+:]*")

# `float c[2][3] = ` and `tensor(` come before the first bracket, and `, dtype=...)` after the last.
_LEAD = re.compile(r"(?:[^=]*=)?\s*+([A-Za-z_][\w.]*\()?\s*+(?=[\[{]|\(\s*(?:\(|[^\s(),]+,))")
_TAIL = re.compile(r"(?<=[\]}])(?:,\s*\w+=(?:\([^()]*\)|[^,()\]}]++))*+\s*\)[\s;]*\Z")
_BRACKET = re.compile(r"([\[\]{}()])")
_CLOSERS = {"[": "]", "{": "}", "(": ")"}
# As in nan(ind) and (1+2j).
_PARENTHESES_OF_NUMBER = re.compile(r"(?<=nan)\(\w*\)|\(([^\s(),]*[ij])\)", re.I)
_PAIR = re.compile(r"\(\s*([^\s(),]+)\s*,\s*([^\s(),]+)\s*\)")


class TextLine(NamedTuple):
    number: int
    text: str


class TextLayout(NamedTuple):
    headings: list[TextLine]
    rows: list[TextLine]
    in_brackets: bool = False
    # The axes around the rows, where the brackets give them.
    outer: Shape | None = None


def decoded(content: bytes) -> str:
    from charset_normalizer import from_bytes

    # A sample of one character leaves no room for guessing: it is the first encoding that fits.
    # Latin-1 stands for every code page, since those differ only in titles.
    return str(
        from_bytes(
            content,
            steps=1,
            chunk_size=1,
            threshold=math.inf,
            cp_isolation=["utf_8", "utf_16", "utf_32", "latin_1"],
            preemptive_behaviour=False,
        ).best()
    )


def _content_lines(text: str, origin: FileOrigin) -> list[TextLine]:
    # With a line 0, the breaks before a place give its line's number.
    text = "\n" + text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if control := CONTROL.search(text):
        raise origin.error_at(
            text.count("\n", 0, control.start()),
            f"the byte {ord(control[0]):#04x} is not text; save the file as UTF-8, "
            "or name it .raw if it is raw binary",
        )
    text = _TERMINAL_CODE.sub("", text if text.isascii() else text.translate(_TO_ASCII))

    def blank(comment: re.Match[str]) -> str:
        if comment["open"] is not None:
            line = text.count("\n", 0, comment.start())
            raise origin.error_at(line, "'/*' is never closed; end the comment with */")
        return "\n" * comment[0].count("\n") or " "

    numbered = enumerate(_COMMENT.sub(blank, text).split("\n"))
    lines = [TextLine(number, line) for number, line in numbered if line.strip()]
    # A rule closes a table. Inside one, "---" may stand for a missing value.
    return lines[:-1] if lines and _RULE.fullmatch(lines[-1].text) else lines


def _words(text: str) -> list[str]:
    return [word.strip("'") for word in _WORD.findall(text)]


def _is_number(word: str) -> bool:
    count, star, value = word.partition("*")
    return respelled(value if star and count.isdigit() else word) is not None


def _is_heading(text: str, width: int | None) -> bool:
    """False for whatever could be a garbled or labelled row of `width` values."""
    words = [word for word in _words(text) if not _DATE_OR_TIME.fullmatch(word)]
    if not words or _RULE.fullmatch(text):
        return True
    numbers = list(map(_is_number, words))
    valued = [
        is_number or bool(MISSING.fullmatch(word) or _STARTS_AS_NUMBER.match(word))
        for word, is_number in zip(words, numbers, strict=True)
    ]
    value_count, name_count = sum(valued), len(words) - sum(valued)
    # A row of units has a dash where there is no unit.
    if not value_count or (name_count and value_count == words.count("-")):
        return True
    if not name_count or width is None:
        return False
    if numbers[0] and not (words[0].isdigit() and name_count >= max(value_count, 2)):
        return False
    if len(words) == width and (numbers[0] or value_count >= name_count):
        return False
    if len(words) > width and all(valued[-width:]) and numbers[-1]:
        label = words[:-width]
        if len(label) == 1 or label[-1].endswith((":", "=")):
            return False
    return name_count >= value_count or not (valued[0] or any("." in word for word in words))


def require_headings(lines: list[TextLine], width: int | None, origin: FileOrigin) -> None:
    # An empty cell is a blank row above the header, and a missing value below it.
    if lines and lines[-1].text == '""' and width == 1:
        raise origin.error_at(lines[-1].number, "column 1 is empty; write a number there, or nan")
    for line in lines:
        if not _is_heading(line.text, width):
            culprit = next((word for word in _words(line.text) if not _is_number(word)), line.text)
            raise origin.error_at(
                line.number,
                f"{quoted(culprit)} is not a number, but the line seems to be a row; "
                "print numbers only (nan for none), or start the line with # if it is a heading",
            )


def _with_pairs_joined(line: TextLine, is_complex: bool, origin: FileOrigin) -> TextLine:
    """C++ and Fortran print a complex number as (1,2), and Python prints a row so."""

    def joined(pair: re.Match[str]) -> str:
        if not all(map(respelled, pair.groups())):
            return pair[0]
        if not is_complex:
            raise origin.error_at(
                line.number,
                f"{quoted(pair[0])} could be a complex number or a row; give "
                f"{origin.dtype_option('complex64')}, or put rows in square brackets",
            )
        return f"{pair[1]}+{pair[2].removeprefix('+')}j"

    if "(" not in line.text or not re.match(r"[\s\[{]*\(|\s*[-+.\d]", line.text):
        return line
    return TextLine(line.number, _PAIR.sub(joined, line.text))


def _joined(pieces: list[TextLine]) -> TextLine:
    return TextLine(pieces[0].number, " ".join(text.strip() for _, text in pieces))


def _innermost_brackets(
    text: str, line: int, origin: FileOrigin
) -> tuple[list[list[TextLine]], list[int]]:
    """The lines of each, and how many brackets there are at each depth, within one around them."""
    opened: list[TextLine] = []
    children = [0]
    # For each depth, how many brackets each bracket there holds: 0 where the values are.
    lengths: dict[int, int] = {}
    rows: list[list[TextLine]] = []
    pieces: list[TextLine] = []
    for number, content in enumerate(text.split("\n"), line):
        for part in _BRACKET.split(content):
            if part in _CLOSERS and not pieces:
                opened.append(TextLine(number, part))
                children[-1] += 1
                children.append(0)
                if len(opened) > MOST_AXES:
                    problem = (
                        f"brackets are nested more than {MOST_AXES} deep, too many for an array"
                    )
                    raise origin.error_at(number, problem)
            elif part in _CLOSERS.values():
                if not opened or _CLOSERS[opened.pop().text] != part:
                    raise origin.error_at(number, f"{part!r} closes no bracket")
                count = children.pop()
                if not count and not pieces:
                    raise origin.error_at(number, "a pair of brackets holds no number")
                if lengths.setdefault(len(opened), count) != count:
                    raise origin.error_at(
                        number,
                        f"this bracket holds {count} inner ones, but those before it hold "
                        f"{lengths[len(opened)]}; all must be alike",
                    )
                rows += [pieces] if pieces else []
                pieces = []
            elif part in _CLOSERS or (part.strip(" \t,;") and (not opened or children[-1])):
                at, stray = pieces[0] if pieces else (number, part)
                problem = f"{quoted(stray)} is outside the brackets of a row; print the array only"
                raise origin.error_at(at, LEFT_OUT if "..." in stray else problem)
            elif part.strip(" \t,;"):
                pieces.append(TextLine(number, part))
    if opened:
        problem = f"{opened[-1].text!r} is never closed; the file may be cut short"
        raise origin.error_at(opened[-1].number, problem)
    return rows, [children[0], *(lengths[depth] for depth in range(len(lengths) - 1))]


def _unwrapped(
    headings: list[TextLine], lines: list[TextLine], lead: re.Match[str], origin: FileOrigin
) -> TextLayout:
    """An array in brackets, as NumPy, PyTorch, JSON, MATLAB and C write it."""
    by_number, first = dict(lines), lines[0].number
    text = "\n".join(by_number.get(n, "") for n in range(first, lines[-1].number + 1))[lead.end() :]
    text = _PARENTHESES_OF_NUMBER.sub(r"\1", _TAIL.sub("", text) if lead[1] else text)
    rows, (count, *axes) = _innermost_brackets(text, first, origin)
    if count > 1 or axes:
        outer = (*[count] * (count > 1), *axes) if axes else None
        return TextLayout(headings, list(map(_joined, rows)), True, outer)
    # One bracket holds MATLAB's rows, one row that wraps, or a row on each line.
    (pieces,) = rows
    if any(";" in text and len(_words(text)) > text.count(";") + 1 for _, text in pieces):
        split = [TextLine(number, row) for number, text in pieces for row in text.split(";")]
        return TextLayout(headings, [row for row in split if row.text.strip()], True)
    lengths = [len(_words(text)) for _, text in pieces]
    is_wrapped = len(set(lengths[:-1])) == 1 and lengths[-1] < lengths[0]
    if is_wrapped or all(text.rstrip().endswith(",") for _, text in pieces[:-1]):
        return TextLayout(headings, [_joined(pieces)], True, ())
    return TextLayout(headings, pieces, True)


def layout_of(text: str, is_complex: bool, origin: FileOrigin) -> TextLayout:
    """The rows start at the first line that is all numbers, or that opens a bracket of them."""
    lines = _content_lines(text, origin)
    if "(" in text:
        lines = [_with_pairs_joined(line, is_complex, origin) for line in lines]
    for index, line in enumerate(lines):
        if lead := _LEAD.match(line.text):
            inside = _words(_BRACKET.sub(" ", line.text[lead.end() :][:200]))
            if not inside or respelled(inside[0]) or MISSING.fullmatch(inside[0]):
                return _unwrapped(lines[:index], lines[index:], lead, origin)
        if (words := _words(line.text)) and all(map(_is_number, words)):
            return TextLayout(lines[:index], lines[index:])
    return TextLayout(lines, [])
