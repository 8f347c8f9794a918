"""A kernel's time, for a terminal."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from refcheck.wording import count_of

if TYPE_CHECKING:
    from refcheck.timing.result import Benchmark


def _scaled(value: float, units: dict[str, float]) -> str:
    """Three figures, in the largest of `units`, which descend, that leaves 1 or more."""
    value = float(f"{value:.3g}")
    unit = next((unit for unit, size in units.items() if value >= size), list(units)[-1])
    number = value / units[unit]
    return f"{number:.{2 - (number >= 10) - (number >= 100)}f} {unit}"


def duration(seconds: float) -> str:
    return _scaled(seconds, {"s": 1, "ms": 1e-3, "us": 1e-6})


def _rate(amount: float, unit: str) -> str:
    prefixes = {"P": 1e15, "T": 1e12, "G": 1e9, "M": 1e6, "k": 1e3, "": 1}
    return _scaled(amount, {f"{prefix}{unit}/s": size for prefix, size in prefixes.items()})


def bandwidth(amount: float) -> str:
    return _rate(amount, "B")


def ratio(times: float) -> str:
    return f"{times:.0f}x" if times >= 100 else f"{times:#.3g}".rstrip(".") + "x"


def spread(result: "Benchmark") -> str:
    share = result.spread / result.median
    return f"{share:.1%}" if share < 0.1 else f"{share:.0%}"


def rates(result: "Benchmark") -> list[str]:
    """Arithmetic first."""
    amounts = ((result.flops_per_second, "FLOP"), (result.bytes_per_second, "B"))
    return [_rate(amount, unit) for amount, unit in amounts if amount is not None]


def place(result: "Benchmark") -> str:
    return f"the {'GPU' if result.device == 'cuda' else 'CPU'} ({result.device_name})"


def method(result: "Benchmark") -> str:
    cache = f", with a {'cold' if result.cold else 'warm'} L2 cache" * (result.device == "cuda")
    return f"timed by {result.method}{cache}"


def facts(result: "Benchmark") -> Iterator[str]:
    runs = count_of(len(result.samples), "run")
    yield f"median of {runs}, spread {spread(result)}; {method(result)}"
    if result.device == "cuda":
        yield f"wall time, with the launch: {duration(result.wall)}"
    rate = ", ".join(rates(result))
    if result.bandwidth_share is not None and result.copy_bandwidth:
        rate += f", {result.bandwidth_share:.0%} of a copy's {bandwidth(result.copy_bandwidth)}"
    if rate:
        yield rate
    if result.baseline is not None and result.speedup is not None:
        other = result.baseline
        wall = f", wall time {duration(other.wall)}" * (other.device == "cuda")
        yield (
            f"{ratio(result.speedup)} as fast as {other.kernel}: "
            f"{duration(other.median)}, spread {spread(other)}{wall}"
        )


def to_text(result: "Benchmark") -> str:
    lines = [f"{result.kernel}: {duration(result.median)} on {place(result)}", *facts(result)]
    lines += [f"warning: {warning}" for warning in result.warnings]
    return "\n  ".join(" ".join(line.splitlines()) for line in lines)
