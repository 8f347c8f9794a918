"""Which strategy judges which output."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from refcheck.errors import UsageError
from refcheck.strategies.pair import Strategy, require_strategy

Strategies: TypeAlias = Strategy | Sequence[Strategy | None] | Mapping[Any, Strategy | None] | None


def require_strategies(given: Any) -> None:
    if isinstance(given, Mapping | tuple | list) and not hasattr(given, "judge"):
        for key, strategy in given.items() if isinstance(given, Mapping) else enumerate(given):
            if strategy is not None:
                require_strategy(strategy, f"strategy[{key!r}]")
    elif given is not None:
        require_strategy(given, "strategy")


def strategy_for_each(given: Any, keys: Sequence[Hashable]) -> list[Strategy | None]:
    """None stands for the default. A dict names outputs by their key or their parameter."""
    if given is None or hasattr(given, "judge"):
        return [given] * len(keys)
    if isinstance(given, Mapping):
        if unknown := [key for key in given if key not in keys]:
            raise UsageError(f"strategy names {unknown[0]!r}, but the outputs are {list(keys)}")
        return [given.get(key) for key in keys]
    if len(given) != len(keys):
        raise UsageError(
            f"strategy has {len(given)} entries for {len(keys)} outputs; give one, or one for each"
        )
    return list(given)
