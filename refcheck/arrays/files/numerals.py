"""From the words of a text to exact numbers."""

import re
from bisect import bisect_right
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from itertools import accumulate, chain

import numpy as np

from refcheck.arrays.files.requests import FileOrigin, quoted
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
