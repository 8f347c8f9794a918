"""The kernel's source, with the faulty lines, or those that never ran, marked."""

import ast
import linecache
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from refcheck.coverage import SourceText
from refcheck.findings import Finding

# For each faulty line, what happened there.
Marks = dict[int, list[str]]
_LONGEST_WHOLE_FUNCTION, _CONTEXT, _MOST_REMARKS = 60, 5, 4
_CELL = re.compile(r"<ipython-input-|.*ipykernel_\d+[/\\]\d+\.py$")


class ListingLine(NamedTuple):
    number: int
    code: str
    remarks: list[str]
    follows_gap: bool
    count: int | None = None  # type: ignore[assignment]


def file_name(file: str) -> str:
    """With no folders, since a page gets passed around."""
    if isinstance(file, SourceText):
        return "the source"
    return "notebook cell" if _CELL.match(file) else os.path.basename(file)


def marks_by_file(findings: Iterable[Finding]) -> dict[str, Marks]:
    files: dict[str, Marks] = {}
    for finding in findings:
        kind = finding.kind + (f" on {finding.argument}" if finding.argument else "")
        places = [
            (
                a.file or finding.file,
                a.line,
                f"{kind}: {a.action}, thread {a.thread}, block {a.block}",
            )
            for a in finding.accesses
        ]
        if finding.line not in [line for _, line, _ in places]:
            places.append((finding.file, finding.line, kind))
        for file, line, remark in places:
            file = file or (finding._source and SourceText.of(finding._source))
            if file and line:
                files.setdefault(file, {}).setdefault(line, []).append(remark)
    return files


def _functions(lines: list[str]) -> list[range]:
    try:
        tree = ast.parse("".join(lines))
    except (SyntaxError, ValueError):
        # A cell may hold magics, which are not Python.
        return []
    return [
        range(
            min([node.lineno, *(d.lineno for d in node.decorator_list)]), (node.end_lineno or 0) + 1
        )
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
    ]


def _lines_to_show(lines: list[str], faulty: Iterable[int]) -> list[int]:
    functions, shown = _functions(lines), set[int]()
    for line in faulty:
        whole = min((f for f in functions if line in f), key=len, default=None)
        if whole and len(whole) <= _LONGEST_WHOLE_FUNCTION:
            shown.update(whole)
        else:
            shown.update(range(max(line - _CONTEXT, 1), min(line + _CONTEXT, len(lines)) + 1))
    return sorted(shown)


def listing(file: str, marks: Marks) -> list[ListingLine]:
    """Empty if the source is not available."""
    # A notebook's cells are in linecache too, and checkcache leaves those alone.
    if isinstance(file, SourceText):
        lines = file.text.split("\n")
    else:
        linecache.checkcache(file)
        lines = linecache.getlines(file)
    shown = _lines_to_show(lines, marks) if max(marks) <= len(lines) else []
    starts = set(shown[1:]) - {number + 1 for number in shown}
    return [
        ListingLine(
            number,
            lines[number - 1].rstrip().expandtabs(4),
            list(dict.fromkeys(marks.get(number, ())))[:_MOST_REMARKS],
            number in starts,
        )
        for number in shown
    ]


def counted_listing(file: str, counts: dict[int, int]) -> list[ListingLine]:
    missed: Marks = {line: [] for line, count in counts.items() if not count}
    lines = listing(file, missed) if missed else []
    return [line._replace(count=counts.get(line.number)) for line in lines]
