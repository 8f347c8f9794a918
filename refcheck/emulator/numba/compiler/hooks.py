"""What changes in Numba while a kernel compiles: its contexts, and notes of lines and indexes."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from numba.core import types

from refcheck.emulator.numba.arrays import SimulatedArray
from refcheck.emulator.numba.compiler import markers
from refcheck.emulator.numba.compiler.contexts import (
    contexts,
    is_private,
    populate,
    private_copy,
    users_functions,
)
from refcheck.emulator.numba.compiler.origins import Declaration, origin_of
from refcheck.emulator.numba.compiler.statements import NotingBuilder
from refcheck.emulator.numba.internals import (
    COMPUTE_CAPABILITY,
    IS_NUMBA_CUDA,
    Dispatcher,
    cgutils,
    compiling,
    cuda_target,
    dispatchers,
    is_compiling,
    is_library_file,
    nvvm_module,
    private_module,
)
from refcheck.emulator.patching import Patch, patched

_DATA_LAYOUT = "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-n16:32:64"


def _is_users(file: str, function: Any) -> bool:
    if file == "<string>":  # Numba writes some functions with `exec`, and so do users.
        return function in users_functions
    return file == getattr(compiling, "kernel_file", None) or not is_library_file(file)


def _noting_lines(lower_statement: Callable[..., Any]) -> Callable[..., Any]:
    def lower(self: Any, statement: Any) -> None:
        if not is_private(self.context):
            lower_statement(self, statement)
            return
        if not isinstance(self.builder, NotingBuilder):
            NotingBuilder.adopt(self.builder, self.blocks, self.fndesc.typemap)
            self.module.refcheck_exceptions = getattr(self.call_helper, "exceptions", {})
        is_users = functools.partial(_is_users, function=self.func_ir.func_id.func)
        with self.builder.lowering(self, statement, is_users):
            lower_statement(self, statement)

    return lower


def _widening_literals(type_expression: Callable[..., Any]) -> Callable[..., Any]:
    """A variable that is one constant or else unassigned would just be taken for that constant."""

    def type_of_expression(self: Any, statement: Any, target: Any, expression: Any) -> None:
        def widen(inferer: Any) -> None:
            kind = inferer.typevars[target.name].type
            if isinstance(kind, types.IntegerLiteral | types.BooleanLiteral):
                inferer.add_type(target.name, kind.literal_type, loc=statement.loc)

        type_expression(self, statement, target, expression)
        is_phi = is_compiling() and expression.op == "phi"
        if is_phi and not all(hasattr(value, "name") for value in expression.incoming_values):
            vars(widen)["loc"] = statement.loc
            self.constraints.append(widen)

    return type_of_expression


def _as_word(context: Any, builder: Any, kind: Any, index: Any) -> Any:
    return context.cast(builder, index, kind, types.intp if kind.signed else types.uintp)


def _checking_subscripts(basic_indexing: Callable[..., Any]) -> Callable[..., Any]:
    def index(
        context: Any, builder: Any, kind: Any, array: Any, kinds: Any, values: Any, **options: Any
    ) -> Any:
        pointer, *view = basic_indexing(context, builder, kind, array, kinds, values, **options)
        if not is_private(context):
            return (pointer, *view)
        given = [pair for pair in zip(kinds, values, strict=False) if pair[0] != types.none]
        indexes: list[Any] = []
        for part, value in given:
            if isinstance(part, types.Integer):
                indexes.append(_as_word(context, builder, part, value))
            else:
                indexes += [None] * (kind.ndim - len(given) + 1 if part is types.ellipsis else 1)
        lengths = cgutils.unpack_tuple(builder, array.shape, kind.ndim)[: len(indexes)]
        return (markers.checked_pointer(builder, pointer, array.data, indexes, lengths), *view)

    return index


def _checking_atomics(get_item_pointer: Callable[..., Any]) -> Callable[..., Any]:
    def point(context: Any, builder: Any, kind: Any, array: Any, *rest: Any, **options: Any) -> Any:
        pointer = get_item_pointer(context, builder, kind, array, *rest, **options)
        # Subscripts come here too, already wrapped and checked.
        if not is_private(context) or not options.get("wraparound"):
            return pointer
        indexes = rest[0] if rest else options["inds"]
        lengths = cgutils.unpack_tuple(builder, array.shape, kind.ndim)
        return markers.checked_pointer(builder, pointer, array.data, indexes, lengths)

    return point


def _checking_fills(set_slice: Callable[..., Any]) -> Callable[..., Any]:
    """`a[i, :] = 0` computes its own addresses, without the subscript's usual path."""

    def fill(context: Any, *rest: Any, **options: Any) -> Any:
        unchecked = cgutils.get_item_pointer2

        def point(*arguments: Any, **named: Any) -> Any:
            pointer = unchecked(*arguments, **named)
            # Only the target's address is made with this option.
            if "boundscheck" not in named:
                return pointer
            given = inspect.signature(unchecked).bind(*arguments, **named).arguments
            builder, data, indexes, shape = (given[n] for n in ("builder", "data", "inds", "shape"))
            return markers.checked_pointer(builder, pointer, data, indexes, shape)

        with patched([(cgutils, "get_item_pointer2", point)] if is_private(context) else []):
            return set_slice(context, *rest, **options)

    return fill


