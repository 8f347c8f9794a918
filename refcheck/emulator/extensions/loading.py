"""`load` and `load_inline` of `torch.utils.cpp_extension`, for sources that have CUDA."""

import contextlib
import importlib.machinery
import importlib.util
import inspect
import os
import re
import shlex
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils import cpp_extension

from refcheck.emulator.current import hosting_session, is_hosting
from refcheck.emulator.extensions.building import built
from refcheck.emulator.extensions.tensors import OperatorServer
from refcheck.emulator.patching import copy_of, redirected
from refcheck.emulator.ptx.cpp_source import qualified_name
from refcheck.emulator.runtime.library import HostLibrary
from refcheck.errors import NoGpuError, UnsupportedError, UsageError
from refcheck.findings import Finding, FindingError
from refcheck.gpu import driver
from refcheck.toolchain.source import ModuleSource, source_of

# What findings call `cpp_sources`. Those in `cuda_sources` have no file.
_CPP_SOURCES = "/refcheck/cpp_sources.cpp"
_IMPLICIT_IN_CUDA = "torch/types.h", "cuda.h", "cuda_runtime.h"
_NAMESPACE = re.compile(r"^\s*TORCH_LIBRARY\(\s*(\w+)", re.M)
_OWN_KERNELS = "CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd"
_AUTOGRAD_KERNELS = "Autograd", "AutogradCUDA", "CompositeImplicitAutograd"


class _Recipe(NamedTuple):
    name: str
    sources: tuple[ModuleSource, ...]
    link_flags: tuple[str, ...]
    is_python_module: bool


class _Function:
    def __init__(self, extension: "Extension", name: str, function: Any) -> None:
        self._extension, self._function = extension, function
        self.__name__, self.__doc__ = name, function.__doc__

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._extension, self.__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_hosting():
            return self._extension._device.call(self._function, args, kwargs)
        return getattr(self._extension._for_gpu(self.__name__), self.__name__)(*args, **kwargs)


