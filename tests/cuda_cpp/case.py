"""A right kernel, and the edits that each make it wrong."""

from typing import Any, NamedTuple

import refcheck


class Fault(NamedTuple):
    old: str
    new: str
    kind: str
    # Text on a line that the finding must name; by default the edited line. "" if it has none.
    at: str | None = None
    argument: str | None = None


class Case(NamedTuple):
    name: str
    launch: tuple[Any, ...]
    inputs: tuple[Any, ...]
    reference: Any
    source: str
    faults: tuple[Fault, ...] = ()
    # Whether it includes a library that takes seconds to compile.
    is_heavy: bool = False

    def check(self, source=None, **options):
        kernel = refcheck.cuda_module(source or self.source)[self.name][self.launch]
        return refcheck.check(kernel, self.reference, self.inputs, **options)


def line_of(source, text):
    return source[: source.index(text)].count("\n") + 1


def run(source, *inputs, launch=(1, 32), reference=None, name="k", **options):
    """On the emulator. By default the one output must stay as it is, or be all zeros."""
    kernel = refcheck.cuda_module(source)[name][launch]
    return refcheck.check(kernel, reference, inputs, **{"device": "cpu", **options})
