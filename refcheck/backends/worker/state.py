"""The state of the caller's process that a kernel may depend on, and the worker's own sources."""

import contextlib
import enum
import importlib
import linecache
import os
import pickle
import sys
from collections.abc import Iterable
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from refcheck.backends.worker.pickling import dumps, users_modules
from refcheck.gpu import driver
from refcheck.kernels.base import is_installed

_PLAIN = (bool, int, float, complex, str, NoneType)
_SYSTEM_FOLDERS = ("/usr/", "/lib", "/dev/", "/proc/")
# A worker never has another state, so the modes that it enters are never left.
_for_life = contextlib.ExitStack()
Stamps = dict[str, tuple[int, int] | None]

# A setting is an attribute, or the names of its getter and setter and their leading arguments.
# An old switch or a broad one also moves the new and narrow ones, so it comes before them.
_TORCH_SETTINGS: tuple[str | tuple[str, ...], ...] = (
    ("get_default_dtype", "set_default_dtype"),
    ("get_num_threads", "set_num_threads"),
    ("is_grad_enabled", "set_grad_enabled"),
    ("get_deterministic_debug_mode", "set_deterministic_debug_mode"),
    ("get_float32_matmul_precision", "set_float32_matmul_precision"),
    *(
        (getter, f"set_autocast_{what}", device)
        for getter, what in (("is_autocast_enabled", "enabled"), ("get_autocast_dtype", "dtype"))
        for device in ("cpu", "cuda")
    ),
    *(
        (f"backends.cuda.{kind}_sdp_enabled", f"backends.cuda.enable_{kind}_sdp")
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    ),
    *(f"backends.cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    "backends.mkldnn.enabled",
    "backends.cuda.matmul.allow_tf32",
    "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.fp32_precision",
    *(
        f"backends.{holder}.fp32_precision"
        for holder in ("cudnn", "cuda.matmul", "cudnn.conv", "cudnn.rnn")
    ),
    *(f"backends.mkldnn.{holder}.fp32_precision" for holder in ("matmul", "conv", "rnn")),
    ("get_default_device", "set_default_device"),
)


def _read(torch: Any, setting: str | tuple[str, ...]) -> Any:
    """None if this version lacks it, or refuses an old switch since a new one has been used."""
    with contextlib.suppress(AttributeError, RuntimeError, TypeError):
        if not isinstance(setting, str):
            return attrgetter(setting[0])(torch)(*setting[2:])
        value = attrgetter(setting)(torch)
        with contextlib.suppress(AttributeError):
            # The two halves of this switch are read apart, and written together.
            if not attrgetter(f"{setting}_split_k")(torch):
                return value, False
        return value
    return None


def _write(torch: Any, setting: str | tuple[str, ...], value: Any) -> None:
    if isinstance(setting, str):
        holder, _, name = setting.rpartition(".")
        setattr(attrgetter(holder)(torch), name, value)
    else:
        attrgetter(setting[1])(torch)(*setting[2:], value)


class _TorchState(NamedTuple):
    values: list[Any]
    is_inferring: bool
    # Those that register operators, as `load_inline(is_python_module=False)` builds.
    libraries: list[str]
    # The same, built for the emulator. Unpickling one loads it.
    extensions: list[Any]

    @classmethod
    def of(cls, torch: Any) -> "_TorchState":
        libraries = sorted(file for file in torch.ops.loaded_libraries if not is_installed(file))
        values = [_read(torch, setting) for setting in _TORCH_SETTINGS]
        built = getattr(sys.modules.get("refcheck.emulator.extensions.loading"), "extensions", {})
        extensions = [each for each in built.values() if each._registrations]
        return cls(values, torch.is_inference_mode_enabled(), libraries, extensions)

    def apply(self) -> None:
        import torch

        if self.is_inferring and not torch.is_inference_mode_enabled():
            _for_life.enter_context(torch.inference_mode())
        for setting, value in zip(_TORCH_SETTINGS, self.values, strict=True):
            if value is not None and value != _read(torch, setting):
                _write(torch, setting, value)
        for library in filter(os.path.exists, self.libraries):
            torch.ops.load_library(library)


def _is_plain(value: object) -> bool:
    return type(value) in _PLAIN or (type(value) is tuple and all(map(_is_plain, value)))


def users_constants() -> dict[str, dict[str, Any]]:
    """The plain globals of the user's modules, which may have changed since their import."""
    return {
        name: {k: v for k, v in vars(module).items() if k[:2] != "__" and _is_plain(v)}
        for name, module in users_modules().items()
        if name != "__main__"
    }


def _jax_options(jax: Any) -> dict[str, Any]:
    """As they are in this thread, so with those that a `with` block has set."""
    options = {name: getattr(value, "platform", value) for name, value in jax.config.values.items()}
    return {k: v for k, v in options.items() if _is_plain(v) or isinstance(v, enum.Enum)}


def _allocate_with_torch(size: int, alignment: int, stream: int | None) -> Any:
    import torch

    return torch.empty(size, dtype=torch.int8, device="cuda")


def _triton_allocator(by_value: bool) -> bytes | None:
    if (allocation := sys.modules.get("triton.runtime._allocation")) is None:
        return None
    allocator = allocation._allocator.get()
    if str(getattr(allocator, "__module__", "")).startswith("torch."):
        # torch.compile leaves one behind that does the same, but holds its last kernel.
        return pickle.dumps(_allocate_with_torch)
    is_set = not isinstance(allocator, allocation.NullAllocator)
    return dumps(allocator, by_value=by_value) if is_set else None


def _current_device() -> int:
    torch = sys.modules.get("torch")
    if (device := driver.device_in_use()) is None and torch and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return device or 0


class Environment(NamedTuple):
    """What decides which code an import finds, and how that code sets itself up."""

    folder: str
    import_path: list[str]
    variables: dict[str, str]

    @classmethod
    def of_this_process(cls) -> "Environment":
        return cls(os.getcwd(), list(sys.path), dict(os.environ))

    def apply(self) -> None:
        os.chdir(self.folder)
        sys.path[:] = self.import_path
        importlib.invalidate_caches()
        os.environ.clear()
        os.environ.update(self.variables)


class ProcessState(NamedTuple):
    device: int
    numpy_errors: Any
    torch: _TorchState | None
    jax: dict[str, Any] | None
    triton_allocator: bytes | None
    constants: dict[str, dict[str, Any]]
    # The text of notebook cells, which Triton reads to compile a kernel.
    cells: dict[str, Any]

    @classmethod
    def of_this_process(cls, *, by_value: bool = False) -> "ProcessState":
        torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
        return cls(
            _current_device(),
            np.geterr(),
            _TorchState.of(torch) if torch else None,
            _jax_options(jax) if jax else None,
            _triton_allocator(by_value),
            users_constants(),
            {k: v for k, v in list(linecache.cache.items()) if len(v) == 4 and v[1] is None},
        )

    def apply(self) -> None:
        """Before the kernel is loaded, which may make arrays of its own."""
        linecache.cache.update(self.cells)
        np.seterr(**self.numpy_errors)
        if self.device:
            # Numba, PyTorch and CuPy all take the device of the thread's context.
            driver.require_gpu(f"device {self.device}")
            context = driver.checked(driver.api().cuDevicePrimaryCtxRetain(self.device))
            driver.checked(driver.api().cuCtxSetCurrent(context))
        if self.torch:
            self.torch.apply()
        if self.jax:
            import jax

            own = jax.config.values
            for name in [name for name in self.jax if name in own and own[name] != self.jax[name]]:
                jax.config.update(name, self.jax[name])
        if self.triton_allocator:
            import triton

            triton.set_allocator(pickle.loads(self.triton_allocator))

    def apply_constants(self) -> None:
        """To the modules that the kernel has brought in."""
        for name in self.constants.keys() & sys.modules.keys():
            vars(sys.modules[name]).update(self.constants[name])


def users_files() -> set[str]:
    """The modules and, on Linux, the compiled libraries in this process that may be edited."""
    files = {str(module.__file__) for module in users_modules().values()}
    with contextlib.suppress(OSError), open("/proc/self/maps") as maps:
        mapped = {line.rstrip("\n").split(None, 5)[-1] for line in maps}
        files |= {
            file.removesuffix(" (deleted)")
            for file in mapped
            if file.startswith("/")
            and not file.startswith(_SYSTEM_FOLDERS)
            and not is_installed(file)
        }
    return files


def stamps(files: Iterable[str]) -> Stamps:
    found: Stamps = dict.fromkeys(files)
    for file in found:
        with contextlib.suppress(OSError):
            status = os.stat(file)
            found[file] = status.st_ino, status.st_mtime_ns
    return found
