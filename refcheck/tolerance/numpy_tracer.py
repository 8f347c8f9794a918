"""See each operation of a reference on NumPy or CuPy arrays."""

import functools
import operator
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from refcheck.arrays.reading import map_leaves
from refcheck.tolerance import arrays
from refcheck.tolerance.noise import History, Noise, Operand, Operation, Origin
from refcheck.tolerance.operations import KINDS, Kind
from refcheck.tolerance.rules import apply

# Past this many operations on small arrays, the reference is a loop that tracing would slow by
# orders of magnitude.
_MOST_SMALL_OPERATIONS = 10_000
_IN_PLACE = {"copyto", "fill", "fill_diagonal", "place", "put", "put_along_axis", "putmask"}
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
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
            tracer.noise.escaped = True
        return self.array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._escaping(), dtype, copy=copy)

    def __getitem__(self, key: Any) -> Any:
        return _traced(self.array[_bare(key)], self.history)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.array[_bare(key)] = _bare(value)
        if type(value) is Traced:
            self.history.join(value.history)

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
        if (
            type(leaf) is Traced
            or isinstance(leaf, np.integer | np.bool_)
            or arrays.is_tensor(leaf)
        ):
            return leaf
        has_fields = isinstance(leaf, np.ndarray | np.void) and leaf.dtype.names
        return Traced(leaf, history) if has_fields or arrays.is_array(leaf) else leaf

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
    if (
        name in ("var", "std")
        and len(inputs) < 3
        and options.keys() <= {"axis", "ddof", "keepdims"}
    ):
        variance = _variance(*inputs, **options)
        return variance if name == "var" else np.sqrt(variance)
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
        tracer.noise.escaped |= type(written) is not Traced
        return _traced(result, History(1))
    return tracer.call(name, function, inputs, options, default)


def _stored(target: Any, result: Any) -> Traced:
    _bare(target)[...] = _bare(result)
    history = result.history if type(result) is Traced else History()
    if type(target) is not Traced:
        return Traced(target, history)
    target.history.join(history)
    return target


