"""See each operation of a reference on NumPy or CuPy arrays."""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from refcheck.arrays.reading import leaves, map_leaves
from refcheck.tracing import arrays
from refcheck.tracing.operations import (
    KINDS,
    MOST_SMALL_OPERATIONS,
    History,
    Kind,
    Observer,
    Operand,
    Operation,
    Provenance,
)
from refcheck.tracing.rebinding import Namespace, Rebinder

_IN_PLACE = {"copyto", "fill", "fill_diagonal", "place", "put", "put_along_axis", "putmask"}
_tracer: ContextVar["NumPyTracer | None"] = ContextVar("tracer", default=None)


class Traced(NDArrayOperatorsMixin):
    """An array whose operations go through the tracer. It passes for one in `isinstance`."""

    __slots__ = ("array", "history")

    def __init__(self, array: Any, history: History) -> None:
        self.array, self.history = array, history

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.array)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        default = Kind.FUNCTION if method in ("__call__", "outer") else Kind.OPAQUE
        return _call(name, getattr(ufunc, method), inputs, options, default)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        return _call(function.__name__, function, inputs, options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("ctypes", "data", "flat"):
            return getattr(self._escaping(), name)
        if not callable(found := getattr(self.array, name)):
            return Traced(found, self.history) if arrays.is_array(found) else found

        def method(array: Any, *inputs: Any, **options: Any) -> Any:
            return getattr(array, name)(*inputs, **options)

        if name in ("item", "tolist", "tobytes", "get"):
            return getattr(self._escaping(), name)
        if name in ("sort", "partition", "resize"):
            return lambda *inputs, **options: found(*_bare(inputs), **options)
        return lambda *inputs, **options: _call(name, method, (self, *inputs), options)

    def _escaping(self) -> Any:
        if (tracer := _tracer.get()) and self.history.origin and arrays.is_floating(self.array):
            tracer.observer.escaped = True
        return self.array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._escaping(), dtype, copy=copy)

    def __getitem__(self, key: Any) -> Any:
        return _traced(self.array[_bare(key)], self.history)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.array[_bare(key)] = _bare(value)
        if type(value) is Traced:
            self.history.join(value.history, arrays.size(value.array))

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __len__(self) -> int:
        return len(self.array)

    def __bool__(self) -> bool:
        return bool(self.array)

    def __index__(self) -> int:
        return operator.index(self.array)

    def __int__(self) -> int:
        return int(self.array)

    def __float__(self) -> float:
        return float(self._escaping())

    def __complex__(self) -> complex:
        return complex(self._escaping())

    def __format__(self, spec: str) -> str:
        return format(self.array, spec)


def _bare(tree: Any) -> Any:
    return map_leaves(lambda _, leaf: leaf.array if type(leaf) is Traced else leaf, tree)


def _traced(tree: Any, history: History) -> Any:
    def wrap(_: object, leaf: Any) -> Any:
        # Integer scalars stay as they are, for use as sizes and keys.
        is_count, is_traced = isinstance(leaf, np.integer | np.bool_), type(leaf) is Traced
        has_fields = isinstance(leaf, np.ndarray | np.void) and leaf.dtype.names
        is_array = has_fields or (arrays.is_array(leaf) and not arrays.is_tensor(leaf))
        return Traced(leaf, history) if is_array and not (is_count or is_traced) else leaf

    return map_leaves(wrap, tree)


def _call(
    name: str,
    function: Callable[..., Any],
    inputs: Sequence[Any],
    options: dict[str, Any],
    default: Kind = Kind.OPAQUE,
) -> Any:
    if (tracer := _tracer.get()) is None:
        return function(*_bare(tuple(inputs)), **_bare(options))
    is_simple = len(inputs) < 3 and options.keys() <= {"axis", "ddof", "keepdims"}
    if name in ("var", "std") and is_simple:
        variance = _variance(*inputs, **options)
        return variance if name == "var" else np.sqrt(variance)
    decimals = options.get("decimals", inputs[1] if len(inputs) == 2 else 0)
    if name in ("round", "around") and arrays.is_floating(_bare(inputs[0])) and decimals:
        return np.rint(inputs[0] * 10.0**decimals) / 10.0**decimals
    target = options.get("out")
    target = target[0] if isinstance(target, tuple) and len(target) == 1 else target
    if target is not None and "where" not in options and not isinstance(target, tuple):
        options = {key: value for key, value in options.items() if key != "out"}
        result = tracer.call(name, function, inputs, options, default)
        # A scalar cannot change, so `total += x` makes a new one.
        return result if isinstance(_bare(target), np.generic) else _stored(target, result)
    if name.endswith(".at"):

        def on_a_copy(array: Any, *rest: Any) -> Any:
            function(array := array.copy(), *rest)
            return array

        _stored(inputs[0], tracer.call(name, on_a_copy, inputs, options, default))
        return None
    if target is not None or name in _IN_PLACE:
        result = function(*_bare(tuple(inputs)), **_bare(options))
        written = inputs[0] if target is None else target
        _stored(written, tracer.call("multiply", np.multiply, (written, 1), {}, default))
        tracer.observer.escaped |= type(written) is not Traced
        return _traced(result, History(1))
    return tracer.call(name, function, inputs, options, default)


