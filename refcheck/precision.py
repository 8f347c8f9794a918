"""Number formats, and which of them a kernel is held to."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from refcheck.dtypes import DType, as_dtype, float_info, is_inexact, part_type
from refcheck.errors import UsageError


@dataclass(frozen=True)
class Format:
    """A floating-point format. `bits` counts the significand's, with the hidden one."""

    name: str
    bits: int
    smallest_normal: float
    largest: float

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0**-self.bits


@cache
def format_named(name: str) -> Format:
    # Spelled out, since every check needs them and ml_dtypes is slow to import.
    if bits := {"tf32": 11, "bfloat16": 8}.get(name):
        return Format(name, bits, 2.0**-126, (2 - 2.0 ** (1 - bits)) * 2.0**127)
    limits = float_info(as_dtype(name))
    return Format(limits.dtype.name, limits.nmant + 1, float(limits.tiny), float(limits.max))


FLOAT64, FLOAT32, TF32, BFLOAT16 = map(format_named, ("float64", "float32", "tf32", "bfloat16"))


@cache
def format_of(dtype: DType) -> Format | None:
    return format_named(part_type(dtype).name) if is_inexact(dtype) else None


def narrowest(*formats: Format | None) -> Format:
    return min(filter(None, formats), key=lambda candidate: candidate.bits)


def widest(formats: Iterable[Format]) -> Format:
    return max(formats, key=lambda candidate: candidate.bits, default=FLOAT32)


def declared_name(option: str, value: object) -> str:
    """The canonical name of a declared type: a string, or a NumPy or PyTorch type."""
    name = (value.__name__ if isinstance(value, type) else str(value)).removeprefix("torch.")
    try:
        if "complex" not in name and not isinstance(value, bool | int | float | np.number):
            return format_named("tf32" if name.lower() == "tf32" else name).name
    except (TypeError, ValueError):
        pass
    raise UsageError(
        f"Auto({option}={value!r}): not a floating type. "
        'Give one such as "tf32", "float32", "float16" or "bfloat16".'
    )


@dataclass(frozen=True)
class Switch:
    """A lower precision that the caller chose outside refcheck, for one class of operation."""

    operation: str  # "matmul" or "convolution"
    # "operands", "reduction" for the partial sums of a split-K product, or "autocast".
    governs: str
    format: Format
    name: str


def framework_switches(library: str, on_gpu: bool) -> list[Switch]:
    """What is in force, in this thread, for a kernel that calls `library`'s own operations."""
    if library == "JAX" and on_gpu:
        chosen = sys.modules["jax"].config.jax_default_matmul_precision
        operands = {None: TF32, "default": TF32, "high": TF32, "tensorfloat32": TF32}.get(chosen)
        name = "JAX's default matmul precision"
        return [Switch(op, "operands", operands, name) for op in _PRODUCTS if operands]
    if library != "PyTorch":
        return []
    torch, device = sys.modules["torch"], "cuda" if on_gpu else "cpu"
    backends, found = torch.backends, []
    if torch.is_autocast_enabled(device):
        cast = format_named(declared_name("compute", torch.get_autocast_dtype(device)))
        found += [Switch(op, "autocast", cast, "autocast") for op in _PRODUCTS]
    if on_gpu:
        matmul = backends.cuda.matmul
        for short, name in (("fp16", "float16"), ("bf16", "bfloat16")):
            if getattr(matmul, switch := f"allow_{short}_reduced_precision_reduction"):
                found.append(Switch("matmul", "reduction", format_named(name), switch))
        holders = {"cuda.matmul": matmul, "cudnn": getattr(backends.cudnn, "conv", backends.cudnn)}
    else:
        holders = {f"mkldnn.{n}": getattr(backends.mkldnn, n, None) for n in ("matmul", "conv")}
    for operation, (name, holder) in zip(_PRODUCTS, holders.items(), strict=True):
        # Before PyTorch 2.9 there is only the flag.
        setting = getattr(holder, "fp32_precision", None) or getattr(holder, "allow_tf32", None)
        if operands := {True: TF32, "tf32": TF32, "bf16": BFLOAT16}.get(setting):
            found.append(Switch(operation, "operands", operands, f"torch.backends.{name}"))
    return found


_PRODUCTS = ("matmul", "convolution")
TRITON_DOT = tuple(Switch(operation, "operands", TF32, "tl.dot") for operation in _PRODUCTS)


@dataclass(frozen=True)
class Precision:
    """The formats in which a kernel may round on its way to one output."""

    arithmetic: Format  # every operation
    accumulator: Format  # running sums and products
    storage: Format  # a value, between one operation and the next
    rounds_inputs: bool = False  # to `storage`, as they are loaded
    switches: tuple[Switch, ...] = ()
    is_integral: bool = False  # with no floating input or output

    @property
    def coarsest(self) -> Format:
        """For a stored value, or for an operand under a switch."""
        return narrowest(self.storage, *(switch.format for switch in self.switches))

    @classmethod
    def promised(cls, output: Format | None, inputs: Sequence[Format]) -> "Precision":
        """What the types of a call promise. `output` is None for integers and booleans."""
        held = output or widest(inputs)
        if held == FLOAT64:
            arithmetic = narrowest(held, FLOAT32 if set(inputs) - {FLOAT64} else None)
            return cls(arithmetic, FLOAT64, arithmetic)
        # Eight-bit types are for results: nobody keeps an intermediate in one undeclared.
        storage = held if held.bits >= BFLOAT16.bits else BFLOAT16
        return cls(FLOAT32, FLOAT32, storage, is_integral=not (output or inputs))

    def declaring(self, compute: str | None, accumulate: str | None) -> "Precision":
        result = self
        if compute and compute != FLOAT64.name:
            storage = narrowest(format_named(compute), self.storage)
            result = replace(
                self, arithmetic=FLOAT32, accumulator=FLOAT32, storage=storage, rounds_inputs=True
            )
        if accumulate:
            accumulator = narrowest(format_named(accumulate), result.accumulator)
            result = replace(result, accumulator=accumulator)
        return result

    def under(self, switches: Iterable[Switch]) -> "Precision":
        """With those of the switches that can affect work in these types."""

        def applies(switch: Switch) -> bool:
            if switch.governs == "reduction":
                return switch.format == self.storage
            # Autocast is also why a result may have its type.
            bits = switch.format.bits - (switch.governs == "autocast")
            return self.accumulator != FLOAT64 and bits < self.storage.bits

        return replace(self, switches=tuple(filter(applies, switches)))