class Extension:
    """In place of an extension's module. Its functions launch on the emulator."""

    def __init__(self, recipe: _Recipe) -> None:
        self._recipe, self.__name__ = recipe, recipe.name
        # PyTorch's own way to build it.
        self._build_for_gpu: Callable[[], Any] | None = None
        self._gpu_module: Any = None
        self._image = built(recipe.sources, recipe.link_flags)
        known = set(torch._C._dispatch_get_all_op_names())
        try:
            self._device = OperatorServer(HostLibrary(self._image))
        except OSError as error:
            symbol = qualified_name(str(error).rpartition(" ")[2])
            if "undefined symbol" not in str(error):
                raise UnsupportedError(f"{recipe.name} cannot be loaded: {error}") from None
            text = f"nothing defines {symbol} with the types that it is declared with"
            raise FindingError(Finding("compile", f"the linker refused it: {text}")) from None
        added = sorted(set(torch._C._dispatch_get_all_op_names()) - known)
        self._registrations = [self._registered(name) for name in added]
        if recipe.is_python_module:
            vars(self).update(self._attributes_of(self._imported()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _extension_of, (self._recipe,)

    def __repr__(self) -> str:
        return f"<extension {self.__name__} on the emulator>"

    def _imported(self) -> ModuleType:
        # pybind11 keeps modules by their full names, and an edited source has the same last part.
        name = f"refcheck_extension_{len(extensions)}.{self.__name__}"
        loader = importlib.machinery.ExtensionFileLoader(name, self._image.path)
        spec = importlib.machinery.ModuleSpec(name, loader, origin=self._image.path)
        loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    def _attributes_of(self, module: ModuleType) -> dict[str, Any]:
        attributes = {n: value for n, value in vars(module).items() if not n.startswith("__")}
        for name, value in attributes.items():
            if isinstance(value, BuiltinFunctionType):
                attributes[name] = _Function(self, name, value)
            elif isinstance(value, ModuleType):
                vars(value).update(self._attributes_of(value))
            elif isinstance(value, type):
                self._wrap_methods(value)
        return attributes

    def _wrap_methods(self, owner: type) -> None:
        def wrapped(method: Any) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                if not is_hosting():
                    raise _no_gpu(owner.__name__, "it was built for the emulator")
                return self._device.call(method, args, kwargs)

            return call

        # An enumeration has no host code.
        for name, value in [] if hasattr(owner, "__members__") else list(vars(owner).items()):
            if type(value).__name__ == "instancemethod" and not name.startswith("_pybind11"):
                setattr(owner, name, wrapped(value.__func__))

    def _registered(self, name: str) -> Any:
        """For an operator of `TORCH_LIBRARY`: CPU tensors reach the kernel for CUDA ones."""
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        get = partial(torch.library.get_kernel, name)

        def call(kernel: Any, plain: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
            if is_hosting():
                return self._device.call(kernel.call_boxed, (keys, *args), kwargs)
            if plain is None:
                raise _no_gpu(name, "it was built for the emulator")
            return plain.call_boxed(keys, *args, **kwargs)

        # The first comes before any device's kernel; the others run in autograd's place.
        keys = {"BackendSelect": ("CUDA", "CPU")} if any(map(has, _OWN_KERNELS)) else {}
        if any(map(has, _AUTOGRAD_KERNELS)):
            keys["AutogradCPU"] = "AutogradCUDA", "AutogradCPU"
        kernels = {
            key: (get(for_cuda), get(for_cpu) if has("CPU") else None)
            for key, (for_cuda, for_cpu) in keys.items()
        }
        library = torch.library.Library(name.partition("::")[0], "IMPL")
        for key, both in kernels.items():
            library.impl(name, partial(call, *both), key, with_keyset=True)
        return library

    def _for_gpu(self, name: str) -> Any:
        if (reason := driver.why_no_gpu()) or self._build_for_gpu is None:
            raise _no_gpu(name, reason or "it was built for the emulator")
        self._gpu_module = self._gpu_module or self._build_for_gpu()
        return self._gpu_module


def _no_gpu(name: str, reason: str) -> NoGpuError:
    return NoGpuError(
        f"{name} was called outside a check, which needs a GPU, but {reason}; "
        "call it inside refcheck.simulate()"
    )


extensions: dict[_Recipe, Extension] = {}
_lock = threading.RLock()


def _namespaces(recipe: _Recipe) -> set[str]:
    return {name for source in recipe.sources for name in _NAMESPACE.findall(source.text)}


def _extension_of(recipe: _Recipe) -> Extension:
    with _lock:
        if recipe not in extensions:
            # PyTorch would end the process.
            if taken := _namespaces(recipe) & set().union(*map(_namespaces, extensions)):
                raise UsageError(
                    f"another extension has defined TORCH_LIBRARY({min(taken)}), which a process "
                    "can do only once; give this one another namespace, or a process of its own"
                )
            extensions[recipe] = Extension(recipe)
        return extensions[recipe]


def _as_list(given: Any) -> list[str]:
    return (
        [os.fspath(given)]
        if isinstance(given, str | os.PathLike)
        else [*map(os.fspath, given or ())]
    )


def _words(flags: Sequence[str] | None) -> list[str]:
    """PyTorch gives them to a shell."""
    return shlex.split(" ".join(flags or ()))


def _source(
    given: dict[str, Any], text: str, path: str | None, headers: Sequence[str]
) -> ModuleSource:
    options = [f"-DTORCH_EXTENSION_NAME={given['name']}", "-DTORCH_API_INCLUDE_EXTENSION_H"]
    options += [f"-I{folder}" for folder in given["extra_include_paths"] or ()]
    options += [f"--pre-include={header}" for header in headers]
    if path is None or path.endswith((".cu", ".cuh")):
        macros = [flag for flag in cpp_extension.COMMON_NVCC_FLAGS if flag.startswith("-D")]
        options += [*macros, *_words(given["extra_cuda_cflags"])]
    else:
        options += _words(given["extra_cflags"])
    source = source_of(text, path, options)
    # The level is the host compiler's, which with PyTorch's headers is slow enough with none.
    kept = (option for option in source.options if not re.fullmatch(r"-O\w*", option))
    return replace(source, options=tuple(kept))


def _file_sources(given: dict[str, Any]) -> list[ModuleSource]:
    paths = [os.path.abspath(path) for path in _as_list(given["sources"])]
    if not given["with_cuda"] and not any(path.endswith((".cu", ".cuh")) for path in paths):
        return []
    return [_source(given, Path(path).read_text(errors="replace"), path, ()) for path in paths]


def _bindings(functions: Any, has_error_handling: bool) -> list[str]:
    if functions is None:
        return []
    texts = functions if isinstance(functions, dict) else {n: n for n in _as_list(functions)}
    form = "torch::wrap_pybind_function({})" if has_error_handling else "{}"
    lines = [f'm.def("{name}", {form.format(name)}, "{text}");' for name, text in texts.items()]
    return ["PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {", *lines, "}"]


def _inline_sources(given: dict[str, Any]) -> list[ModuleSource]:
    """Lines count from the first that the user wrote."""
    if not given["with_cuda"] and not given["cuda_sources"]:
        return []
    has_headers = not given.get("no_implicit_headers")
    bindings = _bindings(given["functions"], given["with_pytorch_error_handling"])
    cuda, cpp = _as_list(given["cuda_sources"]), [*_as_list(given["cpp_sources"]), *bindings]
    parts = (cuda, None, _IMPLICIT_IN_CUDA), (cpp, _CPP_SOURCES, ("torch/extension.h",))
    return [
        _source(given, "\n".join(texts), path, headers * has_headers)
        for texts, path, headers in parts
        if any(texts)
    ]


def _loading(real: Callable[..., Any], sources_of: Callable[..., list[ModuleSource]]) -> Any:
    signature, real = inspect.signature(real), copy_of(real)

    def load(*args: Any, **kwargs: Any) -> Any:
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        if not (sources := sources_of(given := bound.arguments)):
            return real(*args, **kwargs)
        if given.get("is_standalone"):
            raise UnsupportedError("the emulator builds no extension with is_standalone=True")
        link_flags, session = tuple(_words(given["extra_ldflags"])), hosting_session()
        recipe = _Recipe(given["name"], tuple(sources), link_flags, given["is_python_module"])
        try:
            with session.compiling():
                extension = _extension_of(recipe)
        except FindingError as error:
            texts = (source.text for source in sources if source.path == error.finding.file)
            session.note([finding := replace(error.finding, _source=next(texts, ""))])
            raise FindingError(finding) from None
        extension._build_for_gpu = partial(real, *args, **kwargs)
        return extension if recipe.is_python_module else extension._image.path

    return load


def take_over(undo: contextlib.ExitStack) -> None:
    loaders = (cpp_extension.load, _file_sources), (cpp_extension.load_inline, _inline_sources)
    for function, sources_of in loaders:
        undo.enter_context(redirected(function, _loading(function, sources_of)))
