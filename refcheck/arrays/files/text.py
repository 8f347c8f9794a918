"""From the bytes of a text to its rows, and from their words to exact numbers."""

import math
import re
from bisect import bisect_right
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from refcheck.arrays.files.requests import MOST_AXES, FileOrigin, Shape, quoted
from refcheck.arrays.view import Array
from refcheck.dtypes import DType, float_info, integer_range, kind_of, name_of, native
from refcheck.errors import UsageError

# Numbers as C, Fortran, MSVC, Python and spreadsheets spell them.
_FLAGS = re.I | re.A
_DECIMAL = r"[+-]?+(?:\d++\.?+\d*+|\.\d++)"
PLAIN = rf"{_DECIMAL}(?:[eE][+-]?+\d++)?+"
SPREADSHEET_ERROR = r"NUM!|DIV/0!|N/A|VALUE!|REF!|NAME\?|NULL!"
_SUFFIXED = re.compile(rf"({PLAIN})(?:f|u?l{{0,2}})", _FLAGS)
# Fortran drops the letter to make room for a third digit.
_FORTRAN = re.compile(rf"({_DECIMAL})[dq]([+-]?\d+)|([+-]?\d*\.\d+)([+-]\d{{3}})", _FLAGS)
_HEX_FLOAT = re.compile(r"([+-]?0x(?:[\da-f]+(?:\.[\da-f]*)?|\.[\da-f]+)p[+-]?\d+)[fl]?", _FLAGS)
_INTEGER = re.compile(r"[+-]?(?:\d+|0x[\da-f]{1,32})", _FLAGS)
# MSVC rounds its letters as if they were digits. With a minus, 1.#J is -inf or NaN.
_INFINITY = re.compile(r"[+-]?(?:inf(?:inity)?|\u221e|1\.#INF0*(?:e\+0+)?)|\+?1\.#(?:J|IO)", _FLAGS)
_NAN = re.compile(
    r"[+-]?(?:[qs]?nan[qs]?(?:\(\w*\))?|1\.#(?:IND|[QS]NAN|QNB|QO|R)0*(?:e\+0+)?)"
    rf"|#(?:{SPREADSHEET_ERROR})",
    _FLAGS,
)
_TRUTH = {"true": "1", "false": "0", ".true.": "1", ".false.": "0"}
_SIGN_BETWEEN_PARTS = re.compile(r"(?<=[^eEdDpP+-])(?=[+-])")
_DIGITS_STUDIED = 20_000


def is_integer(numeral: str) -> bool:
    # Only a float prints as -0.
    return _INTEGER.fullmatch(numeral) is not None and numeral != "-0"


def _real(word: str) -> str | None:
    if match := _SUFFIXED.fullmatch(word):
        return match[1]
    if _NAN.fullmatch(word):
        return "nan"
    if _INFINITY.fullmatch(word):
        return "-inf" if word[0] == "-" else "inf"
    if match := _FORTRAN.fullmatch(word):
        return "e".join(filter(None, match.groups()))
    if match := _HEX_FLOAT.fullmatch(word):
        try:
            return f"{float.fromhex(match[1]):.17e}"
        except OverflowError:
            return None
    return word.lower() if is_integer(word) else _TRUTH.get(word.lower())


def respelled(word: str) -> str | None:
    """The number as Python's `int`, `float` or `complex` reads it; None if it is no number."""
    if real := _real(word):
        return real
    word = word[1:-1] if word[:1] + word[-1:] == "()" else word
    if word[-1:] not in ("i", "j"):
        return None
    parts = _SIGN_BETWEEN_PARTS.split(word[:-1].replace("+-", "-"))
    real, imaginary = _real("".join(parts[:-1]) or "0"), _real(parts[-1])
    return real and imaginary and f"{real}{'' if imaginary[0] in '+-' else '+'}{imaginary}j"


def _whole(numeral: str) -> int | None:
    if len(numeral) < 40 and is_integer(numeral):
        return int(numeral, 16 if "x" in numeral else 10)
    try:
        value = Decimal(numeral)
    except InvalidOperation:
        return None
    # Bounded first, since 1e999999 would take minutes to spell out.
    if not value.is_finite() or (value and value.adjusted() > 400):
        return None
    return int(value) if value == value.to_integral_value() else None


