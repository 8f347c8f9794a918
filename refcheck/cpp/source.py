"""A module's source, with all that decides what it compiles to."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from refcheck.errors import UsageError

MAX_BYTES = 2**25
_FILE_NAME = re.compile(r"[^\n;{}#]*\.(cu|cuh|ptx|cpp|cc|h|hpp)", re.IGNORECASE)
_PTX_START = re.compile(r"(?:\s++|//.*+|/\*(?s:.*?)\*/)*+\.version\s")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:["<]([^">\n]+)[">]|\w)', re.MULTILINE)
_PATH_OPTION = re.compile(
    r"(-I|--include-path=|-isystem=?|--pre-include=|-include=?)(.+)", re.DOTALL
)
_TAKES_A_WORD = ("-I", "-D", "-U", "-isystem", "-include")


@dataclass(frozen=True)
class Source:
    text: str
    path: str | None
    is_ptx: bool
    options: tuple[str, ...]
    # Where its includes are looked for.
    folders: tuple[str, ...]
    # Of the user's headers, as they were when the module was made.
    headers_digest: str


def _read(path: Path) -> str:
    from refcheck.arrays.files.text import decoded

    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} has more than {MAX_BYTES:,} bytes, the most for a source")
        return decoded(path.read_bytes())
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from None


def _joined(options: Sequence[str]) -> Iterator[str]:
    """`"-I", "include"` is one option."""
    if isinstance(options, str) or not all(isinstance(o, str | os.PathLike) for o in options):
        raise UsageError(f'options={options!r} must be a list of words, such as ["-DTILE=16"]')
    words = map(os.fspath, options)
    return (word + next(words, "") if word in _TAKES_A_WORD else word for word in words)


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


def read_source(given: object, options: Sequence[str]) -> Source:
    path = None
    if isinstance(given, os.PathLike):
        path = os.path.abspath(given)
        if Path(path).suffix.lower() in (".cubin", ".fatbin", ".o", ".so"):
            raise UsageError(f"{given} is machine code; give the .cu or the .ptx file")
        text = _read(Path(given))
    elif not isinstance(given, str):
        raise UsageError(f"source is {type(given).__name__}; give its text, or a pathlib.Path")
    elif _FILE_NAME.fullmatch(given.strip()):
        raise UsageError(f"a str is source text, but this is a file's name; give Path({given!r})")
    elif len(text := given) > MAX_BYTES:
        raise UsageError(f"the source has more than {MAX_BYTES:,} characters, which is the most")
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
    return Source(text, path, is_ptx, tuple(others), tuple(folders), digest)
