"""Whether a result has the expected outputs at all."""

from collections.abc import Collection

from refcheck.arrays.reading import Path, label
from refcheck.findings import Finding


def unmatched(root: str, found: Collection[Path], wanted: Collection[Path]) -> list[Finding]:
    if len(found) == len(wanted) and all(path in wanted for path in found):
        return []

    def names(paths: Collection[Path]) -> str:
        return ", ".join(label(root, path) for path in list(paths)[:8]) + ", ..." * (len(paths) > 8)

    message = f"the outputs are {names(found)}, but the expected ones are {names(wanted)}"
    return [Finding("shape", message, root)]
