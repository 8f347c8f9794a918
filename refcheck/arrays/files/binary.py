"""Binary files: .npy, .npz, .safetensors and raw values."""

import io
import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO

import numpy as np

from refcheck.arrays.files.requests import (
    FileOrigin,
    Shape,
    converted_exactly,
    quoted,
    reshaped,
    shape_text,
)
from refcheck.arrays.view import Array
from refcheck.dtypes import DType, as_dtype, bits_used, kind_of, name_of
from refcheck.errors import UsageError
from refcheck.wording import count_of

EMPTY = "is empty (0 bytes); its writer may not have closed it"
PICKLE = "is a pickle, which is never loaded; save .safetensors or .npy"
_LONGEST_NPY_HEADER = 1 << 14
# `np.save` writes these for types of ml_dtypes, and `np.load` refuses them.
_VOID_FOR = {b"'<f1'": b"'|V1'", b"'|f1'": b"'|V1'", b"'<c4'": b"'|V4'"}
# Each stands for just one type of ml_dtypes. Its other types all come out as "<V1".
_NPY_TYPES = {b"V2": "bfloat16", b"f1": "float8_e5m2"}
_SAFETENSORS_TYPES = {
    "BOOL": "bool",
    "F4": "float4_e2m1fn",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BF16": "bfloat16",
    **{f"{kind}{8 * n}": f"<{kind.lower()}{n}" for kind in "FIUC" for n in (1, 2, 4, 8)},
}


def _viewed_as(data: Array, dtype: DType, origin: FileOrigin) -> Array:
    bits = bits_used(dtype)
    if bits < 8 and data.size and (largest := int(data.view(np.uint8).max())) >> bits:
        raise origin.error(
            f"holds the byte {largest:#04x}, which is no {name_of(dtype)}; "
            "if its values are packed, write one to a byte"
        )
    return data.view(dtype)


@dataclass(frozen=True)
class StoredArray:
    """An array with a header. Its type is void where NumPy had no name to write."""

    origin: FileOrigin
    stored: Array

    @property
    def dtype(self) -> DType | None:
        return self.stored.dtype if kind_of(self.stored.dtype) else None

    def read(self, dtype: DType | None, shape: Shape | None) -> Array:
        array = reshaped(self.stored, shape, self.origin)
        if self.dtype is not None:
            return array if dtype is None else converted_exactly(array, dtype, self.origin)
        holds = f"holds {array.itemsize}-byte values"
        if dtype is None:
            likely = {1: "float8_e4m3fn", 2: "bfloat16"}.get(array.itemsize, "float32")
            option = self.origin.dtype_option(likely)
            raise self.origin.error(f"{holds} of no stated type; give it, such as {option}")
        if dtype.itemsize != array.itemsize:
            size = count_of(dtype.itemsize, "byte")
            raise self.origin.error(f"{holds}, but {name_of(dtype)} has {size}; give their type")
        return _viewed_as(array, dtype, self.origin)


# Each is read when it is called, so that one can be picked from among others that cannot be read.
NamedArrays = dict[str, Callable[[], StoredArray]]


@dataclass(frozen=True)
class RawBytes:
    """Values with no header, in C order."""

    origin: FileOrigin
    data: Array

    def read(self, dtype: DType | None, shape: Shape | None) -> Array:
        origin, size = self.origin, self.data.size
        if not size and shape is None:
            raise origin.error(EMPTY)
        if dtype is None:
            option = origin.dtype_option("float32")
            raise origin.error(f"is raw binary, which states no type; give it, such as {option}")
        holds = f"holds {count_of(size, 'byte')}"
        count, rest = divmod(size, dtype.itemsize)
        if shape is not None and size != (needed := math.prod(shape) * dtype.itemsize):
            raise origin.error(
                f"{holds} ({count:,} {name_of(dtype)}{' and a part' if rest else ''}), but "
                f"{origin.shape_option(shape)} needs {needed:,} ({math.prod(shape):,} values)"
            )
        if rest:
            raise origin.error(
                f"{holds}, which is no multiple of the {dtype.itemsize} of a {name_of(dtype)}; "
                "it is cut short, or of another type"
            )
        return reshaped(_viewed_as(self.data, dtype, origin), shape, origin)


@contextmanager
def _reading(suffix: str, origin: FileOrigin) -> Iterator[None]:
    """A damaged file raises any of a dozen types, from zipfile, zlib, tokenize and others."""
    try:
        # NumPy warns of headers that Python 2 wrote, and Python of odd ones.
        with warnings.catch_warnings(action="ignore"):
            yield
    except (UsageError, ImportError):
        raise
    except MemoryError:
        raise origin.error("does not fit in memory; save it as .npy, which is mapped") from None
    except Exception as error:
        cause = quoted(str(error) or type(error).__name__, 200)
        raise origin.error(f"is cut short, damaged or no {suffix} file: {cause}") from None


def _mapped_path(data: Array) -> str | None:
    return data.filename if isinstance(data, np.memmap) else None


