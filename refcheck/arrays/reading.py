"""Turn whatever the user gave into views: arrays, numbers, and containers of them."""

from collections.abc import Callable, Hashable, Mapping
from numbers import Number
from typing import Any

import numpy as np

from refcheck.arrays.dlpack import view_of_dlpack
from refcheck.arrays.libraries import (
    CuPyArrays,
    DeviceArrays,
    JaxArrays,
    Library,
    NumPyArrays,
    TorchTensors,
    is_random_key,
    view_of_interface,
)
from refcheck.arrays.transfer import to_numpy
from refcheck.arrays.view import View
from refcheck.dtypes import FLOAT4_PAIR, DType, as_dtype, is_extended, kind_of, name_of, widened
from refcheck.errors import UsageError

NUMPY, TORCH, NUMBA = NumPyArrays(), TorchTensors(), DeviceArrays()
CUPY, JAX = CuPyArrays(), JaxArrays()
LIBRARIES: tuple[Library, ...] = (NUMPY, TORCH, NUMBA, CUPY, JAX)


def library_of(value: object) -> Library | None:
    for library in LIBRARIES:
        if library.owns(value):
            return library
    return None


def is_number(value: object) -> bool:
    return isinstance(value, Number | np.generic) and not isinstance(value, str | bytes)


def is_plain(value: object) -> bool:
    """Whether this is a number, or nested lists and tuples of nothing but numbers."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return is_number(value)


def looks_like_array(value: object) -> bool:
    if isinstance(value, (np.generic, type)) or is_random_key(value):
        return False
    others = ("__array_interface__", "__cuda_array_interface__", "__dlpack__")
    return hasattr(value, "__array__") or any(hasattr(value, protocol) for protocol in others)


def _from_numbers(value: Any, name: str) -> View:
    try:
        array = np.asarray(value)
    except ValueError:
        raise UsageError(f"{name} has rows of different lengths, so it is no array") from None
    if array.dtype.kind in "fc" and np.any(np.abs(array) >= np.float64(2**53)):
        # NumPy turns a list that mixes large integers with others into floats, and rounds them.
        given = np.asarray(value, dtype=object).flat
        if any(type(x) is int and x != y.item() for x, y in zip(given, array.flat, strict=True)):
            raise UsageError(f"{name} mixes numbers that no one type holds exactly; give an array")
    if array.dtype.hasobject:
        raise UsageError(f"{name} holds numbers that no array type holds exactly; give an array")
    return View.of(array)


def resolved(array: Any) -> Any:
    """The same array, or a copy of a tensor whose conjugate or negative bit is set."""
    if not TORCH.owns(array):
        return array
    # Autograd has a tensor of zeros with no memory.
    return array.clone() if array._is_zerotensor() else array.resolve_conj().resolve_neg()


def _any_view(value: Any, name: str) -> View:
    if library := library_of(value):
        return library.view(resolved(value), name)
    if is_plain(value) or isinstance(value, range):
        return _from_numbers(value, name)
    if hasattr(value, "__cuda_array_interface__"):
        return view_of_interface(value, name)
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return NUMPY.view(np.asanyarray(value), name)
    if hasattr(value, "__dlpack__"):
        return view_of_dlpack(value, name)
    raise UsageError(f"{name} is {type(value).__name__}, not an array or a number")


def _unpacked(pairs: View) -> View:
    """A copy on the host with one float4 value to a byte, so its last axis is twice as long."""
    packed = np.atleast_1d(to_numpy(pairs.as_type(np.dtype(np.uint8))))
    values = np.stack([packed & 0xF, packed >> 4], axis=-1).view(as_dtype("float4_e2m1fn"))
    return View.of(values.reshape(*packed.shape[:-1], 2 * packed.shape[-1]))


def require_comparable(dtype: DType, name: str) -> None:
    """Raises unless memory of this type can be compared as it is."""
    if dtype == FLOAT4_PAIR:
        raise UsageError(
            f"{name} is {name_of(dtype)}, with two values in an element; make it uint8 and "
            "view it in the kernel, or let the kernel return it"
        )
    if kind_of(dtype) is None:
        raise UsageError(f"{name} has the type {name_of(dtype)}, which holds no numbers")
    if is_extended(dtype):
        raise UsageError(f"{name} is {dtype}; the widest type compared is 64 bits a part")


def values_of(value: Any, name: str, *, expected: bool = False) -> View:
    """A view of numbers that the comparison can read."""
    view = _any_view(value, name)
    if view.dtype == FLOAT4_PAIR:
        return _unpacked(view)
    if expected and is_extended(view.dtype):
        return View.of(view.numpy().astype(widened(view.dtype)))
    require_comparable(view.dtype, name)
    return view


def memory_of(array: Any, dtype: Any = None) -> Any:
    """The memory from an array's lowest element to its highest, gaps included, as a vector.

    It is a view, in the array's library and on its device, with elements of `dtype` if one is
    given. The gaps remain guarded, so a kernel may step only on what the strides reach.
    """
    library = library_of(array)
    if library is None:
        raise UsageError(f"memory_of takes an array, not {type(array).__name__}")
    view = library.view(array, "array")
    element = view.dtype if dtype is None else as_dtype(dtype)
    span = view.span()
    count, rest = divmod(span.size, element.itemsize)
    if rest:
        raise UsageError(f"the array's {span.size} bytes do not divide into {name_of(element)}")
    vector = View(span.address, (count,), (element.itemsize,), element, span.device, span.owner)
    return library.wrap(vector, span)


Path = tuple[Hashable, ...]


def label(root: str, path: Path) -> str:
    """The Python expression for a leaf, such as `result[0]['mean']`."""
    return root + "".join(f"[{key!r}]" for key in path) if path else root


def leaves(tree: Any, path: Path = ()) -> dict[Path, Any]:
    """Each output by its path. A list of plain numbers is one; a None among others is none."""
    if isinstance(tree, Mapping):
        children = list(tree.items())
    elif isinstance(tree, tuple) or (isinstance(tree, list) and not is_plain(tree)):
        children = list(enumerate(tree))
    else:
        return {} if tree is None else {path: tree}
    return {at: leaf for key, child in children for at, leaf in leaves(child, (*path, key)).items()}


def map_leaves(function: Callable[[Path, Any], Any], tree: Any, path: Path = ()) -> Any:
    """The same containers around `function` of each thing in them."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, child, (*path, key)) for key, child in tree.items()}
    if type(tree) in (tuple, list) or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        children = [map_leaves(function, child, (*path, i)) for i, child in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(children)
    return function(path, tree)
