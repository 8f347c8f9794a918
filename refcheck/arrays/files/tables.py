"""From the rows of a text to a table of numbers. What can be read in two ways is refused."""

import csv
import math
import re
from dataclasses import dataclass
from itertools import accumulate

from refcheck.arrays.files.numerals import PLAIN, Numerals, is_integer, respelled
from refcheck.arrays.files.requests import FileOrigin, Shape, quoted, reshaped
from refcheck.arrays.files.text import LEFT_OUT, MISSING, TextLine, layout_of, require_headings
from refcheck.arrays.view import Array
from refcheck.dtypes import DType, kind_of
from refcheck.errors import UsageError
from refcheck.wording import count_of, listing

_PLAIN_CELLS = re.compile(rf"(?:{PLAIN}\n)*+", re.A)
_COMMA_IN_NUMBER = re.compile(r"(?<![\d.])[+-]?\d[\d.]*(?:,\d+)+(?:\.\d+)?(?:[eE][+-]?\d+)?")
_GROUPED = r"[+-]?\d{1,3}(?:(?:[ '_\u2019\u00a0\u2009\u202f]\d{3})+(?:[.,]\d+)?|(?:\.\d{3}){2,})"
_GROUPED_BY_FIXED_SPACE = re.compile(r"(?<![\d.])\d{1,3}[\u00a0\u2009\u202f]\d{3}(?!\d)")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+(?:,\d+(?:[eE][+-]?\d+)?)?")
# No program prints 05 as a value of its own, nor an integer as -0.
_TORN_NUMBER = re.compile(r"(?<![\w.+-])(?:[+-]?(?:0|[1-9]\d*),0\d|-0,\d++(?![\d.]))")
_COMMA_REMEDY = "write numbers with a decimal point and no thousands separator"
_PROBLEMS = {
    _GROUPED: f"{{}} seems to have a thousands separator; {_COMMA_REMEDY}",
    r"\.\.\.( .*)?|\u2026": LEFT_OUT,
    r"\*+": "{} is a number too wide for its Fortran format; widen the field",
    r"-1\.#(J|IO)": "{} could be -inf or NaN; print more digits",
    rf"{PLAIN}([\s,;|]+{PLAIN})+": "{} is several numbers; use one separator throughout",
    r"([+-]?\d*+\.\d++(e[+-]\d\d)?){2,}": "{} seems to be numbers run together; print a space",
    MISSING.pattern: "{} is not a number; write nan for a missing value",
    r"\([\d.]+\)|[\d.]+-": "{} is not a number; if it is negative, write the minus first",
    r"(?s).*": "{} is not a number; remove a column of text, or start a line of text with #",
}
# Fortran's list-directed output writes 3*0.5 for three values.
_REPEATED = re.compile(r"([1-9]\d{0,5})\*(.+)")
_MOST_REPEATED = 10_000_000
_INDEX_NAMES = {"", "i", "id", "idx", "index", "row", "unnamed: 0"}
_ROWS_STUDIED = 1000


def _separator(lines: list[TextLine]) -> str | None:
    """None stands for any white space."""
    sample = [re.sub(r'"[^"]*"', "0", line.text) for line in lines[:100]]
    text = "\n".join(line.rstrip().removesuffix(";") for line in sample)
    for separator in ";|,":
        if separator in text:
            return separator
    # Tabs that only align are white space. Those of a table can enclose an empty cell.
    if len({line.count("\t") for line in sample}) == 1 and "\t" in text:
        cells = [cell.strip() for line in sample for cell in line.split("\t")]
        if all(" " not in cell or re.fullmatch(_GROUPED, cell) for cell in cells):
            return "\t"
    return None


def _split(text: str, separator: str | None) -> list[str]:
    if separator != ";":
        text = text.rstrip(" ").removesuffix(";")
    if separator is None:
        return text.split()
    if '"' in text and len(text) < csv.field_size_limit():
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    else:
        cells = text.split(separator)
    return list(map(str.strip, cells))


