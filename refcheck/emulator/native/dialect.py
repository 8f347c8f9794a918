"""The words of the subset: records in raw memory, and functions that exist only natively.

A value is a 64-bit integer (`int`, `bool`, or the address of a `Struct` or an `Array`) or a
double. Integers wrap, `//` and `%` truncate, `>>` shifts zeros in, and `and` and `or` give
0 or 1. A null address is false. Upper-case names of the module are compile-time constants.
"""

import ctypes
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar, get_args, get_origin

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
WORD = 8
CACHE_LINE = 64


u32 = Annotated[int, "u32"]
"""A field or an element of 32 bits. It reads as an `int` with zeros above."""


def embedded_length(declared: Any) -> int | None:
    """`Annotated[Array[T], n]` is `n` elements inside a record, not a pointer to them."""
    is_embedded = get_origin(declared) is Annotated and declared is not u32
    return get_args(declared)[1] if is_embedded else None


def bytes_of(declared: Any) -> int:
    if isinstance(declared, str) or (length := embedded_length(declared)) is None:
        return 4 if declared is u32 else WORD
    (item,) = get_args(get_args(declared)[0])
    return length * bytes_of(item)


class Struct:
    """A record, after the fields of its base. Python uses the same memory through `at`."""

    OFFSETS: ClassVar[dict[str, int]] = {}
    BYTES: ClassVar[int] = 0
    address: int

    def __init_subclass__(cls) -> None:
        cls.OFFSETS = dict(cls.OFFSETS)
        for name, declared in inspect.get_annotations(cls).items():
            cls.OFFSETS[name] = cls.BYTES
            setattr(cls, name, _field(cls, name, cls.BYTES))
            cls.BYTES += bytes_of(declared)

    def __bool__(self) -> bool:
        return self.address != 0

    @classmethod
    def at(cls, address: int) -> Self:
        record = cls()
        record.address = address
        return record

    @classmethod
    def new(cls) -> Self:
        """A zeroed record that lives as long as the returned object."""
        memory = ctypes.create_string_buffer(cls.BYTES + CACHE_LINE)
        record = cls.at(ctypes.addressof(memory) + -ctypes.addressof(memory) % CACHE_LINE)
        vars(record)["_memory"] = memory
        return record

    @classmethod
    @functools.cache
    def type_of(cls, field: str) -> Any:
        owner = next(base for base in cls.__mro__ if field in inspect.get_annotations(base))
        declared = inspect.get_annotations(owner)[field]
        return eval(declared, vars(inspect.getmodule(owner))) if type(declared) is str else declared


def _field(owner: type[Struct], name: str, offset: int) -> property:
    def word_in(record: Struct) -> ctypes.c_uint32 | ctypes.c_int64:
        kind = ctypes.c_uint32 if owner.type_of(name) is u32 else ctypes.c_int64
        return kind.from_address(record.address + offset)

    def get(record: Struct) -> Any:
        declared, word = owner.type_of(name), word_in(record).value
        if declared in (int, bool, u32):
            return word
        if embedded_length(declared) is not None:
            return Array.at(record.address + offset)
        return (get_origin(declared) or declared).at(word)

    def put(record: Struct, value: Any) -> None:
        word_in(record).value = getattr(value, "address", value)

    return property(get, put)


class Array(Generic[T]):
    """Integers, or records laid end to end. Only native code can index it."""

    address: int

    @classmethod
    def at(cls, address: int) -> "Array[T]":
        array = cls()
        array.address = address
        return array

    def __getitem__(self, index: int) -> T:
        raise TypeError("Only native code can index an Array.")

    def __setitem__(self, index: int, value: T) -> None:
        raise TypeError("Only native code can index an Array.")


def set_bits(mask: int) -> list[int]:
    """For a `for` loop, from the lowest up."""
    return [bit for bit in range(mask.bit_length()) if mask >> bit & 1]


def inline(function: F) -> F:
    vars(function)["attributes"] = "alwaysinline"
    return function


def rare(function: F) -> F:
    """Keeps a seldom-run function out of its callers."""
    vars(function)["attributes"] = "cold noinline"
    return function


def external(symbol: str, returns: type | None = int) -> Callable[..., Any]:
    """A C function, or an LLVM intrinsic, whose parameters are 64-bit integers and doubles."""
    return _native_only(symbol=symbol, returns=returns)


def instructions(template: str, returns: type | None = int) -> Callable[..., Any]:
    """LLVM instructions over the arguments `{0}`, `{1}`... that leave their result in `{r}`."""
    return _native_only(template=template, returns=returns)


def _native_only(**facts: Any) -> Callable[..., Any]:
    def function(*arguments: Any) -> Any:
        raise TypeError("Only native code can call this function.")

    vars(function).update(facts)
    return function


def _load(bits: int) -> Callable[..., int]:
    return instructions(
        f"{{r}}.p = inttoptr i64 {{0}} to ptr\n{{r}}.v = load i{bits}, ptr {{r}}.p, align 1\n"
        + (f"{{r}} = zext i{bits} {{r}}.v to i64" if bits < 64 else "{r} = add i64 {r}.v, 0")
    )


def _store(bits: int) -> Callable[..., None]:
    return instructions(
        "{r}.p = inttoptr i64 {0} to ptr\n"
        + (f"{{r}}.v = trunc i64 {{1}} to i{bits}" if bits < 64 else "{r}.v = add i64 {1}, 0")
        + f"\nstore i{bits} {{r}}.v, ptr {{r}}.p, align 1",
        None,
    )


load8, load16, load32, load64 = _load(8), _load(16), _load(32), _load(64)
store8, store16, store32, store64 = _store(8), _store(16), _store(32), _store(64)
shift_signed = instructions("{r} = ashr i64 {0}, {1}")
bit_count = instructions("{r} = call i64 @llvm.ctpop.i64(i64 {0})")
below = instructions("{r}.c = icmp ult i64 {0}, {1}\n{r} = zext i1 {r}.c to i64")
"""Whether `0 <= first < second`, in one comparison."""
trailing_zeros = instructions("{r} = call i64 @llvm.cttz.i64(i64 {0}, i1 0)")
leading_zeros = instructions("{r} = call i64 @llvm.ctlz.i64(i64 {0}, i1 0)")
bits_of = instructions("{r} = bitcast double {0} to i64")
from_bits = instructions("{r} = bitcast i64 {0} to double", float)
call_with_two = instructions(
    "{r}.p = inttoptr i64 {0} to ptr\n{r} = call i64 {r}.p(i64 {1}, i64 {2})"
)
fill = instructions(
    "{r}.p = inttoptr i64 {0} to ptr\n{r}.v = trunc i64 {1} to i8\n"
    "call void @llvm.memset.p0.i64(ptr {r}.p, i8 {r}.v, i64 {2}, i1 0)",
    None,
)
copy = instructions(
    "{r}.p = inttoptr i64 {0} to ptr\n{r}.q = inttoptr i64 {1} to ptr\n"
    "call void @llvm.memmove.p0.p0.i64(ptr {r}.p, ptr {r}.q, i64 {2}, i1 0)",
    None,
)
calloc, free = external("calloc"), external("free", None)
reallocate, compare_bytes = external("realloc"), external("memcmp")
