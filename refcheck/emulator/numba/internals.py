"""Every private part of Numba's two CUDA targets that the emulator uses.

Kernels are lowered by a second copy of the installed target's contexts, so nothing compiled
here reaches a real GPU, and nothing compiled for one is used here. While a kernel compiles,
under Numba's compiler lock, a few hooks note lines and add checks of each index.
"""

import contextlib
import functools
import importlib
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import cuda
from numba.core import types

from refcheck.compiling import jit_enabled
from refcheck.emulator.numba.arrays import SimulatedArray
from refcheck.emulator.numba.compiler import markers
from refcheck.emulator.numba.compiler.origins import Captured, Declaration, origin_of
from refcheck.emulator.numba.compiler.statements import NotingBuilder
from refcheck.emulator.patching import Patch, patched
from refcheck.errors import UnsupportedError
from refcheck.gpu.numba_target import finish_loading

if numba.config.ENABLE_CUDASIM:
    raise UnsupportedError(
        "The emulator cannot run under Numba's simulator. Unset NUMBA_ENABLE_CUDASIM."
    )

finish_loading()

IS_NUMBA_CUDA = getattr(cuda, "implementation", "") == "NVIDIA"
COMPUTE_CAPABILITY = (9, 0)
_WORD = ir.IntType(64)
_DATA_LAYOUT = "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-n16:32:64"
_LIBRARY_FOLDERS = tuple(
    os.path.dirname(path) + os.sep for path in (numba.__file__, cuda.__file__, __file__)
)


def _module(in_numba_cuda: str, built_in: str | None = None) -> Any:
    name = f"numba.cuda.{in_numba_cuda}"
    return importlib.import_module(name if IS_NUMBA_CUDA or not built_in else f"numba.{built_in}")


_dispatchers = _module("dispatcher")
_nvvm = _module("cudadrv.nvvm")
_cgutils = _module("cgutils", "core.cgutils")
_target = _module("descriptor").cuda_target
Dispatcher = _dispatchers.CUDADispatcher
LaunchConfiguration = _dispatchers._LaunchConfiguration
ForAll = _dispatchers.ForAll
UfuncMechanism = _module("vectorizers").CUDAUFuncMechanism
ArgumentHint = _module("args").ArgHint
compiler_lock = _module("core.compiler_lock", "core.compiler_lock").global_compiler_lock
_signatures = _module("core.sigutils", "core.sigutils")
is_signature, normalize_signature = _signatures.is_signature, _signatures.normalize_signature
VOID = types.void
config = _dispatchers.config
if not IS_NUMBA_CUDA:
    from refcheck.emulator.numba import built_in_target

_private_copies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_users_functions: weakref.WeakSet[Any] = weakref.WeakSet()
_compiling = threading.local()
_DECLARED = "_refcheck_signatures"


class Lowered(NamedTuple):
    """A kernel in NVVM's dialect of LLVM IR."""

    kernel: Any
    modules: list[Any]
    # Paths, and numba-cuda's objects for code. It has some of its own, for 16-bit floats.
    linked: list[Any]


def is_compiling() -> bool:
    return getattr(_compiling, "active", False)


def is_library_file(path: str) -> bool:
    return path.startswith(_LIBRARY_FOLDERS)


def declare_signature(dispatcher: Any, arguments: Sequence[Any], result: Any) -> None:
    """Notes a signature that could not be compiled for a GPU, there being none."""
    vars(dispatcher).setdefault(_DECLARED, []).append((tuple(arguments), result))