def _without_margins(rows: list[list[str]], separator: str | None) -> list[list[str]]:
    """Drop the columns that are empty in every row, and separators that end a line."""
    if all(map(all, rows)):
        return rows
    filled = [[column for column, cell in enumerate(row) if cell] for row in rows]
    if separator == "\t" and all(columns == filled[0] for columns in filled):
        return [list(filter(None, row)) for row in rows]
    # An empty column between others stays: it may be values that were lost.
    first, last = min(columns[0] for columns in filled), max(columns[-1] for columns in filled)
    if len(set(map(len, rows))) == 1:
        return [row[first : last + 1] for row in rows]
    return [row[first : columns[-1] + 1] for row, columns in zip(rows, filled, strict=True)]


def _shape(rows: int, columns: int) -> Shape:
    return (rows * columns,) if 1 in (rows, columns) else (rows, columns)


def _counts_up(cells: list[str], start: int) -> bool:
    return len(cells) > 1 and all(cell == str(n) for n, cell in enumerate(cells, start))


def _share_of_floats(rows: list[list[str]], first_column: int = 0) -> float:
    cells = [cell for row in rows[:_ROWS_STUDIED] for cell in row[first_column:_ROWS_STUDIED]]
    return sum(not is_integer(cell) for cell in cells) / max(len(cells), 1)


def _is_numeric_header(first: list[str], rest: list[list[str]]) -> bool:
    if not rest or not all(map(is_integer, first)):
        return False
    if _counts_up(first, 1):
        return _share_of_floats(rest) == 1 and len(rest) > 1
    is_count = first == [str(len(rest))] and len(rest) > 2
    is_shape = first == [str(len(rest)), str(len(first))]
    return (is_count or is_shape or _counts_up(first, 0)) and _share_of_floats(rest) > 0.5


def _is_index_column(rows: list[list[str]], names: list[str]) -> bool:
    column = [row[0] for row in rows]
    if len(rows[0]) < 2 or not (_counts_up(column, 0) or _counts_up(column, 1)):
        return False
    if names and (names[0].lower() in _INDEX_NAMES or len(names) == len(rows[0]) - 1):
        return True
    return len(rows) > 2 and _share_of_floats(rows, 1) > 0.5