def _variance(x: Any, axis: Any = None, ddof: int = 0, keepdims: bool = False) -> Any:
    centred = abs(x - np.mean(x, axis, keepdims=True))
    total = (centred * centred).sum(axis, keepdims=keepdims)
    return total / (x.size // max(total.size, 1) - ddof)


class NumPyTracer:
    def __init__(self, noise: Noise) -> None:
        self.noise, self._small_operations = noise, 0

    def run(self, reference: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        given = map_leaves(lambda _, leaf: _traced(leaf, History()), arguments)
        token = _tracer.set(self)
        try:
            return _bare(_Rebinder(reference)(reference)(*given))
        finally:
            _tracer.reset(token)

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
            history = leaf.history if type(leaf) is Traced else History(origin=Origin.INDICES)
            value = _bare(leaf)
            is_scalar = has_scalars and isinstance(value, int | float)
            if (
                is_scalar
                or arrays.is_floating(value)
                or (takes_integers and arrays.is_array(value))
            ):
                # A NumPy scalar is a float too, but one that was computed.
                value = np.asarray(value) if isinstance(value, np.floating) else value
                operands.append(Operand(value, history))
                return slot
            return value

        template = map_leaves(set_aside, (tuple(inputs), options))

        def with_operands(*values: Any) -> Any:
            supply = iter(values)
            args, kwargs = map_leaves(lambda _, v: next(supply) if v is slot else v, template)
            return function(*args, **kwargs)

        sizes = [arrays.size(value) for value, _ in operands if arrays.is_array(value)]
        self._small_operations += max(sizes, default=0) < arrays.SAMPLE
        if self._small_operations > _MOST_SMALL_OPERATIONS:
            raise RuntimeError("it loops over too many small arrays")
        op = Operation(kind, with_operands, operands)
        if kind is Kind.RANKING:
            axis = inputs[1] if len(inputs) > 1 else -1 if name == "argsort" else None
            op.axis = options.get("axis", axis)
            op.is_stable = options.get("kind") in ("stable", "mergesort") or "stable" in options
        elif not operands and kind not in (Kind.RAMP, Kind.CAST):
            op.kind = Kind.MOVE
        result, history = apply(self.noise, op), op.history
        base = getattr(result, "base", None)
        for value, earlier in operands:
            if result is value or (base is not None and base is _owner(value)):
                history = earlier
        return _traced(result, history)


def _owner(array: Any) -> Any:
    return array if getattr(array, "base", None) is None else array.base


class _Rebinder:
    """Makes copies of the reference's functions in which the name `np` leads to the tracer.

    NumPy's protocols miss what has no traced argument, as `np.arange` has, and `np.asarray`.
    Nothing that the rest of the process can see is changed.
    """

    def __init__(self, reference: object) -> None:
        own = str(getattr(reference, "__module__", "")).partition(".")[0]
        self._packages = {own, "refcheck", "refcheck_kernels"} - {"torch", "jax", "scipy"}
        self._made: dict[int, tuple[object, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._made:
            # A function that refers to itself finds the original.
            self._made[id(value)] = value, value
            self._made[id(value)] = value, self._rebound(value)
        return self._made[id(value)][1]

    def _is_users(self, module: str, file: str | None) -> bool:
        is_installed = file is None or file.startswith((*_INSTALLED, "<frozen"))
        return not is_installed or module.partition(".")[0] in self._packages

    def _rebound(self, value: Any) -> Any:
        is_module = isinstance(value, ModuleType)
        module = str(getattr(value, "__name__" if is_module else "__module__", ""))
        is_numpy = module.partition(".")[0] in ("numpy", "cupy") or isinstance(value, np.ufunc)
        if is_numpy and {"random", "ma", "testing", "cuda"} & set(module.split(".")):
            return value
        if is_module:
            is_seen = is_numpy or self._is_users(module, getattr(value, "__file__", None))
            return _Module(value, self) if is_seen else value
        if isinstance(value, type) or not callable(value):
            return value
        if is_numpy or type(value).__module__.startswith("cupy"):
            return _Routine(value) if hasattr(value, "__name__") else value
        if isinstance(value, functools.partial):
            keywords = {name: self(given) for name, given in value.keywords.items()}
            return functools.partial(self(value.func), *map(self, value.args), **keywords)
        if isinstance(value, MethodType):
            return MethodType(self(value.__func__), value.__self__)
        if hasattr(value, "cache_info"):
            return self(value.__wrapped__)
        if not isinstance(value, FunctionType):
            call = type(value).__call__
            is_seen = isinstance(call, FunctionType) and self(call) is not call
            return _Instance(value, self(call)) if is_seen else value
        return self._copied(value) if self._is_users(module, value.__code__.co_filename) else value

    def _copied(self, function: FunctionType) -> FunctionType:
        def rebound(cell: CellType) -> CellType:
            try:
                inside = cell.cell_contents
            except ValueError:
                return cell
            return cell if self(inside) is inside else CellType(self(inside))

        copy = FunctionType(
            function.__code__,
            _Globals(function.__globals__, self),
            function.__name__,
            tuple(map(self, function.__defaults__ or ())),
            tuple(map(rebound, function.__closure__ or ())),
        )
        copy.__kwdefaults__ = {k: self(v) for k, v in (function.__kwdefaults__ or {}).items()}
        copy.__dict__.update(function.__dict__)
        return copy


class _Globals(dict[str, Any]):
    def __init__(self, original: dict[str, Any], rebind: _Rebinder) -> None:
        super().__init__({name: v for name, v in original.items() if name.startswith("__")})
        self._original, self._rebind = original, rebind

    def __missing__(self, name: str) -> Any:
        return self._rebind(self._original[name])


class _Module:
    def __init__(self, module: ModuleType, rebind: _Rebinder) -> None:
        self._module, self._rebind = module, rebind

    def __getattr__(self, name: str) -> Any:
        return self._rebind(getattr(self._module, name))


class _Instance:
    def __init__(self, instance: object, call: Callable[..., Any]) -> None:
        self._instance, self._call = instance, call

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self._call(self._instance, *inputs, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._instance, name)


class _Routine:
    """A function or ufunc of NumPy or CuPy."""

    def __init__(self, function: Any, name: str = "") -> None:
        self._function = function
        self._name = name or function.__name__.removeprefix("cupy_")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        is_ufunc = type(self._function).__name__ == "ufunc" or self._name.endswith(".outer")
        default = Kind.FUNCTION if is_ufunc else Kind.OPAQUE
        return _call(self._name, self._function, inputs, options, default)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._function, name)
        return _Routine(found, f"{self._name}.{name}") if callable(found) else found
