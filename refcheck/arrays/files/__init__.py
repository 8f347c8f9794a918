"""Arrays in files: .npy, .npz, .safetensors, raw binary and text.

A file is read alone, or beside the one that it is compared with.
"""

import contextlib
import math
import os
import re
import stat
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refcheck.arrays.files import binary
from refcheck.arrays.files.binary import NamedArrays, RawBytes, StoredArray
from refcheck.arrays.files.requests import (
    FileOrigin,
    Shape,
    quoted,
    requested_dtype,
    requested_shape,
    shape_text,
)
from refcheck.arrays.files.tables import Table, TextFile
from refcheck.arrays.files.text import CONTROL, decoded
from refcheck.arrays.view import Array
from refcheck.dtypes import DType, is_inexact, kind_of, name_of, native, widened
from refcheck.errors import UsageError
from refcheck.wording import count_of

ArrayFile = StoredArray | RawBytes | TextFile

# Below this a copy is cheaper, and it survives the next run of the program that wrote the file.
_SMALLEST_MAPPED = 1 << 20
_SNIFFED = 1 << 16
_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".log", ".json")
_READERS: dict[str, Callable[[Array, FileOrigin], StoredArray | NamedArrays]] = {
    ".npy": binary.read_npy,
    ".npz": binary.read_npz,
    ".safetensors": binary.read_safetensors,
}
_REFUSED_SUFFIXES = {
    suffix: problem
    for suffixes, problem in (
        (".pt .pth .pkl .pickle .ckpt", binary.PICKLE),
        (".gz .bz2 .xz .zst", "is compressed; unpack it first"),
        (".xlsx .xls .ods", "is a workbook; save the sheet as CSV"),
        (".h5 .hdf5 .mat .parquet .pb .onnx", "is in a format that is not read; save it as .npy"),
    )
    for suffix in suffixes.split()
}
_NUMBER_APART = re.compile(r"[\d.][ \t,;|\]})\"]*[\r\n]|\d[ \t,;|]+[-+.\d]")
_ONLY_NUMBERS = re.compile(r"[-+\d.eE\s,;|\[\]]+")


def _bytes_of(path: str, origin: FileOrigin) -> Array:
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISCHR(status.st_mode) and not file.isatty():
                raise origin.error("is a device; give a file or a pipe")
            if stat.S_ISREG(status.st_mode) and status.st_size >= _SMALLEST_MAPPED:
                return np.memmap(file, np.uint8, mode="r")
            return np.frombuffer(file.read(), np.uint8)
    except OSError as error:
        raise origin.error(f"cannot be read: {error.strerror}") from None


def _is_text(data: Array, suffix: str, origin: FileOrigin) -> bool:
    if suffix in _TEXT_SUFFIXES:
        return True
    start = decoded(data[:_SNIFFED].tobytes())
    if CONTROL.search(start) or sum(map(str.isascii, start)) < 0.8 * len(start):
        return False
    has_numbers, has_lines = _NUMBER_APART.search(start), "\n" in start
    if suffix != ".bin" and (has_numbers or has_lines):
        return True
    # A few bytes of binary data are often printable, but seldom lines of numbers.
    if suffix == ".bin" and not (has_numbers and (has_lines or _ONLY_NUMBERS.fullmatch(start))):
        return False
    raise origin.error(
        f"could be text or raw binary: it starts with {quoted(start, 24)}; "
        "name it .txt or .raw to say which"
    )


def open_file(path: str, origin: FileOrigin) -> ArrayFile | NamedArrays:
    """The first bytes tell the format, or else the name does."""
    data = _bytes_of(path, origin)
    start, suffix = data[:16].tobytes(), os.path.splitext(path)[1].lower()
    if suffix == ".raw" or (suffix == ".bin" and not start):
        return RawBytes(origin, data)
    if not start:
        raise origin.error(binary.EMPTY)
    if start.startswith(b"\x93NUMPY"):
        suffix = ".npy"
    # The length of a header, which is under 4 GiB, and then its JSON.
    elif start[4:10] == b'\0\0\0\0{"':
        suffix = ".safetensors"
    elif suffix in _REFUSED_SUFFIXES:
        raise origin.error(_REFUSED_SUFFIXES[suffix])
    elif start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        suffix = ".npz"
    if suffix in _READERS:
        return _READERS[suffix](data, origin)
    if _is_text(data, suffix, origin):
        return TextFile(origin, decoded(data.tobytes()))
    return RawBytes(origin, data)


def _read_only(file: ArrayFile, dtype: DType | None, shape: Shape | None) -> Array:
    # A mapped array has to be, and a script must not begin to fail when its files grow.
    array = file.read(dtype, shape)
    array.flags.writeable = False
    return array