class _Cells:
    """Rows of numbers in Python's spelling, each with its line."""

    def __init__(self, lines: list[TextLine], origin: FileOrigin) -> None:
        self.origin, self.separator, self._repeated = origin, _separator(lines), 0
        # A spreadsheet saves an empty row as its separators. A lone "" is a missing value.
        self.lines = [line for line in lines if line.text.strip(' \t,;|"') or line.text == '""']
        rows = [_split(line.text, self.separator) for line in self.lines]
        for line, row in zip(self.lines, rows, strict=True):
            if not any(row):
                problem = f"{quoted(line.text)} holds no number; write nan"
                raise origin.error_at(line.number, problem)
        rows = _without_margins(rows, self.separator)
        # As in ",0,1,2": a header, over an index column.
        self._has_empty_corner = len(rows) > 1 and rows[0] == [
            "",
            *map(str, range(len(rows[0]) - 1)),
        ]
        if self._has_empty_corner:
            rows[0][0] = "0"
        self.rows = list(map(self._respelled, rows, self.lines))

    def _not_a_number(self, cell: str, line: TextLine) -> UsageError:
        is_torn = self.separator == "," and len(cell.split()) > 1
        comma = _COMMA_IN_NUMBER.search(line.text if is_torn else cell)
        if comma and not re.fullmatch(_GROUPED, cell):
            return self.origin.error_at(
                line.number,
                f"the comma in {quoted(comma[0])} could be a decimal comma or a thousands "
                f"separator; {_COMMA_REMEDY}",
            )
        problem = next(text for form, text in _PROBLEMS.items() if re.fullmatch(form, cell, re.I))
        return self.origin.error_at(line.number, problem.format(quoted(cell)))

    def _respelled(self, row: list[str], line: TextLine) -> list[str]:
        if not line.text.isascii() and (grouped := _GROUPED_BY_FIXED_SPACE.search(line.text)):
            raise self._not_a_number(grouped[0], line)
        if _PLAIN_CELLS.fullmatch("\n".join(row) + "\n"):
            return row
        numerals = []
        for column, cell in enumerate(row, 1):
            if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "\"'":
                cell = cell[1:-1].strip()
            if not cell:
                problem = f"column {column} is empty; write a number there, or nan"
                raise self.origin.error_at(line.number, problem)
            count, word = 1, cell
            if repeat := _REPEATED.fullmatch(cell):
                count, word = int(repeat[1]), repeat[2]
                self._repeated += count * (1 + len(word) // 32)
                if self._repeated > _MOST_REPEATED:
                    problem = f"{quoted(cell)} repeats too many values; write a binary file"
                    raise self.origin.error_at(line.number, problem)
            if (numeral := respelled(word)) is None:
                raise self._not_a_number(cell, line)
            numerals += [numeral] * count
        return numerals

    def require_named_columns(self, names: list[str]) -> None:
        """An empty first or last column is a margin, unless the header names it."""
        row = _split(self.lines[0].text, self.separator)
        if len(row) == len(names) and sum(map(bool, names)) > len(self.rows[0]):
            name = next(name for name, cell in zip(names, row, strict=True) if name and not cell)
            problem = f"the column {quoted(name)} is empty; write numbers there, or nan"
            raise self.origin.error_at(self.lines[0].number, problem)

    def require_commas_to_separate(self, names: list[str], size: int | None) -> None:
        """1,5 is two values unless something speaks against that."""
        rows, lines, widths = self.rows, self.lines[:_ROWS_STUDIED], set(map(len, self.rows))
        if self.separator != "," or size == sum(map(len, rows)) or {len(names)} == widths:
            return
        texts = [line.text.strip() for line in lines]
        are_decimal = all(map(_DECIMAL_COMMA.fullmatch, texts))
        are_grouped = all(_THOUSANDS.fullmatch(text) for text in texts if "," in text)
        is_one_column = len(widths) > 1 or size == len(rows) or len(names) == 1
        suspects = [line for line in lines if "," in line.text]
        if not ((are_grouped and len(texts) > 1) or (are_decimal and is_one_column)):
            is_mostly_whole = _share_of_floats(rows) <= 0.5
            suspects = [
                line for line in lines if is_mostly_whole and _TORN_NUMBER.search(line.text)
            ]
        if not suspects:
            return
        problem = f"may have a decimal comma or a thousands separator; {_COMMA_REMEDY}"
        if len(widths) == 1:
            option = self.origin.shape_option(_shape(len(rows), *widths))
            problem += f", or give {option} if commas separate values"
        elif are_decimal:
            problem += ", or mend the rows, which differ in length"
        raise self.origin.error_at(suspects[0].number, f"{quoted(suspects[0].text)} {problem}")

    def require_wrapped(self, shape: Shape | None) -> None:
        """Rows may differ in length only if they are those of `shape`, broken into full lines."""
        lengths = list(map(len, self.rows))
        total, full = sum(lengths), max(lengths)
        ends = [end for n, end in zip(lengths, accumulate(lengths), strict=True) if n != full]
        if shape and total == math.prod(shape) and not any(end % shape[-1] for end in ends):
            return
        odd, usual = next(i for i, n in enumerate(lengths) if n != lengths[0]), 0
        option, remedy = self.origin.shape_option, "mend the row"
        if len(lengths) > 2 and len(set(lengths[1:])) == 1:
            odd, usual = 0, 1
            remedy += ", or start the line with # if it is a heading"
        elif shape is not None and total != math.prod(shape):
            remedy += f": {option(shape)} needs {math.prod(shape):,} values, not {total:,}"
        elif shape is None and ends == [total]:
            remedy += f", or give {option((total,))} if the lines only wrap"
        raise self.origin.error_at(
            self.lines[odd].number,
            f"{quoted(self.lines[odd].text)} has {count_of(lengths[odd], 'value')}, "
            f"but line {self.lines[usual].number} has {lengths[usual]:,}; {remedy}",
        )

    def drop_labels(self, names: list[str], size: int | None, may_drop: bool) -> str | None:
        """Drop and name a first row or column that may be no values, if `size` says it is none."""
        rows, (line, text), origin = self.rows, self.lines[0], self.origin
        height, width = len(rows), len(rows[0])
        if self._has_empty_corner:
            top, left, evidence = 1, 1, f"{quoted(text)} seems to be a header over an index column"
        elif size == height * width:
            return None
        elif _is_index_column(rows, names):
            counting = ", ".join(row[0] for row in rows[:3])
            top, left, evidence = 0, 1, f"the first column counts {counting}, and may be an index"
        elif _is_numeric_header(rows[0], rows[1:]):
            top, left, evidence = 1, 0, f"{quoted(text)} may be a header or a row of values"
        else:
            return None
        labels = " and ".join(["header"] * top + ["index column"] * left)
        without = _shape(height - top, width - left)
        if may_drop and size == math.prod(without):
            self.rows, self.lines = [row[left:] for row in rows[top:]], self.lines[top:]
            return labels
        remedy = f"give {origin.shape_option(without)} to leave out the {labels}"
        if not self._has_empty_corner:
            remedy += f", or {origin.shape_option(_shape(height, width))} to keep it"
        if may_drop:
            evidence += f"; the table has {height * width:,} values, not the {size:,} asked for"
        raise origin.error_at(line, f"{evidence}; {remedy}")


@dataclass(frozen=True)
class Table:
    origin: FileOrigin
    numerals: Numerals
    shape: Shape
    # What was left out, for a report to tell.
    notes: tuple[str, ...]
    column_names: tuple[str, ...]

    def array(self, dtype: DType | None) -> Array:
        return reshaped(self.numerals.array(dtype), self.shape, self.origin)


@dataclass(frozen=True)
class TextFile:
    origin: FileOrigin
    text: str

    def read(self, dtype: DType | None, shape: Shape | None) -> Array:
        return self.table(dtype, shape).array(dtype)

    def table(
        self, likely_type: DType | None, shape: Shape | None, likely_size: int | None = None
    ) -> Table:
        """`likely_size` can confirm that all is values. Only `shape` can have some left out."""
        origin = self.origin
        is_complex = likely_type is not None and kind_of(likely_type) == "complex"
        headings, body, in_brackets, outer = layout_of(self.text, is_complex, origin)
        # With no row, the first line that starts with a digit gets the most telling message.
        cells = _Cells(body or [h for h in headings if h.text.lstrip(' "+-')[:1].isdigit()], origin)
        require_headings(headings, len(cells.rows[0]) if body and cells.rows else None, origin)
        if not body or not cells.rows:
            raise origin.error("holds no numbers")
        notes, names = [], []
        if headings:
            numbers = listing([line.number for line in headings])
            notes.append(f"has a heading on line{'s' * (len(headings) > 1)} {numbers}")
            names = _split(headings[-1].text, cells.separator)
            while names and not names[-1]:
                names.pop()
        if empty := len(body) - len(cells.rows):
            notes.append(f"is read without {count_of(empty, 'row')} of empty cells")

        size = likely_size if shape is None else math.prod(shape)
        if not in_brackets:
            cells.require_named_columns(names)
            cells.require_commas_to_separate(names, size)
        if len(set(map(len, cells.rows))) > 1:
            cells.require_wrapped(None if in_brackets else shape)
        elif not in_brackets and (labels := cells.drop_labels(names, size, shape is not None)):
            notes.append(f"is read without its {labels}")

        height, width = len(cells.rows), len(cells.rows[0])
        if shape is None:
            shape = _shape(height, width) if outer is None else (*outer, width)
        return Table(
            origin,
            Numerals(cells.rows, [line.number for line in cells.lines], origin),
            shape,
            tuple(f"{origin.name} {note}" for note in notes),
            tuple(names) if len(names) == width else (),
        )
