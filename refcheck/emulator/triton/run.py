"""What one session keeps of its Triton launches. Importing this module does not load Triton."""

import re
from dataclasses import dataclass, field

import numpy as np

# Triton marks every dot so by default, but only float32 operands lose bits.
TF32_DOT = re.compile(r"tt\.dot .*inputPrecision = tf32\b.*xf32> \*")


@dataclass
class Trial:
    """One launch of an autotuned kernel."""

    # The kernel and its configuration, in words.
    name: str
    # Whether memory is put back afterwards.
    is_undone: bool = False
    # What it left in each parameter that it changed, if anyone wants to know.
    changed: dict[str, np.ndarray] | None = None


@dataclass
class TritonRun:
    # The place, in each autotuner's list, of the configuration to launch. A check runs once for
    # each. With None there is only this run, so the others are tried beside the first.
    choice: int | None = None
    # The length of the longest such list.
    choices: int = 1
    # The names of the configurations that were chosen.
    chosen: dict[str, None] = field(default_factory=dict)
    trial: Trial | None = None
    # The calls of autotuners that need no more trials.
    tried: set[object] = field(default_factory=set)
    has_tf32_dot: bool = False
