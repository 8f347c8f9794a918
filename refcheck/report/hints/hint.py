"""A likely cause of a mismatch."""

from dataclasses import dataclass
from typing import Literal

HintKind = Literal[
    "edge",
    "periodic",
    "transposed",
    "shifted",
    "scaled",
    "offset",
    "precision",
    "overflow",
    "constant",
]


@dataclass(frozen=True)
class Hint:
    """`message` gives the evidence, and `argument` names the output."""

    kind: HintKind
    message: str
    argument: str
