"""Small pieces of the sentences in findings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

VERBS = {"read": "reads", "write": "writes", "atomic": "atomically updates"}
_MOST_LISTED = 6


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def subscript(name: str, index: Sequence[int]) -> str:
    return f"{name}[{', '.join(map(str, index)) or '()'}]"


def first_true(mask: Any) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(mask), np.shape(mask))))


def listing(numbers: Any) -> str:
    """Ascending, distinct integers: a range if they are one, or else the first few and the last."""
    first, last = int(numbers[0]), int(numbers[-1])
    if len(numbers) > 2 and last - first + 1 == len(numbers):
        return f"{first} to {last}"
    if len(numbers) > _MOST_LISTED:
        return f"{', '.join(map(str, numbers[: _MOST_LISTED - 1]))}, ..., {last}"
    return ", ".join(map(str, numbers))