def _checking_flat(make_class: Callable[..., Any]) -> Callable[..., Any]:
    """`a.flat[i]` has its own path too."""

    def make(kind: Any) -> Any:
        def checked(name: str) -> Callable[..., Any]:
            def method(
                self: Any, context: Any, builder: Any, of: Any, array: Any, index: Any, *rest: Any
            ) -> Any:
                if is_private(context):
                    array = context.make_array(of)(context, builder, array._getvalue())
                    data, size = array.data, array.nitems
                    array.data = markers.checked_pointer(
                        builder, data, data, [index], [size], False
                    )
                return getattr(plain, name)(self, context, builder, of, array, index, *rest)

            return method

        plain = make_class(kind)
        return type(
            plain.__name__, (plain,), {name: checked(name) for name in ("getitem", "setitem")}
        )

    return make


def _declaring(generic_array: Callable[..., Any]) -> Callable[..., Any]:
    def declare(context: Any, builder: Any, shape: Any, dtype: Any, **options: Any) -> Any:
        # Numba checks the declaration, but its memory goes unused: keep that tiny, since LLVM
        # takes minutes to remove a large one.
        tiny = [min(length, 1) for length in shape]
        value = generic_array(context, builder, shape=tiny, dtype=dtype, **options)
        origin, element = origin_of(builder), context.get_data_type(dtype)
        natural = 1 << (context.get_abi_alignment(element) - 1).bit_length()
        declaration = Declaration(
            "shared" if options["addrspace"] == nvvm_module.ADDRSPACE_SHARED else "local",
            origin.variable,
            tuple(shape) if min(shape, default=1) > 0 else None,
            context.get_abi_sizeof(element),
            options.get("alignment") or natural,
            origin,
        )
        array = context.make_array(types.Array(dtype, len(shape), "C"))(context, builder, value)
        array.data = markers.address_of(builder, declaration, array.data.type)
        if declaration.shape:
            populate(
                context,
                array,
                array.data,
                declaration.shape,
                declaration.strides,
                declaration.itemsize,
            )
        return array._getvalue()

    return declare


def _while_compiling(owner: type, name: str, substitute: Callable[[Any], Any]) -> Patch:
    """A property that answers differently in the compiling thread alone."""
    original = getattr(owner, name).fget
    return owner, name, property(lambda self: (substitute if is_compiling() else original)(self))


def _interface_while_compiling(array: SimulatedArray) -> dict[str, Any]:
    if not is_compiling():
        raise AttributeError("__cuda_array_interface__")
    return dict(array.host_array.__array_interface__)


def hooks() -> Iterator[Patch]:
    device = SimpleNamespace(compute_capability=COMPUTE_CAPABILITY)
    real_device, real_nvvm = dispatchers.get_current_device, nvvm_module.NVVM
    nvvm = SimpleNamespace(data_layout=_DATA_LAYOUT, get_ir_version=lambda: (2, 0, 3, 1))
    yield dispatchers, "get_current_device", lambda: device if is_compiling() else real_device()
    yield nvvm_module, "NVVM", lambda: nvvm if is_compiling() else real_nvvm()
    yield _while_compiling(type(cuda_target), "typing_context", lambda _: contexts()[0])
    yield _while_compiling(type(cuda_target), "target_context", lambda _: contexts()[1])
    # By this the compiler knows that a kernel may write to an array that it captures.
    yield SimulatedArray, "__cuda_array_interface__", property(_interface_while_compiling)
    own_type = Dispatcher._numba_type_.fget
    yield _while_compiling(Dispatcher, "_numba_type_", lambda self: own_type(private_copy(self)))
    if not IS_NUMBA_CUDA:  # It forgets to apply defaults, keywords and `*args`.
        template = Dispatcher.get_call_template
        yield (
            Dispatcher,
            "get_call_template",
            lambda self, *call: template(self, self._compiler.fold_argument_types(*call)[1], {}),
        )
    for owner, name, wrap in (
        (private_module("lowering", "core.lowering").Lower, "lower_inst", _noting_lines),
        (private_module("np.arrayobj", "np.arrayobj"), "basic_indexing", _checking_subscripts),
        (private_module("np.arrayobj", "np.arrayobj"), "fancy_setslice", _checking_fills),
        (private_module("np.arrayobj", "np.arrayobj"), "make_array_flat_cls", _checking_flat),
        (
            private_module("core.typeinfer", "core.typeinfer").TypeInferer,
            "typeof_expr",
            _widening_literals,
        ),
        (cgutils, "get_item_pointer", _checking_atomics),
        (private_module("cudaimpl"), "_generic_array", _declaring),
    ):
        yield owner, name, wrap(getattr(owner, name))
