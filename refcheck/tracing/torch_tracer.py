"""See each operation of a PyTorch reference, those of a backward pass too."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from refcheck.arrays import reading
from refcheck.tracing import arrays
from refcheck.tracing.operations import (
    KINDS,
    STEPS,
    History,
    Kind,
    Observer,
    Operand,
    Operation,
    Provenance,
)
from refcheck.tracing.torch_decompositions import decomposition_of

_LEAVING = {"numpy", "tolist", "item", "data_ptr", "__array__", "__dlpack__", "__float__"}
_ELEMENTWISE = (Kind.ADD, Kind.MULTIPLY, Kind.DIVIDE, Kind.MODULO, Kind.FUNCTION, *STEPS)
_WITH_CONSTANTS = {"clamp", "clamp_min", "clamp_max", "masked_fill", "full", "scalar_tensor"}


class _Schema(NamedTuple):
    """What is slow to ask of an operator."""

    name: str
    parameters: list[str]
    positional: list[str]
    written: list[str]
    # Whether it only makes a view, or random numbers.
    is_passed: bool


@functools.cache
def _schema_of(op: Any) -> _Schema:
    name = str(op.overloadpacket.__name__).strip("_").removeprefix("unsafe_index_")
    parameters = op._schema.arguments
    is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name
    return _Schema(
        "index_put" if name.startswith("index_put") else name,
        [p.name for p in parameters],
        [p.name for p in parameters if not p.kwarg_only],
        [p.name for p in parameters if p.alias_info and p.alias_info.is_write],
        op.is_view or is_random or torch.Tag.inplace_view in op.tags,
    )


def _name_of(name: str, given: dict[str, Any]) -> str:
    if name in ("max", "min", "median", "nanmedian") and "dim" in given:
        return f"{name}.dim"
    if name == "div" and given.get("rounding_mode"):
        return "floor_divide"
    if given.get("accumulate") or given.get("reduce"):
        return f"{name}.{given.get('reduce') or 'accumulate'}"
    return name


def _flat(values: Iterable[Any]) -> list[Any]:
    """With the lists among them opened. PyTorch's pytree takes longer than a small operation."""
    flat = []
    for value in values:
        flat += _flat(value) if isinstance(value, list | tuple) else [value]
    return flat


