"""The functions that a source's text defines, as far as that can be seen without compiling it."""

import re
from functools import lru_cache
from typing import NamedTuple

from refcheck.errors import UsageError
from refcheck.toolchain.source import NO_HEADERS, ModuleSource

_NOT_CODE = re.compile(r"""//.*|/\*(?s:.*?)\*/|"(?:\\.|[^"\\\n])*"|^\s*#(?:.*\\\n)*.*""", re.M)
_DEFINITION = re.compile(r"\b(\w+)\s*\(((?:[^()]|\([^()]*\))*)\)\s*(?:noexcept\s*|->[^()]*)?$")
_NESTED = re.compile(r"<[^<>]*>|\([^()]*\)|\[[^\]]*\]")
_STATEMENTS = "if", "for", "while", "switch", "catch", "constexpr"


class DeclaredFunction(NamedTuple):
    name: str
    is_kernel: bool
    parameters: str


@lru_cache(maxsize=16)
def functions_in(source: ModuleSource) -> list[DeclaredFunction]:
    found = []
    for part in _NOT_CODE.sub(" ", source.text).split("{")[:-1]:
        match = _DEFINITION.search(head := re.split("[;}]", part)[-1])
        is_device = "__device__" in head and "__host__" not in head
        if match and match[1] not in _STATEMENTS and not is_device:
            found.append(DeclaredFunction(match[1], "__global__" in head, match[2]))
    return found


def _named(source: ModuleSource, name: str) -> list[DeclaredFunction]:
    if name.startswith("_Z"):
        return [each for each in functions_in(source) if f"{len(each.name)}{each.name}" in name]
    last = re.split(r"[<(]", name)[0].strip().rpartition("::")[2]
    return [each for each in functions_in(source) if each.name == last]


def require_host_function(source: ModuleSource, name: str) -> None:
    """Raises UsageError where the text leaves no doubt that it is none."""
    if source.is_ptx or ((named := _named(source, name)) and all(f.is_kernel for f in named)):
        raise no_launch_shape(name)
    if not named and source.headers_digest == NO_HEADERS and "#define" not in source.text:
        raise no_such_function(source, name)


def parameter_names(source: ModuleSource, name: str, count: int) -> list[str]:
    for function in _named(source, name):
        text = function.parameters
        while (flat := _NESTED.sub("", text)) != text:
            text = flat
        words = [re.findall(r"\w+", part.partition("=")[0]) for part in text.split(",")]
        names = [each[-1] for each in words if len(each) > 1]
        if not function.is_kernel and len(set(names)) == len(words) == count:
            return names
    return [f"parameter_{number}" for number in range(count)]


def no_launch_shape(name: str) -> UsageError:
    return UsageError(f'kernel {name} has no launch shape; give module["{name}"][grid, block]')


def no_such_function(source: ModuleSource, name: str, why: str = "") -> UsageError:
    if len(_named(source, name)) > 1:
        example = f"{name}(const float*, int)"
        return UsageError(f'{name!r} names several functions; add the types of one, as "{example}"')
    listed = [
        f"its {kind} are {', '.join(dict.fromkeys(names))}"
        for kind, is_kernel in (("kernels", True), ("host functions", False))
        if (names := [each.name for each in functions_in(source) if each.is_kernel == is_kernel])
    ]
    return UsageError("; ".join([f"the module has no function {name!r}{why}", *listed]))