def _stored(target: Any, result: Any) -> Traced:
    _bare(target)[...] = _bare(result)
    history = result.history if type(result) is Traced else History()
    if type(target) is not Traced:
        return Traced(target, history)
    target.history.join(history, np.size(_bare(target)))
    return target


def _variance(x: Any, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Any:
    centred = abs(x - np.mean(x, axis, keepdims=True))
    total = (centred * centred).sum(axis, keepdims=keepdims)
    return total / (x.size // max(total.size, 1) - ddof)


class NumPyTracer:
    def __init__(self, observer: Observer) -> None:
        self.observer, self._small_operations = observer, 0

    def run(self, reference: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        given = map_leaves(lambda _, leaf: _traced(leaf, History()), arguments)
        token = _tracer.set(self)
        try:
            result = reference(*given)
        finally:
            _tracer.reset(token)
        found = leaves(result).values()
        self.observer.returned = [y.history if type(y) is Traced else History() for y in found]
        return _bare(result)

    def call(
        self,
        name: str,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        options: dict[str, Any],
        default: Kind,
    ) -> Any:
        kind, operands = KINDS.get(name, default), []
        kind = Kind.MOVE if name == "sort" else kind
        has_scalars = default is Kind.FUNCTION or name in ("where", "clip", "full", "full_like")
        takes_integers = has_scalars or kind in (Kind.MATMUL, Kind.CONTRACTION, Kind.RANKING)
        slot = object()

        def set_aside(_: object, leaf: Any) -> Any:
            history = leaf.history if type(leaf) is Traced else History(origin=Provenance.INDICES)
            value = _bare(leaf)
            is_array = arrays.is_array(value) if takes_integers else arrays.is_floating(value)
            if is_array or (has_scalars and isinstance(value, int | float)):
                # A NumPy scalar is a constant, unless it was computed from arrays.
                is_constant = leaf is value and isinstance(value, float)
                value = (
                    value
                    if is_constant or not isinstance(value, np.floating)
                    else np.asarray(value)
                )
                operands.append(Operand(value, history))
                return slot
            return value

        template = map_leaves(set_aside, (tuple(inputs), options))
        on_gpu = next((value for value, _ in operands if arrays.is_cupy(value)), None)
        for at, (value, earlier) in enumerate(operands):
            # CuPy takes a NumPy scalar, but not the 0-d array that stands for one here.
            if on_gpu is not None and isinstance(value, np.ndarray) and not value.shape:
                operands[at] = Operand(arrays.beside(on_gpu, value), earlier)

        def with_operands(*values: Any) -> Any:
            supply = iter(values)
            args, kwargs = map_leaves(lambda _, v: next(supply) if v is slot else v, template)
            return function(*args, **kwargs)

        sizes = [arrays.size(value) for value, _ in operands if arrays.is_array(value)]
        self._small_operations += max(sizes, default=0) < arrays.SAMPLE
        if self._small_operations > MOST_SMALL_OPERATIONS:
            raise RuntimeError("it loops over too many small arrays")
        op = Operation(kind, with_operands, operands)
        if kind is Kind.RANKING:
            rest, is_sort = (
                inputs[1 + (name == "argpartition") :],
                name[3:] in ("sort", "partition"),
            )
            axis = rest[0] if rest else -1 if is_sort else None
            op.axis = options.get("axis", axis)
            op.is_stable = options.get("kind") in ("stable", "mergesort") or "stable" in options
        elif not operands and kind not in (Kind.RAMP, Kind.CAST):
            op.kind = Kind.MOVE
        result, history = self.observer.apply(op), op.history
        base = getattr(result, "base", None)
        for value, earlier in operands:
            if result is value or (base is not None and base is _owner(value)):
                history = earlier
        return _traced(result, history)


def _owner(array: Any) -> Any:
    return array if getattr(array, "base", None) is None else array.base


def traced_name(value: Any, rebind: Rebinder) -> Any:
    """NumPy's protocols miss `np.asarray`, and what has no traced argument, as `np.arange` has."""
    if value is np.vectorize:
        return lambda *given, **named: rebind(np.vectorize(*given, **named))
    if isinstance(value, np.ufunc | np.vectorize):
        return _Routine(value)
    is_module = isinstance(value, ModuleType)
    if not is_module and (isinstance(value, type) or not callable(value)):
        return value
    path = str(getattr(value, "__name__" if is_module else "__module__", type(value).__module__))
    if not re.match(r"(numpy|cupy)\b(?!.*\b(random|ma|testing|cuda)\b)", path):
        return value
    if is_module:
        return Namespace(value, rebind)
    return _Routine(value) if hasattr(value, "__name__") else value


class _Routine:
    """A function or ufunc of NumPy or CuPy."""

    def __init__(self, function: Any, name: str = "") -> None:
        self._function = function
        self._name = name or function.__name__.removeprefix("cupy_")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        is_ufunc = type(self._function).__name__ in ("ufunc", "vectorize")
        default = Kind.FUNCTION if is_ufunc or self._name.endswith(".outer") else Kind.OPAQUE
        return _call(self._name, self._function, inputs, options, default)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._function, name)
        return _Routine(found, f"{self._name}.{name}") if callable(found) else found
