"""Groups the stores into which Triton turns one `tl.store`.

A thread makes its share of them one after another. But which elements are its share is the
layout's choice, so two that go to one address race, as they would in two threads.
"""

import math
import re
from collections import Counter

from refcheck.emulator.engine.form import Op, Program, Routine
from refcheck.emulator.engine.runtime import stores
from refcheck.emulator.engine.sanitizer import clocks
from refcheck.emulator.engine.state import SCATTERS

_STORE = re.compile(r"tt\.store .*: tensor<((?:\d+x)+)!tt\.ptr<[a-z]+(\d+).*loc\((#loc\d*)\)")
# A place is a line of a file, or names another: with a variable's name, or as a call's callee.
_PLACE = re.compile(r'^(#loc\d*) = loc\((?:"[^"]*":(\d+):|.*?(#loc\d*))', re.MULTILINE)


def shares_by_line(ttgir: str, threads: int) -> dict[int, int]:
    """The bytes of a `tl.store` that each thread has at least. All are powers of two."""
    places = {name: int(line) if line else other for name, line, other in _PLACE.findall(ttgir)}
    shares: dict[int, int] = {}
    for shape, bits, line in _STORE.findall(ttgir):
        while line in places:
            line = places[line]
        size = math.prod(map(int, shape.split("x")[:-1])) * max(int(bits) // 8, 1)
        share = size >> (threads - 1).bit_length()
        shares[line] = min(share, shares.get(line, share))
    return shares


def group_stores(program: Program, shares: dict[int, int]) -> None:
    """Each group gets a time of its own. An unrolled loop has several groups at one place."""
    for routine in program.routines:
        stored, grouped = Counter[object](), Routine()
        for op in routine:
            if isinstance(op, Op) and op.handler is stores.store and op.space == "global":
                assert op.site is not None
                source = op.location.path and op.location.path[1]  # type: ignore[index]
                if op.site.size < (share := shares.get(source.line, 0) if source else 0):
                    if stored[source] % share:
                        op.flags |= SCATTERS
                    else:
                        grouped.append(Op(clocks.new_epoch, []))
                    stored[source] += op.site.size
            grouped.append(op)
        routine[:] = grouped