def declared_signatures(dispatcher: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """The argument and result types given to `@cuda.jit`; empty for a lazy function."""
    if hasattr(dispatcher, _DECLARED) or dispatcher._can_compile:
        return getattr(dispatcher, _DECLARED, [])
    signatures = [overload.signature for overload in dispatcher.overloads.values()]
    return [(tuple(signature.args), signature.return_type) for signature in signatures]


def type_of(dispatcher: Any, value: Any) -> Any:
    if IS_NUMBA_CUDA:
        return dispatcher.typeof_pyval(value)
    return built_in_target.type_of(value, dispatcher.typeof_pyval)


def compiler_options() -> list[str]:
    """Those with which numba-cuda compiles linked CUDA C++."""
    own = os.path.dirname(cuda.__file__)
    extra = getattr(config, "CUDA_NVRTC_EXTRA_SEARCH_PATHS", None) or ""
    folders = own, os.path.join(own, "memory_management"), *filter(None, extra.split(":"))
    return [f"-I{folder}" for folder in folders]


def _private_copy(function: Any) -> Any:
    """A device function, or an `njit` one, with compiled forms of its own."""
    if getattr(function, "_refcheck_private", False):
        return function
    if function not in _private_copies:
        options = {"debug": False, "opt": True, **function.targetoptions, "device": True}
        copy = Dispatcher(function.py_func, targetoptions=options)
        copy._refcheck_private = True
        _private_copies[function] = copy
        _users_functions.add(function.py_func)
        signatures = declared_signatures(function) if isinstance(function, Dispatcher) else []
        try:
            with _module("core.typeinfer", "core.typeinfer").register_dispatcher(copy):
                for arguments, result in signatures:
                    copy.compile_device(arguments, result)
        except BaseException:
            del _private_copies[function]
            raise
        copy._can_compile = not signatures
    return _private_copies[function]


@functools.cache
def _contexts() -> tuple[Any, Any]:
    target = _module("target")
    # Foreign functions are declared straight into the real contexts, and are kept there.
    with patched([(_compiling, "active", False)]):
        real_typing, real_target = _target.typing_context, _target.target_context

    additions = () if IS_NUMBA_CUDA else (built_in_target.Typing,)

    class TypingContext(*additions, target.CUDATypingContext):  # type: ignore[misc, name-defined]
        def insert_user_function(self, function: Any, *rest: Any, **options: Any) -> None:
            owner: Any = real_typing if _is_foreign(function) else super()
            owner.insert_user_function(function, *rest, **options)

        def resolve_value_type(self, value: Any) -> Any:
            if _is_foreign(value):
                return real_typing.resolve_value_type(value)
            if isinstance(value, numba.core.dispatcher.Dispatcher):
                value = _private_copy(value)
            return super().resolve_value_type(value)

    class TargetContext(target.CUDATargetContext):  # type: ignore[name-defined]
        def insert_user_function(self, function: Any, *rest: Any, **options: Any) -> None:
            owner: Any = real_target if _is_foreign(function) else super()
            owner.insert_user_function(function, *rest, **options)

        def load_additional_registries(self) -> None:
            super().load_additional_registries()
            if not IS_NUMBA_CUDA:
                self.install_registry(built_in_target.implementations)

        def get_function(self, function: Any, signature: Any, *rest: Any, **options: Any) -> Any:
            is_function = isinstance(function, types.Function)
            if _is_foreign(key := function.typing_key if is_function else function):
                self._defns[key] = real_target._defns[key]
            return super().get_function(function, signature, *rest, **options)

        def get_constant_generic(self, builder: Any, kind: Any, value: Any) -> Any:
            if hasattr(value, "host_array") and isinstance(kind, types.Array):
                return _captured(self, builder, kind, value.host_array, is_constant=False)
            return super().get_constant_generic(builder, kind, value)

        def make_constant_array(self, builder: Any, kind: Any, array: np.ndarray) -> Any:
            return _captured(self, builder, kind, array.copy(order="A"), is_constant=True)

    typing_context = TypingContext()
    return typing_context, TargetContext(typing_context)


def _is_foreign(function: Any) -> bool:
    """Whether it comes from `cuda.declare_device`."""
    return type(function).__name__ == "ExternFunction"


def _is_private(context: Any) -> bool:
    return isinstance(context, type(_contexts()[1]))


def _populate(context: Any, array: Any, data: Any, shape: Any, strides: Any, itemsize: int) -> None:
    context.populate_array(
        array,
        data=data,
        shape=[_WORD(length) for length in shape],
        strides=[_WORD(stride) for stride in strides],
        itemsize=_WORD(itemsize),
        meminfo=None,
    )


def _captured(context: Any, builder: Any, kind: Any, array: np.ndarray, is_constant: bool) -> Any:
    structure = context.make_array(kind)(context, builder)
    captured = Captured(origin_of(builder).variable, array, is_constant)
    data = markers.address_of(builder, captured, structure.data.type)
    _populate(context, structure, data, array.shape, array.strides, array.itemsize)
    return structure._getvalue()


def _is_users(file: str, function: Any) -> bool:
    if file == "<string>":  # Numba writes some functions with `exec`, and so do users.
        return function in _users_functions
    return file == getattr(_compiling, "kernel_file", None) or not is_library_file(file)


def _noting_lines(lower_statement: Callable[..., Any]) -> Callable[..., Any]:
    def lower(self: Any, statement: Any) -> None:
        if not _is_private(self.context):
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
        if not _is_private(context):
            return (pointer, *view)
        given = [pair for pair in zip(kinds, values, strict=False) if pair[0] != types.none]
        indexes: list[Any] = []
        for part, value in given:
            if isinstance(part, types.Integer):
                indexes.append(_as_word(context, builder, part, value))
            else:
                indexes += [None] * (kind.ndim - len(given) + 1 if part is types.ellipsis else 1)
        lengths = _cgutils.unpack_tuple(builder, array.shape, kind.ndim)[: len(indexes)]
        return (markers.checked_pointer(builder, pointer, array.data, indexes, lengths), *view)

    return index


def _checking_atomics(get_item_pointer: Callable[..., Any]) -> Callable[..., Any]:
    def point(context: Any, builder: Any, kind: Any, array: Any, *rest: Any, **options: Any) -> Any:
        pointer = get_item_pointer(context, builder, kind, array, *rest, **options)
        # Subscripts come here too, already wrapped and checked.
        if not _is_private(context) or not options.get("wraparound"):
            return pointer
        indexes = rest[0] if rest else options["inds"]
        lengths = _cgutils.unpack_tuple(builder, array.shape, kind.ndim)
        return markers.checked_pointer(builder, pointer, array.data, indexes, lengths)

    return point


def _checking_fills(set_slice: Callable[..., Any]) -> Callable[..., Any]:
    """`a[i, :] = 0` computes its own addresses, without the subscript's usual path."""

    def fill(context: Any, *rest: Any, **options: Any) -> Any:
        unchecked = _cgutils.get_item_pointer2

        def point(*arguments: Any, **named: Any) -> Any:
            pointer = unchecked(*arguments, **named)
            # Only the target's address is made with this option.
            if "boundscheck" not in named:
                return pointer
            given = inspect.signature(unchecked).bind(*arguments, **named).arguments
            builder, data, indexes, shape = (given[n] for n in ("builder", "data", "inds", "shape"))
            return markers.checked_pointer(builder, pointer, data, indexes, shape)

        with patched([(_cgutils, "get_item_pointer2", point)] if _is_private(context) else []):
            return set_slice(context, *rest, **options)

    return fill


def _checking_flat(make_class: Callable[..., Any]) -> Callable[..., Any]:
    """`a.flat[i]` has its own path too."""

    def make(kind: Any) -> Any:
        def checked(name: str) -> Callable[..., Any]:
            def method(
                self: Any, context: Any, builder: Any, of: Any, array: Any, index: Any, *rest: Any
            ) -> Any:
                if _is_private(context):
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
            "shared" if options["addrspace"] == _nvvm.ADDRSPACE_SHARED else "local",
            origin.variable,
            tuple(shape) if min(shape, default=1) > 0 else None,
            context.get_abi_sizeof(element),
            options.get("alignment") or natural,
            origin,
        )
        array = context.make_array(types.Array(dtype, len(shape), "C"))(context, builder, value)
        array.data = markers.address_of(builder, declaration, array.data.type)
        if declaration.shape:
            _populate(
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


def _hooks() -> Iterator[Patch]:
    device = SimpleNamespace(compute_capability=COMPUTE_CAPABILITY)
    real_device, real_nvvm = _dispatchers.get_current_device, _nvvm.NVVM
    nvvm = SimpleNamespace(data_layout=_DATA_LAYOUT, get_ir_version=lambda: (2, 0, 3, 1))
    yield _dispatchers, "get_current_device", lambda: device if is_compiling() else real_device()
    yield _nvvm, "NVVM", lambda: nvvm if is_compiling() else real_nvvm()
    yield _while_compiling(type(_target), "typing_context", lambda _: _contexts()[0])
    yield _while_compiling(type(_target), "target_context", lambda _: _contexts()[1])
    # By this the compiler knows that a kernel may write to an array that it captures.
    yield SimulatedArray, "__cuda_array_interface__", property(_interface_while_compiling)
    own_type = Dispatcher._numba_type_.fget
    yield _while_compiling(Dispatcher, "_numba_type_", lambda self: own_type(_private_copy(self)))
    if not IS_NUMBA_CUDA:  # It forgets to apply defaults, keywords and `*args`.
        template = Dispatcher.get_call_template
        yield (
            Dispatcher,
            "get_call_template",
            lambda self, *call: template(self, self._compiler.fold_argument_types(*call)[1], {}),
        )
    for owner, name, wrap in (
        (_module("lowering", "core.lowering").Lower, "lower_inst", _noting_lines),
        (_module("np.arrayobj", "np.arrayobj"), "basic_indexing", _checking_subscripts),
        (_module("np.arrayobj", "np.arrayobj"), "fancy_setslice", _checking_fills),
        (_module("np.arrayobj", "np.arrayobj"), "make_array_flat_cls", _checking_flat),
        (
            _module("core.typeinfer", "core.typeinfer").TypeInferer,
            "typeof_expr",
            _widening_literals,
        ),
        (_cgutils, "get_item_pointer", _checking_atomics),
        (_module("cudaimpl"), "_generic_array", _declaring),
    ):
        yield owner, name, wrap(getattr(owner, name))


@contextlib.contextmanager
def _private_target() -> Iterator[None]:
    with jit_enabled(), compiler_lock, patched(_hooks()), patched([(_compiling, "active", True)]):
        yield


def has_device_allocator() -> bool:
    return bool(getattr(config, "CUDA_ENABLE_NRT", False))


def choose_signature(dispatcher: Any, given: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The types that a launch converts its arguments to; None if no declared ones fit."""
    declared = [types.void(*arguments) for arguments, _ in declared_signatures(dispatcher)]
    if not declared:
        return given
    with _private_target():
        best = _contexts()[0].resolve_overload(dispatcher.py_func, declared, given, {})
    return best and best.args


def result_type(dispatcher: Any, argument_types: Sequence[Any]) -> Any:
    """What a device function returns."""
    with _private_target():
        copy = _private_copy(dispatcher)
        return copy.compile_device(tuple(argument_types)).signature.return_type


def lower_kernel(dispatcher: Any, argument_types: tuple[Any, ...]) -> Lowered:
    """Raises whatever the CUDA target raises for a kernel that it cannot compile."""
    options = dispatcher.targetoptions
    _users_functions.add(dispatcher.py_func)
    _compiling.kernel_file = dispatcher.py_func.__code__.co_filename
    with _private_target():
        result = _module("compiler").compile_cuda(
            dispatcher.py_func,
            types.void,
            argument_types,
            debug=bool(options.get("debug")),
            fastmath=options.get("fastmath", False),
            nvvm_options={"fastmath": options.get("fastmath", False), "opt": 3},
            cc=COMPUTE_CAPABILITY,
        )
    library = result.library
    return Lowered(
        library.get_function(result.fndesc.llvm_func_name),
        list({id(module): module for module in library.modules if module is not None}.values()),
        [*library._linking_files, *(options.get("link") or ())],
    )