def load(
    path: str | os.PathLike[str], dtype: object = None, shape: int | Iterable[int] | None = None
) -> Any:
    """An array from .npy, raw binary or text; a dict of arrays from .npz or .safetensors.

    Raw binary needs `dtype`. A file that knows its own type takes another only if no value
    changes. `shape` arranges the values in C order, and must hold just as many. Arrays are
    read-only, and those of large .npy, .safetensors and raw files are mapped.
    """
    if not isinstance(path, str | bytes | os.PathLike) or "\0" in os.fsdecode(path):
        raise UsageError(f"path is {type(path).__name__} and names no file; give a file's name")
    wanted, extents = requested_dtype(dtype, "dtype="), requested_shape(shape, "shape=")
    name = os.fsdecode(path)
    file = open_file(name, FileOrigin(name))
    if not isinstance(file, dict):
        return _read_only(file, wanted, extents)
    members = {key: read() for key, read in file.items()}
    # Where some have no type, `dtype` is meant for those.
    all_typed = all(member.dtype is not None for member in members.values())
    return {
        key: _read_only(member, wanted if all_typed or member.dtype is None else None, extents)
        for key, member in members.items()
    }


@dataclass(frozen=True)
class LoadedArray:
    """One file's array, and what a report should say of how it was read."""

    file: ArrayFile
    array: Array
    notes: tuple[str, ...] = ()
    table: Table | None = None


def knows_type(file: ArrayFile) -> bool:
    return isinstance(file, StoredArray) and file.dtype is not None


def _read_binary(
    file: StoredArray | RawBytes, partner: ArrayFile, dtype: DType | None, shape: Shape | None
) -> LoadedArray:
    if knows_type(file):
        return LoadedArray(file, file.read(None, shape))
    if dtype is not None or not isinstance(partner, StoredArray) or partner.dtype is None:
        return LoadedArray(file, file.read(dtype, shape))
    lent, lender = partner.dtype, partner.origin.name
    if isinstance(file, StoredArray):
        if file.stored.itemsize != lent.itemsize or kind_of(lent) != "floating":
            return LoadedArray(file, file.read(None, shape))
    elif shape is None and file.data.size != partner.stored.nbytes:
        raise file.origin.error(
            f"holds {count_of(file.data.size, 'byte')}, but {lender} is {name_of(lent)} of shape "
            f"{shape_text(partner.stored.shape)}, which needs {partner.stored.nbytes:,}; "
            "if their types differ, give --dtype"
        )
    note = f"{file.origin.name} is read as {name_of(lent)}, like {lender}"
    # The partner's byte order is a matter of its own header.
    return LoadedArray(file, file.read(native(lent), shape), (note,))


def _read_text(
    file: TextFile, partner: LoadedArray | None, dtype: DType | None, shape: Shape | None
) -> LoadedArray:
    likely = dtype if dtype is not None or partner is None else partner.array.dtype
    size = None if partner is None or partner.table else partner.array.size
    table = file.table(likely, shape, size)
    return LoadedArray(file, table.array(dtype), table.notes, table)


def _in_kind_of(side: LoadedArray, partner: LoadedArray) -> LoadedArray:
    """Text has no type: it prints the float 2 as "2", and the integer 2 as "2.0e+00"."""
    ours, theirs = side.array.dtype, partner.array.dtype
    if side.table is None or kind_of(ours) == kind_of(theirs):
        return side
    wanted = widened(theirs) if is_inexact(theirs) or theirs in (bool, np.uint64) else np.int64
    with contextlib.suppress(UsageError):
        return replace(side, array=side.table.array(np.dtype(wanted)))
    return side


def _in_shape_of(side: LoadedArray, partner: LoadedArray) -> LoadedArray:
    """A list of values takes any shape. A table takes one that leaves its rows whole."""
    ours, theirs = side.array.shape, partner.array.shape
    if isinstance(side.file, StoredArray) or side.array.size != partner.array.size:
        return side
    row_lengths = {math.prod(theirs[axis:]) for axis in range(1, len(theirs))}
    is_list = len(ours) == 1 and (len(theirs) > 1 or isinstance(partner.file, StoredArray))
    if is_list or (len(ours) == 2 and len(theirs) > 2 and ours[1] in row_lengths):
        return replace(side, array=side.array.reshape(theirs))
    return side


def _require_same_order(actual: Table, expected: Table) -> None:
    ours, theirs = actual.column_names, expected.column_names
    if ours != theirs and sorted(ours) == sorted(theirs):
        raise actual.origin.error(
            f"has the columns {quoted(', '.join(ours))}, but {expected.origin.name} has "
            f"{quoted(', '.join(theirs))}; write them in the same order"
        )


def read_pair(
    actual: ArrayFile, expected: ArrayFile, dtype: DType | None, shape: Shape | None
) -> tuple[LoadedArray, LoadedArray]:
    """What one file does not state, it may take from the other. `dtype` is for those with none."""
    files = actual, expected
    sides: dict[int, LoadedArray] = {}
    for index, file in enumerate(files):
        if not isinstance(file, TextFile):
            sides[index] = _read_binary(file, files[1 - index], dtype, shape)
    for index, file in enumerate(files):
        if isinstance(file, TextFile):
            sides[index] = _read_text(file, sides.get(1 - index), dtype, shape)
    if sides[0].table and sides[1].table:
        _require_same_order(sides[0].table, sides[1].table)
    # Floats try to be integers before integers become floats, so whole numbers stay exact.
    for index in sorted(sides, key=lambda index: not is_inexact(sides[index].array.dtype)):
        if dtype is None:
            sides[index] = _in_kind_of(sides[index], sides[1 - index])
        if shape is None:
            sides[index] = _in_shape_of(sides[index], sides[1 - index])
    return sides[0], sides[1]
