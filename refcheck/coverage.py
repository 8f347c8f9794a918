"""Which lines of kernels ran, and how often."""

import os
import zlib
from collections.abc import Iterator, Mapping

# For each file, each line that has code, and the times that a thread ran it.
Coverage = dict[str, dict[int, int]]


class SourceText(str):
    """The name of source that has no file. It carries the text."""

    text: str

    @classmethod
    def of(cls, text: str) -> "SourceText":
        name = cls(f"<source {zlib.crc32(text.encode(errors='replace')):08x}>")
        name.text = text
        return name


def add_coverage(total: Coverage, more: Mapping[str, Mapping[int, int]]) -> None:
    for file, lines in more.items():
        known = total.get(file, {})
        total[file] = {n: known.get(n, 0) + lines.get(n, 0) for n in sorted({*known, *lines})}


def lcov_records(coverage: Coverage) -> Iterator[str]:
    """Of the files that exist, since the tools that read this open them."""
    for file, lines in sorted(coverage.items()):
        if os.path.isfile(file):
            yield f"SF:{os.path.abspath(file)}\n"
            yield from (f"DA:{line},{count}\n" for line, count in lines.items())
            yield f"LF:{len(lines)}\nLH:{sum(map(bool, lines.values()))}\nend_of_record\n"