def _require_whole_npy(start: bytes, size: int, origin: FileOrigin) -> None:
    """`np.load` allocates on the header's word, and ignores data beyond it."""
    file, npy = io.BytesIO(start), np.lib.format
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise origin.error("holds pickled objects, which are never loaded; save a numeric array")
    if dtype.names:
        raise origin.error("holds records; save each field as an array of its own")
    if not kind_of(dtype) and dtype.kind != "V":
        raise origin.error(f"has the type {quoted(dtype.str)}, which holds no numbers")
    held, needed = size - file.tell(), math.prod(shape) * dtype.itemsize
    if held != needed:
        raise origin.error(
            f"holds {count_of(held, 'byte')} of data, but its header says {name_of(dtype)} of "
            f"shape {shape_text(shape)}, which needs {needed:,}; "
            + ("it may be cut short" if held < needed else "it may hold several arrays")
        )


def _load_npy(
    reopen: Callable[[], IO[bytes]], size: int, origin: FileOrigin, path: str | None = None
) -> StoredArray:
    """The array is mapped if `path` is given."""
    with _reading(".npy", origin), reopen() as file, reopen() as whole:
        start = file.read(_LONGEST_NPY_HEADER)
        found = re.search(rb"'descr': *('([<>|])(\w+)')", start.partition(b"}")[0])
        descr, order, code = found.groups() if found else (b"", b"", b"")
        start = start.replace(descr, _VOID_FOR.get(descr, descr), 1)
        _require_whole_npy(start, size, origin)
        if descr in _VOID_FOR:
            array = np.load(io.BytesIO(start + file.read()))
        else:
            array = np.load(path, mmap_mode="r") if path else np.load(whole)
    if order + code == b">V2":
        # ml_dtypes does not compute in a foreign byte order.
        array = array.view(">u2").astype(np.uint16)
    # "|V2" is NumPy's own void.
    if code in _NPY_TYPES and order + code != b"|V2":
        array = array.view(as_dtype(_NPY_TYPES[code]))
    return StoredArray(origin, array)


def read_npy(data: Array, origin: FileOrigin) -> StoredArray:
    path = _mapped_path(data)
    return _load_npy(
        lambda: open(path, "rb") if path else io.BytesIO(data.data), data.size, origin, path
    )


def read_npz(data: Array, origin: FileOrigin) -> NamedArrays:
    import zipfile

    with _reading(".npz", origin):
        archive = zipfile.ZipFile(_mapped_path(data) or io.BytesIO(data.data))
        members = [member for member in archive.infolist() if not member.is_dir()]
    if any(member.filename.endswith(".pkl") for member in members):
        raise origin.error(PICKLE)
    arrays: NamedArrays = {}
    for member in members:
        name = member.filename.removesuffix(".npy")
        if name == member.filename:
            raise origin.error(f"is an archive that holds {quoted(name)}, which is no .npy file")
        if name in arrays:
            raise origin.error(f"holds two arrays named {quoted(name)}")
        reopen = partial(archive.open, member)
        arrays[name] = partial(_load_npy, reopen, member.file_size, origin.member(name))
    return arrays


def _packed_bits(code: str) -> int:
    return 8 if code == "BOOL" else bits_used(as_dtype(_SAFETENSORS_TYPES[code]))


def _read_tensor(data: Array, code: str, shape: list[int], origin: FileOrigin) -> StoredArray:
    with _reading(".safetensors", origin):
        if (bits := _packed_bits(code)) < 8:
            # The first value is in the lowest bits.
            rows = np.unpackbits(data, bitorder="little").reshape(-1, bits)
            data = np.packbits(rows, axis=1, bitorder="little")
        return StoredArray(origin, data.view(as_dtype(_SAFETENSORS_TYPES[code])).reshape(shape))


def _tensors(data: Array) -> Iterator[tuple[str, Array, str, list[int]]]:
    """The name, bytes, type and shape of each. The library's own arrays cannot be float8."""
    import safetensors

    if (path := _mapped_path(data)) is None:
        for name, entry in safetensors.deserialize(data.tobytes()):
            yield name, np.frombuffer(entry["data"], np.uint8), entry["dtype"], entry["shape"]
        return
    with safetensors.safe_open(path, "numpy") as file:
        # It has checked that the tensors fill the file to its end, with no gap.
        end = data.size
        for name in reversed(file.offset_keys()):
            tensor = file.get_slice(name)
            code, shape = tensor.get_dtype(), tensor.get_shape()
            start = end - math.prod(shape) * _packed_bits(code) // 8
            yield name, data[start:end], code, shape
            end = start


def read_safetensors(data: Array, origin: FileOrigin) -> NamedArrays:
    with _reading(".safetensors", origin):
        return {
            name: partial(_read_tensor, content, code, shape, origin.member(name))
            for name, content, code, shape in sorted(_tensors(data), key=lambda tensor: tensor[0])
        }