def _refilled(value: Any, supply: Iterator[Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_refilled(each, supply) for each in value]
    return next(supply)


class _Escapes(TorchFunctionMode):
    """Notices data that leave PyTorch."""

    def __init__(self, observer: Observer, history: Callable[[Any], History]) -> None:
        self._observer, self._history = observer, history

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _LEAVING and arrays.is_floating(args[0]):
            self._observer.escaped |= bool(self._history(args[0]).origin)
        return func(*args, **(kwargs or {}))


class TorchTracer(TorchDispatchMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer
        self._decomposing: list[Any] = []
        # By storage, which views share. An entry outlives its storage, so each result sets its own.
        self._histories: dict[int, History] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # That would import the compiler, which takes seconds.
        return False

    @contextlib.contextmanager
    def _on_stack(self) -> Iterator[None]:
        # The stack is this thread's. `with self` would also set flags of the whole process.
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._dispatch(op, args, kwargs or {})

    def _dispatch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        schema = _schema_of(op)
        given = dict(zip(schema.parameters, args, strict=False)) | kwargs
        name = _name_of(schema.name, given)
        if name == "lift_fresh":
            self._histories[args[0].untyped_storage()._cdata] = History(origin=Provenance.INDICES)
        if schema.is_passed:
            # Some, such as `to` and `reshape`, may copy.
            with self._on_stack():
                result = op.decompose(*args, **kwargs)
            return op(*args, **kwargs) if result is NotImplemented else result
        if (target := kwargs.pop("out", None)) is not None:
            with self._on_stack():
                result = op.overloadpacket(*args, **kwargs)
                return target.resize_as_(result).copy_(result)
        kind = KINDS.get(name)
        if kind is None or given.get("alpha", 1) != 1 or given.get("decimals"):
            result = self._decomposed(op, args, kwargs)
            if result is not NotImplemented:
                return result
            kind = kind or (Kind.FUNCTION if torch.Tag.pointwise in op.tags else Kind.OPAQUE)
        return self._applied(op, name, kind, given, [w for w in schema.written if w in given])

    def _decomposed(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op in self._decomposing:
            return NotImplemented
        self._decomposing.append(op)
        try:
            with self._on_stack():
                return decomposition_of(op)(*args, **kwargs)
        except Exception:
            # Some cover only the cases that the compiler meets.
            return NotImplemented
        finally:
            self._decomposing.pop()

    def _applied(
        self, op: Any, name: str, kind: Kind, given: dict[str, Any], written: list[str]
    ) -> Any:
        leaves = _flat(given.values())
        has_scalars = kind in _ELEMENTWISE or name in _WITH_CONSTANTS
        others = {id(given[key]) for key in given if key in ("alpha", "decimals")}

        def is_operand(leaf: Any) -> bool:
            if isinstance(leaf, torch.Tensor):
                takes_integers = has_scalars or kind is Kind.RANKING
                return (takes_integers or arrays.is_floating(leaf)) and id(leaf) not in others
            return has_scalars and type(leaf) in (int, float)

        places = [at for at, leaf in enumerate(leaves) if is_operand(leaf)]
        operands = [Operand(leaves[at], self._history(leaves[at])) for at in places]
        is_direct = kind in (Kind.MOVE, Kind.EXTREME) or not written

        def with_operands(*values: Any) -> Any:
            changed = list(leaves)
            for at, value in zip(places, values, strict=True):
                changed[at] = value
            supply = iter(changed)
            arguments = {key: _refilled(value, supply) for key, value in given.items()}
            if is_direct:
                return _call(op, arguments)
            copies = list(map(torch.clone, _flat(arguments[key] for key in written)))
            supply = iter(copies)
            _call(op, arguments | {key: _refilled(given[key], supply) for key in written})
            return copies[0] if len(copies) == 1 else tuple(copies)

        operation = Operation(kind, with_operands, operands, name)
        if kind is Kind.RANKING:
            operation.axis = given.get("dim", None if name.startswith("arg") else -1)
            operation.is_stable = bool(given.get("stable"))
            del operands[1:], places[1:]
        elif not operands and kind is not Kind.RAMP:
            operation.kind = Kind.MOVE if is_direct else Kind.STEP
        result, history = self._observer.apply(operation), operation.history
        targets = _flat(given[key] for key in written)
        if not is_direct:
            for target, value in zip(targets, _flat([result]), strict=True):
                (target if target.shape == value.shape else target.resize_as_(value)).copy_(value)
            result = (
                (targets[0] if len(targets) == 1 else tuple(targets))
                if op._schema.returns
                else None
            )
        for target in targets:
            history.join(self._history(target), target.numel())
        for tensor in _flat([result, targets]):
            if isinstance(tensor, torch.Tensor):
                self._histories[tensor.untyped_storage()._cdata] = history
        return result

    def _history(self, value: Any) -> History:
        if isinstance(value, torch.Tensor):
            return self._histories.get(value.untyped_storage()._cdata) or History()
        return History()


def turn(results: Iterable[Any]) -> None:
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, TorchTracer):
            mode._observer.turn([Operand(result, mode._history(result)) for result in results])


def run(observer: Observer, reference: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    tracer = TorchTracer(observer)
    for given in filter(arrays.is_tensor, reading.leaves(arguments).values()):
        if given.layout is torch.strided and given.nbytes == given.untyped_storage().nbytes():
            tracer._histories[given.untyped_storage()._cdata] = observer.history_of(given)
    # On a GPU autograd has a thread of its own, which lacks this one's NumPy error state.
    on_this_thread = torch.autograd.set_multithreading_enabled(False)
    with on_this_thread, _Escapes(observer, tracer._history), tracer._on_stack():
        result = reference(*arguments)
    observer.returned = list(map(tracer._history, reading.leaves(result).values()))
    return result


def _call(op: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    positional = _schema_of(op).positional
    count = next((n for n, key in enumerate(positional) if key not in arguments), len(positional))
    rest = {key: value for key, value in arguments.items() if key not in positional[:count]}
    return op(*(arguments[key] for key in positional[:count]), **rest)
