"""What one session keeps of its Triton launches. Importing this module does not load Triton."""

import re
from dataclasses import dataclass, field

# Triton marks every dot so by default, but only float32 operands lose bits.
TF32_DOT = re.compile(r"tt\.dot .*inputPrecision = tf32\b.*xf32> \*")


@dataclass
class TritonRun:
    # The place, in each autotuner's list, of the configuration to launch. A check runs once for
    # each. With None there is only this run, so the others are tried beside the first.
    choice: int | None = None
    # The length of the longest such list.
    choices: int = 1
    # Each autotuned kernel that was launched, with its configuration, in words.
    chosen: dict[str, None] = field(default_factory=dict)
    # The one that is being launched.
    configuration: str | None = None
    tried: set[object] = field(default_factory=set)
    has_tf32_dot: bool = False
