"""Bugs that show only at some sizes, each with the smallest case that shows it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from refcheck.sweeping.design import is_prime

ONE = {"n": (1, 1000)}
TWO = {"m": (1, 300), "k": (1, 1000)}
THREE = {"m": (1, 300), "n": (1, 300), "k": (1, 1000)}
TYPED = TWO | {"dtype": ["float32", "float16", "bfloat16"]}


class Bug(NamedTuple):
    # A Python expression in the sizes.
    when: str
    sizes: dict
    smallest: tuple
    # A hundred cases cannot hold every combination of edges on three axes.
    is_always_found: bool = True

    @property
    def shows(self) -> Callable[..., bool]:
        return eval(f"lambda {', '.join(self.sizes)}: {self.when}", {"prime": is_prime})


BUGS = [
    Bug("m > 2 and k > 64 and k % 32 == 1", TWO, (3, 65)),
    Bug("n % 32 == 1 and n > 64", ONE, (65,)),
    Bug("n == 513", ONE, (513,)),
    Bug("n % 96 == 0", ONE, (96,)),
    Bug("k % 128 == 0", TWO, (1, 128)),
    Bug("k % 16 == 15 and m > 16", TWO, (17, 15)),
    Bug("k % 64 == 32 and m > 1", TWO, (2, 32)),
    Bug("m == 1 and k > 256", TWO, (1, 257)),
    Bug("m == 1 and k == 1", TWO, (1, 1)),
    Bug("k == 1000", TWO, (1, 1000)),
    Bug("m == 300 and k == 1000", TWO, (300, 1000)),
    Bug("m == 33 and k > 4", TWO, (33, 5)),
    Bug("m > k", TWO, (2, 1)),
    Bug("m == k and m > 40", TWO, (41, 41)),
    Bug("prime(m) and prime(k) and min(m, k) > 32", TWO, (37, 37)),
    Bug("m % 32 == 1 and k % 32 == 1 and min(m, k) > 32", TWO, (33, 33)),
    Bug("m % 64 == 0 and k % 64 == 63", TWO, (64, 63)),
    Bug("m % 16 != 0 and k % 16 != 0 and min(m, k) > 16", TWO, (17, 17)),
    Bug("k > 700 and k % 32 == 31 and m % 2 == 0", TWO, (2, 703)),
    Bug("dtype == 'float16' and k % 2 == 1", TYPED, (1, 1, "float16")),
    Bug("dtype == 'bfloat16' and k % 128 == 1 and k > 1 and m > 8", TYPED, (9, 129, "bfloat16")),
    Bug("m % 16 == 1 and m > 16 and n % 16 == 15", THREE, (17, 15, 1)),
    Bug("m == 1 and n > 32 and k % 32 == 0", THREE, (1, 33, 32)),
    Bug("m % 32 == 0 and n % 32 == 0 and k % 32 == 1 and k > 1", THREE, (32, 32, 33), False),
]


def build_with(shows):
    """A build whose kernel is wrong exactly where `shows(**sizes)` holds."""

    def build(rng, **sizes):
        error = float(bool(shows(**sizes)))
        return lambda x: x + x + error, lambda x: 2 * x, (rng.random(4),)

    return build


def uniform_case(sizes, rng: np.random.Generator):
    return {
        name: int(rng.integers(size[0], size[1] + 1))
        if isinstance(size, tuple)
        else size[rng.integers(len(size))]
        for name, size in sizes.items()
    }
