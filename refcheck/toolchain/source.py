"""A module's source, with all that decides what it compiles to."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from refcheck.errors import UsageError

_PTX_START = re.compile(r"(?:\s++|//.*+|/\*(?s:.*?)\*/)*+\.version\s")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:["<]([^">\n]+)[">]|\w)', re.MULTILINE)
_PATH_OPTION = re.compile(
    r"(-I|--include-path=|-isystem=?|--pre-include=|-include=?)(.+)", re.DOTALL
)
NO_HEADERS = hashlib.sha256().hexdigest()
_TAKES_A_WORD = ("-I", "-D", "-U", "-isystem", "-include", "-gencode", "-L", "-l")
_TAKES_A_VALUE = (
    *("-arch", "-code", "-std", "-rdc", "-Xcompiler", "-Xptxas", "--compiler-options"),
    *("--default-stream", "--generate-code", "--gpu-architecture"),
)


@dataclass(frozen=True)
class ModuleSource:
    text: str
    path: str | None
    is_ptx: bool
    options: tuple[str, ...]
    # Where its includes are looked for.
    folders: tuple[str, ...]
    # Of the user's headers, as they were when the module was made.
    headers_digest: str


def _joined(options: Sequence[str]) -> Iterator[str]:
    """`"-I", "include"` is one option."""
    if isinstance(options, str) or not all(isinstance(o, str | os.PathLike) for o in options):
        raise UsageError(f'options={options!r} must be a list of words, such as ["-DTILE=16"]')
    words = map(os.fspath, options)
    for word in words:
        joint = "" if word in _TAKES_A_WORD else "=" if word in _TAKES_A_VALUE else None
        yield word if joint is None else word + joint + next(words, "")


def _headers_digest(text: str, folders: list[str], first: list[str]) -> str:
    digest, seen = hashlib.sha256(), set()
    todo = [(name, folders[0]) for name in (*first, *_INCLUDE.findall(text))]
    while todo:
        name, beside = todo.pop()
        if not name:
            # A macro names this header, so nothing that was compiled before can be trusted.
            return os.urandom(16).hex()
        for path in (os.path.normpath(os.path.join(folder, name)) for folder in (beside, *folders)):
            if path not in seen and os.path.isfile(path) and os.access(path, os.R_OK):
                seen.add(path)
                content = Path(path).read_bytes()
                digest.update(os.fsencode(path) + content)
                names = _INCLUDE.findall(content.decode("latin-1").removeprefix("\xef\xbb\xbf"))
                todo += [(name, os.path.dirname(path)) for name in names]
    return digest.hexdigest()


def source_of(text: str, path: str | None, options: Sequence[str]) -> ModuleSource:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise UsageError(f"{path or 'the source'} holds a zero byte, so it is no source text")
    folders, first, others = [os.path.dirname(path) if path else os.getcwd()], [], []
    for option in _joined(options):
        match = _PATH_OPTION.fullmatch(option)
        if match and "include" in match[1] and "path" not in match[1]:
            first.append(match[2])
            others.append(f"--pre-include={match[2]}")
        elif match:
            folders.append(os.path.abspath(match[2]))
        else:
            others.append(option)
    is_ptx = bool(_PTX_START.match(text)) or (path or "").lower().endswith(".ptx")
    digest = "" if is_ptx else _headers_digest(text, folders, first)
    return ModuleSource(text, path, is_ptx, tuple(others), tuple(folders), digest)