class Numerals:
    """Rows of respelled numbers, which become an array with nothing lost silently."""

    def __init__(self, rows: list[list[str]], line_numbers: list[int], origin: FileOrigin) -> None:
        self._numerals = list(chain.from_iterable(rows))
        self._row_ends = list(accumulate(map(len, rows)))
        self._line_numbers, self._origin = line_numbers, origin

    def array(self, dtype: DType | None) -> Array:
        """Flat. With no type given: int64 or uint64 if all are integers, or else 64-bit floats."""
        if dtype is None:
            return self._in_own_type()
        if kind_of(dtype) in ("bool", "integer"):
            return self._integers(dtype)
        return self._rounded(self._floats(kind_of(dtype) == "complex"), dtype)

    def digits(self) -> tuple[int, int | None]:
        """The most significant digits shown, and the most decimals of those with no exponent."""
        significant, decimals = 1, []
        # An odd step, so that columns of unlike formats are all seen.
        for numeral in self._numerals[:: len(self._numerals) // _DIGITS_STUDIED | 1]:
            value = complex(numeral) if numeral[-1] == "j" else None
            for part in (numeral,) if value is None else (repr(value.real), repr(value.imag)):
                mantissa, has_exponent, _ = part.lower().partition("e")
                if mantissa[-1] not in "nf":
                    significant = max(significant, len(mantissa.replace(".", "").lstrip("+-0")))
                    decimals += [] if has_exponent else [len(mantissa.partition(".")[2])]
        return significant, max(decimals, default=None)

    def _error(self, index: int, problem: str) -> UsageError:
        line = self._line_numbers[bisect_right(self._row_ends, index)]
        return self._origin.error_at(line, f"{quoted(self._numerals[index])} {problem}")

    def _in_own_type(self) -> Array:
        numerals = self._numerals
        if all(map(is_integer, numerals)):
            integers = list(map(_whole, numerals))
            for dtype in (np.int64, np.uint64):
                with suppress(OverflowError, TypeError):
                    return np.array(integers, dtype)
        array = self._floats(any(numeral[-1] == "j" for numeral in numerals))
        for index in np.flatnonzero(np.abs(array.real) >= 2.0**53).tolist():
            if is_integer(numerals[index]) and _whole(numerals[index]) != int(array[index].real):
                option = self._origin.dtype_option("float64")
                problem = f"and the other values fit no one type; give {option} to round it"
                raise self._error(index, problem)
        return array

    def _integers(self, dtype: DType) -> Array:
        low, high = integer_range(dtype)
        integers = list(map(_whole, self._numerals))
        for index, value in enumerate(integers):
            if value is None or not low <= value <= high:
                problem = f"is no {name_of(dtype)}, a whole number from {low} to {high}"
                raise self._error(index, f"{problem}; give another type")
        return np.array(integers, np.uint64 if low == 0 else np.int64).astype(dtype)

    def _floats(self, is_complex: bool) -> Array:
        numerals = self._numerals
        parse, dtype = (complex, np.complex128) if is_complex else (float, np.float64)
        try:
            array = np.fromiter(map(parse, numerals), dtype, len(numerals))
        except ValueError:
            for index, numeral in enumerate(numerals):
                if "x" in numeral:
                    remedy = "print floats with %a or %.9g"
                    problem = f"could be an integer or the bits of a float; {remedy}"
                    raise self._error(index, problem) from None
            index = next(i for i, numeral in enumerate(numerals) if numeral[-1] == "j")
            raise self._error(index, "is complex; give a complex type") from None
        for index in np.flatnonzero(np.isinf(array)).tolist():
            if "inf" not in numerals[index]:
                raise self._error(index, "is too large for float64")
        return array

    def _rounded(self, array: Array, dtype: DType) -> Array:
        with np.errstate(all="ignore"):
            result = array.astype(native(dtype))
            back = result.astype(array.dtype)
            lost = (np.isnan(back) != np.isnan(array)) | (np.isinf(back) != np.isinf(array))
            if dtype.itemsize == 1:
                # The types with no infinity and no NaN saturate.
                info = float_info(dtype)
                beyond = np.abs(array) > float(info.max) * (1 + float(info.eps) / 2)
                lost |= beyond & np.isfinite(array)
        if lost.any():
            problem = f"does not fit {name_of(dtype)}; give a wider type"
            raise self._error(int(lost.argmax()), problem)
        return result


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
